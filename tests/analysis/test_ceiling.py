"""Audits are simulated with known values, so the exact advantages can be scored as a credit."""

import numpy as np
import pytest

from stridewise.analysis.agreement import ceiling

AUDITS = 100


def simulated(rng, problems, continuations, prior, size=4, steps=4):
    """Return the exact advantages, their estimates and the noise, as [responses, steps], and each one's problem.

    Values are a martingale, in which some steps decide much and others little. A group shares its first estimate.
    """
    values = [np.repeat(rng.beta(*prior, problems), size)]
    for _ in range(steps - 1):
        firmness = rng.choice([1.0, 30.0], problems * size)
        before = values[-1].clip(1e-6, 1 - 1e-6)
        values.append(rng.beta(firmness * before, firmness * (1 - before)))
    values = np.stack([*values, rng.random(problems * size) < values[-1]], axis=1)
    halves = rng.binomial(continuations, values, (2, *values.shape)) / continuations
    halves[:, :, 0] = np.repeat(halves[:, ::size, 0], size, axis=1)
    first, second = np.diff(halves)
    return np.diff(values), (first + second) / 2, (first - second) / 2, np.repeat(np.arange(problems), size)


def correlation(first, second):
    return np.corrcoef(*((values - values.mean(axis=1, keepdims=True)).ravel() for values in (first, second)))[0, 1]


@pytest.mark.parametrize(
    ("problems", "continuations", "prior"), [(4, 1, (2, 2)), (10, 2, (2, 2)), (16, 8, (0.3, 2)), (32, 1, (0.3, 2))]
)
def test_even_the_exact_advantages_seldom_pass_the_ceiling(problems, continuations, prior):
    rng = np.random.default_rng(0)
    passed = passed_reliability = 0
    gaps = []
    for _ in range(AUDITS):
        exact, truth, noise, owners = simulated(rng, problems, continuations, prior)
        best = correlation(exact, truth)
        gaps.append(ceiling(truth, noise, owners).value - best)
        passed += gaps[-1] < 0
        passed_reliability += best > correlation(truth + noise, truth - noise)
    print(f"Of {AUDITS} audits, {passed} pass the ceiling, and {passed_reliability} the agreement of the halves.")
    assert passed <= 0.06 * AUDITS and passed_reliability > 0.8 * AUDITS
    assert problems < 8 or np.median(gaps) < 0.25, "a bound of 1 would hold too"
