"""The order of the records depends on the seed alone, so every method sees the same one."""

from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np

from stridewise.core.arrays import Metrics
from stridewise.core.rollouts import Group
from stridewise.core.seeds import generator

T = TypeVar("T")


class Order(Generic[T]):
    """Each epoch is shuffled afresh. A batch may span two epochs."""

    def __init__(self, records: Sequence[T], per_step: int, seed: int, offset: int = 0) -> None:
        self._records = records
        self._per_step = per_step
        self._seed = seed
        self._epoch = -1
        self._shuffle = np.arange(0)
        self._offset = offset
        """What a fork adds to every place in the order, so that it goes on where its parent was."""

    @property
    def records(self) -> Sequence[T]:
        return self._records

    def batch(self, step: int) -> list[T]:
        return [self._at(self._offset + place) for place in range((step - 1) * self._per_step, step * self._per_step)]

    def epochs(self, steps: int) -> float:
        """Return how often these steps go through the records."""
        return max(self._offset + steps * self._per_step, 0) / len(self._records) if self._records else 0.0

    def extra_draws(self, count: int, step: int, purpose: str) -> list[T]:
        """Draw further records, and leave the order as it is."""
        size = len(self._records)
        picks = generator(self._seed, step, purpose).choice(size, count, replace=count > size)
        return [self._records[pick] for pick in picks]

    def observe(self, step: int, groups: Sequence[Group]) -> Metrics:
        """Take all the groups that a step rolled out. Only a curriculum uses them."""
        return {}

    def _at(self, place: int) -> T:
        epoch, index = divmod(place, len(self._records))
        if epoch != self._epoch:
            self._shuffle = generator(self._seed, "order", epoch).permutation(len(self._records))
            self._epoch = epoch
        return self._records[self._shuffle[index]]
