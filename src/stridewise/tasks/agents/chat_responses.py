"""Read a sampled turn as the assistant's message, and write it in the format of OpenAI's chat completions.

A response follows from the tokens and the turn's number alone, so a replay gives the agent the same one.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from stridewise.core.arrays import Tokens
from stridewise.core.protocols import Tokenizer
from stridewise.core.tool_format import ToolCall
from stridewise.tasks.agents.chat_requests import ChatRequest
from stridewise.tasks.agents.loading import MODEL
from stridewise.tasks.envs.question import opens_reasoning


@dataclass(frozen=True)
class ChatResponse:
    number: int
    """The turn's place in its episode."""
    content: str
    reasoning: str
    calls: Sequence[ToolCall]
    cut_off: bool
    prompt_tokens: int
    completion_tokens: int

    def message(self) -> dict[str, Any]:
        """Return the assistant's message. As with OpenAI, its content is null only beside calls."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content or (None if self.calls else "")}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = [self._call(place, call) for place, call in enumerate(self.calls)]
        return message

    def completion(self) -> dict[str, Any]:
        choice = {"index": 0, "message": self.message(), "logprobs": None, "finish_reason": self._finish_reason}
        return {**self._envelope("chat.completion"), "choices": [choice], "usage": self._usage}

    def chunks(self, include_usage: bool) -> Iterator[dict[str, Any]]:
        """Yield the response as a stream, whose first chunk has the whole message."""
        envelope = self._envelope("chat.completion.chunk")
        delta = self.message()
        for place, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = place
        yield {**envelope, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        yield {**envelope, "choices": [{"index": 0, "delta": {}, "finish_reason": self._finish_reason}]}
        if include_usage:
            yield {**envelope, "choices": [], "usage": self._usage}

    def _call(self, place: int, call: ToolCall) -> dict[str, Any]:
        """Mistral's template wants ids of nine letters and digits."""
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        return {"id": f"t{self.number:04}c{place:03}", "type": "function", "function": function}

    def _envelope(self, kind: str) -> dict[str, Any]:
        return {"id": f"chatcmpl-{self.number}", "object": kind, "created": 0, "model": MODEL}

    @property
    def _finish_reason(self) -> str:
        if self.cut_off:
            return "length"
        return "tool_calls" if self.calls else "stop"

    @property
    def _usage(self) -> dict[str, int]:
        counts = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.completion_tokens}
        return {**counts, "total_tokens": sum(counts.values())}


def read_turn(tokenizer: Tokenizer, request: ChatRequest, context: Tokens, turn: Tokens, number: int) -> ChatResponse:
    """A turn that was cut off, or that has a malformed call, makes no calls. The agent gets all its text as content."""
    text = tokenizer.decode(turn)
    is_stopped = any(stop in text for stop in (*request.limits.stop, *tokenizer.stop_strings))
    cut_off = not (is_stopped or turn[-1] in tokenizer.stop_ids)
    thinking = opens_reasoning(tokenizer, context)
    reasoning, content = split_reasoning(_before_stop(text, request.limits.stop), thinking)

    calls: list[ToolCall] = []
    if request.max_tool_calls != 0 and not cut_off and tokenizer.tool_format.may_have_calls(text):
        tool_format = tokenizer.tool_format.with_kwargs(request.extras.template_kwargs)
        outside_calls, parsed = tool_format.parse(turn, thinking, request.extras.tools)
        if parsed and all(map(_is_well_formed, parsed)):
            content = _before_stop(outside_calls, request.limits.stop)
            calls = parsed[: request.max_tool_calls]
    return ChatResponse(number, content, reasoning, calls, cut_off, len(context), len(turn))


def split_reasoning(text: str, thinking: bool = False) -> tuple[str, str]:
    """Return a turn's reasoning and the text after it. `thinking` says that the prompt has left `<think>` open."""
    if not (thinking or text.lstrip().startswith("<think>")):
        return "", text
    reasoning, _, rest = text.lstrip().removeprefix("<think>").partition("</think>")
    return reasoning.strip(), rest.lstrip()


def _before_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


def _is_well_formed(call: ToolCall) -> bool:
    """A client could not send back a call that holds half of a surrogate pair."""
    try:
        json.dumps(call.as_json(), ensure_ascii=False).encode()
    except (ValueError, TypeError):
        return False
    return bool(call.name)
