"""What turns a run's token ids into text and n-grams."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from stridewise.analysis.report.stored import read_vocabulary
from stridewise.core.token_text import decode_tokens
from stridewise.methods.ngram.table import Pattern
from stridewise.runs.folder import RunFolder
from stridewise.utils import files

EACH_END = 40
"""The page lists this many n-grams from each end of the pattern table."""


class Decoder:
    """A run's vocabularies, and the best and worst n-grams of its pattern table."""

    def __init__(self, run: RunFolder) -> None:
        self.vocabulary = cache(lambda model: read_vocabulary(run.vocabulary(model)))
        patterns = [Pattern(**{**line, "tokens": tuple(line["tokens"])}) for line in files.read_lines(run.patterns)]
        rankings = sorted(patterns, key=lambda p: p.salient_score), sorted(patterns, key=lambda p: p.score)
        self.patterns = list(dict.fromkeys(p for order in rankings for p in (*order[:EACH_END], *order[-EACH_END:])))
        if vocabulary := self.vocabulary("policy"):
            self.patterns = [replace(p, text="".join(decode_tokens(p.tokens, vocabulary))) for p in self.patterns]
        self._numbers = {pattern.tokens: number for number, pattern in enumerate(self.patterns)}

    def ngrams(self, tokens: Sequence[int], mask: Sequence[bool]) -> list[tuple[int, int]]:
        """Return the index in `patterns` and the start of each occurrence in the policy's own tokens."""
        n = len(self.patterns[0].tokens) if self.patterns else 0
        windows = zip(*(tokens[shift:] for shift in range(n)), strict=False)
        return [
            (self._numbers[window], start)
            for start, window in enumerate(windows)
            if window in self._numbers and all(mask[start : start + n])
        ]
