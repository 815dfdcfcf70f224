"""The Codec of a Hugging Face model."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from jinja2 import TemplateError

from stridewise.engine.pieces import token_pieces
from stridewise.errors import InputError, brief
from stridewise.records import Message, Tokens, as_tokens

UNLIMITED = 2**31


class TokenizerCodec:
    def __init__(self, tokenizer: Any, config: Any, generation_config: Any, template_kwargs: Mapping[str, Any]) -> None:
        self.tokenizer, self._template_kwargs = tokenizer, template_kwargs
        config = config.get_text_config()
        self.context: int = getattr(config, "max_position_embeddings", None) or UNLIMITED
        self._size: int = config.vocab_size
        stops = [*self._end_of_turn()]
        for source in (tokenizer, config, generation_config):
            ids = getattr(source, "eos_token_id", None)
            stops += [] if ids is None else [ids] if isinstance(ids, int) else ids
        self.stop_ids, self._ending = frozenset(stops), stops[:1]

    @cached_property
    def pieces(self) -> list[bytes]:
        return token_pieces(self.tokenizer, self._size)

    def render(self, messages: Sequence[Message], images: Sequence[bytes] = ()) -> Tokens:
        """Through the chat template; a model without one gets the contents as they are, a blank line apart."""
        if self.tokenizer.chat_template:
            return self.encode(self._chat(messages, add_generation_prompt=True))  # a template writes its own BOS
        text = "\n\n".join(message.content for message in messages)
        ids = self.tokenizer.encode(text, verbose=False)
        if ids and ids[-1] == self.tokenizer.eos_token_id and not text.endswith(self.tokenizer.eos_token):
            ids = ids[:-1]
        if len(ids) > 1 and ids[0] == ids[1] == self.tokenizer.bos_token_id:
            ids = ids[1:]
        return as_tokens(ids)

    def encode(self, text: str) -> Tokens:
        return as_tokens(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def complete(self, text: str) -> tuple[Tokens, Tokens]:
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids, spans = encoded["input_ids"], encoded["offset_mapping"]
        ending = [] if ids and ids[-1] in self.stop_ids else self._ending
        return as_tokens(ids + ending), np.array(spans + [(len(text), len(text))] * len(ending), np.int64).reshape(
            -1, 2
        )

    def decode(self, tokens: Tokens) -> str:
        ids = tokens.tolist()
        if ids and ids[-1] in self.stop_ids:
            ids.pop()
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def _chat(self, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        turns = [{"role": message.role, "content": message.content} for message in messages]
        try:
            return self.tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=add_generation_prompt, **self._template_kwargs
            )
        except (TemplateError, TypeError) as error:
            raise InputError(
                f"The model's chat template refuses a prompt: {brief(error)}. "
                "Check the roles in the data, --system-prompt and chat_template_kwargs."
            ) from None

    def _end_of_turn(self) -> set[int]:
        """The special token with which the template ends an answer. Many configs leave it out of their stop ids."""
        if not self.tokenizer.chat_template:
            return set()
        mark = "stridewise"
        ending = self._chat([Message("user", "?"), Message("assistant", mark)], False).rpartition(mark)
        first = self.encode(ending[2].strip())[:1].tolist() if ending[1] else []
        added = self.tokenizer.added_tokens_decoder
        return {token for token in first if token in added and added[token].special} - {self.tokenizer.unk_token_id}
