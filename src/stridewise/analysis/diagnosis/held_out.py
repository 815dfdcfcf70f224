"""What the diagnoses keep of a held-out evaluation."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from stridewise.analysis.answers import Answered, Reply
from stridewise.core.verdicts import TRACKED_ACCURACY, TRACKED_NO_ANSWER, Reason


@dataclass(frozen=True)
class Shares:
    """The shares of responses that are right, and of those that are not because of how they end."""

    right: float
    cut_off: float
    no_answer: float


@dataclass(frozen=True)
class HeldOut:
    step: int
    problems: int
    """The number of problems with a response that is known to be right or wrong."""
    shares: Shares | None
    """None if no response is."""
    texts: Mapping[tuple[str, int], int]
    """A hash of each response, by its problem and its place there."""
    changed_texts: int
    """The number of responses that differ from those of the run's first evaluation."""

    @classmethod
    def of(cls, step: int, answered: Sequence[Answered], first: "HeldOut | None") -> Self:
        judged = [[reply for reply in problem.responses if _is_right(reply) is not None] for problem in answered]
        replies = [reply for of_problem in judged for reply in of_problem]
        texts = {(p.key, place): hash(reply.text) for p in answered for place, reply in enumerate(p.responses)}
        changed = sum(first.texts.get(place) != text for place, text in texts.items()) if first else 0
        return cls(step, sum(map(bool, judged)), _shares(replies) if replies else None, texts, changed)

    @property
    def accuracy(self) -> float:
        return self.shares.right if self.shares else math.nan

    def errors_above(self, other: "HeldOut") -> float:
        """Return by how many standard errors this accuracy exceeds the other, or 0 if either is unknown."""
        if not (self.shares and other.shares):
            return 0.0
        pooled = (self.accuracy + other.accuracy) / 2
        error = math.sqrt(pooled * (1 - pooled) * (1 / self.problems + 1 / other.problems))
        return (self.accuracy - other.accuracy) / error if error else 0.0


def _is_right(reply: Reply) -> bool | None:
    """The grader's word comes first, since any other verdict may rest on the very reward that is gamed."""
    graded = reply.metrics.get(TRACKED_ACCURACY, reply.metrics.get("reward/grader"))
    return reply.correct if graded is None else graded == 1


def _shares(replies: Sequence[Reply]) -> Shares:
    wrong = [reply for reply in replies if not _is_right(reply)]
    finished = [reply for reply in wrong if not reply.cut_off]
    unreadable = sum(reply.metrics.get(TRACKED_NO_ANSWER, reply.reason == Reason.NO_ANSWER) for reply in finished)
    right = fmean(bool(_is_right(reply)) for reply in replies)
    return Shares(right, (len(wrong) - len(finished)) / len(replies), unreadable / len(replies))
