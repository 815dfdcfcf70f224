"""A call's result is a text for the model, and the content that TRL would give a reward function."""

import copy
import json
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from typing import Any, Self

from cachetools import LRUCache

from stridewise.core.tool_format import ToolCall

Content = str | list[Any]
_REMEMBERED_CHARACTERS = 2**27
_ENTRY_CHARACTERS = 512
"""What an entry costs besides its text."""


class Fault(Enum):
    """The value begins the result, and the name in lower case is that of the metric."""

    MALFORMED = "Error (malformed call): "
    UNKNOWN = "Error (unknown tool): "
    EXCEPTIONS = "Error (exception): "
    TIME_OUTS = "Error (time-out): "
    OVER_LIMIT = "Error (call limit): "


def fault_counts(results: Sequence[str]) -> dict[str, int]:
    return {fault.name.lower(): sum(result.startswith(fault.value) for result in results) for fault in Fault}


def call_metrics(tools: Sequence[str], called: Sequence[str], faults: Mapping[str, int]) -> dict[str, float]:
    """Count an episode's calls, those of each tool, and each kind of fault."""
    by_tool = {f"calls/{name}": called.count(name) for name in tools}
    by_fault = {name: faults.get(name, 0) for name in fault_counts([])}
    counts = {"used": bool(called), "calls": len(called), **by_tool, **by_fault}
    return {f"tools/{name}": float(count) for name, count in counts.items()}


@dataclass(frozen=True)
class Result:
    text: str
    content: Content
    fault: Fault | None = None

    @classmethod
    def of_value(cls, value: Any) -> Self:
        """TRL keeps a list, and gives any other value through `str`."""
        text = _as_text(value)
        if not isinstance(value, list):
            return cls(text, str(value))
        try:
            return cls(text, copy.deepcopy(value))
        except Exception:  # Its members may be handles, such as the rows of a database.
            return cls(text, [str(member) for member in value])

    @classmethod
    def of_fault(cls, fault: Fault, explanation: str, error: BaseException | None = None) -> Self:
        return cls(fault.value + explanation, _error_content(explanation if error is None else str(error)), fault)

    @classmethod
    def of_error(cls, fault: Fault, message: str) -> Self:
        """Make an error that the model reads in TRL's words."""
        return cls(_error_content(message), _error_content(message), fault)


class Contents:
    """The contents of recent calls. An episode's tokens have only each text, which may have been cut."""

    def __init__(self) -> None:
        self._recent: LRUCache[tuple[str, str], tuple[Content, int]] = LRUCache(
            _REMEMBERED_CHARACTERS, getsizeof=lambda entry: entry[1]
        )
        self._lock = threading.Lock()

    def remember(self, call: ToolCall, shown: str, result: Result) -> None:
        size = min(len(result.text) + len(repr(call)) + _ENTRY_CHARACTERS, _REMEMBERED_CHARACTERS)
        with self._lock:
            self._recent[repr(call), shown.strip()] = result.content, size

    def of(self, call: ToolCall, shown: str) -> Content:
        """A call that another rank ran is known only by its text."""
        with self._lock:
            entry = self._recent.get((repr(call), shown.strip()))
        return _read_back(shown) if entry is None else entry[0]


def _as_text(value: Any) -> str:
    if isinstance(value, dict | list | tuple):
        with suppress(TypeError):  # JSON has no such keys
            return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def _error_content(message: str) -> str:
    return str({"error": message})


def _read_back(text: str) -> Content:
    for fault in Fault:
        if text.startswith(fault.value):
            return _error_content(text.removeprefix(fault.value))
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        if isinstance(value, dict | list) and _as_text(value) == text:
            return Result.of_value(value).content
    return text
