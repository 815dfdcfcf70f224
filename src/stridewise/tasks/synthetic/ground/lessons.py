"""What the proving ground's warm-up learns from. This module imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass

Aside = tuple[int, Sequence[str], Sequence[str]]
"""Another way on from the response's first so many words: words that are given, and words to learn after them."""


@dataclass(frozen=True)
class Lesson:
    prompt: Sequence[str]
    response: Sequence[str]
    asides: Sequence[Aside]
    unlearnt: frozenset[int] = frozenset()
    """The places of the response's words that carry no loss."""
