"""A library compiles to one automaton over tokens.

Each pattern is first an Aho-Corasick automaton over bytes, whose state is the set of phrases under way. A token then
moves a state as its bytes do, so it does not matter how a phrase is split. Tokens that move all states in the same way
are one *class*, and there are few classes however large the vocabulary is.

A phrase may be required to open a sentence. One starts with the turn, after a line break, after . ! or ? and white
space, and after their Chinese forms. Quotes, brackets and Markdown's marks may stand on either side of the white space.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stridewise.core.arrays import Mask, Tokens
from stridewise.methods.phrases import LETTERS, SPACE, Library, is_letter, spellings

HELD, DEAD = 0, 1
"""The two absorbing states: the pattern has appeared, or the response has stopped without it."""

_OPENING = b"\n"
_STOPPED = b"."
_INSIDE = b""
_STOPS = b".!?"
_WIDE_STOPS = tuple(stop.encode() for stop in "。！？")
_MARKS = b"\"'()*_#>- \t\r"

_Item = tuple[int, int, bytes]
"""A phrase under way: its number, how many of its characters have been read, and the bytes read of the next."""


class _State(NamedTuple):
    items: frozenset[_Item]
    in_word: bool
    sentence: bytes | None
    """_OPENING, _STOPPED, _INSIDE or the first bytes of a wide stop, or None if a phrase may come anywhere."""


@dataclass(frozen=True, eq=False)
class Automaton:
    names: tuple[str, ...]
    starts: Tokens
    """Each pattern's first state."""
    moves: Tokens
    """The next state, as [states, classes]."""
    classes: Tokens
    """The class of each token."""
    depth: Tokens
    """How far into a phrase a state is: 4 for each whole character, and 1 for each byte of the next."""
    complete: Mask
    """Whether a whole phrase has been read. It is held if the text ends here, or if no letter follows."""

    def after(self, states: Tokens, tokens: Tokens) -> Tokens:
        return self.moves[states, self.classes[tokens]]

    def holds(self, pattern: int, tokens: Tokens) -> bool:
        """Say whether a whole turn has a phrase of the pattern."""
        state = self.starts[pattern]
        for kind in self.classes[tokens].tolist():
            state = self.moves[state, kind]
        return bool(self.complete[state])


def compile_library(
    library: Library, token_bytes: Sequence[bytes], stop_ids: frozenset[int], sentence_start: bool = False
) -> Automaton:
    rows = [[HELD] * 256, [DEAD] * 256]
    depth = [0, 0]
    complete = [True, False]
    starts = []
    for phrases in library.values():
        starts.append(len(rows))
        for row, deep, whole in _over_bytes([spellings(phrase) for phrase in phrases], len(rows), sentence_start):
            rows.append(row)
            depth.append(deep)
            complete.append(whole)
    columns, classes = _over_tokens(np.array(rows, np.int32).T.copy(), token_bytes)
    classes[[token for token in stop_ids if token < len(token_bytes)]] = len(columns)
    columns.append(np.where(complete, HELD, DEAD))
    used, classes = np.unique(classes, return_inverse=True)
    moves = np.stack([columns[column] for column in used], axis=1).astype(np.int64)
    return Automaton(tuple(library), np.array(starts), moves, classes, np.array(depth), np.array(complete))


def _over_bytes(
    phrases: Sequence[Sequence[frozenset[bytes]]], first: int, sentence_start: bool
) -> Iterator[tuple[list[int], int, bool]]:
    """For each state, numbered from `first`, yield where each byte leads, its depth, and whether it is complete."""
    states = [_State(frozenset(), False, _OPENING if sentence_start else None)]
    numbers = {states[0]: first}
    used = {byte for phrase in phrases for ways in phrase for way in ways for byte in way}
    used.update(b"".join([_OPENING, _STOPS, _MARKS, *_WIDE_STOPS]) if sentence_start else ())
    # Bytes that no phrase has differ only in being the start of a letter, the rest of a character, or neither.
    kinds = [byte if byte in used else (byte in LETTERS, _continues(byte)) for byte in range(256)]
    for state in states:
        leads = {}
        for kind, byte in dict(zip(kinds, range(256), strict=True)).items():
            following = _step(phrases, state, byte)
            if following and following not in numbers:
                numbers[following] = first + len(states)
                states.append(following)
            leads[kind] = numbers[following] if following else HELD
        depth = max((4 * read + len(part) for _, read, part in state.items), default=0)
        yield [leads[kind] for kind in kinds], depth, any(read == len(phrases[p]) for p, read, _ in state.items)


def _step(phrases: Sequence[Sequence[frozenset[bytes]]], state: _State, byte: int) -> _State | None:
    """Return None if the pattern is now held."""
    fresh = {(p, 0, b"") for p, phrase in enumerate(phrases) if not (state.in_word and is_letter(phrase[0]))}
    items = set()
    for p, read, part in (state.items | fresh) if state.sentence in (None, _OPENING) else state.items:
        phrase = phrases[p]
        longer = part + bytes([byte])
        if read == len(phrase):
            if byte not in LETTERS:
                return None
        elif longer in phrase[read]:
            if read + 1 == len(phrase) and not is_letter(phrase[read]):
                return None
            items.add((p, read + 1, b""))
        elif any(way.startswith(longer) for way in phrase[read]):
            items.add((p, read, longer))
        elif read and phrase[read - 1] == SPACE and longer in SPACE:
            items.add((p, read, b""))
    sentence = None if state.sentence is None else _sentence_after(state.sentence, bytes([byte]))
    return _State(frozenset(items), state.in_word if _continues(byte) else byte in LETTERS, sentence)


def _sentence_after(before: bytes, byte: bytes) -> bytes:
    if byte == b"\n" or before + byte in _WIDE_STOPS or (before == _STOPPED and byte in SPACE):
        return _OPENING
    if before in (_OPENING, _STOPPED) and byte in _MARKS:
        return before
    if byte in _STOPS:
        return _STOPPED
    return next((part for part in (before + byte, byte) for stop in _WIDE_STOPS if stop.startswith(part)), _INSIDE)


def _continues(byte: int) -> bool:
    return 0x80 <= byte < 0xC0


def _over_tokens(by_byte: np.ndarray, token_bytes: Sequence[bytes]) -> tuple[list[Tokens], Tokens]:
    """Return the distinct ways in which tokens move the states, and each token's way. Each is computed once."""
    columns = [np.arange(by_byte.shape[1], dtype=by_byte.dtype)]
    numbers = {columns[0].tobytes(): 0}
    longer: dict[tuple[int, int], int] = {}
    classes = []
    for spelling in token_bytes:
        number = 0
        for byte in spelling:
            if (number, byte) not in longer:
                column = by_byte[byte][columns[number]]
                longer[number, byte] = numbers.setdefault(column.tobytes(), len(columns))
                if len(numbers) > len(columns):
                    columns.append(column)
            number = longer[number, byte]
        classes.append(number)
    return columns, np.array(classes)
