"""Token ids as text, from the bytes of each token."""

import codecs
from collections.abc import Sequence
from itertools import groupby

Vocabulary = Sequence[bytes]

LONG_RUN = 8
"""So many equal tokens in a prompt are an image's placeholders."""


def decode_tokens(ids: Sequence[int], vocabulary: Vocabulary) -> list[str]:
    """A string for each token.

    A character that spans tokens goes whole to the one that completes it, which may leave the others empty. Bytes that
    are no character are spelt out, as in `\\xe2`.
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
