"""The order of a weighted mixture. Each set goes through its own shuffled epochs, at a pace that its weight sets."""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, islice

import numpy as np

from stridewise.core.arrays import Floats
from stridewise.core.problems import Problem
from stridewise.core.seeds import derive, generator
from stridewise.trainer.data_order import Order


class MixtureOrder(Order[Problem]):
    """A set's k-th problem is due at the time (k + 1/2) / weight, so every step has nearly the stated shares."""

    def __init__(
        self, problems: Sequence[Problem], per_step: int, seed: int, offset: int, weights: Mapping[str, float]
    ) -> None:
        """A problem's subject is the name of its set."""
        super().__init__(problems, per_step, seed, offset)
        self._chances = with_set_shares(np.ones(len(problems)), problems, weights)
        self._sets = {
            name: Order([problem for problem in problems if problem.subject == name], 1, derive(seed, name))
            for name in sorted({problem.subject or "" for problem in problems})
        }
        self._due = heapq.merge(*(_times(name, weights[name]) for name in self._sets))
        self._schedule: list[tuple[float, str, int]] = []

    def extra_draws(self, count: int, step: int, purpose: str) -> list[Problem]:
        size = len(self._records)
        picks = generator(self._seed, step, purpose).choice(size, count, replace=count > size, p=self._chances)
        return [self._records[pick] for pick in picks]

    def _at(self, place: int) -> Problem:
        self._schedule += islice(self._due, max(0, place + 1 - len(self._schedule)))
        _, name, number = self._schedule[place]
        [problem] = self._sets[name].batch(number + 1)
        return problem


def with_set_shares(chances: Floats, problems: Sequence[Problem], weights: Mapping[str, float]) -> Floats:
    """Scale the problems' chances so that each set's add up to its share, and all to 1."""
    names, sets = np.unique([problem.subject or "" for problem in problems], return_inverse=True)
    set_weights = np.array([weights[name] for name in names])
    return chances * (set_weights / set_weights.sum() / np.bincount(sets, chances))[sets]


def _times(name: str, weight: float) -> Iterator[tuple[float, str, int]]:
    return (((number + 0.5) / weight, name, number) for number in count())
