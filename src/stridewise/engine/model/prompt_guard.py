"""Make sure that what a conversation says is in the text that its chat template renders."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from stridewise.core.problems import Message, TurnExtras
from stridewise.core.tool_format import ToolCall, tool_name
from stridewise.utils.console import Warnings
from stridewise.utils.errors import InputError, quoted

Conversation = tuple[Sequence[Message], TurnExtras]

_MARK = "stridewise7c1e"
_MAX_SHAPES = 4096
_END_OF_REASONING = re.compile(r"</think>|<channel\|>|\[/THINK\]")
_CONTROL = re.compile(r"<[^\s<>]+>|\[/?[A-Z_]+\]|(?<!\S)/[a-z_]+(?!\S)")
"""Templates may act on markers and on switches such as `/no_think`, and then take them out."""
_CHECKED_FIELDS = {"tool_calls", "tool_call_id", "reasoning_content", "reasoning", "thinking"}
_FIX = "Take it out, or give a --chat-template that renders it."


class PromptGuard:
    """Checks a prompt twice: its own text, and once for each shape a copy whose every text is a different mark.

    The copy finds a skipped turn even if its words stand elsewhere in the prompt.
    """

    def __init__(self, render: Callable[[Sequence[Message], TurnExtras], str]) -> None:
        self._render = render
        self._faults: dict[Any, str | None] = {}
        self._tried_fields: set[tuple[str, str]] = set()
        self._warnings = Warnings()

    def with_known_roles(self, messages: Sequence[Message], extras: TurnExtras) -> Conversation:
        """Return the conversation as it is, or the nearest one in which the template renders every instruction."""
        if not any(m.role == "developer" or (place and m.role == "system") for place, m in enumerate(messages)):
            return messages, extras
        as_system = [replace(m, role="system") if m.role == "developer" else m for m in messages]
        candidates = (messages, extras), (as_system, extras), _with_one_system_turn(as_system, extras)
        return next((each for each in candidates if not self._fault_of_shape(*each)), (messages, extras))

    def require_whole(self, messages: Sequence[Message], extras: TurnExtras, rendered: str) -> None:
        if fault := _first_missing(messages, extras, rendered):
            raise InputError(fault)
        if (len(messages) > 1 or extras.turns) and (fault := self._fault_of_shape(messages, extras)):
            raise InputError(fault)

    def name_unread_fields(self, messages: Sequence[Message], extras: TurnExtras) -> None:
        """Warn of a turn's field, such as a speaker's name, without which the prompt would be the same."""
        for place, fields in extras.turns.items():
            role = messages[place].role
            for name in sorted(fields.keys() - _CHECKED_FIELDS, key=str):
                if (role, name) in self._tried_fields or (role, name) == ("tool", "name"):
                    continue
                self._tried_fields.add((role, name))
                if not self._changes_text(messages, extras, place, name):
                    self._warnings.once(
                        name,
                        f"The chat template does not read the field {quoted(str(name))} of a turn with the role "
                        f"'{role}'. If the model needs it, write it into the turn's text.",
                    )

    def _changes_text(self, messages: Sequence[Message], extras: TurnExtras, place: int, name: str) -> bool:
        others = {key: value for key, value in extras.turns[place].items() if key != name}
        without = replace(extras, turns={**extras.turns, place: others})
        try:
            return self._render(messages, extras) != self._render(messages, without)
        except InputError:
            return True

    def _fault_of_shape(self, messages: Sequence[Message], extras: TurnExtras) -> str | None:
        turns = tuple((m.role, bool(m.content), len(extras.calls(place))) for place, m in enumerate(messages))
        shape = turns, bool(extras.tools), repr(extras.template_kwargs)
        if shape not in self._faults:
            if len(self._faults) >= _MAX_SHAPES:
                self._faults.clear()
            marked = _marked(messages, extras)
            try:
                self._faults[shape] = _first_missing(*marked, self._render(*marked))
            except InputError as error:
                self._faults[shape] = str(error)
        return self._faults[shape]


def without_prefill(messages: Sequence[Message]) -> Sequence[Message]:
    return messages[:-1] if messages[-1].role == "assistant" else messages


def shows(rendered: str, text: str) -> bool:
    """Say whether the text's words are there in order. A template may respace a text, or quote it as JSON."""
    if text.strip() in rendered:
        return True
    plain = _CONTROL.sub(" ", text)
    return _has_words(rendered, plain) or _has_words(rendered, json.dumps(plain))


def require_reply(reply: Message, fields: Mapping[str, Any], rendered: str) -> None:
    """Refuse a reply that `sft` would teach only in part."""
    if not shows(rendered, reply.content):
        raise InputError(f"the chat template leaves out the text of its reply, {quoted(reply.content)}. {_FIX}")
    for call in fields.get("tool_calls", ()):
        if not _shows_call(rendered, call):
            raise InputError(f"the chat template leaves out its reply's call of {tool_name(call)}. {_FIX}")


def _first_missing(messages: Sequence[Message], extras: TurnExtras, rendered: str) -> str | None:
    for place, message in enumerate(messages):
        text = _END_OF_REASONING.split(message.content)[-1] if message.role == "assistant" else message.content
        if not shows(rendered, text):
            return f"the chat template leaves out the text of a turn with the role {quoted(message.role)}. {_FIX}"
        if not all(_shows_call(rendered, call) for call in extras.calls(place)):
            return f"the chat template leaves out a tool call in a turn with the role {quoted(message.role)}. {_FIX}"
    for tool in extras.tools:
        name = (tool.get("function") or tool).get("name")
        if isinstance(name, str) and not shows(rendered, name):
            return f"the chat template leaves out the tool {quoted(name)}. {_FIX}"
    return None


def _has_words(rendered: str, text: str) -> bool:
    place = 0
    for word in re.findall(r"\w+", text) or text.split():
        if (place := rendered.find(word, place)) < 0:
            return False
        place += len(word)
    return True


def _shows_call(rendered: str, call: Mapping[str, Any]) -> bool:
    return all(shows(rendered, text) for text in (tool_name(call), *_strings(call["function"]["arguments"])))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(part)


def _marked(messages: Sequence[Message], extras: TurnExtras) -> Conversation:
    """Return a conversation of the same shape in which no two texts or calls are alike."""
    marked = [Message(m.role, f"{_MARK}{place}x" if m.content else "") for place, m in enumerate(messages)]
    turns = {place: dict(fields) for place, fields in extras.turns.items()}
    for place in filter(extras.calls, turns):
        turns[place]["tool_calls"] = [
            {**call, **ToolCall(tool_name(call), {"text": f"{_MARK}{place}call{number}x"}).as_json()}
            for number, call in enumerate(extras.calls(place))
        ]
    return marked, replace(extras, turns=turns)


def _with_one_system_turn(messages: Sequence[Message], extras: TurnExtras) -> Conversation:
    """Join the system turns with which a conversation begins, since many templates take only one."""
    count = next((place for place, message in enumerate(messages) if message.role != "system"), len(messages))
    if count < 2:
        return messages, extras
    joined = Message("system", "\n\n".join(message.content for message in messages[:count]))
    turns = {place - count + 1: fields for place, fields in extras.turns.items() if place >= count}
    turns[0] = {name: value for place in range(count) for name, value in extras.turns.get(place, {}).items()}
    return [joined, *messages[count:]], replace(extras, turns=turns)
