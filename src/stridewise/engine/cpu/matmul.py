"""Matmuls that are faster than torch's own when a CPU decodes a few rows."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


def can_pack(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.backends.mkl.is_available()


def packed_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """On a CPU the weight is copied into oneDNN's own layout, which saves up to half of the time for a few rows."""
    onednn = torch.ops.mkldnn
    if not can_pack(weight.device, weight.dtype):
        return lambda x: nn.functional.linear(x, weight, bias)
    packed = onednn._reorder_linear_weight(weight.contiguous(), 32)
    return lambda x: onednn._linear_pointwise(x, packed, bias, "none", [], "")


class FewRowsLinear(nn.Module):
    """For a few float32 rows, MKL computes W xᵀ twice as fast as x Wᵀ, for which it first copies W.

    It is slower than a packed weight, but needs no memory.
    """

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, x: Tensor) -> Tensor:
        assert isinstance(self.weight, Tensor) and not isinstance(self.bias, nn.Module)
        rows = x.reshape(-1, x.shape[-1])
        if len(rows) not in range(4, 64):
            return nn.functional.linear(x, self.weight, self.bias)
        y = torch.mm(self.weight, rows.T).T.contiguous().view(*x.shape[:-1], -1)
        return y if self.bias is None else y.add_(self.bias)
