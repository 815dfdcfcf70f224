"""Pick the best and worst n-grams of a run's pattern table, and find where they occur."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from stridewise.analysis.report.token_text import Vocabulary, decode_tokens
from stridewise.methods.ngram.table import Pattern

EACH_END = 40


class Ngrams:
    def __init__(self, table: Sequence[Mapping[str, Any]], vocabulary: Vocabulary | None) -> None:
        patterns = [Pattern(**{**line, "tokens": tuple(line["tokens"])}) for line in table]
        rankings = sorted(patterns, key=lambda p: p.salient_score), sorted(patterns, key=lambda p: p.score)
        ends = dict.fromkeys(p for ranking in rankings for p in (*ranking[:EACH_END], *ranking[-EACH_END:]))
        self.patterns = list(ends)
        if vocabulary:
            self.patterns = [replace(p, text="".join(decode_tokens(p.tokens, vocabulary))) for p in ends]
        self._numbers = {pattern.tokens: number for number, pattern in enumerate(self.patterns)}

    def find(self, tokens: Sequence[int], mask: Sequence[bool]) -> list[tuple[int, int]]:
        """Return the index in `patterns` and the start of each occurrence in the policy's own tokens."""
        n = len(self.patterns[0].tokens) if self.patterns else 0
        windows = zip(*(tokens[shift:] for shift in range(n)), strict=False)
        return [
            (self._numbers[window], start)
            for start, window in enumerate(windows)
            if window in self._numbers and all(mask[start : start + n])
        ]
