"""Adapt a Hugging Face tokenizer to the Tokenizer protocol."""

import datetime
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from stridewise.core.arrays import Tokens, as_tokens
from stridewise.core.problems import Message, TurnExtras
from stridewise.core.token_text import StopStrings
from stridewise.engine.model.chat_format import HfChatFormat
from stridewise.engine.model.chat_template import ChatTemplate
from stridewise.engine.model.image_processor import FAMILIES, ImageProcessor
from stridewise.engine.model.prompt_guard import PromptGuard, require_reply, without_prefill
from stridewise.engine.model.replies import OPEN_THINK, after_think, cut_at_reply, reasoning_of, with_reasoning
from stridewise.engine.model.token_bytes import token_bytes
from stridewise.engine.model.tool_format import HfToolFormat
from stridewise.engine.model.vision import has_tower
from stridewise.utils.console import Warnings
from stridewise.utils.errors import InputError, quoted
from stridewise.utils.images import MARK

UNLIMITED = 2**31
_MARKER = re.compile(r"<[^\s<>]+>|\[/?[A-Za-z_]+\]")
_DUMMY = "stridewise"


class HfTokenizer:
    def __init__(
        self,
        tokenizer: Any,
        config: Any,
        generation_config: Any,
        template_kwargs: Mapping[str, Any],
        image_processor: ImageProcessor | None = None,
        stop_strings: Sequence[str] = (),
        today: datetime.date | None = None,
    ) -> None:
        self.hf = tokenizer
        self.template = ChatTemplate(tokenizer, template_kwargs, today)
        self._image_processor = image_processor
        self._model_type: str = config.model_type
        self._has_tower = has_tower(config)
        config = config.get_text_config()
        self.context: int = getattr(config, "max_position_embeddings", None) or UNLIMITED
        self._size: int = config.vocab_size
        self._lacks_tokens = max([len(tokenizer) - 1, *tokenizer.added_tokens_decoder]) >= self._size
        self._guard = PromptGuard(self._prompt_text)
        stops = [*self._end_of_turn()]
        for source in (tokenizer, config, generation_config):
            ids = getattr(source, "eos_token_id", None)
            stops += [] if ids is None else [ids] if isinstance(ids, int) else ids
        self.stop_ids = frozenset(stops)
        self._ending = stops[:1]
        self.stop_strings = tuple(stop_strings)
        self._warnings = Warnings()

    @cached_property
    def until(self) -> Callable[[Tokens], bool] | None:
        return StopStrings(self.stop_strings, self.token_bytes) if self.stop_strings else None

    @cached_property
    def token_bytes(self) -> list[bytes]:
        return token_bytes(self.hf, self._size)

    @cached_property
    def tool_format(self) -> HfToolFormat:
        return HfToolFormat(self)

    @cached_property
    def chat_format(self) -> HfChatFormat:
        return HfChatFormat(self, self.tool_format, self._guard)

    @cached_property
    def stop_texts(self) -> dict[str, int]:
        return {text: token for token in sorted(self.stop_ids) if (text := self.hf.decode([token]))}

    def render(
        self, messages: Sequence[Message], images: Sequence[bytes] = (), extras: TurnExtras | None = None
    ) -> Tokens:
        """Apply the chat template. A last turn of the assistant is a prefill, which the response goes on from."""
        messages, extras = self._for_template(messages, extras or TurnExtras())
        return self._encode_prompt(messages, images, extras)

    def check_prompt(self, messages: Sequence[Message], images: Sequence[bytes], extras: TurnExtras) -> None:
        messages, extras = self._for_template(messages, extras)
        if messages[-1].role == "assistant" and reasoning_of(extras, len(messages) - 1):
            raise InputError("its prefill has a field of reasoning. Write that into its text, between <think> tags.")
        text = self._prompt_text(messages, extras, images)
        self._guard.require_whole(messages, extras, text)
        self._guard.name_unread_fields(messages, extras)
        self._require_embedded(text)

    def render_reply(
        self, messages: Sequence[Message], images: Sequence[bytes], extras: TurnExtras
    ) -> tuple[Tokens, str]:
        messages, extras = self._with_tool_format(messages, extras)
        *asked, reply = messages
        reply_fields = extras.turns.get(len(asked), {})
        earlier = {place: fields for place, fields in extras.turns.items() if place < len(asked)}
        prompt, prompt_extras = self._guard.with_known_roles(asked, replace(extras, turns=earlier))
        whole = [*prompt, reply]
        extras = replace(extras, turns={**prompt_extras.turns, len(prompt): reply_fields})

        templated = bool(images) or self._takes_template(prompt)
        if templated:
            text, body = cut_at_reply(self, whole, images, extras)
        else:
            text = self._prompt_text(prompt, prompt_extras)
            body = with_reasoning(reply.content, reasoning_of(extras, len(prompt)))

        self._guard.require_whole(prompt, prompt_extras, text)
        self._guard.name_unread_fields([*whole, Message("user", "?")], extras)
        require_reply(reply, reply_fields, body)
        self._require_embedded(text)
        ids = self.encode(text) if templated else self._encode_prompt(prompt, images, prompt_extras)
        return ids, after_think(body) if OPEN_THINK.search(text) else body

    def encode(self, text: str) -> Tokens:
        return self._embedded(self.hf.encode(text, add_special_tokens=False, verbose=False))

    def spelt(self, text: str) -> Tokens:
        """Encode text byte by byte, so that it holds no added token."""
        return as_tokens([self._byte_ids[byte] for byte in text.encode() if byte in self._byte_ids])

    def complete(self, text: str) -> tuple[Tokens, Tokens]:
        encoded = self.hf(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids, spans = encoded["input_ids"], encoded["offset_mapping"]
        ending = [] if ids and ids[-1] in self.stop_ids else self._ending
        self._refuse_lacking(ids + ending)
        spans += [(len(text), len(text))] * len(ending)
        return as_tokens(ids + ending), np.array(spans, np.int64).reshape(-1, 2)

    def decode(self, tokens: Tokens) -> str:
        ids = tokens.tolist()
        if ids and ids[-1] in self.stop_ids:
            ids.pop()
        return self.hf.decode(ids, clean_up_tokenization_spaces=False)

    def _with_tool_format(
        self, messages: Sequence[Message], extras: TurnExtras
    ) -> tuple[Sequence[Message], TurnExtras]:
        uses_tools = extras.tools or any(map(extras.calls, extras.turns)) or any(m.role == "tool" for m in messages)
        return self.tool_format.adapted(messages, extras) if uses_tools else (messages, extras)

    def _for_template(self, messages: Sequence[Message], extras: TurnExtras) -> tuple[Sequence[Message], TurnExtras]:
        return self._guard.with_known_roles(*self._with_tool_format(messages, extras))

    def _prompt_text(self, messages: Sequence[Message], extras: TurnExtras, images: Sequence[bytes] = ()) -> str:
        asked = without_prefill(messages)
        templated = bool(images) or self._takes_template(asked)
        if templated:
            text = self.chat(asked, True, images, extras)
        elif extras.template_kwargs:
            raise InputError(
                "it has chat_template_kwargs, but no chat template applies to its prompt. "
                "Leave them out, or give a --chat-template and a prompt that is not rendered yet."
            )
        else:
            text = "\n\n".join(turn.content for turn in asked)
        if len(asked) < len(messages) and (prefill := messages[-1].content):
            text = OPEN_THINK.sub("", text) if "<think>" in prefill else text
            text += prefill if templated or self.hf.chat_template else f"\n\n{prefill}"
        return text

    def _encode_prompt(self, messages: Sequence[Message], images: Sequence[bytes], extras: TurnExtras) -> Tokens:
        text = self._prompt_text(messages, extras, images)
        if images or self._takes_template(without_prefill(messages)):
            return self.encode(text)  # A template writes its own BOS.
        ids = self.hf.encode(text, verbose=False)
        if ids and ids[-1] == self.hf.eos_token_id and not text.endswith(self.hf.eos_token):
            ids = ids[:-1]
        if len(ids) > 1 and ids[0] == ids[1] == self.hf.bos_token_id:
            ids = ids[1:]
        return self._embedded(ids)

    def _embedded(self, ids: list[int]) -> Tokens:
        """Spell out the tokens that the model lacks. Data with one is refused, but a tool may write any text."""
        if not self._lacks_tokens:
            return as_tokens(ids)
        parts = [[token] if token < self._size else self.spelt(self.hf.decode([token])).tolist() for token in ids]
        return as_tokens([token for part in parts for token in part])

    def _require_embedded(self, text: str) -> None:
        if self._lacks_tokens:
            self._refuse_lacking(self.hf.encode(text, add_special_tokens=False, verbose=False))

    def _refuse_lacking(self, ids: Sequence[int]) -> None:
        if (lacking := max(ids, default=0)) >= self._size:
            raise InputError(
                f"the text has the token {quoted(self.hf.decode([lacking]))}, whose id {lacking:,} is beyond the "
                f"{self._size:,} rows of the model's embedding. Call resize_token_embeddings(len(tokenizer)) on the "
                "model and save it, or take the token out of the tokenizer."
            )

    @cached_property
    def _byte_ids(self) -> dict[int, int]:
        return {piece[0]: token for token, piece in enumerate(self.token_bytes) if len(piece) == 1}

    def _takes_template(self, messages: Sequence[Message]) -> bool:
        """Return whether there is a template, and the prompt has not been through it already."""
        if not self.hf.chat_template:
            return False
        markers, cue = self._frame
        text = OPEN_THINK.sub("", messages[-1].content).strip()
        if not (text.startswith(markers) or (len(cue) > 4 and text.endswith(cue))):
            return True
        if len(messages) > 1:
            raise InputError(
                "A prompt already holds the chat template's markers, so no system prompt or earlier turn can go "
                "before it. Leave those out, or take the markers out of the data."
            )
        self._warnings.once("rendered", "Prompts that already hold the chat template's markers are used as they are.")
        return False

    @cached_property
    def _frame(self) -> tuple[tuple[str, ...], str]:
        """Hold the markers that the template puts before a question, and the text that it puts after one."""
        before, found, after = self.chat([Message("user", _DUMMY)], True).rpartition(_DUMMY)
        markers = set(_MARKER.findall(before)) - {"<think>", "</think>", "<answer>", "</answer>"}
        return tuple(markers), OPEN_THINK.sub("", after).strip() if found else ""

    def chat(
        self,
        messages: Sequence[Message],
        prompting: bool,
        images: Sequence[bytes] = (),
        extras: TurnExtras | None = None,
    ) -> str:
        """Return the template's text. With `prompting`, it ends where the assistant's next turn begins."""
        extras = extras or TurnExtras()
        turns = [{**extras.turns.get(n, {}), "role": m.role, "content": m.content} for n, m in enumerate(messages)]
        if images:
            return self._with_images(turns, prompting, images, extras)
        if self._takes_parts:
            turns = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
        return self.template.apply(turns, prompting, extras.tools, extras.template_kwargs)

    @cached_property
    def _takes_parts(self) -> bool:
        """A vision model's template may take only lists of parts, and render nothing of a string."""
        asked = [{"role": "user", "content": _DUMMY}]
        return bool(self._image_processor) or (self._has_tower and _DUMMY not in self.template.apply(asked, True, ()))

    def _with_images(
        self, turns: Sequence[Mapping[str, Any]], prompting: bool, images: Sequence[bytes], extras: TurnExtras
    ) -> str:
        image_processor = self._image_processor
        if image_processor is None:
            raise InputError(
                f"it has an image, which Stridewise cannot show to a model of the type '{self._model_type}'. "
                f"Train that model on text alone, or give a --model of one of the types {', '.join(FAMILIES)}."
            )
        unmarked = len(images) - sum(turn["content"].count(MARK) for turn in turns)
        first = next((place for place, turn in enumerate(turns) if turn["role"] == "user"), 0)
        turns = [
            {**turn, "content": _parts(MARK * unmarked * (place == first) + turn["content"])}
            for place, turn in enumerate(turns)
        ]
        rendered = ""
        if self.hf.chat_template:
            rendered = self.template.apply(turns, prompting, extras.tools, extras.template_kwargs)
        opening, *rest = rendered.split(image_processor.placeholder)
        if len(rest) != len(images):
            raise InputError(
                f"its prompt has {len(rest)} of {image_processor.placeholder} for {len(images)} images. "
                "Take that token out of the text and --system-prompt, "
                "and check that the model has a chat template for images."
            )
        return opening + "".join(image_processor.text(image) + text for image, text in zip(images, rest, strict=True))

    def _end_of_turn(self) -> set[int]:
        """Return the special token that the template puts after an answer. Many configs do not list it as a stop.

        GLM's template puts nothing after the last answer, so its answers end with the token that opens the next turn.
        """
        if not self.hf.chat_template:
            return set()
        answered = [Message("user", "?"), Message("assistant", _DUMMY)]
        _, found, ending = self.chat(answered, False).rpartition(_DUMMY)
        if found and not ending.strip():
            with suppress(InputError):
                _, found, ending = self.chat([*answered, Message("user", "?")], True).rpartition(_DUMMY)
        first = self.hf.encode(ending.strip(), add_special_tokens=False)[:1] if found else []
        added = self.hf.added_tokens_decoder
        return {token for token in first if token in added and added[token].special} - {self.hf.unk_token_id}


def _parts(content: str) -> list[dict[str, str]]:
    texts = filter(None, re.split(f"({MARK})", content))
    parts = [{"type": "image"} if text == MARK else {"type": "text", "text": text} for text in texts]
    return parts or [{"type": "text", "text": ""}]
