"""Estimate the difference between two arms, each a table of scores by seed and problem.

There are two sources of randomness: the seeds, and the held-out problems. With S seeds and P problems,

    variance = var(A's seed means) / S_A + var(B's seed means) / S_B + σ² / P

σ² is the variance of the true difference between problems: the variance seen in the paired differences, minus what
the arms' own noise explains, since the seed means already hold that. Seeds count as independent, as in Welch's test.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from scipy.special import stdtrit

from stridewise.core.arrays import Floats

Verdict = Literal["better", "worse", "cannot tell"]
MAX_SEEDS = 1000


@dataclass(frozen=True)
class Difference:
    mean: float
    interval: tuple[float, float]
    over: Literal["problems", "seeds and problems"]
    """The sources of randomness that the interval covers."""
    verdict: Verdict
    seeds_needed: int | None
    """With no verdict, this many seeds per arm would detect a true difference of this size with 80% power.
    It is None with one seed, which says nothing of the spread, or if a thousand would not be enough."""
    needs_more_problems: bool
    """Whether there are too few problems to detect a difference of this size, with any number of seeds."""


def difference(baseline: Floats, arm: Floats, comparisons: int = 1, higher_is_better: bool = True) -> Difference:
    """Return `arm` minus `baseline`. The 95% interval holds for all `comparisons` at once (Bonferroni).

    Unless both have two seeds or more, it covers the problems alone, and so speaks only of these models.
    """
    level, problems = 1 - 0.025 / comparisons, baseline.shape[1]
    paired = arm.mean(axis=0) - baseline.mean(axis=0)
    mean, seeds = float(paired.mean()), min(len(baseline), len(arm))
    seeded, (spreads, by_problem) = seeds > 1, _variances(baseline, arm)
    by_seed = [(spread / len(table), len(table) - 1) for spread, table in zip(spreads, (baseline, arm), strict=False)]
    terms = [(by_problem, problems - 1), *by_seed]
    variance = sum(part for part, _ in terms)
    dof = variance**2 / sum(part**2 / degrees for part, degrees in terms) if variance > 1e-24 else 1.0
    half = float(stdtrit(dof, level)) * math.sqrt(variance)
    # If P problems all differ alike, that is as likely by chance as P heads in a row.
    decided = abs(mean) > half + 1e-12 and 0.5 ** np.count_nonzero(np.abs(paired) > 1e-12) <= 1 - level
    verdict: Verdict = "cannot tell" if not decided else "better" if (mean > 0) == higher_is_better else "worse"
    needed = None if decided or not seeded else _seeds_needed(mean, sum(spreads), by_problem, level, seeds)
    too_few = not decided and mean != 0 and not _detectable(mean, by_problem, problems - 1, level)
    interval = mean - half, mean + half
    return Difference(mean, interval, "seeds and problems" if seeded else "problems", verdict, needed, too_few)


def seeds_for(effect: float, baseline: Floats, arm: Floats) -> int | None:
    """Return the seeds per arm that detect a true difference of `effect` with 80% power, on these problems."""
    spreads, by_problem = _variances(baseline, arm)
    return next((n for n in range(2, MAX_SEEDS + 1) if _enough(effect, sum(spreads), by_problem, 0.975, n)), None)


def _variances(baseline: Floats, arm: Floats) -> tuple[list[float], float]:
    """Return each arm's variance over seeds, if both have several, and σ² / P."""
    tables = (baseline, arm) if min(len(baseline), len(arm)) > 1 else ()
    seen = float((arm.mean(axis=0) - baseline.mean(axis=0)).var(ddof=1))
    spreads = [float(table.mean(axis=1).var(ddof=1)) for table in tables]
    return spreads, max(0.0, seen - sum(map(_noise, tables))) / baseline.shape[1]


def _noise(table: Floats) -> float:
    """Return the variance of a problem's mean over seeds that neither the seed nor the problem explains."""
    residuals = table - table.mean(axis=0) - table.mean(axis=1, keepdims=True) + table.mean()
    return float((residuals**2).sum()) / ((table.shape[0] - 1) * (table.shape[1] - 1)) / len(table)


def _detectable(size: float, variance: float, dof: float, level: float) -> bool:
    return abs(size) > float(stdtrit(dof, level) + stdtrit(dof, 0.8)) * math.sqrt(variance)


def _seeds_needed(size: float, spread: float, by_problem: float, level: float, seeds: int) -> int | None:
    """Where the problems alone are too few, the count assumes that there will be enough of them."""
    counts = range(seeds + 1, MAX_SEEDS + 1)
    for floor in (by_problem, 0.0):
        place = bisect_left(counts, True, key=partial(_enough, size, spread, floor, level))
        if place < len(counts):
            return counts[place]
    return None


def _enough(size: float, spread: float, floor: float, level: float, seeds: int) -> bool:
    return _detectable(size, spread / seeds + floor, 2 * (seeds - 1), level)
