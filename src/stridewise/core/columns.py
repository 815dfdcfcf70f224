"""A method keeps its own values for each rollout in columns, which are stored in the run's Parquet files."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np

from stridewise.core.arrays import Mask
from stridewise.core.rollouts import Rollout

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Column(Generic[T]):
    """A typed key of `Rollout.extras`."""

    name: str
    kind: Any
    """The stored type is `int`, `float`, `bool` or `str`, a list of one kind, or a dict of the kinds of fields."""
    read: Callable[[Any, Rollout], T]
    """The function that converts a stored value, given the columns before it. A ValueError says what is wrong."""
    if_missing: str = "Add that column."
    optional: bool = False
    """Whether its credit can do without it."""

    def get(self, rollout: Rollout) -> T | None:
        return rollout.extras.get(self.name)

    def of(self, rollout: Rollout) -> T:
        return rollout.extras[self.name]

    def put(self, rollout: Rollout, value: T | None) -> Rollout:
        return replace(rollout, extras={**rollout.extras, self.name: value})


def read_numbers(name: str, value: Any, length: int | None = None, each: str = "token", ids: bool = False) -> Any:
    """Convert a stored list, or its JSON, to an array of finite numbers. With `ids` they must be indices."""
    try:
        numbers = np.array(json.loads(value) if isinstance(value, str) else value, np.float64)
    except (TypeError, ValueError, OverflowError, RecursionError):
        numbers = np.array(np.nan)
    finite = numbers.ndim == 1 and np.isfinite(numbers).all()
    if not finite or (ids and ((numbers % 1 != 0) | (numbers < 0) | (numbers >= 2**31)).any()):
        raise ValueError(f"'{name}' must be a list of {'whole numbers from 0 up' if ids else 'finite numbers'}.")
    if length is not None and len(numbers) != length:
        raise ValueError(f"'{name}' has {len(numbers)} values. Give {length}, one for each {each}.")
    return numbers.astype(np.int64) if ids else numbers


def read_cuts(name: str, value: Any, rollout: Rollout) -> Any:
    """Convert a stored list of the places at which a response's segments start."""
    cuts = read_numbers(name, value, ids=True)
    length = len(rollout.tokens)
    if length and (not len(cuts) or cuts[0] or (np.diff(cuts) <= 0).any() or cuts[-1] >= length):
        raise ValueError(f"'{name}' must begin with 0 and rise, each the index of a segment's first token.")
    return cuts


def read_row_starts(value: Any, mask: Mask) -> tuple[int, ...]:
    """Convert a stored list of the places at which an episode's later rows start. None stands for one row."""
    starts = read_numbers("row_starts", [] if value is None else value, ids=True)
    if (np.diff(starts) <= 0).any() or (starts >= len(mask)).any() or mask[starts].any():
        raise ValueError("'row_starts' must rise, each the index of a token that is not the policy's.")
    return tuple(starts.tolist())
