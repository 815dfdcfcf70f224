"""An episode as messages, for reward functions, and the counts of its calls of tools."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from stridewise.core.tool_format import ToolCall
from stridewise.tasks.tools.results import Result, call_metrics


@dataclass
class Transcript:
    messages: list[dict[str, Any]] = field(default_factory=list)
    """The turns and their replies, in transformers' layout."""
    trl_messages: list[dict[str, Any]] = field(default_factory=list)
    """The same, with each tool's result as TRL gives it."""
    called: list[str] = field(default_factory=list)
    faults: Counter[str] = field(default_factory=Counter)

    @property
    def last_text(self) -> str:
        """The policy's last turn, or nothing if that called a tool. A call cannot pass for an answer."""
        last = next(message for message in reversed(self.messages) if message["role"] == "assistant")
        return "" if "tool_calls" in last else last["content"]

    def add(self, role: str, content: str, **fields: Any) -> None:
        message = {"role": role, "content": content, **fields}
        self.messages.append(message)
        self.trl_messages.append(message)

    def add_calls(self, content: str, calls: Sequence[ToolCall], results: Sequence[Result]) -> None:
        self.add("assistant", content, tool_calls=[call.as_json() for call in calls])
        for call, result in zip(calls, results, strict=True):
            self.messages.append({"role": "tool", "name": call.name, "content": result.text})
            self.trl_messages.append({"role": "tool", "name": call.name, "content": result.content})
            self.called.append(call.name)
            if result.fault:
                self.faults[result.fault.name.lower()] += 1

    def metrics(self, tools: Sequence[str]) -> dict[str, float]:
        return call_metrics(tools, self.called, self.faults) if tools else {}
