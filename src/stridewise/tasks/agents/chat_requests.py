"""Read a request in the format of OpenAI's chat completions."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from stridewise.core.env import TurnLimits
from stridewise.core.problems import Message, TurnExtras
from stridewise.core.tool_format import Schema
from stridewise.tasks.data.conversations import REASONING
from stridewise.utils.errors import quoted

T = TypeVar("T")

MAX_STOP_STRINGS = 16
_ROLES = ("system", "developer", "user", "assistant", "tool")
_KINDS: dict[type, str] = {str: "a string", int: "an integer", bool: "true or false", list: "a list", dict: "an object"}
_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
_HARMLESS: Mapping[str, Sequence[Any]] = {
    "temperature": (),
    "seed": (),
    "reasoning_effort": (),
    "top_p": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "tool_choice": ("auto", "none"),
    "response_format": ({"type": "text"},),
}
"""The parameters that would change the distribution that is sampled, each with its values that would not."""
_UNSUPPORTED = {
    "functions": "Send them as `tools`.",
    "logprobs": "Leave it out. A run stores the log-probs of its rollouts.",
    "continue_final_message": "Leave it out. Each call begins a new turn.",
    "audio": "Leave it out. The model writes only text.",
}


class ApiError(Exception):
    """A refusal of one request, which the client gets in the shape of OpenAI's errors."""

    def __init__(self, message: str, code: str = "invalid_value", param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.code = code
        self.param = param
        self.status = status

    def as_json(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


@dataclass(frozen=True)
class ChatRequest:
    messages: Sequence[Message]
    extras: TurnExtras
    limits: TurnLimits
    max_tool_calls: int | None
    """The most calls that the response has. None is any number."""
    stream: bool
    include_usage: bool
    overridden: Sequence[str]
    """The parameters that were given and do not apply."""


def read_request(body: bytes) -> ChatRequest:
    fields = _json_object(body)
    _refuse_unsupported(fields)
    listed = _field(fields, "messages", list)
    if not listed:
        raise ApiError("`messages` needs at least one message.", "missing_required_parameter", "messages")
    messages, turns = _messages(listed)
    tools = _tools(_field(fields, "tools", list) or [])
    return ChatRequest(
        messages,
        TurnExtras(turns, tools, _field(fields, "chat_template_kwargs", dict) or {}),
        _limits(fields),
        _max_tool_calls(fields) if tools else 0,
        stream=bool(_field(fields, "stream", bool)),
        include_usage=bool((_field(fields, "stream_options", dict) or {}).get("include_usage")),
        overridden=[name for name, harmless in _HARMLESS.items() if fields.get(name) not in (None, *harmless)],
    )


def _json_object(body: bytes) -> dict[str, Any]:
    try:
        fields = _parsed(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The request's body is not valid JSON: {error}.", "invalid_json") from None
    if not isinstance(fields, dict):
        raise ApiError("The request's body must be a JSON object.", "invalid_json")
    return fields


def _parsed(text: bytes) -> Any:
    """Parse JSON. Half of a surrogate pair, as in an emoji that a tool's result has cut, becomes a question mark."""
    value = json.loads(text.decode())
    if _SURROGATE_ESCAPE.search(text):
        return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
    return value


def _field(fields: Mapping[str, Any], name: str, kind: type[T], within: str = "") -> T | None:
    value = fields.get(name)
    if value is not None and type(value) is not kind:
        raise ApiError(f"`{within}{name}` must be {_KINDS[kind]}.", "invalid_type", f"{within}{name}")
    return value


def _refuse_unsupported(fields: Mapping[str, Any]) -> None:
    for name, fix in _UNSUPPORTED.items():
        if fields.get(name):
            raise ApiError(f"`{name}` is not supported. {fix}", "unsupported_parameter", name)
    if _field(fields, "n", int) not in (None, 1):
        raise ApiError("`n` must be 1. Make a call for each response.", "unsupported_value", "n")
    if (_field(fields, "response_format", dict) or {}).get("type") == "json_schema":
        raise ApiError(
            "A JSON schema cannot be enforced on a model in training, and the model would never see it. "
            "Describe the format in a message, and give a low reward to a response that breaks it.",
            "unsupported_value",
            "response_format",
        )


def _limits(fields: Mapping[str, Any]) -> TurnLimits:
    name = "max_tokens" if fields.get("max_completion_tokens") is None else "max_completion_tokens"
    max_tokens = _field(fields, name, int)
    if max_tokens is not None and max_tokens < 1:
        raise ApiError(f"`{name}` must be at least 1.", param=name)
    stop = [fields["stop"]] if isinstance(fields.get("stop"), str) else _field(fields, "stop", list) or []
    if len(stop) > MAX_STOP_STRINGS or not all(isinstance(text, str) for text in stop):
        raise ApiError(f"`stop` must be a string, or a list of at most {MAX_STOP_STRINGS} strings.", param="stop")
    return TurnLimits(max_tokens, tuple(filter(None, stop)))


def _max_tool_calls(fields: Mapping[str, Any]) -> int | None:
    if fields.get("tool_choice") == "none":
        return 0
    return 1 if _field(fields, "parallel_tool_calls", bool) is False else None


def _tools(tools: Sequence[Any]) -> Sequence[Schema]:
    for place, tool in enumerate(tools):
        _function_of(tool, f"tools[{place}]")
    return tools


def _function_of(holder: Any, where: str) -> Mapping[str, Any]:
    """Return the function that a tool describes, or that a call calls."""
    function = holder.get("function") if isinstance(holder, dict) else None
    if not (isinstance(function, dict) and function.get("name") and isinstance(function["name"], str)):
        raise ApiError(f'`{where}` must be like {{"type": "function", "function": {{"name": ...}}}}.', param=where)
    return function


def _messages(listed: Sequence[Any]) -> tuple[list[Message], dict[int, dict[str, Any]]]:
    """Return the messages, and what a chat template may read besides their roles and texts."""
    messages = []
    turns = {}
    tool_names: dict[str | None, str] = {}
    for place, message in enumerate(listed):
        where = f"messages[{place}]"
        if not isinstance(message, dict) or message.get("role") not in _ROLES:
            raise ApiError(f"`{where}` must be an object whose role is one of {', '.join(_ROLES)}.", param=where)
        messages.append(Message(message["role"], _text(message.get("content"), f"{where}.content")))

        fields = _further_fields(message, f"{where}.")
        tool_names |= {call["id"]: call["function"]["name"] for call in fields.get("tool_calls", ())}
        if name := tool_names.get(fields.get("tool_call_id")):
            fields["name"] = name  # Some templates write a tool's name beside its result.
        if fields:
            turns[place] = fields
    return messages, turns


def _further_fields(message: Mapping[str, Any], within: str) -> dict[str, Any]:
    fields: dict[str, Any] = {
        name: value for name in ("name", "tool_call_id") if (value := _field(message, name, str, within))
    }
    for name in REASONING:
        if isinstance(thought := message.get(name), str) and thought:
            fields |= dict.fromkeys(REASONING, thought)  # Templates differ in its name.
    if calls := _field(message, "tool_calls", list, within):
        fields["tool_calls"] = [_call(call, f"{within}tool_calls[{place}]") for place, call in enumerate(calls)]
    return fields


def _call(call: Any, where: str) -> dict[str, Any]:
    """OpenAI's arguments are JSON text, and a chat template takes an object."""
    function = _function_of(call, where)
    arguments = function.get("arguments") or {}
    try:
        arguments = _parsed(arguments.encode()) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise ApiError(f"The arguments of `{where}` must be a JSON object.", param=where)
    identifier = _field(call, "id", str, f"{where}.") or ""
    return {"id": identifier, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _text(content: Any, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise ApiError(f"`{where}` must be a string, or a list of parts.", "invalid_type", where)
    for part in content:
        if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
            kind = quoted(str(part.get("type") if isinstance(part, dict) else type(part).__name__))
            raise ApiError(f"`{where}` has a part of the type {kind}. Send only text.", "unsupported_value", where)
    return "\n".join(part["text"] for part in content)
