"""A model has its own way to be shown tools, to call them and to read their results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from stridewise.core.arrays import Tokens

Schema = Mapping[str, Any]
"""A tool's description in JSON, as a chat template takes it."""


def tool_name(schema: Schema) -> str:
    return str((schema.get("function") or schema)["name"])


@dataclass(frozen=True)
class ToolCall:
    name: str = ""
    """The tool's name, or empty if the call is malformed."""
    arguments: Mapping[str, Any] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        return {"type": "function", "function": {"name": self.name, "arguments": dict(self.arguments)}}


class ToolFormat(Protocol):
    @property
    def name(self) -> str:
        """The format's name, for people."""

    @property
    def example(self) -> str:
        """An example that shows a model how a call is written."""

    @property
    def end_of_calls(self) -> str:
        """The stop token that the template puts between a turn's calls and their results, or empty if there is none."""

    def with_kwargs(self, template_kwargs: Mapping[str, Any]) -> "ToolFormat":
        """Return the format for a record that has these `chat_template_kwargs`."""

    def may_have_calls(self, text: str) -> bool:
        """Say whether a turn's text is worth parsing. If not, it surely has no call."""

    def parse(self, turn: Tokens, thinking: bool, tools: Sequence[Schema]) -> tuple[str, list[ToolCall]]:
        """Return a turn's text outside its reasoning and calls, and the calls. `thinking` says `<think>` was open."""

    def call_start(self, turn: Tokens) -> int:
        """Return the index of the token at which a turn's first call begins, or 0 if that is not known."""

    def encode_results(self, turn: Tokens, names: Sequence[str], results: Sequence[str]) -> Tokens:
        """Return the tokens between a turn that called these tools and the policy's next turn."""

    def decode_results(self, reply: Tokens, names: Sequence[str]) -> list[str]:
        """Read the results back from the tokens of `encode_results`."""
