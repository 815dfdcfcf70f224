"""Write tools and their results by a model's chat template, and find the syntax of its calls.

The syntax is found by rendering a made-up call and parsing it again. A result's tokens come from the same conversation.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from stridewise.core.arrays import Tokens, as_tokens
from stridewise.core.problems import Message, TurnExtras
from stridewise.core.tool_format import Schema, ToolCall
from stridewise.engine.model.call_syntax import BARE_JSON, JSON, PLAIN, XML, Syntax, parse_turn
from stridewise.engine.model.chat_tokenizer import ChatTokenizer
from stridewise.engine.model.control_text import MARK, MARKED, HiddenText, control_tokens
from stridewise.utils.console import warn
from stridewise.utils.errors import InputError

_PLAIN_TOOLS = "You can call these tools:\n{tools}\nTo call one, write this and end your turn:\n{example}\n\n"

_TRIAL_TOOL = {
    "type": "function",
    "function": {
        "name": "trial",
        "description": "Try it.",
        "parameters": {"type": "object", "properties": {"text": {"type": "string", "description": "Any text."}}},
    },
}
_TRIAL_ARGUMENTS = {"text": f"{MARK}call"}


def schema_of(function: Callable[..., Any]) -> Schema:
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    try:
        return get_json_schema(function)
    except (DocstringParsingException, TypeHintParsingException, NameError, TypeError, ValueError) as error:
        raise InputError(
            f"The tool {function.__name__} cannot be described to a model: {str(error).rstrip('.!')}. Give each "
            "argument a type hint, and the function a docstring with a line for each argument under `Args:`."
        ) from None


class HfToolFormat:
    """The syntax is the first that reads back a call which the template has rendered."""

    def __init__(
        self, tokenizer: ChatTokenizer, template_kwargs: Mapping[str, Any] | None = None, syntax: Syntax | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self._hf = tokenizer.hf
        self._template_kwargs = template_kwargs or {}
        self._syntax = syntax or self._template_syntax() or PLAIN
        self.name = self._syntax.name
        self.example = self._syntax.example
        self._results_pattern = lru_cache(maxsize=256)(self._pattern_for)
        self._for_record = lru_cache(maxsize=256)(
            lambda kwargs: HfToolFormat(tokenizer, json.loads(kwargs), self._syntax)
        )

    def with_kwargs(self, template_kwargs: Mapping[str, Any]) -> "HfToolFormat":
        return self._for_record(json.dumps(template_kwargs, default=str)) if template_kwargs else self

    @cached_property
    def end_of_calls(self) -> str:
        """The stop token that the template puts between a turn's calls and their results, if there is one."""
        return self._reply(["trial"], [f"{MARK}result"])[0]

    def adapted(self, messages: Sequence[Message], extras: TurnExtras) -> tuple[Sequence[Message], TurnExtras]:
        """Return what the chat template is given. If it knows no tools, they are written into the turns' texts."""
        return _in_plain_text(messages, extras) if self._syntax is PLAIN else (messages, extras)

    def may_have_calls(self, text: str) -> bool:
        return self._syntax not in (JSON, XML, PLAIN) or self._syntax.opening.decode() in text

    def parse(self, turn: Tokens, thinking: bool, tools: Sequence[Schema]) -> tuple[str, list[ToolCall]]:
        return parse_turn(self._hf, self._syntax, self._tokenizer.decode(turn), thinking, tools)

    def call_start(self, turn: Tokens) -> int:
        pieces = [self._tokenizer.token_bytes[token] for token in turn.tolist()]
        text = b"".join(pieces)
        start = text.find(self._syntax.opening, text.find(b"</think>") + 1)
        return int(np.searchsorted(np.cumsum([len(piece) for piece in pieces]), start, side="right"))

    def encode_results(self, turn: Tokens, names: Sequence[str], results: Sequence[str]) -> Tokens:
        """Text that spells a control token is hidden from the tokenizer, and then encoded byte by byte."""
        hidden = HiddenText(self._tokenizer)
        stop, text = self._reply(names, hidden.hide(results, self._controls))
        ended = not stop or turn[-1] in self._tokenizer.stop_ids  # A stop string ends a turn with no stop token.
        return np.concatenate([as_tokens([] if ended else [self._tokenizer.stop_texts[stop]]), hidden.encode(text)])

    def decode_results(self, reply: Tokens, names: Sequence[str]) -> list[str]:
        text = self._hf.decode(reply.tolist(), clean_up_tokenization_spaces=False)
        found = self._results_pattern(tuple(names)).search(text)
        results = list(found.groups()) if found else [text, *[""] * (len(names) - 1)]
        if self._quotes_results:
            with suppress(ValueError):
                return [json.loads(f'"{result}"') for result in results]
        return results

    def _pattern_for(self, names: tuple[str, ...]) -> re.Pattern[str]:
        """The text around the results goes through the tokenizer, which may not give back its spaces."""
        frame = self._reply(names, [f"{MARK}0x"] * len(names))[1]
        parts = [self._hf.decode(self._tokenizer.encode(part).tolist()) for part in MARKED.split(frame)[::2]]
        return re.compile(" ?(.*?) ?".join(re.escape(part.strip(" ")) for part in parts) + r" ?\Z", re.DOTALL)

    @cached_property
    def _quotes_results(self) -> bool:
        return f'{MARK}\\"' in self._reply(["trial"], [f'{MARK}"'])[1]

    @cached_property
    def _controls(self) -> re.Pattern[str]:
        return control_tokens(self._hf)

    def _reply(self, names: Sequence[str], results: Sequence[str]) -> tuple[str, str]:
        """Return the stop token with which the template ends a turn of calls, and its text from there on."""
        messages, extras = self.adapted(*_trial(names, results, self.takes_parallel_calls))
        if self._hf.chat_template:
            text = self._tokenizer.chat(messages, True, extras=replace(extras, template_kwargs=self._template_kwargs))
        else:
            text = "\n\n".join(message.content for message in messages)
        after_calls = text.rpartition(_TRIAL_ARGUMENTS["text"])[2]
        _, stop, reply = self.split_at_stop(after_calls)
        return (stop, reply) if stop else ("", after_calls.partition("</tool_call>")[2])

    @cached_property
    def takes_parallel_calls(self) -> bool:
        """Llama 3's template refuses several calls in a turn, but renders several results after one."""
        if self._syntax is not PLAIN:
            messages, extras = _trial(["trial"] * 2, ["1", "2"])
            try:
                self._tokenizer.chat(messages, True, extras=extras)
            except InputError:
                return False
        return True

    def split_at_stop(self, text: str) -> tuple[str, str, str]:
        """Partition a text at its first stop token."""
        stop = min((stop for stop in self._tokenizer.stop_texts if stop in text), key=text.index, default=None)
        return text.partition(stop) if stop else (text, "", "")

    def _template_syntax(self) -> Syntax | None:
        if not self._hf.chat_template:
            return None
        messages, extras = _trial(["trial"], [f"{MARK}result"])
        try:
            prompt = self._tokenizer.chat(messages[:1], True, extras=extras)
            if prompt == self._tokenizer.chat(messages[:1], True):
                return None
            whole = self._tokenizer.chat(messages, True, extras=extras)
        except InputError:
            return None
        prompt = re.sub(r"<think>\s*(</think>\s*)?$", "", prompt)
        start = next((place for place, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b), len(prompt))
        opening, argument, rest = whole[start:].partition(_TRIAL_ARGUMENTS["text"])
        closing, _, reply = self.split_at_stop(rest)
        turn, syntaxes = opening + argument + closing, [JSON, XML, BARE_JSON]
        if response_template := getattr(self._hf, "response_template", None):
            example = turn.replace("trial", "NAME").replace(argument, "VALUE").replace("text", "ARGUMENT")
            example = example.rpartition("</think>")[2].strip()
            opening_bytes = example[:6].encode()
            syntaxes.insert(0, Syntax("the tokenizer's response template", response_template, example, opening_bytes))
        for syntax in syntaxes if f"{MARK}result" in reply else ():
            if parse_turn(self._hf, syntax, turn, False, extras.tools)[1] == [ToolCall("trial", _TRIAL_ARGUMENTS)]:
                return syntax
        warn(
            "The chat template writes tool calls in a format that cannot be read, so tools get the plain format. "
            "To use the model's own, save its tokenizer with a response_template."
        )
        return None


def _trial(names: Sequence[str], results: Sequence[str], parallel: bool = True) -> tuple[list[Message], TurnExtras]:
    """Make up a conversation in which these tools have been called. Mistral's template wants ids of nine characters."""
    about = [{"name": name or "trial", "tool_call_id": f"call{place:05}"} for place, name in enumerate(names)]
    calls = [{"id": call["tool_call_id"], **ToolCall(call["name"], _TRIAL_ARGUMENTS).as_json()} for call in about]
    turns: dict[int, Any] = {1: {"tool_calls": calls if parallel else calls[:1]}, **dict(enumerate(about, 2))}
    messages = [Message("user", "?"), Message("assistant", ""), *(Message("tool", result) for result in results)]
    return messages, TurnExtras(turns, [_TRIAL_TOOL])


def _in_plain_text(messages: Sequence[Message], extras: TurnExtras) -> tuple[list[Message], TurnExtras]:
    """The tools go before the first question, since not every template takes a system message."""
    listed = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in extras.tools)
    opening = _PLAIN_TOOLS.format(tools=listed, example=PLAIN.example) if listed else ""
    plain: list[Message] = []
    turns = {}
    for place, message in enumerate(messages):
        role = message.role
        text = message.content
        fields = dict(extras.turns.get(place, {}))
        if role == "user":
            text = opening + text
            opening = ""
        elif role == "tool":
            role = "user"
            text = f"<tool_response>\n{text}\n</tool_response>"
            fields = {name: value for name, value in fields.items() if name not in ("name", "tool_call_id")}
            if place and messages[place - 1].role == "tool":
                text = f"{plain.pop().content}\n{text}"
        for call in fields.pop("tool_calls", ()):
            function = {key: call["function"][key] for key in ("name", "arguments")}
            written = json.dumps(function, ensure_ascii=False, default=str)
            text += "\n" * bool(text) + f"<tool_call>\n{written}\n</tool_call>"
        turns[len(plain)] = fields
        plain.append(Message(role, text))
    if opening:  # No turn is the user's.
        plain[0] = replace(plain[0], content=opening + plain[0].content)
    return plain, replace(extras, turns=turns, tools=())
