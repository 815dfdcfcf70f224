"""Keep text that spells a control token from becoming that token, while a chat template renders it."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from stridewise.core.arrays import Tokens
from stridewise.engine.model.chat_tokenizer import ChatTokenizer

MARK = "stridewise5f3a"
"""A stand-in for other text while a template renders. No template changes it, and no tokenizer treats it apart."""
MARKED = re.compile(rf"{MARK}(\d+)x")
_CONTROL = re.compile(r"<\S+>|\[\S+\]")


def special_tokens(hf: Any) -> re.Pattern[str]:
    """Return a pattern of the tokens that are marked as special, such as those that begin and end a turn."""
    return _any_of(token.content for token in hf.added_tokens_decoder.values() if token.special)


def control_tokens(hf: Any) -> re.Pattern[str]:
    """Return a pattern of the special tokens, and of markers such as Qwen's `<think>` and `</tool_response>`."""
    added = hf.added_tokens_decoder.values()
    return _any_of(token.content for token in added if token.special or _CONTROL.fullmatch(token.content))


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted({*texts, MARK}, key=len, reverse=True))))


class HiddenText:
    """The texts that marks stand for during one rendering."""

    def __init__(self, tokenizer: ChatTokenizer) -> None:
        self._tokenizer = tokenizer
        self._texts: list[str] = []

    def hide(self, value: Any, pattern: re.Pattern[str]) -> Any:
        """Put a mark in the place of each match, in a text or in the texts of nested lists and dicts."""
        if isinstance(value, str):
            return pattern.sub(self._mark, value)
        if isinstance(value, Mapping):
            return {self.hide(key, pattern): self.hide(item, pattern) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item, pattern) for item in value]
        return value

    def encode(self, rendered: str) -> Tokens:
        """Encode a rendering, with each hidden text byte by byte."""
        parts = [
            self._tokenizer.spelt(self._texts[int(part)]) if place % 2 else self._tokenizer.encode(part)
            for place, part in enumerate(MARKED.split(rendered))
        ]
        return np.concatenate(parts)

    def _mark(self, found: re.Match[str]) -> str:
        self._texts.append(found[0])
        return f"{MARK}{len(self._texts) - 1}x"
