"""Check a stored rollout, from a run's Parquet or from another trainer, and make it a Rollout again."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from stridewise.core.columns import Column, read_numbers, read_row_starts
from stridewise.core.guidance import Guidance
from stridewise.core.problems import Message, Problem
from stridewise.core.rollouts import Phrase, Rollout
from stridewise.core.token_text import Vocabulary, decode_tokens
from stridewise.core.verdicts import Reason, Verdict
from stridewise.methods.spec import STORED, CreditMethod, Stored
from stridewise.tasks.data.readers.cells import Row, RowError, cell_text, find_column


@dataclass(frozen=True, eq=False)
class StoredRollout:
    step: Any
    group: Any
    problem: Problem
    rollout: Rollout
    """The rollout with the grader's own reward, without the bonus of the method that sampled it."""


def stored_rollout(
    row: Row,
    credit: CreditMethod,
    name: str,
    columns: Sequence[Column[Any]],
    vocabulary: Callable[[], Vocabulary | None],
) -> StoredRollout:
    """The columns of the credit, which has this `name`, must be there. Other `columns` are read if they are.

    The `vocabulary` of the run, if there is one, gives each token's text.
    """

    def get(name: str) -> Any:
        column = find_column(row.columns, name)
        return None if column is None or row.columns[column] == "" else row.columns[column]

    try:
        if not find_column(row.columns, "reward", "correct"):
            raise ValueError("it has no 'reward'. Add that column; null marks a response that was not judged.")
        reward = get("reward") if find_column(row.columns, "reward") else _switch(get("correct"))
        verdict = stored_verdict(reward, get("correct"), get("bonus"))
        read = ["entropy"] * credit.reads_entropy + [c.name for c in credit.columns if not c.optional]
        if missing := [n for n in ("group", "tokens", *(() if verdict.reward is None else read)) if get(n) is None]:
            fix = next((column.if_missing for column in credit.columns if column.name in missing), _fix(missing[-1]))
            raise ValueError(f"it has no {' or '.join(map(repr, missing))}, which {name} needs. {fix}")
        rollout = _rollout(get, verdict)
        for column in columns:
            if (value := get(column.name)) is not None and (verdict.reward is not None or column not in credit.columns):
                rollout = column.put(rollout, _converted(column.name, partial(column.read, value, rollout)))
    except ValueError as error:
        raise RowError(row.where, str(error)) from None

    def further(name: str) -> Any:
        known = vocabulary() if name == "pieces" else None
        return decode_tokens(rollout.tokens.tolist(), known) if known else get(name)

    withheld = tuple(name for name in ("text", "question", "answer") if not find_column(row.columns, name))
    if get("entropy") is None:
        withheld += ("entropy",)
    rollout = STORED.put(rollout, Stored(row.where, further, _fix, withheld))
    problem = Problem(row.where, (Message("user", str(get("question") or "")),), cell_text(get("answer")))
    return StoredRollout(get("step"), get("group"), problem, rollout)


def _fix(name: str) -> str:
    if name in ("cuts", "potentials", "columns"):
        return "Add that column, or replay a run whose own credit read it: only those store it."
    if name == "entropy":
        return (
            "Add that column. A run that samples on servers has it if its method reads it, or with store_entropy=true."
        )
    return "Add that column."


def _rollout(get: Callable[[str], Any], verdict: Verdict) -> Rollout:
    tokens = read_numbers("tokens", get("tokens"), ids=True)
    phrases = get("phrases")

    def per_token(name: str, default: float) -> Any:
        return np.full(len(tokens), default) if get(name) is None else read_numbers(name, get(name), len(tokens))

    mask = per_token("mask", 1).astype(bool)
    return Rollout(
        tokens,
        mask,
        np.zeros(len(tokens)),
        per_token("entropy", np.nan),
        text=str(get("text") or ""),
        verdict=verdict,
        guidance=None if get("guide_logratio") is None else Guidance((), per_token("guide_logratio", 0)),
        phrases=None if phrases is None else _converted("phrases", lambda: tuple(Phrase(**p) for p in phrases)),
        row_starts=read_row_starts(get("row_starts"), mask),
    )


def stored_verdict(reward: Any, correct: Any, bonus: Any = None) -> Verdict:
    try:
        value = math.nan if reward is None else float(reward) - float(bonus or 0)
    except (TypeError, ValueError):
        value = math.inf
    if math.isinf(value):
        raise ValueError("its 'reward' is not a finite number. Give a number, or null if it was not judged.")
    if math.isnan(value):
        return Verdict(Reason.GRADER_ERROR, None)
    reason = {True: Reason.RIGHT, False: Reason.WRONG, None: Reason.SCORED}[_switch(correct)]
    return Verdict(reason, round(value, 12) if bonus else value)


def _converted(name: str, convert: Callable[[], Any]) -> Any:
    try:
        return convert()
    except (TypeError, AttributeError):
        raise ValueError(f"its '{name}' is not as a run of Stridewise writes it. Rename that column.") from None


def _switch(value: Any) -> bool | None:
    meanings = {"": None, "true": True, "1": True, "false": False, "0": False}
    if (text := cell_text(value).lower()) not in meanings:
        raise ValueError("its 'correct' is neither true nor false. Give one of them, or null.")
    return meanings[text]
