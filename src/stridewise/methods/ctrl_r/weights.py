"""The importance weights that correct any credit for sampling from μ in place of π:

w    = Π_t π(x_t) / μ(x_t)                      kept in logs, clamped to ±20
loss = (w^β, capped at 2, normalised to mean 1 over the step) · the PPO loss

With `beta = 1`, a wide clamp, no cap and no normalising, that is plain importance sampling. The metric
`effective_sample_size` is (Σ weight)² / Σ weight², and `log_weight` is the mean of log w before the clamp.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stridewise.core.arrays import Floats, Metrics
from stridewise.core.protocols import Credit
from stridewise.core.rollouts import Assignment, Group, rollouts_of
from stridewise.methods.ctrl_r.settings import CtrlRSettings


def scaled_weights(log_weights: Floats, settings: CtrlRSettings) -> Floats:
    weights = np.exp(settings.beta * np.clip(log_weights, -settings.clamp, settings.clamp))
    weights = np.minimum(weights, settings.cap or np.inf)
    return weights / weights.mean() if settings.normalise else weights


@dataclass(frozen=True)
class ImportanceWeighted:
    base: Credit
    settings: CtrlRSettings

    def assign(self, groups: Sequence[Group]) -> Assignment:
        base = self.base.assign(groups)
        rollouts = list(rollouts_of(groups))
        if not rollouts:
            return base
        log_weights = np.array([r.guidance.logratios.sum(dtype=np.float64) if r.guidance else 0.0 for r in rollouts])
        weights = scaled_weights(log_weights, self.settings)
        per_token = base.weights or [np.ones(len(r.tokens)) for r in rollouts]
        effective = float(weights.sum() ** 2 / (weights**2).sum())
        metrics: Metrics = {
            "effective_sample_size": effective,
            "effective_share": effective / len(weights),
            "weight_min": float(weights.min()),
            "weight_max": float(weights.max()),
            "log_weight": float(log_weights.mean()),
        }
        weighted = [weight * of_tokens for weight, of_tokens in zip(weights, per_token, strict=True)]
        return Assignment(base.advantages, weighted, base.metrics | metrics)
