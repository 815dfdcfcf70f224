"""Token regression, our own credit, adds to RAFT's A = R what each token has been seen to do for the reward.

With s = 1 - π(token) the surprise of a sampled token, a response's feature x_v is the sum of s over its tokens that are
v. Features and rewards are centred within each group. Over all groups so far, with older steps discounted:

    w_v = Σ x_v R / (Σ x_v² + ridge) · max(0, 1 - 1 / z_v²)        z_v: Σ x_v R over its standard error
    A_t = R + w_{token t} · s_t

So a token that was no choice, or whose effect is within noise, keeps A = R.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from pydantic import Field
from safetensors.numpy import load, save

from stridewise.core.settings import Settings
from stridewise.core.types import Assignment, Floats, Group, Rollout, rollouts_of
from stridewise.methods.spec import CreditMethod, Resources
from stridewise.trainer.plan import Plan

RIDGE = 4.0
"""A token's slope is halved until it has been a surprise about this many times."""


class RegressionSettings(Settings):
    weight: float = Field(1.0, ge=0)
    """This scales the tokens' own credit beside A = R. With 0 the method is raft."""
    decay: float = Field(0.9, ge=0, le=1)
    """Each step multiplies the weight of all earlier steps by this. With 0, a step is fitted alone."""


class TokenSlopes:
    """For each token id, it keeps Σ x R, Σ x², and the variance that Σ x R would have if the token had no effect."""

    def __init__(self) -> None:
        self._sums: Floats = np.zeros((3, 0))

    def add(self, groups: Sequence[Group], decay: float) -> None:
        size = max((int(r.tokens.max(initial=0)) + 1 for r in rollouts_of(groups)), default=0)
        self._sums = np.pad(self._sums, ((0, 0), (0, max(size - self._sums.shape[1], 0))))
        self._sums *= np.array([[decay], [decay], [decay**2]])
        for group in groups:
            if len(judged := [r for r in group.rollouts if r.reward is not None]) < 2:
                continue
            ids = np.unique(np.concatenate([r.tokens for r in judged]))
            x = np.array([np.bincount(np.searchsorted(ids, r.tokens), _surprise(r), len(ids)) for r in judged])
            x, rewards = x - x.mean(axis=0), np.array([r.reward for r in judged], float)
            squares = (x**2).sum(axis=0)
            self._sums[:, ids] += (rewards - rewards.mean()) @ x, squares, squares * rewards.var()

    @property
    def slopes(self) -> Floats:
        products, squares, noise = self._sums
        kept = 1 - np.divide(noise, products**2, out=np.ones_like(noise), where=products**2 > noise)
        return products / (squares + RIDGE) * kept

    def save(self, folder: Path) -> None:
        (folder / "sums.safetensors").write_bytes(save({"sums": self._sums}))

    def load(self, folder: Path) -> None:
        self._sums = load((folder / "sums.safetensors").read_bytes())["sums"]


@dataclass
class TokenRegression(CreditMethod):
    regression: RegressionSettings

    name = "token-regression"
    presets = {name: {"credit": name}}
    reads_tokens = True
    reads_logprobs = True
    reads_earlier_steps = True

    @cached_property
    def _table(self) -> TokenSlopes:
        return TokenSlopes()

    def build(self, plan: Plan, resources: Resources | None) -> Plan:
        return replace(plan, state={**plan.state, "slopes": self._table})

    def assign(self, groups: Sequence[Group]) -> Assignment:
        self._table.add(groups, self.regression.decay)
        slopes, rollouts = self.regression.weight * self._table.slopes, list(rollouts_of(groups))
        own = [slopes[r.tokens] * _surprise(r) for r in rollouts]
        advantages = [(r.reward or 0.0) + credit for r, credit in zip(rollouts, own, strict=True)]
        largest = max((float(np.abs(credit).max(initial=0)) for credit in own), default=0.0)
        return Assignment(advantages, metrics={"largest_token_credit": largest})


def _surprise(rollout: Rollout) -> Floats:
    return np.where(rollout.mask, -np.expm1(rollout.logprobs.astype(float)), 0.0)
