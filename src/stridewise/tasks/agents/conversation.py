"""Turn the calls of one episode into tokens. A call that extends an earlier one goes on from that one's sampled ids."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stridewise.core.arrays import Tokens, as_tokens, common_length
from stridewise.core.env import Observation
from stridewise.core.problems import Message
from stridewise.core.protocols import Tokenizer
from stridewise.tasks.agents.chat_requests import ApiError, ChatRequest
from stridewise.tasks.agents.chat_responses import ChatResponse, read_turn, split_reasoning
from stridewise.tasks.data.conversations import with_system_prompt
from stridewise.utils.errors import InputError

CONTEXT_EXCEEDED = "context_length_exceeded"


@dataclass(frozen=True, eq=False)
class Prompt:
    """A call, with all the tokens that the model sees before it answers."""

    request: ChatRequest
    context: Tokens
    digest: bytes
    """What stands for its tools and messages."""


class Conversation:
    def __init__(self, tokenizer: Tokenizer, system_prompt: str | None) -> None:
        self._tokenizer = tokenizer
        self._system_prompt = system_prompt
        self._sampled: dict[bytes, Tokens] = {}
        """Each answered call's context and turn, by the digest of its messages and its response."""
        self._row = as_tokens([])
        """The context and the turn of the latest answer."""
        self.responses: list[ChatResponse] = []
        self.rows = 0

    def prompt(self, request: ChatRequest) -> Prompt:
        """Raise ApiError if the model cannot be shown the call."""
        digests = _digests(request)
        limit = self._tokenizer.context
        context = self._extended(request, digests)
        if context is None or len(context) >= limit:  # A template may drop earlier reasoning, and so still fit.
            context = self._rendered(request)
        if len(context) >= limit:
            raise ApiError(
                f"This model's maximum context length is {limit} tokens. However, your messages resulted in "
                f"{len(context)} tokens, which leaves none for a response. Shorten the messages.",
                CONTEXT_EXCEEDED,
                "messages",
            )
        if not len(context):
            raise ApiError("The messages have no text.", param="messages")
        return Prompt(request, context, digests[-1])

    def observation(self, prompt: Prompt) -> Observation:
        """Return what the model has yet to see of a call. One that does not go on from the latest turn begins a row."""
        seen = len(self._row)
        if 0 < seen < len(prompt.context) and common_length(self._row, prompt.context) == seen:
            return Observation(prompt.context[seen:], limits=prompt.request.limits)
        self.rows += 1
        return Observation(prompt.context, new_row=bool(seen), limits=prompt.request.limits)

    def answer(self, prompt: Prompt, turn: Tokens) -> ChatResponse:
        response = read_turn(self._tokenizer, prompt.request, prompt.context, turn, len(self.responses))
        self.responses.append(response)
        self._row = np.concatenate([prompt.context, turn])
        said = Message("assistant", response.content)
        self._sampled[_digest(prompt.digest, said, [call.as_json() for call in response.calls])] = self._row
        return response

    def _extended(self, request: ChatRequest, digests: Sequence[bytes]) -> Tokens | None:
        """Go on from the last of the call's messages that the model itself wrote after the same messages."""
        place = next((place for place in reversed(range(len(digests))) if digests[place] in self._sampled), None)
        if place is None:
            return None
        sampled = self._sampled[digests[place]]
        turns = {index - place: fields for index, fields in request.extras.turns.items() if index >= place}
        extras = replace(request.extras, turns=turns)
        added = self._tokenizer.chat_format.after_turn(sampled, request.messages[place:], extras)
        return None if added is None else np.concatenate([sampled, added])

    def _rendered(self, request: ChatRequest) -> Tokens:
        messages, extras = with_system_prompt(request.messages, request.extras, self._system_prompt)
        try:
            return self._tokenizer.chat_format.prompt(messages, extras)
        except InputError as error:
            raise ApiError(f"The model cannot be shown these messages: {error}", param="messages") from None


def _digests(request: ChatRequest) -> list[bytes]:
    """Return, for each message, a digest of the conversation up to its end."""
    extras = request.extras
    digest = _hashed(b"", [extras.tools, extras.template_kwargs])
    digests = []
    for place, message in enumerate(request.messages):
        speaker = None if message.role == "assistant" else extras.turns.get(place, {}).get("name")
        digest = _digest(digest, message, extras.calls(place), speaker)
        digests.append(digest)
    return digests


def _digest(before: bytes, message: Message, calls: Sequence[Mapping[str, Any]], speaker: str | None = None) -> bytes:
    """Clients drop a response's reasoning, strip its text and rename its calls, so none of that counts."""
    text = split_reasoning(message.content)[1].strip() if message.role == "assistant" else message.content
    return _hashed(before, [message.role, speaker, text, [call["function"] for call in calls]])


def _hashed(before: bytes, value: Any) -> bytes:
    return hashlib.sha256(before + json.dumps(value, sort_keys=True).encode()).digest()
