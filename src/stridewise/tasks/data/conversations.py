"""Reads questions given as text or as a conversation, in TRL's, verl's or ShareGPT's layout.

`function_call` and `tool_call` turns become the assistant's calls, and `observation`, `tool_response`, `function` and
`ipython` turns their results. A turn's other fields go to the chat template.
"""

import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from stridewise.core.problems import Message, Problem, TurnExtras
from stridewise.core.tool_format import Schema, tool_name
from stridewise.tasks.data.fields import Unusable, nested, optional
from stridewise.tasks.data.loss_marks import LOSS_MARKS
from stridewise.tasks.data.readers.cells import cell_text, find_column, plain_name
from stridewise.tasks.data.readers.padding import PaddedRecord, unpadded
from stridewise.utils.errors import InputError, quoted
from stridewise.utils.images import MARK

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_CALL_ROLES = ("function_call", "tool_call", "tool_calls")
_RESULT_ROLES = ("function", "ipython", "observation", "tool_response", "function_response", "tool_result")
REASONING = ("reasoning_content", "reasoning", "thinking")
_ROLE_KEYS = ("role", "from")
_TEXT_KEYS = ("content", "value", "ground_truth")
_CALL_KEYS = ("tool_calls", "function_call")
_NOT_FOR_TEMPLATES = {*_ROLE_KEYS, *_TEXT_KEYS, *_CALL_KEYS, *REASONING, *LOSS_MARKS}


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)


def read_messages(value: Any) -> tuple[Message, ...]:
    """Return all the turns of a question, with its reply if it has one. An empty question has no turns."""
    if isinstance(value, str) and value[:2] == "[{" and "role" in value and is_conversation(turns := nested(value)):
        value = turns
    if isinstance(value, str):
        return (Message("user", _tidy(value)),) if value.strip() else ()
    if isinstance(value, Mapping):
        value = [value]
    if isinstance(value, list):
        return tuple(_message(turn) for turn in value)
    return read_messages(cell_text(value))


def image_parts(value: Any) -> list[Mapping[str, Any]]:
    """Return the parts of a conversation that are images, each with its source if it gives one."""
    turns = nested(value)
    if not is_conversation(turns):
        return []
    contents = [optional(turn, "content", "value") for turn in turns if isinstance(turn, Mapping)]
    parts = [part for content in contents if isinstance(content, list) for part in content]
    return [{"image": None, **part} for part in parts if _is_image(part)]


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def without_reply(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    return messages[:-1] if messages and messages[-1].role == "assistant" else messages


def question_of(messages: tuple[Message, ...]) -> str:
    return asked[-1].content if (asked := without_reply(messages)) else ""


def final_reply(turns: Sequence[Any]) -> str:
    last = _message(turns[-1])
    return last.content if last.role == "assistant" else ""


def turn_extras(turn: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a chat template may read besides a turn's role and text."""
    others = {
        name: value
        for name, value in turn.items()
        if value not in (None, "", [], {}) and plain_name(str(name)) not in _NOT_FOR_TEMPLATES
    }
    return others | _standard_fields(turn)


def _standard_fields(turn: Mapping[str, Any]) -> dict[str, Any]:
    """Return a turn's names, reasoning and calls. Templates differ in reasoning's name, so it gets all of them."""
    extras = {name: turn[name] for name in ("name", "tool_call_id") if turn.get(name)}
    if thought := next(filter(None, (cell_text(turn.get(name)) for name in REASONING)), None):
        extras |= dict.fromkeys(REASONING, thought)
    for call in json_objects(turn.get("tool_calls") or turn.get("function_call")):
        function = call.get("function") or call
        if not _is_named(call):
            raise Unusable('a tool call has no name. Write it as {"function": {"name": "...", "arguments": {...}}}.')
        arguments = function.get("arguments") or function.get("parameters") or {}
        function = {**function, "arguments": nested(arguments)}  # OpenAI's are JSON text.
        extras.setdefault("tool_calls", []).append({"type": "function", **call, "function": function})
    return extras


def json_objects(value: Any) -> list[Any]:
    """Read a record's tools, or a turn's calls."""
    tools = [nested(tool) for tool in value] if isinstance(value := nested(value) or [], list) else [value]
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise Unusable(
            "its tools or tool calls are no list of JSON objects. Write them as the chat template takes them."
        )
    return tools


def prompt_extras(problem: Problem, tools_column: str | None) -> TurnExtras:
    """Return a problem's own tools and template arguments, and the further fields of its turns."""
    try:
        tools = schemas_in(unpadded(problem.columns, tools_column)) if tools_column else ()
        return record_extras(problem.messages, problem.columns, tools)
    except Unusable as fault:
        raise InputError(f"{problem.id}: {fault}") from None


def record_extras(messages: Sequence[Message], columns: Mapping[str, Any], tools: Sequence[Schema]) -> TurnExtras:
    turns = {place: message.turn for place, message in enumerate(messages) if message.turn}
    if isinstance(columns, PaddedRecord):
        turns = unpadded(PaddedRecord(turns=turns), "turns")
    fields = {place: extras for place, turn in turns.items() if (extras := turn_extras(turn))}
    return TurnExtras(fields, tools, _template_kwargs(columns))


def hashed_extras(problem: Problem, tools_column: str | None) -> list[Any]:
    """Return what counts in the data's hash besides a problem's texts, or nothing.

    Stored runs hold such hashes, so the form is fixed: Arrow's padding stays, and turns count only if one has a call.
    """
    extras = prompt_extras(problem, tools_column)
    tools = schemas_in(optional(problem.columns, tools_column)) if extras.tools and tools_column else ()
    asked = without_reply(problem.messages)
    turns = {}
    if any(map(extras.calls, range(len(asked)))):
        turns = {place: _standard_fields(message.turn or {}) for place, message in enumerate(asked)}
    if extras.template_kwargs:
        return [tools, turns, sorted(extras.template_kwargs.items())]
    return [tools, turns] if tools or turns else []


def _template_kwargs(columns: Mapping[str, Any]) -> Mapping[str, Any]:
    kwargs = nested(unpadded(columns, "chat_template_kwargs"))
    if isinstance(kwargs, Mapping):
        return {key: value for key, value in kwargs.items() if value is not None}
    if cell_text(kwargs):
        raise Unusable('its chat_template_kwargs is no JSON object. Write it as {"enable_thinking": false}.')
    return {}


def with_system_prompt(
    messages: Sequence[Message], extras: TurnExtras, system_prompt: str | None
) -> tuple[Sequence[Message], TurnExtras]:
    """Put the system prompt before a conversation that has none of its own."""
    if system_prompt is None or messages[0].role == "system":
        return messages, extras
    turns = {place + 1: turn for place, turn in extras.turns.items()}
    return (Message("system", system_prompt), *messages), replace(extras, turns=turns)


def with_tool_roles(messages: Sequence[Message], extras: TurnExtras) -> tuple[Sequence[Message], TurnExtras]:
    """Write calls and results as chat templates take them. Some layouts give each call a turn with its own role."""
    if not any(message.role in _CALL_ROLES or message.role in _RESULT_ROLES for message in messages):
        return messages, extras
    usual: list[Message] = []
    turns: dict[int, dict[str, Any]] = {}
    for place, message in enumerate(messages):
        fields = dict(extras.turns.get(place, {}))
        if message.role in _RESULT_ROLES:
            message = replace(message, role="tool")
        elif message.role in _CALL_ROLES:
            calls = [*extras.calls(place), *_standard_fields({"tool_calls": message.content}).get("tool_calls", ())]
            if place and messages[place - 1].role in _CALL_ROLES:
                turns[len(usual) - 1]["tool_calls"] += calls
                continue
            message = replace(message, role="assistant", content="")
            fields["tool_calls"] = calls
        turns[len(usual)] = fields
        usual.append(message)
    return usual, replace(extras, turns=turns)


def schemas_in(value: Any) -> tuple[Schema, ...]:
    """Return the tools that a cell describes. A cell that holds anything else is ordinary data."""
    with suppress(Unusable):
        if all(map(_is_named, tools := json_objects(value))):
            return tuple(tools)
    return ()


def with_tools(extras: TurnExtras, schemas: Sequence[Schema]) -> TurnExtras:
    """Add the tools that the record does not describe itself."""
    described = {tool_name(tool) for tool in extras.tools if _is_named(tool)}
    added = [schema for schema in schemas if tool_name(schema) not in described]
    return replace(extras, tools=(*extras.tools, *added))


def _is_named(tool: Mapping[str, Any]) -> bool:
    function = tool.get("function") or tool
    return isinstance(function, Mapping) and isinstance(function.get("name"), str)


def _message(turn: Any) -> Message:
    role = find_column(turn, *_ROLE_KEYS) if isinstance(turn, Mapping) else None
    content = find_column(turn, *_TEXT_KEYS, *_CALL_KEYS) if role else None
    if role is None or content is None:
        raise Unusable(f'{quoted(cell_text(turn))} is no message. Write it as {{"role": "user", "content": "..."}}.')
    said = "" if content in _CALL_KEYS else turn[content]
    if isinstance(said, list):
        texts = [MARK if _is_image(part) else isinstance(part, Mapping) and part.get("text") for part in said]
        if not all(isinstance(text, str) for text in texts):
            raise Unusable("a message has a part that is neither text nor an image, such as a video. Take it out.")
        said = "".join(map(str, texts))
    name = cell_text(turn[role]).lower()
    text = _tidy(said if isinstance(said, str) else cell_text(said))
    return Message(_ROLES.get(name, name), text, turn if len(turn) > 2 or content in _CALL_KEYS else None)


def _tidy(text: str) -> str:
    """Compose accents, replace no-break spaces with plain ones, and strip spaces from the ends."""
    if text.isascii():
        return text.strip(" ")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise Unusable("its text has half of a \\u surrogate pair, such as a cut emoji. Delete it.") from None
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").strip(" ")
