"""Measure how well two ways of crediting steps agree inside responses.

Both are centred within each response, so that distinguishing right responses from wrong ones counts for nothing, and
then correlated over all steps. Intervals come from resampling whole problems.

The ceiling is the upper end of a 95% interval, so a perfect credit is above it now and then, and a lesser one seldom.
"""

from collections.abc import Sequence

import numpy as np

from stridewise.core.arrays import Floats, Mask, Tokens
from stridewise.core.estimate import Estimate
from stridewise.core.seeds import generator

RESAMPLES = 2000
FEWEST_PROBLEMS = 8
"""If the estimated truth has an error in fewer problems than this, nothing below 1 is claimed as a ceiling."""


def step_means(per_token: Floats, mask: Mask, cuts: Tokens) -> Floats:
    """Average over the policy's own tokens in each step."""
    return np.add.reduceat(per_token * mask, cuts) / np.add.reduceat(mask, cuts, dtype=np.int64)


def correlations(first: Sequence[Floats], second: Sequence[Floats], problems: Sequence[int]) -> Floats:
    """Return the correlation and then those of the bootstrap resamples, which depend only on `problems`.

    The arguments have an entry for each response. A credit that never varies inside a response gets 0.
    """
    sums = _sums_by_problem(first, second, problems)
    count = len(sums)
    resampled = generator("resamples").multinomial(count, np.full(count, 1 / count), RESAMPLES)
    products, first_squares, second_squares = (np.vstack([np.ones(count), resampled]) @ sums).T
    return products / np.maximum(np.sqrt(first_squares * second_squares), 1e-300)


def estimate(values: Floats) -> Estimate:
    """Summarise the output of `correlations`, or the difference of two such outputs."""
    low, high = np.percentile(values[1:], [2.5, 97.5])
    return Estimate(float(values[0]), (float(low), float(high)))


def ceiling(truths: Sequence[Floats], noises: Sequence[Floats], problems: Sequence[int]) -> Estimate:
    """Return the interval of the agreement that the exact advantages would have, with its upper end as the value.

    A credit cannot know the error of the estimated truth. If that error is a share q of the truth's variance, no credit
    correlates with it by more than √(1 − q). The noise, which is half the difference of two estimates, measures q. The
    interval is the jackknife's over problems, on the scale of log q.
    """
    from scipy.special import stdtrit

    _, variances, errors = _sums_by_problem(truths, noises, problems).T
    count = np.count_nonzero(errors)
    if min(count, np.count_nonzero(variances)) < FEWEST_PROBLEMS:
        return Estimate(1.0, (0.0, 1.0))
    log_share = np.log(errors.sum() / variances.sum())
    left_out = np.log((errors.sum() - errors) / (variances.sum() - variances))
    half = stdtrit(count - 1, 0.975) * np.sqrt((len(errors) - 1) * left_out.var())
    low, high = np.sqrt(1 - np.exp(np.minimum([log_share + half, log_share - half], 0)))
    return Estimate(float(high), (float(low), float(high)))


def overlap(first: Floats, second: Floats) -> float:
    """Return 1 minus the Kolmogorov-Smirnov statistic. At 1, no threshold separates the two samples."""
    points = np.concatenate([first, second])
    below = (np.searchsorted(np.sort(sample), points, side="right") / len(sample) for sample in (first, second))
    return float(1 - np.abs(np.subtract(*below)).max())


def _sums_by_problem(first: Sequence[Floats], second: Sequence[Floats], problems: Sequence[int]) -> Floats:
    """Return each problem's sums of the centred values' products, the first's squares and the second's squares."""
    index = np.unique(problems, return_inverse=True)[1]
    sums = np.zeros((int(index.max()) + 1, 3))
    for problem, a, b in zip(index, map(_centred, first), map(_centred, second), strict=True):
        sums[problem] += a @ b, a @ a, b @ b
    return sums


def _centred(values: Floats) -> Floats:
    return values - values.mean() if np.ptp(values) > 1e-9 else 0 * values
