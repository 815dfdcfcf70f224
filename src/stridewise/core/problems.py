"""A problem, and the conversation that poses it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: str
    turn: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)
    """The turn as its record has it, if it has more fields than a role and a text."""


@dataclass(frozen=True)
class TurnExtras:
    """What a conversation gives its chat template besides roles and texts."""

    turns: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)
    """Further fields, such as `reasoning_content` and `tool_calls`, by the index of their turn."""
    tools: Sequence[Any] = ()
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    """The record's own `chat_template_kwargs`."""

    def calls(self, place: int) -> Sequence[Mapping[str, Any]]:
        return self.turns.get(place, {}).get("tool_calls", ())


def with_question(messages: tuple[Message, ...], question: str) -> tuple[Message, ...]:
    """Replace the text of the last turn that is not a prefill."""
    place = len(messages) - 1 - (messages[-1].role == "assistant")
    return *messages[:place], replace(messages[place], content=question), *messages[place + 1 :]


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
    """The contents of image files, such as PNGs or JPEGs."""
    subject: str | None = None
    """Evaluations give a score for each subject."""
    own_grading: Mapping[str, Any] | None = None
    """The settings in which its set of a mixture is graded otherwise than the run."""
    hint: str = ""
    """A hint at the end of the question. An Env with a state writes its own prompt, so the trainer adds it there."""
    revealable: str = ""
    """The start of a worked solution, which training may reveal. It never holds the answer's line."""

    @property
    def question(self) -> str:
        """Return the text of the last turn that is not a prefill."""
        return next((message.content for message in reversed(self.messages) if message.role != "assistant"), "")

    @property
    def prefill(self) -> str:
        """Return the start of the response, if the prompt gives one."""
        return self.messages[-1].content if self.messages and self.messages[-1].role == "assistant" else ""
