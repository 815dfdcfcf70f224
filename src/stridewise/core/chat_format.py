"""A model has its own way to be shown a conversation that an agent sends."""

from collections.abc import Sequence
from typing import Protocol

from stridewise.core.arrays import Tokens
from stridewise.core.problems import Message, TurnExtras


class ChatFormat(Protocol):
    """The messages may hold any text. Where one spells a control token, the model reads it as text."""

    def prompt(self, messages: Sequence[Message], extras: TurnExtras) -> Tokens:
        """Return the tokens before a new turn of the assistant. Raise InputError if the template loses a message."""

    def after_turn(self, turn: Tokens, messages: Sequence[Message], extras: TurnExtras) -> Tokens | None:
        """Return the tokens between a sampled turn and the next. `messages` are that turn and those that follow it.

        Return None if the template cannot add these messages to the end of a conversation.
        """
