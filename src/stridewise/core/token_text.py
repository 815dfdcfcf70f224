"""Read token ids as text with the bytes of each token, so that no tokenizer is needed."""

import codecs
from collections.abc import Sequence
from itertools import groupby

from stridewise.core.arrays import Tokens

Vocabulary = Sequence[bytes]

LONG_RUN = 8
"""A run of this many equal tokens in a prompt is taken for an image's placeholders, and is collapsed."""


class StopStrings:
    """A test of whether a response has just completed one of some strings."""

    def __init__(self, texts: Sequence[str], vocabulary: Vocabulary) -> None:
        self._texts = [text.encode() for text in texts]
        self._vocabulary = vocabulary

    def __call__(self, tokens: Tokens) -> bool:
        recent = tokens[-max(map(len, self._texts)) :].tolist()
        tail = b"".join(self._vocabulary[token] for token in recent if token < len(self._vocabulary))
        return any(text in tail for text in self._texts)


def decode_tokens(ids: Sequence[int], vocabulary: Vocabulary) -> list[str]:
    """Return a string for each token.

    A character that spans tokens goes whole to the one that completes it, which may leave the others empty. Bytes that
    are not valid UTF-8 are escaped, as in `\\xe2`.
    """
    decoder, last = codecs.getincrementaldecoder("utf-8")("backslashreplace"), len(ids) - 1
    return [
        decoder.decode(vocabulary[token] if 0 <= token < len(vocabulary) else b"[token %d]" % token, place == last)
        for place, token in enumerate(ids)
    ]


def decode_prompt(ids: Sequence[int], vocabulary: Vocabulary) -> str:
    parts = []
    for _, run in groupby(zip(ids, decode_tokens(ids, vocabulary), strict=True), key=lambda pair: pair[0]):
        texts = [text for _, text in run]
        parts.append(f"[{texts[-1]} × {len(texts):,}]" if len(texts) >= LONG_RUN else "".join(texts))
    return "".join(parts)
