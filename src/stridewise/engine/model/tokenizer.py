"""Adapt a Hugging Face tokenizer to the Tokenizer protocol."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from jinja2 import TemplateError

from stridewise.core.types import Message, Tokens, as_tokens
from stridewise.engine.model.image_processor import FAMILIES, ImageProcessor
from stridewise.utils.errors import InputError, brief
from stridewise.utils.images import MARK

UNLIMITED = 2**31


class HfTokenizer:
    def __init__(
        self,
        tokenizer: Any,
        config: Any,
        generation_config: Any,
        template_kwargs: Mapping[str, Any],
        image_processor: ImageProcessor | None = None,
    ) -> None:
        self.hf, self._template_kwargs, self._image_processor = tokenizer, template_kwargs, image_processor
        self._model_type: str = config.model_type
        config = config.get_text_config()
        self.context: int = getattr(config, "max_position_embeddings", None) or UNLIMITED
        self._size: int = config.vocab_size
        stops = [*self._end_of_turn()]
        for source in (tokenizer, config, generation_config):
            ids = getattr(source, "eos_token_id", None)
            stops += [] if ids is None else [ids] if isinstance(ids, int) else ids
        self.stop_ids, self._ending = frozenset(stops), stops[:1]

    @cached_property
    def token_bytes(self) -> list[bytes]:
        return token_bytes(self.hf, self._size)

    def render(self, messages: Sequence[Message], images: Sequence[bytes] = ()) -> Tokens:
        """Apply the chat template. A model without one gets the contents as they are, a blank line apart."""
        if images:
            return self.encode(self._with_images(messages, images))
        if self.hf.chat_template:
            return self.encode(self._chat(messages, add_generation_prompt=True))  # A template writes its own BOS.
        text = "\n\n".join(message.content for message in messages)
        ids = self.hf.encode(text, verbose=False)
        if ids and ids[-1] == self.hf.eos_token_id and not text.endswith(self.hf.eos_token):
            ids = ids[:-1]
        if len(ids) > 1 and ids[0] == ids[1] == self.hf.bos_token_id:
            ids = ids[1:]
        return as_tokens(ids)

    def encode(self, text: str) -> Tokens:
        return as_tokens(self.hf.encode(text, add_special_tokens=False, verbose=False))

    def complete(self, text: str) -> tuple[Tokens, Tokens]:
        encoded = self.hf(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids, spans = encoded["input_ids"], encoded["offset_mapping"]
        ending = [] if ids and ids[-1] in self.stop_ids else self._ending
        spans += [(len(text), len(text))] * len(ending)
        return as_tokens(ids + ending), np.array(spans, np.int64).reshape(-1, 2)

    def decode(self, tokens: Tokens) -> str:
        ids = tokens.tolist()
        if ids and ids[-1] in self.stop_ids:
            ids.pop()
        return self.hf.decode(ids, clean_up_tokenization_spaces=False)

    def _with_images(self, messages: Sequence[Message], images: Sequence[bytes]) -> str:
        image_processor = self._image_processor
        if image_processor is None:
            raise InputError(
                f"it has an image, which Stridewise cannot show to a model of the type '{self._model_type}'. "
                f"Give a --model of one of the types {', '.join(FAMILIES)}."
            )
        unmarked = len(images) - sum(message.content.count(MARK) for message in messages)
        first = next((place for place, message in enumerate(messages) if message.role == "user"), 0)
        turns = [
            {"role": message.role, "content": _parts(MARK * unmarked * (place == first) + message.content)}
            for place, message in enumerate(messages)
        ]
        opening, *rest = (self._apply(turns, True) if self.hf.chat_template else "").split(image_processor.placeholder)
        if len(rest) != len(images):
            raise InputError(
                f"its prompt has {len(rest)} of {image_processor.placeholder} for {len(images)} images. "
                "Take that token out of the text and --system-prompt, "
                "and check that the model has a chat template for images."
            )
        return opening + "".join(image_processor.text(image) + text for image, text in zip(images, rest, strict=True))

    def _chat(self, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        turns = [  # A vision model's template may take only lists of parts.
            {"role": m.role, "content": [{"type": "text", "text": m.content}] if self._image_processor else m.content}
            for m in messages
        ]
        return self._apply(turns, add_generation_prompt)

    def _apply(self, turns: Sequence[Mapping[str, Any]], add_generation_prompt: bool) -> str:
        try:
            return self.hf.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=add_generation_prompt, **self._template_kwargs
            )
        except (TemplateError, TypeError) as error:
            raise InputError(
                f"The model's chat template refuses a prompt: {brief(error)}. "
                "Check the roles in the data, --system-prompt and chat_template_kwargs."
            ) from None

    def _end_of_turn(self) -> set[int]:
        """Find the special token with which the template ends an answer. Many configs omit it from their stop ids."""
        if not self.hf.chat_template:
            return set()
        mark = "stridewise"
        ending = self._chat([Message("user", "?"), Message("assistant", mark)], False).rpartition(mark)
        first = self.encode(ending[2].strip())[:1].tolist() if ending[1] else []
        added = self.hf.added_tokens_decoder
        return {token for token in first if token in added and added[token].special} - {self.hf.unk_token_id}


def _parts(content: str) -> list[dict[str, str]]:
    texts = filter(None, re.split(f"({MARK})", content))
    parts = [{"type": "image"} if text == MARK else {"type": "text", "text": text} for text in texts]
    return parts or [{"type": "text", "text": ""}]


_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
"""Byte-level tokenizers name their tokens in this alphabet."""


def token_bytes(tokenizer: Any, size: int) -> list[bytes]:
    """Return the bytes that each token stands for inside a text, which may be only part of a UTF-8 character.

    Each token is decoded after another, since many tokenizers drop or add a space at the start of a text.
    """
    known = min(size, len(tokenizer))
    anchor = tokenizer.encode("a 1", add_special_tokens=False)[-1]
    options = {"clean_up_tokenization_spaces": False}
    skip = len(tokenizer.decode([anchor], **options))
    texts = tokenizer.batch_decode([[anchor, token] for token in range(known)], **options)
    decoded = [
        _partial_bytes(tokenizer.convert_ids_to_tokens(token), text[skip:])
        if "\ufffd" in text
        else text[skip:].encode()
        for token, text in enumerate(texts)
    ]
    return decoded + [b""] * (size - known)


def _partial_bytes(name: str, text: str) -> bytes:
    if found := _BYTE_TOKEN.fullmatch(name):
        return bytes.fromhex(found[1])
    return bytes(_BYTE_OF[letter] for letter in name) if set(name) <= _BYTE_OF.keys() else text.encode()
