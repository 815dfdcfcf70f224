"""Answer held-out problems, and summarise the answers."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np

from stridewise.analysis.estimates import Interval, mean_interval, pass_at_k, share_interval
from stridewise.core.env import Env
from stridewise.core.problems import Problem
from stridewise.core.protocols import Finder, Sampler, Tokenizer
from stridewise.core.ranks import ALONE, Ranks
from stridewise.core.rollouts import Group, Rollout
from stridewise.core.seeds import derive
from stridewise.core.verdicts import Reason, Verdict
from stridewise.runs.record_migrations import migrate_response
from stridewise.trainer.metrics import mean, mean_by_name
from stridewise.trainer.play import Sampling
from stridewise.trainer.rescoring import ScoredBatch
from stridewise.trainer.reward_failures import RewardFailures
from stridewise.trainer.rollout import roll_out
from stridewise.utils.secrets import redacted, without_secrets

RESPONSES_AT_ONCE = 256

SameAnswer = Callable[[Problem, str, str], bool]


def judged_by_grader(settings: Mapping[str, Any]) -> bool:
    """Say whether the grader decides right and wrong under these stored settings."""
    rewards = settings["reward"]
    has_grader = not rewards or any(spec.partition("=")[0].strip() == "grader" for spec in rewards)
    has_own_rewards = settings.get("agent") or (settings.get("environment_factory") and not rewards)
    sets_have_own = any(table.get("reward") or table.get("reward_threshold") for table in _set_tables(settings))
    return has_grader and not (has_own_rewards or sets_have_own) and settings["reward_threshold"] is None


def _set_tables(settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return the tables of the named sets on which a run or an evaluation is scored."""
    scored_on = [settings["eval_data"]] if "eval_data" in settings else settings.get("data", ())
    mixtures = [data for data in scored_on if isinstance(data, Mapping)]
    return [table for mixture in mixtures for table in mixture.values() if isinstance(table, Mapping)]


def may_have_accuracy(settings: Mapping[str, Any]) -> bool:
    """Without reward functions, the grader, an environment or an agent says what is right."""
    if not settings["reward"] or settings.get("environment_factory") or _set_tables(settings):
        return True
    return judged_by_grader(settings) or settings["reward_threshold"] is not None or bool(settings["reward_acc_key"])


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


@dataclass(frozen=True)
class SubjectScore:
    problems: int
    accuracy: float | None
    """None if the subject's rewards say neither right nor wrong."""
    accuracy_interval: Interval | None
    reward: float | None = None
    """The mean reward, which unlike `accuracy` includes part credit."""


@dataclass(frozen=True)
class Retrial:
    """The score after a method's retries, beside majority voting with as many tokens."""

    first_try: float
    accuracy: float
    accuracy_interval: Interval
    retried: float
    """The share of problems that were retried."""
    tokens: float
    """The tokens that all models together sampled per problem."""
    votes: float
    """The number of plain responses that those tokens would pay for."""
    majority: float
    majority_interval: Interval
    difference_interval: Interval | None
    """The interval of `accuracy` minus `majority`, paired by problem."""


@dataclass(frozen=True)
class Evaluation:
    """How a model did on one set of problems. Shares run from 0 to 1, and intervals are 95%, over problems."""

    data: str
    problems: int
    samples: int
    accuracy: float | None
    """None if only scores are known: nothing says which responses are right, and `reward_threshold` is unset."""
    accuracy_interval: Interval | None
    pass_at_k: Mapping[int, float]
    pass_at_k_intervals: Mapping[int, Interval]
    majority: float | None
    majority_interval: Interval | None
    reward: float | None
    tokens: float
    """The mean length of a response."""
    tokens_interval: Interval | None
    cut_off: float
    """The share of the responses that reached the length limit."""
    unjudged: int
    """The number of responses on which a grader or a reward function failed. They are left out, not counted wrong."""
    temperature: float
    max_new_tokens: int
    seed: int
    turns: float = 1.0
    """The mean number of the policy's turns. In an environment, `accuracy` is the success rate."""
    subjects: Mapping[str, SubjectScore] = field(default_factory=dict)
    pattern_use: Mapping[str, float] = field(default_factory=dict)
    """The share of responses that contain each pattern of the library."""
    verification_tokens: float | None = None
    """The mean number of a response's tokens inside phrases of the verification pattern."""
    retrial: Retrial | None = None
    """The score after retries, if the evaluation had a method that retries."""
    reward_interval: Interval | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Each reward function's mean score as `reward/NAME`, and the numbers that it logged as `logged/NAME`."""
    warnings: tuple[str, ...] = field(default=(), compare=False)
    """The warnings of the call of `evaluate`, those about the data among them."""
    in_training: int = 0
    """The number of the set's problems that the model's run is known to have in its training data too."""
    held_out: bool = True
    """Whether those are left out of every figure here. A run leaves them out unless no other problem would be left."""

    @property
    def score(self) -> float | None:
        return self.reward if self.accuracy is None else self.accuracy


@dataclass(frozen=True)
class Evaluator:
    sampler: Sampler
    env: Env
    tokenizer: Tokenizer
    same_answer: SameAnswer
    sampling: Sampling
    seed: int
    finder: Finder | None = None
    ranks: Ranks = ALONE
    on_first_batch: Callable[[ScoredBatch], None] | None = None
    """A function that gets the groups that begin with the first problem, to store them for scoring again."""

    def answer(self, problems: Sequence[Problem], done: int = 0) -> Iterator[list[Answered]]:
        """Yield batches of answers, from the `done`-th problem on. Resuming does not move where batches begin."""
        size = max(1, RESPONSES_AT_ONCE // self.sampling.group_size) * self.ranks.count
        failures = RewardFailures()
        for start in range(done - done % size, len(problems) if done < len(problems) else 0, size):
            places = range(start, min(start + size, len(problems)))
            answered, verdicts = zip(*self.ranks.spread(places, partial(self._answer, problems)), strict=True)
            failures.count(verdicts, start, enough=places.stop == len(problems))
            yield list(answered[max(done - start, 0) :])

    def _answer(
        self, problems: Sequence[Problem], places: Sequence[int]
    ) -> list[tuple[Answered, list[Verdict | None]]]:
        seeds = [derive(self.seed, "evaluation", place) for place in places]
        groups = roll_out([problems[p] for p in places], seeds, self.sampler, self.env, self.tokenizer, self.sampling)
        if self.on_first_batch and 0 in places:
            self.on_first_batch(ScoredBatch(groups, self.sampling.trainer_state))
        return [(self._answered(group), [r.verdict for r in group.rollouts]) for group in groups]

    def _answered(self, group: Group) -> Answered:
        problem = group.problem
        replies = tuple(self._reply(rollout, rollout.verdict) for rollout in group.rollouts if rollout.verdict)
        key = problem_key(problem)
        majority = majority_vote(problem, replies, self.same_answer)
        return Answered(redacted(problem.id), key, problem.question, problem.answer, majority, replies, problem.subject)

    def _reply(self, r: Rollout, verdict: Verdict) -> Reply:
        return Reply(
            text=r.text,
            tokens=r.length,
            cut_off=r.cut_off,
            extracted=verdict.extracted,
            reason=verdict.stated_reason.value,
            correct=None if verdict.inferred else r.correct,
            reward=r.reward,
            turns=r.turns,
            phrase_tokens=self._phrase_tokens(r),
            metrics=verdict.metrics,
            logged=without_secrets(verdict.logged),
        )

    def _phrase_tokens(self, rollout: Rollout) -> dict[str, int]:
        if not self.finder:
            return {}
        phrases = self.finder.find(rollout)
        return {
            name: len({place for p in phrases if p.pattern == name for place in range(p.start, p.stop)})
            for name in self.finder.names
        }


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


def summarise(data: str, answered: Sequence[Answered], sampling: Sampling, seed: int) -> Evaluation:
    replies = [reply for problem in answered for reply in problem.responses]
    samples = len(answered[0].responses)
    binary = all(reply.reason != Reason.SCORED for reply in replies)
    ks = sorted({samples, *(2**power for power in range(samples.bit_length()))}) if binary else []
    passes = {k: [share for problem in answered if (share := problem.pass_at(k)) is not None] for k in ks}
    means = {k: float(np.mean(shares)) for k, shares in passes.items() if shares}
    intervals = {k: share_interval(passes[k], samples // k) for k in means}
    votes = [problem.majority for problem in answered if problem.majority is not None and binary]
    rewards = [reward for problem in answered if (reward := problem.reward) is not None]
    return Evaluation(
        data=redacted(data),
        problems=len(answered),
        samples=samples,
        accuracy=means.get(1),
        accuracy_interval=intervals.get(1),
        pass_at_k=means,
        pass_at_k_intervals=intervals,
        majority=mean(votes) if len(votes) == len(answered) else None,
        majority_interval=share_interval(votes) if len(votes) == len(answered) else None,
        reward=mean(rewards),
        reward_interval=mean_interval(rewards),
        metrics=mean_by_name([reply.metrics for reply in replies]),
        tokens=float(np.mean([reply.tokens for reply in replies])),
        tokens_interval=mean_interval([problem.tokens for problem in answered]),
        cut_off=float(np.mean([reply.cut_off for reply in replies])),
        unjudged=sum(reply.reward is None for reply in replies),
        temperature=sampling.temperature,
        max_new_tokens=sampling.max_new_tokens,
        seed=seed,
        turns=float(np.mean([reply.turns for reply in replies])),
        subjects=_by_subject(answered, samples),
        pattern_use=pattern_use(replies),
        verification_tokens=mean(reply.phrase_tokens.get("verification") for reply in replies),
    )


def pattern_use(replies: Sequence[Reply]) -> dict[str, float]:
    names = replies[0].phrase_tokens
    return {name: float(np.mean([bool(reply.phrase_tokens.get(name)) for reply in replies])) for name in names}


def _by_subject(answered: Sequence[Answered], samples: int) -> dict[str, SubjectScore]:
    judged: dict[str, list[Answered]] = {}
    for problem in answered:
        if problem.subject and problem.reward is not None:
            judged.setdefault(problem.subject, []).append(problem)
    return {subject: _subject_score(problems, samples) for subject, problems in sorted(judged.items())}


def _subject_score(problems: Sequence[Answered], samples: int) -> SubjectScore:
    reward = mean(problem.reward for problem in problems)
    if any(reply.reason == Reason.SCORED for problem in problems for reply in problem.responses):
        return SubjectScore(len(problems), None, None, reward)
    passes = [share for problem in problems if (share := problem.pass_at(1)) is not None]
    return SubjectScore(len(problems), mean(passes), share_interval(passes, samples), reward)
