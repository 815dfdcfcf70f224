"""The pattern table: which n-grams a run has strengthened and weakened most."""

import json
from dataclasses import dataclass
from pathlib import Path

from stridewise.records import Floats, Tokens, as_tokens
from stridewise.seams import Codec

CAPACITY = 100_000
"""Past this many patterns, the half with the smallest totals is forgotten."""


@dataclass(frozen=True)
class Pattern:
    text: str
    tokens: tuple[int, ...]
    score: float
    """The sum of its scores over the groups in which it was salient."""
    groups: int


class PatternTable:
    def __init__(self) -> None:
        self._totals: dict[tuple[int, ...], tuple[float, int]] = {}

    def add(self, patterns: Tokens, scores: Floats) -> None:
        """Count the salient patterns of one group."""
        for pattern, score in zip(map(tuple, patterns.tolist()), scores.tolist(), strict=True):
            total, groups = self._totals.get(pattern, (0.0, 0))
            self._totals[pattern] = (total + score, groups + 1)
        if len(self._totals) > CAPACITY:
            self._totals = dict(sorted(self._totals.items(), key=lambda item: -abs(item[1][0]))[: CAPACITY // 2])

    def extremes(self, count: int, codec: Codec) -> list[Pattern]:
        """The `count` highest and the `count` lowest, from high to low."""
        ranked = sorted(self._totals.items(), key=lambda item: -item[1][0])
        shown = ranked if len(ranked) <= 2 * count else ranked[:count] + ranked[-count:]
        return [Pattern(codec.decode(as_tokens(ids)), ids, score, groups) for ids, (score, groups) in shown]

    def save(self, folder: Path) -> None:
        (folder / "totals.json").write_text(json.dumps(list(self._totals.items())))

    def load(self, folder: Path) -> None:
        rows = json.loads((folder / "totals.json").read_text())
        self._totals = {tuple(ids): (score, groups) for ids, (score, groups) in rows}
