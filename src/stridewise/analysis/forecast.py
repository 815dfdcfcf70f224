"""Estimate how a change of the weights changes the mean reward, from rollouts of the weights before it.

    change = mean(w · (R − the mean of the group's other rewards))

w is a response's probability after the change over that before. Its mean is 1, and the baseline does not depend on the
response, so the estimate is unbiased.

Its interval is that of this one step's effect. Another seed gives other gradients, so forecasts may vary more between
audits than their intervals say. If the audited problems are answered again for lack of further ones, the forecast
includes what the step has memorised.
"""

from collections.abc import Sequence

import numpy as np

from stridewise.analysis.estimates import mean_interval
from stridewise.core.arrays import Floats
from stridewise.core.estimate import Estimate
from stridewise.core.rollouts import Group, Rollout, rollouts_of

GRADIENT_BATCHES = 16
KL_PER_TOKEN = 0.01
KL_PER_RESPONSE = 1.0
"""The variance of w grows exponentially with a response's KL, so long responses take a smaller step."""


def target_kl(rollouts: Sequence[Rollout]) -> float:
    """Return the KL per token by which a forecast moves the policy."""
    length = float(np.mean([rollout.length for rollout in rollouts]))
    return min(KL_PER_TOKEN, KL_PER_RESPONSE / length)


def gradient_batches(groups: Sequence[Group]) -> list[list[Group]]:
    parts = np.array_split(np.arange(len(groups)), min(GRADIENT_BATCHES, len(groups)))
    return [[groups[place] for place in part] for part in parts]


def informative(groups: Sequence[Group]) -> list[Group]:
    """Return the groups with only the responses whose w counts: judged ones, where the rewards differ."""
    return [
        group.with_rollouts(r for r in group.rollouts if r.reward is not None and not group.uniform) for group in groups
    ]


def changes_by_problem(groups: Sequence[Group], log_ratios: Floats) -> Floats:
    """Return the change on each problem that was judged twice. `log_ratios` is log w of the `informative` rollouts."""
    weights = dict(zip(rollouts_of(informative(groups)), np.exp(log_ratios), strict=True))
    changes: dict[str, list[float]] = {}
    for group in groups:
        judged = group.with_rollouts(r for r in group.rollouts if r.reward is not None)
        if (count := len(judged.rollouts)) > 1:
            over_others = (judged.rewards - judged.rewards.mean()) * count / (count - 1)
            change = np.mean(over_others * [weights.get(r, 0.0) for r in judged.rollouts])
            changes.setdefault(group.problem.id, []).append(float(change))
    return np.array([np.mean(of_problem) for of_problem in changes.values()])


def mean_estimate(changes: Floats) -> Estimate | None:
    """Return None for a single problem, which gives no interval."""
    interval = mean_interval(changes.tolist())
    return Estimate(float(changes.mean()), interval) if interval else None
