"""The protocols between the trainer and its parts. Nothing here knows a model, a method or a task."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, runtime_checkable

from stridewise.core.arrays import Floats, Metrics, Tokens
from stridewise.core.chat_format import ChatFormat
from stridewise.core.cost import Cost
from stridewise.core.guidance import LogitsGuide
from stridewise.core.loss import Loss
from stridewise.core.problems import Message, Problem, TurnExtras
from stridewise.core.rollouts import Assignment, Group, Phrase, Rollout
from stridewise.core.samples import Request, Sample
from stridewise.core.tool_format import ToolFormat

POLICY = "policy"
"""The name of the model that solves the problems."""


class Tokenizer(Protocol):
    """All that other parts need of a tokenizer."""

    @property
    def stop_ids(self) -> frozenset[int]: ...

    @property
    def stop_strings(self) -> Sequence[str]: ...

    @property
    def until(self) -> Callable[[Tokens], bool] | None:
        """A test of whether a response has just completed a stop string, or None if there are none."""

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its response can have together."""

    @property
    def token_bytes(self) -> Sequence[bytes]:
        """The bytes that each token id stands for inside a text."""

    @property
    def chat_format(self) -> ChatFormat: ...

    @property
    def tool_format(self) -> ToolFormat: ...

    def render(
        self, messages: Sequence[Message], images: Sequence[bytes] = (), extras: TurnExtras | None = None
    ) -> Tokens:
        """Return a prompt that is ready for the model to answer, with placeholders for its images."""

    def check_prompt(self, messages: Sequence[Message], images: Sequence[bytes], extras: TurnExtras) -> None:
        """Refuse a prompt that would lose a text, a call or a tool, or that has a token which the model lacks."""

    def render_reply(
        self, messages: Sequence[Message], images: Sequence[bytes], extras: TurnExtras
    ) -> tuple[Tokens, str]:
        """Return the prompt and the text of the last turn, as the chat template renders them. Both are checked."""

    def encode(self, text: str) -> Tokens:
        """Encode text as it would go on inside a response, so no special token is added."""

    def complete(self, text: str) -> tuple[Tokens, Tokens]:
        """Encode a whole response with a stop token, and give each token's span of characters as [tokens, 2]."""

    def decode(self, tokens: Tokens) -> str:
        """Return text for graders and people, without a final stop token."""


class Sampler(Protocol):
    def sample(self, requests: Sequence[Request]) -> list[list[Sample]]: ...


@dataclass(frozen=True, eq=False)
class TokenScores:
    """A model's view of one rollout. Each float32 array has a value for each of its tokens, which is 0 off the mask."""

    logprobs: Floats
    entropy: Floats


class Scorer(Protocol):
    def score(self, groups: Sequence[Group], temperature: float) -> list[TokenScores]:
        """Score each rollout under the model's present weights, in the order of `rollouts_of`.

        All ranks call it with the same groups, share the work, and get all the scores. A temperature of 0 counts as 1.
        """


@runtime_checkable
class Stateful(Protocol):
    """A part with state, which it keeps in a folder of its own in each checkpoint.

    It may name settings in an attribute `depends_on`. A fork that changes one of them does not load the state.
    """

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> None: ...


@runtime_checkable
class Summarised(Protocol):
    def summarise(self, folder: Path, tokenizer: Tokenizer) -> None:
        """Write a readable summary of this part's state into the run's folder, after each checkpoint."""


class Learner(Stateful, Protocol):
    def update(self, groups: Sequence[Group], loss: Loss, step: int) -> Metrics:
        """Learn from credited groups. If they lack entropies, the metrics have the mean over the trained tokens.

        The metric `flops` counts the update's passes on all ranks.
        """

    def publish(self) -> None:
        """Hand the present weights to the sampler."""


@dataclass(frozen=True, eq=False)
class ProbePrompt:
    """A cue that makes the policy answer at once, with what is needed to read that answer."""

    cue: Tokens
    gold: Tokens
    """A right answer, as it would follow the cue."""
    ended: Callable[[Tokens], bool]
    """A test of whether the tokens after the cue are a complete answer."""


class AnswerProbe(Protocol):
    """A way to force an answer after any prefix of a response, and to grade such answers."""

    def prompt(self, problem: Problem, prompt: Tokens, prefix: Tokens, turn_start: int = 0) -> ProbePrompt:
        """The answer is forced in the policy's turn that begins at `prefix[turn_start:]`."""

    def judge(self, answers: Sequence[tuple[Problem, Tokens]]) -> list[bool | None]:
        """Say whether each forced answer is right."""


class Credit(Protocol):
    def assign(self, groups: Sequence[Group]) -> Assignment: ...


class Guide(LogitsGuide, Protocol):
    def learn(self, groups: Sequence[Group]) -> Metrics:
        """Learn from the credited groups that it steered. A guide that learns owns its optimizer."""


class Finder(Protocol):
    """A search for the phrases of named patterns in a response."""

    @property
    def names(self) -> Sequence[str]: ...

    def find(self, rollout: Rollout) -> tuple[Phrase, ...]: ...


@dataclass(frozen=True)
class Actor:
    """One model, with all that can be done with it."""

    sampler: Sampler
    scorer: Scorer
    learner: Learner | None = None
    """None for a frozen model, which has no gradient, optimizer or checkpoint."""
    cost: Cost = field(default_factory=Cost)
    """The model's sizes, which turn the tokens of a pass into FLOPs."""
