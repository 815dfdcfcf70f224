"""The loss of each token. With ρ = π / π_old and d = log π_ref - log π:

    loss = -weight · min(ρ A, clip(ρ) A) + kl · ρ (e^d - d - 1) - entropy · H

The factor ρ makes the KL term's gradient that of the true KL(π || π_ref), as in TRL.
"""

import torch
from torch import Tensor

from stridewise.core.loss import Loss


def token_losses(
    loss: Loss,
    logprobs: Tensor,
    old: Tensor,
    advantage: Tensor,
    weight: Tensor,
    entropy: Tensor,
    reference: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's loss, whether the clip took its gradient, and its estimate of the KL."""
    ratio = (logprobs - old).exp()
    plain, clipped = ratio * advantage, ratio.clamp(1 - loss.clip_low, 1 + loss.clip_high) * advantage
    losses = -weight * torch.minimum(plain, clipped)
    kl = torch.zeros_like(losses)
    if reference is not None:
        distance = reference - logprobs
        kl = ratio * (distance.exp() - distance - 1)
        losses = losses + loss.kl * kl
    if loss.entropy:
        losses = losses - loss.entropy * entropy
    return losses, clipped < plain, kl
