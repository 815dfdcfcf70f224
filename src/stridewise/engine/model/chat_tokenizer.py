"""What the parts of `HfTokenizer` that handle replies and tools need of it in turn."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from stridewise.core.arrays import Tokens
from stridewise.core.problems import Message, TurnExtras
from stridewise.core.protocols import Tokenizer
from stridewise.engine.model.chat_template import ChatTemplate


class ChatTokenizer(Tokenizer, Protocol):
    """A tokenizer that also shows its chat template, and the text that this renders."""

    hf: Any
    """The tokenizer of transformers."""
    template: ChatTemplate

    @property
    def stop_texts(self) -> Mapping[str, int]:
        """The id of each stop token, by its text."""

    def chat(
        self,
        messages: Sequence[Message],
        prompting: bool,
        images: Sequence[bytes] = (),
        extras: TurnExtras | None = None,
    ) -> str:
        """Return the template's text. With `prompting`, it ends where the assistant's next turn begins."""

    def spelt(self, text: str) -> Tokens:
        """Encode text byte by byte, so that it holds no added token."""
