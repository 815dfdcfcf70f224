"""Estimate pass@k, and 95% intervals for means over problems."""

import math
from collections.abc import Sequence

import numpy as np

Z = 1.959963984540054
Interval = tuple[float, float]


def pass_at_k(samples: int, right: int, k: int) -> float:
    """Return the chance that k of the samples, drawn without replacement, include a right one (arXiv 2107.03374)."""
    if k > samples:
        raise ValueError(f"pass@{k} needs at least {k} samples, and there are {samples}")
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def share_interval(shares: Sequence[float], samples: int = 1) -> Interval:
    """Return Wilson's interval for the mean of one share per problem.

    Responses to one problem are correlated, so they do not count as independent trials. The number of trials is
    what would give the variance seen between problems, and lies between the number of problems and of responses.
    """
    count, mean = len(shares), float(np.mean(shares))
    variance = float(np.var(shares, ddof=1)) if count > 1 else 0.0
    trials = count * (min(max(mean * (1 - mean) / variance, 1), samples) if variance else 1)
    centre = (mean + Z**2 / (2 * trials)) / (1 + Z**2 / trials)
    half = Z * math.sqrt(mean * (1 - mean) / trials + Z**2 / (4 * trials**2)) / (1 + Z**2 / trials)
    return max(0.0, min(centre - half, mean)), min(1.0, max(centre + half, mean))  # It holds the mean despite rounding.


def mean_interval(values: Sequence[float]) -> Interval | None:
    """Return Student's interval, or None for a single value."""
    from scipy.special import stdtrit

    if len(values) < 2:
        return None
    half = float(stdtrit(len(values) - 1, 0.975) * np.std(values, ddof=1) / math.sqrt(len(values)))
    return float(np.mean(values)) - half, float(np.mean(values)) + half
