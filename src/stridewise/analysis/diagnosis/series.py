"""A metric over the steps, kept as running sums, so that any stretch of steps is summarised at the same small cost."""

import math
from bisect import bisect_left
from dataclasses import dataclass

CLEAR = 3.5
"""A clear change has this many standard errors. It is high because a run is tested again at every step."""


@dataclass(frozen=True)
class Stretch:
    """A metric's values in some consecutive steps."""

    count: int
    mean: float
    squares: float
    """The sum of the squared distances from the mean."""

    @property
    def error(self) -> float:
        return math.sqrt(self.squares / max(self.count - 1, 1) / self.count)

    def is_over(self, limit: float) -> bool:
        """Say whether the mean is over the limit by more than its noise."""
        return self.mean - 2 * self.error > limit


@dataclass(frozen=True)
class Change:
    before: Stretch
    after: Stretch

    @property
    def size(self) -> float:
        return self.after.mean - self.before.mean

    @property
    def error(self) -> float:
        return self.error_for((self.before.squares + self.after.squares) / self._degrees_of_freedom)

    def error_for(self, variance: float) -> float:
        """Return the standard error of `size` if the steps have this variance."""
        return math.sqrt(variance * (1 / self.before.count + 1 / self.after.count))

    def is_clear(self, errors: float = CLEAR) -> bool:
        """The bar rises for few steps, by the first correction from the normal quantile to Student's."""
        bar = errors * (1 + (errors**2 + 1) / (4 * self._degrees_of_freedom))
        return abs(self.size) > bar * self.error + 1e-9 * abs(self.before.mean)

    @property
    def _degrees_of_freedom(self) -> int:
        return max(self.before.count + self.after.count - 2, 1)


class Series:
    def __init__(self) -> None:
        self._steps: list[int] = []
        self._sums = [0.0]
        self._squares = [0.0]
        self._last = 0.0
        self._squared_moves = 0.0

    def add(self, step: int, value: float) -> None:
        if self._steps:
            self._squared_moves += (value - self._last) * (value - self._last)
        self._last = value
        self._steps.append(step)
        self._sums.append(self._sums[-1] + value)
        self._squares.append(self._squares[-1] + value * value)

    @property
    def total(self) -> float:
        return self._sums[-1]

    @property
    def noise(self) -> float:
        """The variance between steps, from the differences of neighbours, which a trend hardly raises."""
        return self._squared_moves / 2 / max(len(self._steps) - 1, 1)

    def over(self, steps: range) -> Stretch | None:
        """Return None if none of these steps has a value."""
        start = bisect_left(self._steps, steps.start)
        stop = bisect_left(self._steps, steps.stop)
        if stop <= start:
            return None
        total = self._sums[stop] - self._sums[start]
        mean = total / (stop - start)
        return Stretch(stop - start, mean, max(0.0, self._squares[stop] - self._squares[start] - total * mean))
