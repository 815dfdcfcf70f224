"""A loss of your own: stridewise train ... --set loss.kind=examples/loss.py:soft_sequence"""

import torch


def soft_sequence(logprobs, old_logprobs, advantages, mask, temperature=0.05):
    """Replace GSPO's clip with a smooth gate on the response's mean probability ratio."""
    ratio = (((logprobs - old_logprobs) * mask).sum(-1, keepdim=True) / mask.sum(-1, keepdim=True)).exp()
    gate = 4 * temperature * torch.sigmoid((ratio - 1) / temperature)
    return -gate * advantages
