"""A stored rollout, from a run's Parquet or from another trainer, checked and made a record again."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from stridewise.core.guidance import Guidance
from stridewise.core.types import Message, Phrase, Problem, Reason, Review, Rollout, Verdict
from stridewise.tasks.data.readers.cells import Row, RowError, cell_text, find_column

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class StoredRollout:
    step: Any
    group: Any
    problem: Problem
    rollout: Rollout
    """With the grader's own reward: the bonus of the method that sampled it is taken off."""
    absent: tuple[str, ...]
    """Columns that a user's credit might read, and that this row lacks."""


def stored_rollout(row: Row, needs: Sequence[str], credit: str) -> StoredRollout:
    def get(name: str) -> Any:
        column = find_column(row.columns, name)
        return None if column is None or row.columns[column] == "" else row.columns[column]

    if not find_column(row.columns, "reward", "correct"):
        raise RowError(row.where, "it has no 'reward'. Add that column; null marks a response that was not judged.")
    verdict = _verdict(
        row,
        get("reward") if find_column(row.columns, "reward") else _switch(row, get("correct")),
        get("correct"),
        get("bonus"),
    )
    if missing := [
        name for name in ("group", "tokens", *(needs if verdict.reward is not None else ())) if get(name) is None
    ]:
        mend = "Only rollouts of shape or mrt have been probed." if "potentials" in missing else "Add that column."
        raise RowError(row.where, f"it has no {' or '.join(map(repr, missing))}, which {credit} needs. {mend}")

    tokens = _numbers(row, "tokens", get("tokens"), None, whole=True)
    mask = np.ones(len(tokens)) if get("mask") is None else _numbers(row, "mask", get("mask"), len(tokens))
    entropy = (
        np.full(len(tokens), np.nan)
        if get("entropy") is None
        else _numbers(row, "entropy", get("entropy"), len(tokens))
    )
    cuts = potentials = None
    if "cuts" in needs and verdict.reward is not None:
        cuts = _numbers(row, "cuts", get("cuts"), None, whole=True)
        potentials = _numbers(row, "potentials", get("potentials"), len(cuts))
        if len(tokens) and (not len(cuts) or cuts[0] or (np.diff(cuts) <= 0).any() or cuts[-1] >= len(tokens)):
            raise RowError(row.where, "'cuts' must begin with 0 and rise, each the index of a segment's first token.")
    ratios = get("guide_logratio")
    rollout = Rollout(
        tokens,
        mask.astype(bool),
        np.zeros(len(tokens)),
        entropy,
        text=str(get("text") or ""),
        verdict=verdict,
        cuts=cuts,
        potentials=potentials,
        guidance=None if ratios is None else Guidance((), _numbers(row, "guide_logratio", ratios, len(tokens))),
        phrases=_record(row, "phrases", get("phrases"), lambda phrases: tuple(Phrase(**phrase) for phrase in phrases)),
        review=_record(row, "review", get("review"), Review.restored),
    )
    problem = Problem(row.where, (Message("user", str(get("question") or "")),), cell_text(get("answer")))
    absent = tuple(name for name in ("entropy", "text", "question", "answer") if not find_column(row.columns, name))
    return StoredRollout(get("step"), get("group"), problem, rollout, absent)


def _verdict(row: Row, reward: Any, correct: Any, bonus: Any) -> Verdict:
    try:
        value = math.nan if reward is None else float(reward) - float(bonus or 0)
    except (TypeError, ValueError):
        value = math.inf
    if math.isinf(value):
        raise RowError(row.where, "its 'reward' is not a finite number. Give a number, or null if it was not judged.")
    if math.isnan(value):
        return Verdict(Reason.GRADER_ERROR, None)
    reason = {True: Reason.RIGHT, False: Reason.WRONG, None: Reason.SCORED}[_switch(row, correct)]
    return Verdict(reason, round(value, 12) if bonus else value)


def _record(row: Row, name: str, value: Any, restore: Callable[[Any], T]) -> T | None:
    try:
        return None if value is None else restore(value)
    except (TypeError, AttributeError):
        raise RowError(
            row.where, f"its '{name}' is not as a run of Stridewise writes it. Rename that column."
        ) from None


def _switch(row: Row, value: Any) -> bool | None:
    meanings = {"": None, "true": True, "1": True, "false": False, "0": False}
    if (text := cell_text(value).lower()) not in meanings:
        raise RowError(row.where, "its 'correct' is neither true nor false. Give one of them, or null.")
    return meanings[text]


def _numbers(row: Row, name: str, value: Any, length: int | None, whole: bool = False) -> np.ndarray:
    try:
        numbers = np.array(json.loads(value) if isinstance(value, str) else value, np.float64)
    except (TypeError, ValueError, OverflowError, RecursionError):
        numbers = np.array(np.nan)
    if (
        numbers.ndim != 1
        or not np.isfinite(numbers).all()
        or (whole and ((numbers % 1 != 0) | (numbers < 0) | (numbers >= 2**31)).any())
    ):
        raise RowError(
            row.where, f"'{name}' must be a list of {'whole numbers from 0 up' if whole else 'finite numbers'}."
        )
    if length is not None and len(numbers) != length:
        each = "cut" if name == "potentials" else "token"
        raise RowError(
            row.where,
            f"'{name}' has {len(numbers)} values. Give {length}, one for each {each}.",
        )
    return numbers.astype(np.int64) if whole else numbers
