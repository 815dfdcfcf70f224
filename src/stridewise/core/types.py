"""The nouns that every part shares. Token ids are the record: text is only ever decoded from them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from stridewise.core.guidance import Guidance, LogitsGuide

Tokens = NDArray[np.int64]
Floats = NDArray[np.floating[Any]]
Mask = NDArray[np.bool_]
Metrics = dict[str, float | int | str | None]


def as_tokens(ids: Sequence[int] | Tokens) -> Tokens:
    return np.asarray(ids, dtype=np.int64)


def common_length(a: Tokens, b: Tokens) -> int:
    """Of the beginning that two sequences share."""
    most = min(len(a), len(b))
    differ = np.flatnonzero(a[:most] != b[:most])
    return int(differ[0]) if len(differ) else most


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: str


@dataclass(frozen=True, slots=True)
class Problem:
    """One question with its gold answer."""

    id: str
    """Where it came from, such as `train.jsonl, line 7`."""
    messages: tuple[Message, ...]
    answer: str
    grader: str = "math"
    grading: Mapping[str, Any] = field(default_factory=dict)
    """What the grader needs besides the answer, such as a tolerance or a program's tests."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The record as it was read, for reward functions."""
    images: tuple[bytes, ...] = ()
    """As files hold them: PNG, JPEG and so on."""
    subject: str | None = None
    """Evaluations give a score for each."""

    @property
    def question(self) -> str:
        return self.messages[-1].content if self.messages else ""


class Reason(StrEnum):
    RIGHT = "right"
    WRONG = "wrong"
    NO_ANSWER = "no answer"
    CUT_OFF = "cut off"
    TIME_OUT = "time-out"
    GRADER_ERROR = "grader error"
    SCORED = "scored"
    """A reward function gave a score that says neither right nor wrong."""


@dataclass(frozen=True, slots=True)
class Verdict:
    """How a response was judged. A reward of None means that it was not: such a response is never trained on."""

    reason: Reason
    reward: float | None
    extracted: str | None = None
    detail: str = ""

    @classmethod
    def of(cls, reason: Reason, extracted: str | None = None, detail: str = "") -> Self:
        """The verdict of a grader, which pays 1 for a right answer and 0 for any other."""
        return cls(reason, None if reason is Reason.GRADER_ERROR else float(reason is Reason.RIGHT), extracted, detail)

    @property
    def correct(self) -> bool | None:
        return None if self.reason in (Reason.GRADER_ERROR, Reason.SCORED) else self.reason is Reason.RIGHT


@dataclass(frozen=True, eq=False)
class Request:
    """What a Sampler is asked for: `count` continuations of `prompt`."""

    prompt: Tokens
    count: int
    max_new_tokens: int
    temperature: float
    """0 is greedy."""
    seed: int
    stop_ids: frozenset[int] = frozenset()
    until: Callable[[Tokens], bool] | None = None
    """Ends a continuation as soon as it is true of the tokens so far."""
    parent: Tokens | None = None
    """An earlier prompt and continuation that `prompt` branches from. It only saves work."""
    keep: bool = False
    """The continuations will be parents, so their cache is worth keeping."""
    given: Tokens | None = None
    """Score this continuation, in place of drawing one."""
    guide: LogitsGuide | None = None
    images: tuple[bytes, ...] = ()
    """Those whose placeholders `prompt` holds."""


@dataclass(frozen=True, eq=False)
class Sample:
    """One continuation, with its stop token if it has one. Log-probs and entropies are after temperature."""

    tokens: Tokens
    logprobs: Floats
    entropy: Floats
    """NaN where the sampler cannot tell; the learner then fills it in."""
    cut_off: bool
    guidance: Guidance | None = None


@dataclass(frozen=True, slots=True)
class Phrase:
    """Where a response holds a phrase of a pattern: from the token `start` up to but not including `stop`."""

    pattern: str
    start: int
    stop: int


@dataclass(frozen=True, slots=True)
class Review:
    """A solution in steps, with one critique of it."""

    case: str
    """Names the solution, in its critiques and in the redirections that branch from it."""
    steps: tuple[str, ...]
    ends: tuple[int, ...]
    """For each step, how many of the solution's tokens reach to its end."""
    right: bool
    """The solution's true outcome."""
    solution: tuple[int, ...] = ()
    """The ids that were sampled, without a stop token."""
    critique: str = ""
    analyses: tuple[str, ...] = ()
    verdicts: tuple[bool, ...] = ()
    """True for a step that is called correct. Empty unless the critique has exactly one for each step."""
    final: bool | None = None
    """None if the critique cannot be parsed."""
    anchor: int | None = None
    """Of a redirection: the step at which it branches, counting from 1."""

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> Self:
        fields: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in stored.items()}
        return cls(**fields)

    @property
    def first_error(self) -> int | None:
        """Counting from 1."""
        return self.verdicts.index(False) + 1 if False in self.verdicts else None


@dataclass(frozen=True, eq=False)
class Rollout:
    """One response. Every array has a value for each of `tokens`; only those under `mask` mean anything."""

    tokens: Tokens
    """All that follows the prompt: the policy's turns, and the environment's replies between them."""
    mask: Mask
    """True for the tokens that the policy chose."""
    logprobs: Floats
    """The sampler's, unguided. The learner keeps its own old and current log-probs apart from these."""
    entropy: Floats
    """In nats, of the policy at the sampling temperature."""
    cut_off: bool = False
    text: str = ""
    """All of `tokens` but a final stop token, for graders and people."""
    verdict: Verdict | None = None
    bonus: float = 0.0
    """What the method adds to the verdict's reward, such as a length penalty."""
    cuts: Tokens | None = None
    """The index of each segment's first token, from a prober."""
    potentials: Floats | None = None
    """The chance of a right forced answer before each segment."""
    advantage: Floats | None = None
    weight: Floats | None = None
    """Scales each token's policy loss. None is 1 throughout."""
    guidance: Guidance | None = None
    phrases: tuple[Phrase, ...] | None = None
    """None if none were looked for."""
    review: Review | None = None
    stale: bool = False
    """It was sampled before the update of the step before its own."""

    @classmethod
    def of(cls, sample: Sample) -> Self:
        """One turn, not yet judged."""
        return cls(sample.tokens, np.ones(len(sample.tokens), bool), sample.logprobs, sample.entropy, sample.cut_off)

    @property
    def reward(self) -> float | None:
        """None if the response could not be judged."""
        return None if self.verdict is None or self.verdict.reward is None else self.verdict.reward + self.bonus

    @property
    def correct(self) -> bool | None:
        return self.verdict.correct if self.verdict else None

    @property
    def length(self) -> int:
        """The number of tokens that the policy chose."""
        return int(np.count_nonzero(self.mask))

    @property
    def turns(self) -> int:
        return int(np.count_nonzero(np.diff(self.mask.astype(int), prepend=0) == 1))


@dataclass(frozen=True, eq=False)
class Group:
    """The responses to one prompt."""

    problem: Problem
    prompt: Tokens
    rollouts: tuple[Rollout, ...]

    def having(self, rollouts: Iterable[Rollout]) -> "Group":
        return replace(self, rollouts=tuple(rollouts))

    @property
    def rewards(self) -> Floats:
        """NaN for a response that could not be judged."""
        return np.array([np.nan if r.reward is None else r.reward for r in self.rollouts], dtype=np.float64)

    @property
    def uniform(self) -> bool:
        """The verdicts cannot tell its responses apart."""
        return len({r.verdict.reward for r in self.rollouts if r.verdict} - {None}) < 2


def rollouts_of(groups: Iterable[Group]) -> Iterator[Rollout]:
    return (rollout for group in groups for rollout in group.rollouts)


@dataclass(frozen=True, eq=False)
class Assignment:
    """What a Credit makes of a step: one array per rollout, in the order of `rollouts_of`."""

    advantages: Sequence[Floats]
    weights: Sequence[Floats] | None = None
    metrics: Metrics = field(default_factory=dict)
