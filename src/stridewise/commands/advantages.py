"""`advantages` applies a credit to plain arrays, for the loop of another trainer. It never imports torch."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from stridewise.commands.options import MoreSettings
from stridewise.config.resolve import flatten, resolve
from stridewise.core.arrays import Floats, Mask, as_tokens
from stridewise.core.columns import read_numbers
from stridewise.core.problems import Message, Problem
from stridewise.core.rollouts import Group, Rollout
from stridewise.jobs.stored_rollouts import stored_verdict
from stridewise.methods.registry import CREDITS, PRESETS, MethodSettings
from stridewise.methods.spec import STORED, Stored
from stridewise.trainer.plan import with_credit
from stridewise.utils.errors import InputError, suggest

Rows = ArrayLike | Sequence[Any]
Credit = str | Callable[..., Any]

_PER_TOKEN = ("tokens", "entropy", "logprobs", "pieces")


class Fields(TypedDict, total=False):
    """Fields of Response, each with a row or a value for each response. `step` is one number for all.

    A row of `prompt` or `turn_rewards` has no padding. A turn is an unbroken stretch of `mask`.
    """

    prompt: Rows | None
    tokens: Rows | None
    mask: Rows | None
    entropy: Rows | None
    correct: Rows | None
    logprobs: Rows | None
    pieces: Rows | None
    cut_off: Rows | None
    text: Rows | None
    question: Rows | None
    answer: Rows | None
    columns: Rows | None
    cuts: Rows | None
    potentials: Rows | None
    last_potential: Rows | None
    turn_rewards: Rows | None
    step: int | None


def advantages(
    credit: Credit, *, rewards: Rows, groups: Rows, settings: MoreSettings = None, **fields: Unpack[Fields]
) -> Any:
    """Return each token's advantage under a credit: an array [B, T] for a padded array, or else a list of arrays.

    Give one whole step, since some credits look across groups. A reward of None or NaN marks a response that was not
    judged. A credit's token weights are multiplied in, and the result is 0 outside `mask`.
    """
    return ArrayCredit(credit, settings or {})(rewards, groups, fields)


class ArrayCredit:
    """A credit with its settings, checked for use where there is no sampler."""

    def __init__(self, credit: Credit, settings: Mapping[str, Any]) -> None:
        if isinstance(credit, str) and credit.strip().lower() in PRESETS.keys() - CREDITS.keys():
            raise InputError(
                f"{credit} is more than a credit: it changes what is sampled, so it needs stridewise.train. "
                f"The credits are {', '.join(CREDITS)} and your own function."
            )
        recipe = resolve(MethodSettings, settings, {"credit": credit})
        self.name = recipe.credit
        self.method = recipe.credit_method
        read = {*vars(self.method), "max_new_tokens"} - {"credit"}  # A spec's fields name the settings that it reads.
        if other := [key for key, _ in flatten(settings) if key.partition(".")[0] not in read]:
            raise InputError(f"'{other[0]}' is not a setting of the credit {self.name}. Leave it out.")
        if self.method.samples:
            raise InputError(
                f"The credit {self.name} takes a `context` to sample or to score, which another trainer cannot give. "
                "Use stridewise.train."
            )
        self.settings = recipe
        self._phase = recipe.plan().phase(1)

    def __call__(self, rewards: Any, groups: Any, fields: Mapping[str, Any]) -> Any:
        if unknown := [name for name in fields if name not in Fields.__annotations__]:
            raise InputError(f"advantages takes no '{unknown[0]}'. {suggest(unknown[0], Fields.__annotations__)}")
        passed = {name: value for name, value in fields.items() if value is not None}
        self._refuse_missing(passed)
        layout = "mask" if "mask" in passed else "tokens"
        step = passed.pop("step", None)
        columns = _columns({"rewards": rewards, "groups": groups, **passed})
        rows = [dict(zip(columns, values, strict=True), step=step) for values in zip(*columns.values(), strict=True)]

        members: dict[str, list[int]] = {}
        for number, row in enumerate(rows):
            if row["groups"] is None:
                raise InputError(f"Response {number} has no group. Give any label that its problem's responses share.")
            members.setdefault(repr(row["groups"]), []).append(number)
        built = [
            Group(_problem(rows[numbers[0]]), as_tokens([]), tuple(self._rollout(n, rows[n]) for n in numbers))
            for numbers in members.values()
        ]
        results: list[Floats] = [np.zeros(len(row[layout])) for row in rows]
        for numbers, group in zip(members.values(), with_credit(built, self._phase)[0] if rows else [], strict=True):
            for number, r in zip(numbers, group.rollouts, strict=True):
                assert r.advantage is not None
                results[number][: len(r.tokens)] = r.advantage * (1 if r.weight is None else r.weight)
        return np.array(results).reshape(tuple(passed[layout].shape)) if _is_padded(passed[layout]) else results

    def _refuse_missing(self, passed: Mapping[str, Any]) -> None:
        method = self.method
        if "mask" not in passed and ("tokens" not in passed or _is_padded(passed["tokens"])):
            raise InputError("There is no mask. Give one that is 1 for the policy's tokens and 0 for padding.")
        read = ["tokens"] * method.reads_tokens + ["entropy"] * method.reads_entropy
        read += [column.name for column in method.columns if not column.optional]
        if missing := [name for name in read if name not in passed]:
            can_give = set(missing) <= Fields.__annotations__.keys()
            fix = "Pass what it needs, or use stridewise.train." if can_give else "Use stridewise.train."
            raise InputError(f"The credit {self.name} needs {' and '.join(map(repr, missing))}. {fix}")
        if hasattr(method, "max_new_tokens") and "max_new_tokens" not in self.settings.given:
            raise InputError(f"The credit {self.name} needs the length limit. Put max_new_tokens in the settings.")

    def _rollout(self, number: int, row: dict[str, Any]) -> Rollout:
        """Padding is whatever follows the last token under the mask. It is cut off, and may hold any value."""
        try:
            mask = _mask(row)
            length = int(np.flatnonzero(mask)[-1]) + 1 if mask.any() else 0
            row = row | {name: row[name][:length] for name in _PER_TOKEN if name in row}
            mask = mask[:length]
            for name in row.keys() & {"entropy", "logprobs"}:
                row[name] = [value if chosen else 0.0 for value, chosen in zip(row[name], mask, strict=True)]
            rollout = Rollout(
                read_numbers("tokens", row.get("tokens", np.zeros(length)), ids=True),
                mask,
                np.zeros(length),
                read_numbers("entropy", row["entropy"]) if "entropy" in row else np.full(length, math.nan),
                text=str(row.get("text", "")),
                verdict=stored_verdict(row["rewards"], row.get("correct")),
            )
            for column in self.method.columns if rollout.reward is not None else ():
                if (value := row.get(column.name)) is not None or not column.optional:
                    rollout = column.put(rollout, column.read(value, rollout))
        except ValueError as error:
            raise InputError(f"Response {number}: {error}") from None
        withheld = tuple(name for name in ("tokens", "entropy", "text", "question", "answer") if row.get(name) is None)
        return STORED.put(rollout, Stored(f"response {number}", row.get, _fix, withheld))


def _fix(name: str) -> str:
    return "Use stridewise.train, or a trainer that gives it."


def _is_padded(rows: Any) -> bool:
    return getattr(rows, "ndim", None) == 2


def _plain(value: Any) -> Any:
    """Convert an array, or a tensor on any device, to Python's own values."""
    return value.tolist() if hasattr(value, "tolist") else value


def _columns(arguments: Mapping[str, Any]) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {}
    for name, values in arguments.items():
        values = _plain(values)
        if isinstance(values, str) or not isinstance(values, Sequence):
            raise InputError(f"'{name}' is a {type(values).__name__}. Give a list or an array, by response.")
        columns[name] = [_plain(value) for value in values]
        if len(values) != len(columns["rewards"]):
            raise InputError(f"'{name}' has {len(values)} rows for {len(columns['rewards'])} rewards. Give one each.")
        if name in ("mask", *_PER_TOKEN) and not all(isinstance(row, list | tuple) for row in columns[name]):
            raise InputError(f"'{name}' needs a row for each response, with a value for each token.")
    return columns


def _mask(row: Mapping[str, Any]) -> Mask:
    mask = read_numbers("mask", row["mask"]) if "mask" in row else np.ones(len(row["tokens"]))
    if not np.isin(mask, (0, 1)).all():
        raise ValueError("'mask' must hold only 0 and 1.")
    for name in _PER_TOKEN:
        if name in row and len(row[name]) != len(mask):
            raise ValueError(f"'{name}' has {len(row[name])} values. Give {len(mask)}, one for each token.")
    return mask.astype(bool)


def _problem(row: Mapping[str, Any]) -> Problem:
    question = Message("user", str(row.get("question", "")))
    return Problem(f"group {row['groups']!r}", (question,), str(row.get("answer", "")))
