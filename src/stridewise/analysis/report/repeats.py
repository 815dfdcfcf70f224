"""Find the context that an episode's later rows repeat, so that a page holds and shows it once.

An agent that trims its context sends most of it again with every call. Each row's context is matched, in order, against
the prompt and the tokens kept so far, which together are called the history here.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stridewise.core.arrays import Mask

SHORTEST_MATCH = 4
SHORTEST_REPEAT = 16
"""A repeat is one match or several in a row. A shorter one is left as it is, since it reads faster than a fold."""
CANDIDATES = 8
"""A match is sought at its first possible place and at this many of the last, which keeps the cost linear."""

Span = tuple[int, int]


@dataclass(frozen=True)
class Repeat:
    at: int
    """The number of kept tokens before it."""
    size: int
    sources: Sequence[Span]
    """The spans of the history that spell it, end to end."""


class _History:
    def __init__(self) -> None:
        self.tokens: list[str] = []
        self._starts: dict[tuple[str, ...], list[int]] = defaultdict(list)

    def extend(self, tokens: Sequence[str]) -> None:
        first = max(0, len(self.tokens) - SHORTEST_MATCH + 1)
        self.tokens += tokens
        for start in range(first, len(self.tokens) - SHORTEST_MATCH + 1):
            self._starts[tuple(self.tokens[start : start + SHORTEST_MATCH])].append(start)

    def matches(self, context: Sequence[str], place: int, earliest: int) -> list[Span]:
        """Spell as much as possible of `context[place:]` with spans that follow each other, from `earliest` on."""
        spans = []
        while span := self._longest_match(context, place, earliest):
            spans.append(span)
            start, earliest = span
            place += earliest - start
        return spans

    def _longest_match(self, context: Sequence[str], place: int, earliest: int) -> Span | None:
        starts = self._starts.get(tuple(context[place : place + SHORTEST_MATCH]), [])
        first = bisect_left(starts, earliest)
        candidates = starts[first : first + 1] + starts[max(first + 1, len(starts) - CANDIDATES) :]
        spans = [(start, self._match_end(start, context, place)) for start in candidates]
        return max(spans, key=lambda span: span[1] - span[0], default=None)

    def _match_end(self, start: int, context: Sequence[str], place: int) -> int:
        stop = start
        while stop < len(self.tokens) and place < len(context) and self.tokens[stop] == context[place]:
            stop += 1
            place += 1
        return stop


def find_repeats(
    prompt: Sequence[str], tokens: Sequence[str], contexts: Sequence[Span]
) -> tuple[Mask, list[list[Repeat]]]:
    """Return which tokens are kept, and the repeats in each of `contexts`, which are spans of `tokens` in order."""
    kept = np.ones(len(tokens), bool)
    history = _History()
    history.extend(prompt if contexts else [])
    repeats = []
    read = 0
    for start, stop in contexts:
        history.extend(tokens[read:start])
        context = tokens[start:stop]
        kept[start:stop], found = _repeats_in(context, history, len(history.tokens) - len(prompt))
        history.extend([token for token, is_new in zip(context, kept[start:stop], strict=True) if is_new])
        repeats.append(found)
        read = stop
    return kept, repeats


def _repeats_in(context: Sequence[str], history: _History, kept_before: int) -> tuple[Mask, list[Repeat]]:
    """Matches keep the history's order, so that a new observation is not taken for an earlier one that it resembles."""
    is_new = np.ones(len(context), bool)
    repeats = []
    place = 0
    earliest = 0
    while place < len(context):
        sources = history.matches(context, place, earliest)
        size = sum(stop - start for start, stop in sources)
        if size < SHORTEST_REPEAT:
            kept_before += 1
            place += 1
            continue
        repeats.append(Repeat(kept_before, size, sources))
        is_new[place : place + size] = False
        place += size
        earliest = sources[-1][1]
    return is_new, repeats
