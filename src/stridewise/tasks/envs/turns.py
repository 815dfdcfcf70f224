"""Turn observations into tokens. The history is never rendered again, so the sampled ids stay as they are."""

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np

from stridewise.core.arrays import Tokens, common_length
from stridewise.core.problems import Message, TurnExtras
from stridewise.core.protocols import Tokenizer
from stridewise.core.tool_format import Schema
from stridewise.utils.errors import InputError

_MARKER = re.compile(r"<[^\s<>]+>|\[[^\s\[\]]*\w[^\s\[\]]*\]")
_REMEMBERED = 4096
"""The number of observations whose tokens are kept. The episodes of a group, and replays, see the same ones."""


class Escaper:
    """Puts a space into any text that spells a token such as `<|im_end|>`, so that it is read as text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def __call__(self, text: str) -> str:
        return _MARKER.sub(lambda m: f"{m[0][0]} {m[0][1:]}" if m[0].encode() in self._markers else m[0], text)

    @cached_property
    def _markers(self) -> set[bytes]:
        return {piece.strip() for piece in self._tokenizer.token_bytes if piece.strip().startswith((b"<", b"["))}


class Turns:
    """A reply's tokens are those that the template puts after the policy's turn in a dummy conversation."""

    def __init__(self, tokenizer: Tokenizer, system_prompt: str | None, tools: Sequence[Schema] = ()) -> None:
        self._tokenizer = tokenizer
        self._system = [] if system_prompt is None else [Message("system", system_prompt)]
        self._stop = tokenizer.complete("")[0]
        self._head = self._head_length()
        self._extras = TurnExtras(tools=tools)
        self._escaper = Escaper(tokenizer)
        self.opening = lru_cache(_REMEMBERED)(self._opening)
        self._after_turn = lru_cache(_REMEMBERED)(self._rendered_after_turn)

    def reply(self, turn: Tokens, observation: str) -> Tokens:
        """A turn that was cut off is closed first, with a stop token that is not the policy's."""
        reply = self._after_turn(observation)
        return reply if turn[-1] in self._tokenizer.stop_ids else np.concatenate([self._stop, reply])

    def _opening(self, observation: str) -> Tokens:
        return self._tokenizer.render([*self._system, Message("user", self._escape(observation))], (), self._extras)

    def _rendered_after_turn(self, observation: str) -> Tokens:
        return self._dummy("1", self._escape(observation))[self._head :]

    def _dummy(self, action: str, observation: str) -> Tokens:
        return self._tokenizer.render(
            [Message("user", "1"), Message("assistant", action), Message("user", observation)]
        )

    def _head_length(self) -> int:
        """Count the dummy's tokens up to the end of the policy's turn, by seeing which change with its messages."""
        tokens = self._dummy("1", "1")
        said = len(tokens) - common_length(tokens[::-1], self._dummy("2", "1")[::-1])
        observed = common_length(tokens, self._dummy("1", "2"))
        stops = [place + 1 for place in range(said, observed) if tokens[place] in self._tokenizer.stop_ids]
        if observed == len(tokens) or not (said or stops):
            raise InputError(
                "The model's chat template or tokenizer does not show where one turn ends and the next begins, so it "
                "cannot act in an environment. Give a model whose template takes a conversation of several turns."
            )
        if not said:  # the template leaves earlier answers out
            return stops[-1]
        return stops[0] if stops else said

    def _escape(self, observation: str) -> str:
        return self._escaper(observation) if observation.strip() else "(nothing)"
