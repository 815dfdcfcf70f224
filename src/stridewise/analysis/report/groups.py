"""Convert stored rollouts to the groups that the page shows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, pairwise, zip_longest
from typing import Any

import numpy as np

from stridewise.analysis.report.stored import read_vocabulary
from stridewise.core.arrays import Floats
from stridewise.core.token_text import Vocabulary, decode_prompt, decode_tokens
from stridewise.methods.grpo import GrpoSettings, group_advantages
from stridewise.methods.ngram.table import Pattern
from stridewise.runs.folder import RunFolder
from stridewise.tasks.tools.toolbox import Fault
from stridewise.utils import files

StoredRollout = Mapping[str, Any]
"""A row of a step's Parquet file. An older run lacks some columns."""

MAX_TOKENS = 150_000
"""A larger group is shown in part."""
EACH_END = 40
"""The page lists this many n-grams from each end of the pattern table."""

_VERDICT = ("correct", "reason", "cut_off", "extracted", "reward", "bonus")
_COPIED = (*_VERDICT, "cuts", "potentials", "pattern", "phrases", "review")
_PER_TOKEN = ("advantage", "weight", "entropy", "logprobs", "guide_logratio")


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


@dataclass(frozen=True)
class ShownGroup:
    id: str
    step: int
    model: str
    problem: str
    question: str
    answer: str
    prompt: str | None
    images: Sequence[str]
    size: int
    responses: Sequence[StoredRollout]
    """Each also has its `number` in the group, and the advantage that plain `grpo` gives it without any bonus."""


def show_group(step: int, rows: Sequence[StoredRollout], decoder: Decoder) -> ShownGroup:
    first = rows[0]
    model = first.get("model") or "policy"
    vocabulary = decoder.vocabulary(model)
    rewards = np.array([np.nan if row["reward"] is None else row["reward"] - row["bonus"] for row in rows])
    grpo = group_advantages(rewards, GrpoSettings()).tolist()
    return ShownGroup(
        id=first["group"],
        step=step,
        model=model,
        problem=first["problem"],
        question=first["question"],
        answer=first["answer"],
        prompt=decode_prompt(first["prompt"], vocabulary) if vocabulary else None,
        images=first.get("images") or [],
        size=len(rows),
        responses=[
            _response(rows[i], vocabulary, decoder) | {"number": i + 1, "grpo": grpo[i]} for i in _fitting(rows)
        ],
    )


def _fitting(rows: Sequence[StoredRollout]) -> list[int]:
    """Return the indices of as many responses as fit, taking right and wrong ones in turn."""
    sides = ([place for place, row in enumerate(rows) if bool(row["correct"]) == side] for side in (True, False))
    places = [place for place in chain(*zip_longest(*sides)) if place is not None]
    totals = np.cumsum([len(rows[place]["tokens"]) for place in places])
    return sorted(places[: max(1, int(np.count_nonzero(totals <= MAX_TOKENS)))])


def _response(row: StoredRollout, vocabulary: Vocabulary | None, decoder: Decoder) -> dict[str, Any]:
    """Convert a row for the page. A field that the row lacks is left out."""
    mask, ratios = np.array(row["mask"], bool), row.get("guide_logratio")
    edges = [0, *(np.flatnonzero(np.diff(mask)) + 1).tolist(), len(mask)] if len(mask) else []
    turns = [(start, stop, bool(mask[start])) for start, stop in pairwise(edges)]  # True is the policy's turn.
    tokens = decode_tokens(row["tokens"], vocabulary) if vocabulary else []
    replies = {start: "".join(tokens[start:stop]) for start, stop, chosen in turns if not chosen}
    shown = {
        **{column: row.get(column) for column in _COPIED},
        **{column: _per_token(row.get(column)) for column in _PER_TOKEN},
        **({"tokens": tokens} if vocabulary else {"text": row["text"]}),
        "length": int(mask.sum()),
        "turns": turns,
        "errors": [start for start, text in replies.items() if any(fault.value in text for fault in Fault)] or None,
        "ngrams": decoder.ngrams(row["tokens"], row["mask"]),
        "log_weight": None if ratios is None else float(np.array(ratios, float)[mask].sum()),
    }
    return {name: value for name, value in shown.items() if value is not None}


def _per_token(values: Sequence[float] | None) -> Floats | float | None:
    """Values that are all equal become one number."""
    if not values:
        return None
    array = np.array(values, float)
    return float(array[0]) if (array == array[0]).all() else array
