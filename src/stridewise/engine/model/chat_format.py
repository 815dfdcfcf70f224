"""Render an agent's conversation by a model's chat template: whole, or only what follows a sampled turn."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stridewise.core.arrays import Tokens, as_tokens
from stridewise.core.problems import Message, TurnExtras
from stridewise.core.tool_format import ToolCall, tool_name
from stridewise.engine.model.chat_tokenizer import ChatTokenizer
from stridewise.engine.model.control_text import MARK, HiddenText, control_tokens, special_tokens
from stridewise.engine.model.prompt_guard import Conversation, PromptGuard, shows
from stridewise.engine.model.tool_format import HfToolFormat
from stridewise.utils.errors import InputError

_PROMPTS_KEPT = 64
"""The episodes of a group mostly begin with the same messages, which are then rendered once."""
_SAID = f"{MARK}said"
"""The stand-in for what the policy said, whose own tokens are never rendered again."""


class HfChatFormat:
    def __init__(self, tokenizer: ChatTokenizer, tool_format: HfToolFormat, guard: PromptGuard) -> None:
        self._tokenizer = tokenizer
        self._hf = tokenizer.hf
        self._tool_format = tool_format
        self._guard = guard
        self._special = special_tokens(self._hf)
        self._controls = control_tokens(self._hf)
        self._prompts: dict[str, Tokens] = {}

    def prompt(self, messages: Sequence[Message], extras: TurnExtras) -> Tokens:
        key = repr((messages, extras))
        if key not in self._prompts:
            if len(self._prompts) >= _PROMPTS_KEPT:
                self._prompts.clear()
            self._prompts[key] = self._prompt(messages, extras)
        return self._prompts[key]

    def _prompt(self, messages: Sequence[Message], extras: TurnExtras) -> Tokens:
        hidden = HiddenText(self._tokenizer)
        messages, extras = self._for_template(*self._without_controls(messages, extras, hidden))
        text = self._text(messages, extras)
        self._guard.require_whole(messages, extras, text)
        return np.concatenate([self._opening(), hidden.encode(text)])

    def after_turn(self, turn: Tokens, messages: Sequence[Message], extras: TurnExtras) -> Tokens | None:
        """The tokens are those that the template puts after the policy's turn in a made-up conversation."""
        hidden = HiddenText(self._tokenizer)
        messages, extras = self._without_controls(messages, extras, hidden)
        try:
            text = self._text(*self._for_template(*_made_up(messages, extras)))
        except InputError:
            return None

        _, found, after = text.rpartition(_SAID)
        _, stop, rest = self._tool_format.split_at_stop(after)
        if not stop:
            rest = after.partition("</tool_call>")[2] if extras.calls(0) else after
        if not (found and rest and all(shows(rest, message.content) for message in messages[1:])):
            return None

        is_closed = not stop or turn[-1] in self._tokenizer.stop_ids
        closing = [] if is_closed else [self._tokenizer.stop_texts[stop]]
        return np.concatenate([as_tokens(closing), hidden.encode(rest)])

    def _without_controls(self, messages: Sequence[Message], extras: TurnExtras, hidden: HiddenText) -> Conversation:
        """An agent's prompts may speak of markers such as `<think>`, which stay tokens. A tool's result has none."""
        shown = [
            Message(m.role, hidden.hide(m.content, self._controls if m.role == "tool" else self._special))
            for m in messages
        ]
        turns = hidden.hide(extras.turns, self._special)
        return shown, replace(extras, turns=turns, tools=hidden.hide(extras.tools, self._special))

    def _for_template(self, messages: Sequence[Message], extras: TurnExtras) -> Conversation:
        has_calls = any(map(extras.calls, extras.turns))
        if has_calls and not self._tool_format.takes_parallel_calls:
            messages, extras = _with_one_call_a_turn(messages, extras)
        if has_calls or extras.tools or any(message.role == "tool" for message in messages):
            messages, extras = self._tool_format.adapted(messages, extras)
        return self._guard.with_known_roles(messages, extras)

    def _text(self, messages: Sequence[Message], extras: TurnExtras) -> str:
        if self._hf.chat_template:
            return self._tokenizer.chat(messages, True, extras=extras)
        return "\n\n".join(message.content for message in messages)

    def _opening(self) -> Tokens:
        """Return the token that the tokenizer puts before any text, unless a template writes its own."""
        first = [] if self._hf.chat_template else self._hf.encode("1")[:1]
        return as_tokens(first if first == [self._hf.bos_token_id] else [])


def _made_up(messages: Sequence[Message], extras: TurnExtras) -> Conversation:
    """Put a question before the messages, and a stand-in in the place of the first, which is the policy's."""
    calls = [{**call, **ToolCall(tool_name(call), {"text": _SAID}).as_json()} for call in extras.calls(0)]
    turns = {place + 1: fields for place, fields in extras.turns.items()}
    turns[1] = {"tool_calls": calls} if calls else {}
    said = Message("assistant", "" if calls else _SAID)
    return [Message("user", "?"), said, *messages[1:]], replace(extras, turns=turns)


def _with_one_call_a_turn(messages: Sequence[Message], extras: TurnExtras) -> Conversation:
    """Give each further call a turn of its own, for a template that refuses several in one, as Llama 3's does."""
    split: list[Message] = []
    turns: dict[int, Any] = {}
    for place, message in enumerate(messages):
        calls = extras.calls(place)
        turns[len(split)] = {**extras.turns.get(place, {}), **({"tool_calls": calls[:1]} if calls else {})}
        split.append(message)
        for call in calls[1:]:
            turns[len(split)] = {"tool_calls": [call]}
            split.append(Message("assistant", ""))
    return split, replace(extras, turns=turns)
