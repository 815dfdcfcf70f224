"""Summarise the answers to a set of problems: accuracy, pass@k, majority voting and length, with intervals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from stridewise.analysis.answers import Answered, Reply
from stridewise.analysis.estimates import Interval, mean_interval, share_interval
from stridewise.core.verdicts import Reason
from stridewise.trainer.metrics import mean, mean_by_name
from stridewise.trainer.play import Sampling
from stridewise.utils.secrets import redacted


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
    """The unbiased estimate for each power of two up to `samples`, and for that number."""
    pass_at_k_intervals: Mapping[int, Interval]
    majority: float | None
    """How often the most frequent answer is right. A tie gets the share of its answers that are."""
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
