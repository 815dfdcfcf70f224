"""MaxRL (arXiv 2602.02710) divides by the group's mean reward, so that a rare success counts for more.

A = (R - mean) / (mean + 1e-6)
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stridewise.core.arrays import Floats
from stridewise.core.rollouts import Assignment, Group
from stridewise.methods.spec import CreditMethod
from stridewise.trainer.metrics import mean
from stridewise.utils.errors import InputError


@dataclass
class MaxRl(CreditMethod):
    name = "maxrl"
    presets = {name: {"credit": name}}

    def assign(self, groups: Sequence[Group]) -> Assignment:
        return Assignment([advantage for group in groups for advantage in _advantages(group)])


def _advantages(group: Group) -> list[Floats]:
    """A response that could not be judged stays out of the mean."""
    rewards = [r.reward for r in group.rollouts if r.reward is not None]
    if (lowest := min(rewards, default=0)) < 0:
        raise InputError(
            f"maxrl divides by the mean reward, so it needs rewards of 0 or more, and a response to {group.problem.id} "
            f"earned {lowest:g}. Shift the rewards, turn off any length penalty, or choose another method."
        )
    average = mean(rewards) or 0.0
    advantages = np.nan_to_num((group.rewards - average) / (average + 1e-6)) * (len(set(rewards)) > 1)
    return [np.full(len(r.tokens), advantage) for r, advantage in zip(group.rollouts, advantages, strict=True)]
