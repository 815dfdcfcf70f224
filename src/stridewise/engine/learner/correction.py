"""The correction for whatever sampled the tokens, and the guard against a sampler that runs another model.

A sampler's distribution differs from the learner's π_old by its rounding, and by the updates that it has not yet got.
Truncated importance sampling weights each sampled token's loss by min(π_old / π_sampler, cap). A guide's ratio is no
part of that: a rollout's log-probs leave out the guide's bias, and the method puts that ratio into `Rollout.weight`.

The weight corrects the choice of each token, but not how likely its context was, nor the tokens after it. With the
sampler μ, A = R, a constant mean and no token at the cap, the expected gradient is that of PPO's surrogate objective:

    Σ_t E_{context ~ μ} Σ_v π(v | context) Q_μ(context, v)        Q_μ: the mean reward if μ goes on after v

That equals the gradient of the expected reward if μ = π, or if a response has one token.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from stridewise.core.rollouts import Rollout
from stridewise.engine.learner.totals import Sums
from stridewise.engine.settings import GAP_CAP, MAX_GAP
from stridewise.utils.errors import RunError

FEW_TOKENS = 32
"""The least number of tokens over which a gap is averaged, since in bfloat16 a single token can be far off."""

ROUNDING = 2e-5
"""The mean gap that float32's rounding stays under."""

NEGLIGIBLE = 1e-4
"""A token's gap below which its weight is exactly 1. Adam would blow float32's noise up where gradients cancel."""


@dataclass(frozen=True)
class TruncatedIS:
    cap: float = GAP_CAP
    max_gap: float = MAX_GAP

    def weights(self, old_logprobs: Tensor, sampler_logprobs: Tensor, sampled: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's weight, and whether the cap cut it. A token that no sampler drew has a weight of 1."""
        log_ratio = old_logprobs - sampler_logprobs
        ratio = torch.where(sampled & (log_ratio.abs() > NEGLIGIBLE), log_ratio.exp(), 1.0)
        return ratio.clamp(max=self.cap), ratio > self.cap

    def check(self, sums: Sums, step: int) -> None:
        """Stop the run if fresh rollouts are far from the learner. Older ones differ from it with good reason."""
        if sums.fresh_gap / max(sums.fresh_tokens, FEW_TOKENS) > self.max_gap:
            raise RunError(
                f"In step {step} the sampler's log-probs differ from the learner's by "
                f"{sums.fresh_gap / sums.fresh_tokens:.2f} a token, which is more than rounding "
                f"(max_gap={self.max_gap:g}). With a server, see that no other run uses it and that it was not "
                "restarted. Otherwise try dtype=float32, or raise max_gap."
            )


DEFAULT_CORRECTION = TruncatedIS()


def is_sampled(rollout: Rollout) -> bool:
    return rollout.weights_version is not None


def is_fresh(rollout: Rollout, step: int) -> bool:
    """Return whether the weights that sampled the rollout are those with which the step begins."""
    return rollout.weights_version == step - 1


def is_exact(sums: Sums) -> bool:
    """Return whether enough fresh tokens show that the sampler differs from the learner by float32's rounding alone."""
    return sums.fresh_tokens >= FEW_TOKENS and sums.fresh_gap < ROUNDING * sums.fresh_tokens
