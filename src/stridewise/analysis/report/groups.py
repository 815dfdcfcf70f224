"""Stored rollouts as the page shows them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise, zip_longest
from typing import Any

import numpy as np

from stridewise.analysis.report.ngrams import Ngrams
from stridewise.analysis.report.token_text import Vocabulary, decode_prompt, decode_tokens
from stridewise.core.types import Floats
from stridewise.methods.grpo import GrpoSettings, group_advantages

Row = Mapping[str, Any]
"""Of a step's Parquet file. An older run lacks some columns."""
PerToken = Floats | float | None
"""One number stands for the same at every token."""

MAX_TOKENS = 150_000
"""A larger group is shown in part."""


@dataclass(frozen=True)
class ShownResponse:
    number: int
    """Its place in the group, from 1."""
    length: int
    tokens: Sequence[str] | None
    text: str | None
    """In place of `tokens`, where the run has no vocabulary."""
    turns: Sequence[tuple[int, int, bool]]
    """Where each run of the mask starts and stops, and whether the policy chose it."""
    correct: bool | None
    reason: str | None
    cut_off: bool
    extracted: str | None
    reward: float | None
    bonus: float
    grpo: float
    """The advantage that plain GRPO gives it, without the method's bonus."""
    advantage: PerToken
    weight: PerToken
    entropy: PerToken
    logprobs: PerToken
    ngrams: Sequence[tuple[int, int]]
    cuts: Sequence[int] | None
    potentials: Sequence[float] | None
    pattern: str | None
    guide_logratio: PerToken
    log_weight: float | None
    phrases: Sequence[Row] | None
    review: Row | None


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
    responses: Sequence[ShownResponse]


def show_group(
    step: int, rows: Sequence[Row], vocabulary_of: Callable[[str], Vocabulary | None], ngrams: Ngrams
) -> ShownGroup:
    first = rows[0]
    model = first.get("model") or "policy"
    vocabulary = vocabulary_of(model)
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
        responses=[_response(rows[place], place + 1, grpo[place], vocabulary, ngrams) for place in _fitting(rows)],
    )


def _fitting(rows: Sequence[Row]) -> list[int]:
    """The places of as many responses as fit, taking right and wrong ones in turn."""
    sides = ([place for place, row in enumerate(rows) if bool(row["correct"]) == side] for side in (True, False))
    places = [place for place in chain(*zip_longest(*sides)) if place is not None]
    totals = np.cumsum([len(rows[place]["tokens"]) for place in places])
    return sorted(places[: max(1, int(np.count_nonzero(totals <= MAX_TOKENS)))])


def _response(row: Row, number: int, grpo: float, vocabulary: Vocabulary | None, ngrams: Ngrams) -> ShownResponse:
    mask, ratios = np.array(row["mask"], bool), row.get("guide_logratio")
    edges = [0, *(np.flatnonzero(np.diff(mask)) + 1).tolist(), len(mask)] if len(mask) else []
    return ShownResponse(
        number=number,
        length=int(mask.sum()),
        tokens=decode_tokens(row["tokens"], vocabulary) if vocabulary else None,
        text=None if vocabulary else row["text"],
        turns=[(start, stop, bool(mask[start])) for start, stop in pairwise(edges)],
        correct=row["correct"],
        reason=row["reason"],
        cut_off=row["cut_off"],
        extracted=row["extracted"],
        reward=row["reward"],
        bonus=row["bonus"],
        grpo=grpo,
        advantage=_per_token(row["advantage"]),
        weight=_per_token(row["weight"]),
        entropy=_per_token(row["entropy"]),
        logprobs=_per_token(row["logprobs"]),
        ngrams=ngrams.find(row["tokens"], row["mask"]),
        cuts=row["cuts"],
        potentials=row["potentials"],
        pattern=row.get("pattern"),
        guide_logratio=_per_token(ratios),
        log_weight=None if ratios is None else float(np.array(ratios, float)[mask].sum()),
        phrases=row.get("phrases"),
        review=row.get("review"),
    )


def _per_token(values: Sequence[float] | None) -> PerToken:
    if not values:
        return None
    array = np.array(values, float)
    return float(array[0]) if (array == array[0]).all() else array
