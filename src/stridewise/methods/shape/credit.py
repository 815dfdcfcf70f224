"""SHAPE (arXiv 2604.06636) and its baseline MRT (arXiv 2503.07572).

A response is cut into segments, and Φ_k is the chance of a right answer if one were forced before segment k. After
the last segment, Φ is the response's correctness. With L_k a segment's length and L_ref = max_new_tokens / K:

    γ_k = max(γ_min, 1 - (L_k / L_ref)(1 - γ_min))
    A_k = R - b + α (γ_k Φ_{k+1} - Φ_k)
    A_t = A_k · clip(1 + β z_t, 1 - c, 1 + c)          z_t: the entropy, standardised within its segment

MRT has A_t = R - b + α (R - Φ_k). No Φ includes a bonus or a penalty, so neither does an R that is compared with one.

A rollout potential is a mean reward instead, and the last is R. In a group with negative ones, the discount applies to
their excess over the lowest, so that it never pays for length.

L_k counts only the policy's tokens. The metric `potential_drops` is the share of segments with Φ_{k+1} < Φ_k, by which
the paper shows that MRT learns to lower its potential.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from stridewise.core.arrays import Floats
from stridewise.core.diagnostics import IdleCheck
from stridewise.core.rollouts import Assignment, Group, Rollout
from stridewise.methods.shape.potentials import CUTS, LAST_POTENTIAL, POTENTIALS, ZERO_POTENTIALS, PotentialProber
from stridewise.methods.shape.settings import ShapeSettings
from stridewise.methods.spec import CLIP_HIGHER, CreditMethod, Needs, Resources
from stridewise.trainer.metrics import mean
from stridewise.trainer.plan import Plan

_LOSS = {**CLIP_HIGHER, "loss.mini_batches": 4}
"""The paper has batches of 128 problems and mini-batches of 32."""


@dataclass
class _SegmentCredit(CreditMethod):
    shape: ShapeSettings

    columns = (CUTS, POTENTIALS, LAST_POTENTIAL)

    @property
    def needs(self) -> Needs:
        return Needs(
            branching=True,
            forced_answers=self.shape.must_force_answers,
            may_force_answers=self.shape.potential is None,
        )

    @property
    def needs_entropy(self) -> bool:
        return self.reads_entropy or self.shape.cuts == "entropy"

    def idle_checks(self) -> Sequence[IdleCheck]:
        return [ZERO_POTENTIALS]

    def build(self, plan: Plan, resources: Resources | None) -> Plan:
        return plan.changed(lambda phase: replace(phase, prober=PotentialProber(self.shape)))

    def assign(self, groups: Sequence[Group]) -> Assignment:
        advantages, drops = [], []
        for group in groups:
            baseline = (mean(r.reward for r in group.rollouts) or 0.0) if self.shape.baseline == "group" else 0.0
            potentials = {r: _potentials(r, r.reward) for r in group.rollouts if r.reward is not None and r.length}
            floor = min([0.0, *(values.min() for values in potentials.values())])
            for rollout in group.rollouts:
                advantages.append(np.zeros(len(rollout.tokens)))
                if rollout.reward is not None and rollout.length:
                    progress = self._progress(rollout, rollout.reward, potentials[rollout], floor)
                    advantages[-1][rollout.mask] = self._weighted(rollout, rollout.reward - baseline + progress)
                    drops += (np.diff(potentials[rollout]) < 0).tolist()
        return Assignment(advantages, metrics={"potential_drops": mean(drops)})

    @abstractmethod
    def _progress(self, rollout: Rollout, reward: float, potentials: Floats, floor: float) -> Floats:
        """Return the term that is added to R - b, for each of the policy's tokens."""

    def _weighted(self, rollout: Rollout, advantages: Floats) -> Floats:
        return advantages


@dataclass
class ShapeCredit(_SegmentCredit):
    max_new_tokens: int

    name = "shape"
    presets = {name: {"credit": name, **_LOSS}}
    reads_entropy = True

    def warnings(self) -> list[str]:
        return self.shape.voided_guarantees()

    def _progress(self, rollout: Rollout, reward: float, potentials: Floats, floor: float) -> Floats:
        shape = self.shape
        segment = _segment_of(rollout)
        lengths = np.bincount(segment, minlength=len(potentials) - 1)
        share = lengths / (self.max_new_tokens / shape.segments) if shape.length_discount else 1.0
        gamma = np.maximum(shape.gamma_min, 1 - share * (1 - shape.gamma_min))
        heights = potentials - floor
        return shape.alpha * (gamma * heights[1:] - heights[:-1])[segment]

    def _weighted(self, rollout: Rollout, advantages: Floats) -> Floats:
        shape = self.shape
        segment = _segment_of(rollout)
        lengths = np.bincount(segment)

        def segment_mean(values: Floats) -> Floats:
            return np.bincount(segment, values)[segment] / lengths[segment]

        entropy = rollout.entropy[rollout.mask]
        centred = entropy - segment_mean(entropy)
        z = centred / (np.sqrt(segment_mean(centred**2)) + 1e-6)
        return advantages * np.clip(1 + shape.token_weight * z, 1 - shape.token_clip, 1 + shape.token_clip)


class MrtCredit(_SegmentCredit):
    name = "mrt"
    presets = {name: {"credit": name, **_LOSS}}

    def _progress(self, rollout: Rollout, reward: float, potentials: Floats, floor: float) -> Floats:
        return self.shape.alpha * (reward - rollout.bonus - potentials[_segment_of(rollout)])


def _segment_of(rollout: Rollout) -> np.ndarray:
    """Return the segment of each of the policy's tokens."""
    return np.searchsorted(CUTS.of(rollout), np.flatnonzero(rollout.mask), side="right") - 1


def _potentials(rollout: Rollout, reward: float) -> Floats:
    """Return the potential before each segment, and the one after the last."""
    last = LAST_POTENTIAL.get(rollout)
    if last is None:
        last = min(max(reward - rollout.bonus, 0.0), 1.0) if rollout.correct is None else float(rollout.correct)
    return np.append(POTENTIALS.of(rollout), last)
