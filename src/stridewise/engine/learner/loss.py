"""The loss of each token. With ρ = π / π_old and d = log π_ref - log π, it is

    weight · policy loss + kl · ρ (e^d - d - 1) - entropy · H

The factor ρ makes the KL term's gradient that of the true KL(π || π_ref), as in TRL.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from stridewise.core.loss import Loss, LossInputs
from stridewise.core.types import Rollout
from stridewise.utils.errors import InputError


def token_losses(
    loss: Loss, inputs: LossInputs, weight: Tensor, rollouts: Sequence[Rollout]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each token's loss, whether it was clipped, and its estimate of the KL.

    For a loss of whole responses, `inputs` must hold exactly the policy tokens of `rollouts`.
    """
    if loss.whole_responses:
        losses, clipped = map(torch.cat, zip(*_response_losses(loss, inputs, rollouts), strict=True))
    else:
        losses, clipped = loss.policy(inputs)
    losses, kl = weight * losses, torch.zeros_like(losses)
    if loss.kl:
        distance = inputs.ref_logprobs - inputs.logprobs
        kl = (inputs.logprobs - inputs.old_logprobs).exp() * (distance.exp() - distance - 1)
        losses = losses + loss.kl * kl
    if loss.entropy:
        losses = losses - loss.entropy * inputs.entropy
    return losses, clipped, kl


def _response_losses(loss: Loss, inputs: LossInputs, rollouts: Sequence[Rollout]) -> Iterator[tuple[Tensor, Tensor]]:
    """The policy loss sees one response at a time, so that it cannot depend on micro-batches or ranks."""
    lengths = [rollout.length for rollout in rollouts]
    split = {name: values.split(lengths) for name, values in vars(inputs).items() if values is not None}
    for index, rollout in enumerate(rollouts):
        mask = torch.as_tensor(rollout.mask[None], device=inputs.logprobs.device)
        rows = {name: own[index].new_zeros(mask.shape).masked_scatter(mask, own[index]) for name, own in split.items()}
        losses, clipped = loss.policy(LossInputs(**vars(inputs) | rows))
        losses = _checked(loss.name, losses, mask, [split["logprobs"][index], split["entropy"][index]])
        yield losses, (torch.zeros_like(mask) if clipped is None else clipped)[mask]


def _checked(name: str, losses: object, mask: Tensor, sources: Sequence[Tensor]) -> Tensor:
    """Return the losses of the policy's tokens. A loss for the whole response counts for each of them."""
    if not isinstance(losses, Tensor) or losses.shape not in (mask.shape, (1,), (1, 1)):
        found = f"the shape {list(losses.shape)}" if isinstance(losses, Tensor) else f"a {type(losses).__name__}"
        raise InputError(
            f"The loss {name} returned {found} for log-probs of the shape {list(mask.shape)}. Return a tensor of "
            "[responses, tokens] or [responses], and leave the averaging to loss.mean."
        )
    own = losses.expand(mask.shape)[mask]
    if not own.isfinite().all():
        raise InputError(f"The loss {name} returned a NaN or an infinite value. Look for a division by zero in it.")
    raw = torch.autograd.grad(own.sum(), sources, retain_graph=True, allow_unused=True) if own.requires_grad else ()
    gradients = [gradient for gradient in raw if gradient is not None]
    if not gradients:
        raise InputError(f"The loss {name} returned a value with no gradient. Compute it from logprobs with torch.")
    if not torch.cat(gradients).isfinite().all():
        raise InputError(f"The loss {name} has a NaN or an infinite gradient. Look for a root or a log of 0 in it.")
    return own
