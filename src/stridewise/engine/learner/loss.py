"""The loss of each token. With ρ = π / π_old and d = log π_ref - log π, it is

    importance · (weight · policy loss + kl · ρ (e^d - d - 1)) - entropy · H

The weight is the credit's, and the importance weight corrects for the sampler. The entropy needs no correction, since
it does not depend on which token was drawn. The factor ρ makes the KL term's gradient that of the true KL(π || π_ref),
as in TRL.

An episode whose context was rewritten has several rows, and counts as one response. A loss of whole responses needs all
those rows in one pass, so its memory grows with the episode and not with the longest row.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stridewise.core.loss import Loss, LossInputs
from stridewise.core.rollouts import Rollout
from stridewise.engine.learner.totals import Sums, Totals
from stridewise.engine.model.packing import upload
from stridewise.utils.errors import InputError


def token_losses(
    loss: Loss, inputs: LossInputs, weight: Tensor, importance: Tensor, rollouts: Sequence[Rollout], totals: Totals
) -> Tensor:
    """Return each token's loss. Add the clipped tokens, the estimate of the KL and the loss's faults to `totals`.

    For a loss of whole responses, `inputs` must hold exactly the policy tokens of `rollouts`.
    """
    clipped: Tensor | None
    if loss.whole_responses:
        losses, clipped = _response_losses(loss, inputs, rollouts, totals)
    else:
        losses, clipped = loss.policy(inputs)
    if clipped is not None:
        totals.add(clipped=clipped)
    losses = weight * losses
    if loss.kl:
        assert inputs.ref_logprobs is not None
        distance = inputs.ref_logprobs - inputs.logprobs
        kl = (inputs.logprobs - inputs.old_logprobs).exp() * (distance.exp() - distance - 1)
        totals.add(kl=kl)
        losses = losses + loss.kl * kl
    losses = importance * losses
    if loss.entropy:
        losses = losses - loss.entropy * inputs.entropy
    return losses


def check_finite(loss: Loss, sums: Sums) -> None:
    """Raise the faults that `token_losses` counted. Raising them at once would cost a sync for each response."""
    if sums.nonfinite_losses:
        raise InputError(
            f"The loss {loss.name} returned a NaN or an infinite value. Look for a division by zero in it."
        )
    if sums.nonfinite_gradients:
        raise InputError(
            f"The loss {loss.name} has a NaN or an infinite gradient. Look for a root or a log of 0 in it."
        )


def _response_losses(
    loss: Loss, inputs: LossInputs, rollouts: Sequence[Rollout], totals: Totals
) -> tuple[Tensor, Tensor]:
    """The policy loss sees one whole episode at a time, so that it cannot depend on micro-batches or ranks."""
    lengths = [rollout.length for rollout in rollouts]
    split = {name: values.split(lengths) for name, values in vars(inputs).items() if values is not None}
    every = upload(np.concatenate([np.flatnonzero(rollout.mask) for rollout in rollouts]), inputs.logprobs.device)
    all_losses = []
    all_clipped = []
    for index, (rollout, places) in enumerate(zip(rollouts, every.split(lengths), strict=True)):
        blank = inputs.logprobs.new_zeros(1, len(rollout.mask))
        rows = {name: blank.index_copy(1, places, parts[index][None]) for name, parts in split.items()}
        losses, clipped = loss.policy(LossInputs(**vars(inputs) | rows))
        losses = _per_token(loss.name, losses, blank.shape).index_select(0, places)
        gradient = _gradient(loss.name, losses, [split["logprobs"][index], split["entropy"][index]])
        totals.add(nonfinite_losses=~losses.isfinite(), nonfinite_gradients=~gradient.isfinite())
        all_losses.append(losses)
        all_clipped.append((blank if clipped is None else clipped)[0].index_select(0, places))
    return torch.cat(all_losses), torch.cat(all_clipped)


def _per_token(name: str, losses: object, shape: torch.Size) -> Tensor:
    """A loss for the whole response counts for each of its tokens."""
    if not isinstance(losses, Tensor) or losses.shape not in (shape, (1,), (1, 1)):
        found = f"the shape {list(losses.shape)}" if isinstance(losses, Tensor) else f"a {type(losses).__name__}"
        raise InputError(
            f"The loss {name} returned {found} for log-probs of the shape {list(shape)}. Return a tensor of "
            "[responses, tokens] or [responses], and leave the averaging to loss.mean."
        )
    return losses.expand(shape)[0]


def _gradient(name: str, losses: Tensor, sources: Sequence[Tensor]) -> Tensor:
    raw: Sequence[Tensor | None] = ()
    if losses.requires_grad:
        raw = torch.autograd.grad(losses.sum(), sources, retain_graph=True, allow_unused=True)
    gradients = [gradient for gradient in raw if gradient is not None]
    if not gradients:
        raise InputError(f"The loss {name} returned a value with no gradient. Compute it from logprobs with torch.")
    return torch.cat(gradients)
