"""SHAPE (arXiv 2604.06636) and its baseline MRT (arXiv 2503.07572).

A response is cut into segments, and Φ_k is the chance of a right answer if one were forced before segment k. After
the last segment, Φ is the response's correctness. With L_k a segment's length and L_ref = max_new_tokens / K:

    γ_k = max(γ_min, 1 - (L_k / L_ref)(1 - γ_min))
    A_k = R - b + α (γ_k Φ_{k+1} - Φ_k)
    A_t = A_k · clip(1 + β z_t, 1 - c, 1 + c)          z_t: the entropy, standardised within its segment

MRT has A_t = R - b + α (R - Φ_k).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import Field

from stridewise.core.settings import Settings
from stridewise.core.types import Assignment, Floats, Group, Rollout
from stridewise.trainer.metrics import mean


class ShapeSettings(Settings):
    """The segments, probes and credit of shape. mrt has the same, but for the discount and the token weights."""

    segments: int = Field(8, ge=1)
    """K, the most segments in a response. Short responses want fewer."""
    cuts: Literal["entropy", "equal", "newline"] = "entropy"
    """Cut before uncertain tokens; or, as ablations, into equal lengths or after `separator`."""
    percentile: float = Field(80.0, ge=0, le=100)
    """A cut may come before a token whose entropy exceeds this percentile of its response's."""
    separator: str = Field("\n", min_length=1)
    """What ends a line, for `cuts = "newline"`."""
    potential: Literal["sampled", "likelihood"] = "sampled"
    """The share of right forced answers, or the likelihood of the gold answer after the cue."""
    probes: int = Field(8, ge=1)
    """m, the forced answers at each cut."""
    probe_tokens: int = Field(16, ge=1)
    """The length limit of a forced answer."""
    alpha: float = Field(0.3, ge=0)
    """α, the weight of progress beside the outcome."""
    gamma_min: float = Field(0.9, ge=0, le=1)
    """The discount of a segment of L_ref tokens or more."""
    length_discount: bool = True
    """False is an ablation: every segment has the discount `gamma_min`."""
    token_weight: float = Field(0.2, ge=0)
    """β, how far entropy moves credit within a segment. 0 is an ablation."""
    token_clip: float = Field(0.3, ge=0, le=1)
    """c: a token's weight stays within 1 ± c."""
    baseline: Literal["none", "group"] = "none"
    """b: nothing, as in the paper, or the group's mean reward."""

    def voided_guarantees(self) -> list[str]:
        alpha, spread, m = self.alpha, self.token_clip if self.token_weight else 0.0, self.probes
        voided = []
        if alpha >= 0.5:
            voided.append(
                f"With shape.alpha={alpha:g}, a segment of a wrong response can outrank one of a right response. "
                "Keep it below 0.5."
            )
        elif (1 - spread) * (1 - alpha) <= (1 + spread) * alpha:
            voided.append(
                f"With shape.alpha={alpha:g} and shape.token_clip={spread:g}, a token of a wrong response can outrank "
                f"one of a right response. Keep alpha below {(1 - spread) / 2:g}."
            )
        if self.potential == "likelihood" and self.gamma_min < 1:
            voided.append(
                "With shape.potential=likelihood, a small rise in potential can earn a negative bonus, "
                "unless shape.gamma_min is 1."
            )
        elif self.gamma_min <= (m - 1) / m:
            voided.append(
                f"With shape.gamma_min={self.gamma_min:g} and shape.probes={m}, a rise in potential can earn no bonus. "
                f"Keep gamma_min above {(m - 1) / m:g}."
            )
        return voided


@dataclass(frozen=True)
class ShapeCredit:
    settings: ShapeSettings
    max_new_tokens: int

    def assign(self, groups: Sequence[Group]) -> Assignment:
        return _assign(groups, self.settings, self._advantages)

    def _advantages(self, rollout: Rollout, reward: float, baseline: float) -> Floats:
        s, (segment, potentials) = self.settings, _segments(rollout, reward)
        lengths = np.bincount(segment, minlength=len(potentials) - 1)
        share = lengths / (self.max_new_tokens / s.segments) if s.length_discount else 1.0
        gamma = np.maximum(s.gamma_min, 1 - share * (1 - s.gamma_min))
        per_segment = reward - baseline + s.alpha * (gamma * potentials[1:] - potentials[:-1])

        def segment_mean(values: Floats) -> Floats:
            return np.bincount(segment, values)[segment] / lengths[segment]

        entropy = rollout.entropy[rollout.mask]
        centred = entropy - segment_mean(entropy)
        z = centred / (np.sqrt(segment_mean(centred**2)) + 1e-6)
        return per_segment[segment] * np.clip(1 + s.token_weight * z, 1 - s.token_clip, 1 + s.token_clip)


@dataclass(frozen=True)
class MrtCredit:
    settings: ShapeSettings

    def assign(self, groups: Sequence[Group]) -> Assignment:
        return _assign(groups, self.settings, self._advantages)

    def _advantages(self, rollout: Rollout, reward: float, baseline: float) -> Floats:
        segment, potentials = _segments(rollout, reward)
        return reward - baseline + self.settings.alpha * (reward - potentials[segment])


def _segments(rollout: Rollout, reward: float) -> tuple[np.ndarray, Floats]:
    """The segment of each of the policy's tokens, and the potentials with the one after the last segment."""
    assert rollout.cuts is not None and rollout.potentials is not None
    last = min(max(reward, 0.0), 1.0) if rollout.correct is None else float(rollout.correct)
    segment = np.searchsorted(rollout.cuts, np.flatnonzero(rollout.mask), side="right") - 1
    return segment, np.append(rollout.potentials, last)


def _assign(
    groups: Sequence[Group], settings: ShapeSettings, formula: Callable[[Rollout, float, float], Floats]
) -> Assignment:
    advantages = []
    for group in groups:
        baseline = (mean(r.reward for r in group.rollouts) or 0.0) if settings.baseline == "group" else 0.0
        for rollout in group.rollouts:
            advantages.append(np.zeros(len(rollout.tokens)))
            if rollout.reward is not None and rollout.length:
                advantages[-1][rollout.mask] = formula(rollout, rollout.reward, baseline)
    return Assignment(advantages)
