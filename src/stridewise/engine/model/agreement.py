"""Check a faster way of running a model against the model's own forward pass."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

TOLERANCES = {torch.float32: 0.01, torch.float16: 0.05, torch.bfloat16: 0.2}
"""The share of its spread by which a result may be off.

In SmolLM2 and GPT-2, rounding moves the logits by up to 0.015 of their spread in float16 and 0.085 in bfloat16, and
both passes round. A lost prompt or another row's cache moves them by 0.28 or more.
"""


def agrees(compute: Callable[[], Sequence[Tensor]], expected: Sequence[Tensor], dtype: torch.dtype) -> bool:
    """Say whether `compute` runs, and gives the expected tensors up to the rounding of matmuls in `dtype`."""
    try:
        found = compute()
    except torch.OutOfMemoryError:
        raise
    except Exception:  # A model that does not support a call may fail in any way.
        return False
    pairs = zip(map(_centred, found), map(_centred, expected), strict=True)
    return all((ours - theirs).norm() <= TOLERANCES[dtype] * theirs.norm() for ours, theirs in pairs)


def _centred(values: Tensor) -> Tensor:
    """Logits often share a large offset, which changes no probability and would hide a fault."""
    values = values.float()
    return values - values.mean(dim=-1, keepdim=True)
