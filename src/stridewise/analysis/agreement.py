"""Measure how well two ways of crediting steps agree inside responses.

Both are centred within each response, so that distinguishing right responses from wrong ones counts for nothing, and
then correlated over all steps. Intervals come from resampling whole problems.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stridewise.analysis.estimates import Interval
from stridewise.core.arrays import Floats, Mask, Tokens
from stridewise.core.seeds import generator

RESAMPLES = 2000


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: Interval


def step_means(per_token: Floats, mask: Mask, cuts: Tokens) -> Floats:
    """Average over the policy's own tokens in each step."""
    return np.add.reduceat(per_token * mask, cuts) / np.add.reduceat(mask, cuts, dtype=np.int64)


def correlations(first: Sequence[Floats], second: Sequence[Floats], problems: Sequence[int]) -> Floats:
    """Return the correlation and then those of the bootstrap resamples, which depend only on `problems`.

    The arguments have an entry for each response. A credit that never varies inside a response gets 0.
    """
    index = np.unique(problems, return_inverse=True)[1]
    count = int(index.max()) + 1
    sums = np.zeros((count, 3))
    for problem, a, b in zip(index, first, second, strict=True):
        a, b = (values - values.mean() if np.ptp(values) > 1e-9 else 0 * values for values in (a, b))
        sums[problem] += a @ b, a @ a, b @ b
    resampled = generator("resamples").multinomial(count, np.full(count, 1 / count), RESAMPLES)
    products, first_squares, second_squares = (np.vstack([np.ones(count), resampled]) @ sums).T
    return products / np.maximum(np.sqrt(first_squares * second_squares), 1e-300)


def estimate(values: Floats) -> Estimate:
    """Summarise the output of `correlations`, or the difference of two such outputs."""
    low, high = np.percentile(values[1:], [2.5, 97.5])
    return Estimate(float(values[0]), (float(low), float(high)))


def overlap(first: Floats, second: Floats) -> float:
    """Return 1 minus the Kolmogorov-Smirnov statistic. At 1, no threshold separates the two samples."""
    points = np.concatenate([first, second])
    below = (np.searchsorted(np.sort(sample), points, side="right") / len(sample) for sample in (first, second))
    return float(1 - np.abs(np.subtract(*below)).max())
