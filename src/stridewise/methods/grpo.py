"""GRPO (arXiv 2402.03300): every token of a response gets

A = (R - mean) / (std + 1e-4)        over the group, std with n - 1
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stridewise.core.arrays import Floats
from stridewise.core.rollouts import Assignment, Group, rollouts_of
from stridewise.core.settings import Settings
from stridewise.methods.spec import CreditMethod


class GrpoSettings(Settings):
    """Other credits build on the group advantage too."""

    divide_by_std: bool = True
    """Divide by the standard deviation of the group's rewards."""


def group_advantages(rewards: Floats, settings: GrpoSettings) -> Floats:
    """Return one advantage per response. A missing reward (NaN) gets 0 and stays out of the mean."""
    known = rewards[~np.isnan(rewards)]
    if len(known) < 2 or known.min() == known.max():
        return np.zeros(len(rewards))
    scale = known.std(ddof=1) + 1e-4 if settings.divide_by_std else 1.0
    return np.nan_to_num((rewards - known.mean()) / scale)


def token_advantages(group: Group, settings: GrpoSettings) -> list[Floats]:
    advantages = group_advantages(group.rewards, settings)
    return [np.full(len(r.tokens), advantage) for r, advantage in zip(group.rollouts, advantages, strict=True)]


@dataclass
class GrpoCredit(CreditMethod):
    grpo: GrpoSettings

    name = "grpo"
    presets = {name: {"credit": name}}

    def assign(self, groups: Sequence[Group]) -> Assignment:
        return Assignment([advantage for group in groups for advantage in token_advantages(group, self.grpo)])


class EntropyControl:
    """An audit's control scales GRPO's advantage by each token's entropy, and so knows nothing of the steps."""

    name = "grpo x entropy"

    def assign(self, groups: Sequence[Group]) -> Assignment:
        pairs = zip(GrpoCredit(GrpoSettings()).assign(groups).advantages, rollouts_of(groups), strict=True)
        return Assignment([advantage * rollout.entropy for advantage, rollout in pairs])
