"""A pattern is a named set of phrases. Any run can count them in its responses, and a guide can steer toward them.

A phrase matches in any case, with any white space between its words and either apostrophe, but not inside a longer
word. Texts are bytes, since a token may end in the middle of a character. So a *letter* is known by its first byte:
ASCII letters and digits, and U+00C0 to U+1FFF. Scripts beyond those, such as Chinese, match anywhere.

A guide may accept a phrase only at the start of a sentence. The metrics and the bonus count it wherever it stands:
`pattern_rate` is the share of a step's rollouts that hold any phrase of the library.
"""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from stridewise.core.arrays import Tokens
from stridewise.core.protocols import Tokenizer
from stridewise.core.rollouts import Phrase, Rollout

Library = Mapping[str, tuple[str, ...]]

LETTERS = frozenset([*b"0123456789", *range(0x41, 0x5B), *range(0x61, 0x7B), *range(0xC3, 0xE2)])
SPACE = frozenset(bytes([byte]) for byte in b" \t\n\r")
_NO_LETTER_BEFORE = rb"(?<![0-9A-Za-z])(?<![\xc3-\xdf][\x80-\xbf])(?<![\xe0\xe1][\x80-\xbf]{2})"
_NO_LETTER_AFTER = rb"(?![0-9A-Za-z\xc3-\xe1])"


def spellings(phrase: str) -> list[frozenset[bytes]]:
    """Return the ways to write each character."""

    def ways(character: str) -> frozenset[bytes]:
        forms = "'’" if character in "'’" else (character, character.lower(), character.upper())
        return SPACE if character == " " else frozenset(form.encode() for form in forms if len(form) == 1)

    return [ways(character) for character in " ".join(phrase.split())]


def is_letter(ways: frozenset[bytes]) -> bool:
    return min(ways)[0] in LETTERS


def expression(phrases: Sequence[str]) -> re.Pattern[bytes]:
    def one(phrase: str) -> bytes:
        units = spellings(phrase)
        body = b"".join(b"(?:%s)%s" % (b"|".join(map(re.escape, sorted(u))), b"+" * (u == SPACE)) for u in units)
        return _NO_LETTER_BEFORE * is_letter(units[0]) + body + _NO_LETTER_AFTER * is_letter(units[-1])

    return re.compile(b"|".join(map(one, sorted(phrases, key=len, reverse=True))))


def usual_tokens(phrase: str, tokenizer: Tokenizer) -> list[Tokens]:
    """Return the tokenizer's own spellings of the phrase: at the start of a text or of a sentence, and after a word."""
    pattern, token_bytes = expression([phrase]), tokenizer.token_bytes
    cases = dict.fromkeys([phrase, phrase[0].upper() + phrase[1:], phrase.lower()])
    written = (tokenizer.encode(space + text) for text in cases for space in (" ", ""))
    return [
        tokens
        for tokens in written
        if len(tokens) and tokens.max() < len(token_bytes) and not tokenizer.stop_ids & set(tokens.tolist())
        if pattern.search(b"".join(token_bytes[token] for token in tokens))
    ]


class PhraseFinder:
    """A search for phrases among the policy's own tokens."""

    def __init__(self, library: Library, tokenizer: Tokenizer) -> None:
        self.names = list(library)
        self._expressions = {name: expression(phrases) for name, phrases in library.items()}
        self._token_bytes = [
            b"\0" if token in tokenizer.stop_ids else piece for token, piece in enumerate(tokenizer.token_bytes)
        ]

    def find(self, rollout: Rollout) -> tuple[Phrase, ...]:
        chosen = zip(rollout.tokens.tolist(), rollout.mask.tolist(), strict=True)
        pieces = [self._token_bytes[token] if own else b"\0" for token, own in chosen]
        text, reach = b"".join(pieces), np.cumsum([len(piece) for piece in pieces])
        return tuple(
            Phrase(name, int(reach.searchsorted(found.start(), "right")), int(reach.searchsorted(found.end())) + 1)
            for name, pattern in self._expressions.items()
            for found in pattern.finditer(text)
        )
