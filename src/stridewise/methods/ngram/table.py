"""The pattern table says which n-grams go with right and with wrong responses, and which got credit for it.

The two differ because a fixed phrase is uncertain only at its first word. The n-grams that overlap that word are then
salient more often than the phrase itself.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load, save

from stridewise.core.arrays import Floats, Mask, Tokens
from stridewise.core.protocols import Tokenizer
from stridewise.runs.folder import RunFolder
from stridewise.utils import files

SHOWN = 1000
CAPACITY = 200_000
"""Past this many patterns, the half with the smallest sums is forgotten."""


@dataclass(frozen=True)
class Pattern:
    text: str
    tokens: tuple[int, ...]
    score: float
    """The sum of S over the groups in which it occurred, of those that had right and wrong responses."""
    groups: int
    salient_score: float
    """The same sum over the groups in which it was salient: how much training strengthened it."""
    salient_groups: int


def identify(windows: Tokens) -> tuple[Tokens, Tokens]:
    """Return a number for each distinct row, and one row for each number. It sorts integers, which is faster."""
    numbers, base = np.zeros(len(windows), np.int64), int(windows.max()) + 1
    for column in windows.T:
        if (int(numbers.max()) + 1) * base >= 2**63:
            numbers = np.unique(numbers, return_inverse=True)[1]
        numbers = numbers * base + column
    _, example, numbers = np.unique(numbers, return_index=True, return_inverse=True)
    return numbers, example


class PatternTable:
    depends_on = ("ngram.n",)

    def __init__(self, n: int) -> None:
        self._patterns: Tokens = np.zeros((0, n), np.int64)
        self._sums: Floats = np.zeros((0, 4))
        """The columns are the last four fields of a Pattern."""

    def add(self, groups: Sequence[tuple[Tokens, Floats, Mask]]) -> None:
        """Count each group's patterns, with their scores and salience."""
        if not groups:
            return
        patterns, scores, salient = (np.concatenate(parts) for parts in zip(*groups, strict=True))
        patterns = np.concatenate([self._patterns, patterns])
        values = np.concatenate(
            [self._sums, np.stack([scores, np.ones(len(scores)), scores * salient, salient], axis=1)]
        )
        numbers, example = identify(patterns)
        self._patterns, self._sums = patterns[example], np.stack([np.bincount(numbers, v) for v in values.T], axis=1)
        if len(example) > CAPACITY:
            kept = np.argsort(-np.abs(self._sums[:, ::2]).sum(axis=1), kind="stable")[: CAPACITY // 2]
            self._patterns, self._sums = self._patterns[kept], self._sums[kept]

    def extremes(self, count: int, tokenizer: Tokenizer) -> list[Pattern]:
        """Return the `count` highest and lowest by either sum, from the highest score down."""
        by_score, by_salient = (np.argsort(-self._sums[:, column], kind="stable") for column in (0, 2))
        shown = np.concatenate([by_score[:count], by_score[-count:], by_salient[:count], by_salient[-count:]])
        rows = by_score[np.isin(by_score, shown)]
        return [
            Pattern(tokenizer.decode(ids), tuple(ids.tolist()), score, int(groups), salient_score, int(salient_groups))
            for ids, (score, groups, salient_score, salient_groups) in zip(
                self._patterns[rows], self._sums[rows].tolist(), strict=True
            )
        ]

    def summarise(self, folder: Path, tokenizer: Tokenizer) -> None:
        files.write_lines(RunFolder(folder).patterns, map(asdict, self.extremes(SHOWN, tokenizer)))

    def save(self, folder: Path) -> None:
        (folder / "table.safetensors").write_bytes(save({"patterns": self._patterns, "sums": self._sums}))

    def load(self, folder: Path) -> None:
        stored = load((folder / "table.safetensors").read_bytes())
        self._patterns, self._sums = stored["patterns"], stored["sums"]
