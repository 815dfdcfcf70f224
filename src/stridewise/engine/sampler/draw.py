"""The one place where tokens are drawn from logits, for the built-in samplers and for vLLM in this process."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stridewise.core.arrays import Floats
from stridewise.engine.model.logprobs import distribution
from stridewise.utils.errors import RunError


class Drawn(NamedTuple):
    """Tokens with their statistics, each as [rows, draws]."""

    tokens: Tensor
    logprobs: Tensor
    """log π, after the temperature and without the guide."""
    entropy: Tensor
    logratios: Tensor
    """log π - log μ, which is exactly 0 where no guide steers."""


def draw_tokens(
    logits: Tensor,  # [rows, vocabulary]
    thresholds: Tensor,  # [rows, draws]
    temperatures: Tensor,  # [rows, 1]
    greedy: Tensor | None,  # [rows, 1], or None if no row is greedy
    bias: Tensor | None,  # [rows, vocabulary], or None if no row is steered
) -> Drawn:
    """Draw one token for each threshold: the first at which the cumulative probability reaches it.

    Thresholds are uniform in (0, 1], so a token of probability 0 is never drawn. A greedy row takes its likeliest
    token, and must have a temperature of 1 here. The host does not wait for the device.
    """
    logprobs, probabilities, entropy = distribution(logits, temperatures)
    scores = logprobs
    if bias is not None:
        steered = bias.any(dim=-1, keepdim=True)
        scores = logprobs + bias
        guided_probabilities = scores.softmax(dim=-1)
        torch.where(steered, guided_probabilities, probabilities, out=probabilities)

    tokens = _invert(probabilities.cumsum_(dim=-1), thresholds)
    if greedy is not None:
        tokens = torch.where(greedy, scores.argmax(dim=-1, keepdim=True), tokens)

    token_logprobs = logprobs.gather(1, tokens)
    if bias is None:
        logratios = torch.zeros_like(token_logprobs)
    else:
        guided_logprobs = guided_probabilities.gather(1, tokens).log()
        logratios = torch.where(steered, token_logprobs - guided_logprobs, 0.0)
    return Drawn(tokens, token_logprobs, entropy[:, None].expand_as(tokens), logratios)


def check_finite(records: Floats) -> None:
    """Refuse draws from logits that were not finite. `records` is [..., 4], with the fields of `Drawn` on the host."""
    if np.isnan(records).any():
        raise RunError("The model's output is not finite. If training made it so, try a lower --lr.")


def _invert(cumulative: Tensor, thresholds: Tensor) -> Tensor:
    """Invert the cumulative distribution, which on a CPU is many times faster than torch.multinomial."""
    total = cumulative[:, -1:]
    last_token = cumulative.shape[-1] - 1
    return torch.searchsorted(cumulative, thresholds * total).clamp_(max=last_token)
