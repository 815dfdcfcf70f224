"""A held-out problem with its responses, as an evaluation stores it."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np

from stridewise.analysis.estimates import pass_at_k
from stridewise.analysis.scoring_settings import may_have_accuracy
from stridewise.core.problems import Problem
from stridewise.core.seeds import derive
from stridewise.core.verdicts import Reason
from stridewise.runs.record_migrations import migrate_response
from stridewise.trainer.metrics import mean

SameAnswer = Callable[[Problem, str, str], bool]


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int
    cut_off: bool
    extracted: str | None
    reason: str
    correct: bool | None
    reward: float | None
    turns: int = 1
    phrase_tokens: Mapping[str, int] = field(default_factory=dict)
    """The number of tokens inside each pattern's phrases."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """The verdict's metrics. `logged` is the verdict's too."""
    logged: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Answered:
    """One problem with its responses: a line of an evaluation's file."""

    problem: str
    key: str
    """A hash of the question and the gold answer, which pairs the problems of two evaluations."""
    question: str
    answer: str
    majority: float | None
    """1 if the most frequent answer is right, and with a tie the share of the tied answers that are."""
    responses: tuple[Reply, ...]
    subject: str | None = None

    def stored(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def restored(cls, line: Mapping[str, Any], settings: Mapping[str, Any]) -> Self:
        """Read a stored line. `settings` are those that its folder records."""
        replies = [Reply(**migrate_response(reply, may_have_accuracy(settings))) for reply in line["responses"]]
        return cls(**{**line, "responses": tuple(replies)})

    @property
    def verdicts(self) -> list[bool]:
        """Return whether each response is right, leaving out those that could not be judged."""
        return [reply.correct for reply in self.responses if reply.correct is not None]

    @property
    def reward(self) -> float | None:
        return mean(reply.reward for reply in self.responses)

    @property
    def tokens(self) -> float:
        return float(np.mean([reply.tokens for reply in self.responses]))

    def pass_at(self, k: int) -> float | None:
        verdicts = self.verdicts
        return pass_at_k(len(verdicts), sum(verdicts), k) if len(verdicts) >= k else None


def problem_key(problem: Problem) -> str:
    images = (hashlib.sha256(image).hexdigest() for image in problem.images)
    turns = [{"role": message.role, "content": message.content} for message in problem.messages]
    key = derive(json.dumps(turns), problem.answer, *images)
    return f"{key:016x}"


def majority_vote(problem: Problem, replies: Sequence[Reply], same_answer: SameAnswer) -> float | None:
    """Equal answers vote together, however they are written. A response with no answer has no vote."""

    def agree(first: Reply, reply: Reply) -> bool:
        if first.correct != reply.correct:
            return False
        return reply.correct or same_answer(problem, first.extracted or "", reply.extracted or "")

    clusters: list[list[Reply]] = []
    for reply in replies:
        if reply.extracted is not None and reply.reason in (Reason.RIGHT, Reason.WRONG):
            if cluster := next((cluster for cluster in clusters if agree(cluster[0], reply)), None):
                cluster.append(reply)
            else:
                clusters.append([reply])
    if not clusters:
        return 0.0 if all(reply.correct is False for reply in replies) else None
    return mean(cluster[0].correct for cluster in clusters if len(cluster) == max(map(len, clusters)))
