"""Compute log-probs and entropies a few rows at a time, so that no float32 copy of all logits is ever made."""

from typing import Any

import torch
from torch import Tensor


def logits_at_once(device: str) -> int:
    """Return as many logits as stay in a CPU's cache, or as keep a GPU busy."""
    return 2**20 if device == "cpu" else 2**25


def rows_at_once(logits: Tensor) -> int:
    return max(1, logits_at_once(logits.device.type) // logits.shape[-1])


def distribution(logits: Tensor, temperature: float | Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the log-probs, probabilities and entropies of [rows, vocabulary] logits, for sampler and learner alike."""
    logprobs = (logits.float() / temperature).log_softmax(dim=-1)
    logprobs.clamp_(min=-1e30)  # This makes 0 * log 0 equal 0.
    probabilities = logprobs.exp()
    return logprobs, probabilities, -torch.linalg.vecdot(probabilities, logprobs)


def token_statistics(logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Return each target's log-prob and each row's entropy. If they need a gradient, `logits` is overwritten."""
    return _TokenStatistics.apply(logits, targets, temperature)


class _TokenStatistics(torch.autograd.Function):
    """One buffer holds the logits, then the probabilities, and then the gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        chosen, entropy = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(2))
        buffer, size = logits.detach(), rows_at_once(logits)
        for start in range(0, len(logits), size):
            rows = slice(start, start + size)
            logprobs, probabilities, entropy[rows] = distribution(buffer[rows], temperature)
            chosen[rows] = logprobs.gather(1, targets[rows, None])[:, 0]
            if ctx.needs_input_grad[0]:
                buffer[rows] = probabilities
        ctx.save_for_backward(buffer, targets, chosen, entropy)
        ctx.temperature = temperature
        ctx.set_materialize_grads(False)
        return chosen, entropy

    @staticmethod
    def backward(ctx: Any, by_chosen: Tensor | None, by_entropy: Tensor | None) -> tuple[Tensor, None, None]:
        """With z the logits over the temperature: d log p_y / dz = onehot(y) - p, and dH / dz = -p (log p + H).

        The target's entry comes from its float32 log-prob, since in bfloat16 1 - p would be mostly rounding.
        """
        buffer, targets, chosen, entropy = ctx.saved_tensors
        slope = torch.zeros_like(chosen) if by_chosen is None else by_chosen / ctx.temperature
        at_target = -chosen.expm1() * slope
        size = rows_at_once(buffer)
        if by_entropy is None:
            for p, factor in zip(buffer.split(size), (-slope).split(size), strict=True):
                p.mul_(factor[:, None])
        else:
            bonus = by_entropy / ctx.temperature
            at_target -= bonus * chosen.exp() * (chosen + entropy)
            parts = (values.split(size) for values in (buffer, -bonus, -slope - bonus * entropy))
            for p, by_log, constant in zip(*parts, strict=True):
                p.mul_(p.float().log().clamp_(min=-1e3).mul_(by_log[:, None]).add_(constant[:, None]))
        rows = torch.arange(len(buffer), device=buffer.device)
        buffer[rows, targets] = at_target.to(buffer.dtype)  # On a CPU, scatter_ would copy all of it to float32.
        return buffer, None, None
