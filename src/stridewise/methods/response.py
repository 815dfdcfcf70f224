"""The public classes that a user's credit function sees: responses, and a context that samples and scores."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import InitVar, dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any

from stridewise.core.arrays import Floats, Mask, Tokens
from stridewise.utils.errors import InputError

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | Tokens
"""A question's text, chat messages, or token ids."""


def _unreadable(name: str) -> Any:
    raise InputError(f"A copy of a Response has no '{name}' unless that was read first. Read it from the original.")


@dataclass(frozen=True, eq=False, repr=False)
class Response:
    """One response, as a credit function sees it. The arrays have a value for each token.

    The properties are computed when they are first read, and raise an InputError where they cannot be known.
    """

    question: str
    answer: str
    """The gold answer."""
    text: str
    tokens: Tokens
    mask: Mask
    """True for the tokens that the policy chose. Credit on the others is dropped."""
    entropy: Floats
    reward: float
    correct: bool | None
    """Whether it is right, or None under a reward function that does not say."""
    grpo: float
    """The advantage that GRPO would give it."""
    _reader: InitVar[Callable[[str], Any] | None] = None

    def __post_init__(self, _reader: Callable[[str], Any] | None) -> None:
        vars(self)["_reader"] = _reader

    @cached_property
    def prompt(self) -> Tokens:
        """The ids that came before `tokens`."""
        return self._read("prompt")

    @cached_property
    def turns(self) -> list[tuple[int, int]]:
        """The policy's turns, each as the bounds of `tokens[start:stop]`. A plain response is one turn."""
        return self._read("turns")

    @cached_property
    def turn_rewards(self) -> list[float]:
        """The reward of each turn. They add up to `reward`, and the last has whatever no earlier turn earned."""
        return self._read("turn_rewards")

    @cached_property
    def logprobs(self) -> Floats:
        """Each token's log-prob when it was sampled, at the sampling temperature."""
        return self._read("logprobs")

    @cached_property
    def pieces(self) -> list[str]:
        """Each token's text. A character that spans tokens goes whole to the one that completes it."""
        return self._read("pieces")

    @cached_property
    def cut_off(self) -> bool:
        """Whether the response ran into the length limit."""
        return self._read("cut_off")

    @cached_property
    def step(self) -> int:
        """The training step, counting from 1."""
        return self._read("step")

    @cached_property
    def columns(self) -> dict[str, Any]:
        """A copy of the problem's record in the data."""
        return self._read("columns")

    @cached_property
    def cuts(self) -> Tokens:
        """The indices at which SHAPE's segments start. The first is 0."""
        return self._read("cuts")

    @cached_property
    def potentials(self) -> Floats:
        """SHAPE's potential at each cut. The first read probes the whole step."""
        return self._read("potentials")

    def _read(self, name: str) -> Any:
        return (vars(self).get("_reader") or _unreadable)(name)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the reader out of pickles and copies, since it holds the model."""
        return vars(self) | {"_reader": None}

    def __repr__(self) -> str:
        return (
            f"Response({', '.join(f'{f.name}={vars(self)[f.name]!r}' for f in fields(self) if f.name in vars(self))})"
        )

    if not TYPE_CHECKING:  # so that a type checker still catches a misspelt name

        def __getattr__(self, name: str) -> Any:
            """A field that another trainer did not give is unset, and the reader then says so."""
            if name not in self.__dataclass_fields__:
                raise AttributeError(f"a Response has no '{name}'")
            return self._read(name)


@dataclass(frozen=True, eq=False)
class Continuation:
    """The tokens that followed a prefix, replies included, with the verdict of the whole response."""

    tokens: Tokens
    text: str
    reward: float | None
    """The reward with the method's bonuses, as a response has it, or None if the response could not be judged."""
    correct: bool | None


@dataclass(frozen=True)
class Context:
    """The run's models, as a credit function with a parameter `context` gets them."""

    _sample: Callable[[Iterable[tuple[Response, int]], int], list[list[Continuation]]]
    _score: Callable[[Iterable[Response], str | None, Iterable[Prompt | None] | None], list[Floats]]

    def continuations(self, prefixes: Iterable[tuple[Response, int]], count: int) -> list[list[Continuation]]:
        """Sample and grade `count` continuations of each prefix. `(response, n)` stands for its first n tokens.

        A prefix that would end before or inside a tool's result or an observation takes in the whole of it.
        """
        return self._sample(prefixes, count)

    def logprobs(
        self, responses: Iterable[Response], model: str | None = None, prompts: Iterable[Prompt | None] | None = None
    ) -> list[Floats]:
        """Return each response's log-probs at the sampling temperature, aligned with its tokens and 0 outside `mask`.

        `model` is a name from the setting `models`, or None for the policy's present weights. `prompts` has, for each
        response, what to put in place of its prompt: a question's text, chat messages, token ids, or None for its own.
        """
        return self._score(responses, model, prompts)
