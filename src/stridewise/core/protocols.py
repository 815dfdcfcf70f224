"""The protocols between the loop and its parts. Nothing here knows a model, a method or a task."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, runtime_checkable

from stridewise.core.guidance import LogitsGuide
from stridewise.core.loss import Loss
from stridewise.core.types import (
    Assignment,
    Group,
    Message,
    Metrics,
    Phrase,
    Problem,
    Request,
    Rollout,
    Sample,
    Tokens,
    Verdict,
)

POLICY = "policy"
"""The name of the model that solves the problems."""


class Tokenizer(Protocol):
    """The tokenizer, as far as other parts need it."""

    @property
    def stop_ids(self) -> frozenset[int]: ...

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its response can have together."""

    @property
    def token_bytes(self) -> Sequence[bytes]:
        """What each token id stands for inside a text."""

    def render(self, messages: Sequence[Message], images: Sequence[bytes] = ()) -> Tokens:
        """A prompt, ready for the model to answer, with placeholders for its images."""

    def encode(self, text: str) -> Tokens:
        """Text as it would go on inside a response: no special token is added."""

    def complete(self, text: str) -> tuple[Tokens, Tokens]:
        """Text as a whole response, with a stop token; and [tokens, 2], each token's span of the characters."""

    def decode(self, tokens: Tokens) -> str:
        """Text for graders and people, without a final stop token."""


class Sampler(Protocol):
    def sample(self, requests: Sequence[Request]) -> list[list[Sample]]: ...


@runtime_checkable
class Stateful(Protocol):
    """A part with state, which it keeps in a folder of its own in each checkpoint."""

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> None: ...


class Learner(Stateful, Protocol):
    def score(self, groups: Sequence[Group]) -> list[Group]:
        """The groups, with the present weights' entropies for the responses whose sampler could not tell."""

    def update(self, groups: Sequence[Group], loss: Loss, step: int) -> Metrics:
        """Learn from credited groups."""

    def publish(self) -> None:
        """Hand the present weights to the sampler."""


@dataclass(frozen=True, eq=False)
class Attempt:
    """An episode up to the end of the policy's latest turn."""

    episode: tuple[int, int]
    """The same in every turn, and different for every episode that is under way."""
    problem: Problem
    prompt: Tokens
    rollout: Rollout


class Env(Protocol):
    def prompt(self, problem: Problem) -> Tokens: ...

    def respond(self, attempts: Sequence[Attempt]) -> Sequence[Tokens | Verdict]:
        """For each attempt, the tokens that the policy sees before its next turn, or the verdict that ends it."""


class StepContext(Protocol):
    """What a step offers to the parts that sample. It counts every token that they spend."""

    step: int
    temperature: float

    def seed(self, purpose: str, number: int) -> int:
        """A seed of the run's and the step's own."""

    def sample(self, requests: Sequence[Request], model: str = POLICY) -> list[list[Sample]]: ...

    def roll_out(self, problems: Sequence[Problem], purpose: str, group_size: int | None = None) -> list[Group]:
        """The policy's graded groups. `purpose` gives them random streams of their own."""

    def problems(self, step: int) -> list[Problem]:
        """Those that the run's order gives a step."""

    def spare_problems(self, count: int, purpose: str) -> list[Problem]:
        """Problems from outside the run's order, which they leave as it is."""


class Explorer(Protocol):
    def explore(self, groups: Sequence[Group], context: StepContext) -> tuple[list[Group], Metrics]:
        """The groups to learn from, given those that were rolled out."""


@dataclass(frozen=True, eq=False)
class ProbePrompt:
    """How to make the policy answer at once."""

    cue: Tokens
    gold: Tokens
    """A right answer, as it would follow the cue."""
    ended: Callable[[Tokens], bool]
    """Whether the tokens after the cue are a complete answer."""


class AnswerProbe(Protocol):
    """A task's side of probing."""

    def prompt(self, problem: Problem, prompt: Tokens, prefix: Tokens) -> ProbePrompt: ...

    def judge(self, answers: Sequence[tuple[Problem, Tokens]]) -> list[bool | None]:
        """Whether each forced answer is right."""


class Prober(Protocol):
    def probe(self, groups: Sequence[Group], context: StepContext) -> tuple[list[Group], Metrics]:
        """The groups, with what the credit needs from fresh samples. The credit itself stays a pure function."""


class Credit(Protocol):
    def assign(self, groups: Sequence[Group]) -> Assignment: ...


class Guide(LogitsGuide, Protocol):
    def learn(self, groups: Sequence[Group]) -> Metrics:
        """From the credited groups that it steered. A guide that learns owns its optimizer."""


class Finder(Protocol):
    @property
    def names(self) -> Sequence[str]:
        """Of the patterns."""

    def find(self, rollout: Rollout) -> tuple[Phrase, ...]: ...


@dataclass(frozen=True)
class Phase:
    """What one step does."""

    credit: Credit
    loss: Loss
    model: str = POLICY
    """The name of the Learner and Sampler pair that trains."""
    explorer: Explorer | None = None
    prober: Prober | None = None
    bonus: Callable[[Rollout], float] | None = None
    guide: Guide | None = None
    group_size: int | None = None
    """Of the policy's rollouts, in place of the run's. With 0, all groups come from the explorer."""
    name: str | None = None
    """For the metrics, where a method has several phases."""


@dataclass(frozen=True)
class Method:
    plan: Callable[[int], Phase]
    """Steps count from 1."""
    parts: Mapping[str, Stateful] = field(default_factory=dict)


@dataclass(frozen=True)
class Actor:
    """One model, as it learns and as it samples."""

    learner: Learner
    sampler: Sampler
