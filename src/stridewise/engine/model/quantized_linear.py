"""A frozen linear layer whose weight is held in 4 bits. The kernels are those of bitsandbytes, if they work.

bitsandbytes' own layer repacks its weight for inference when it is in evaluation mode on some CPUs, which ours always
are, and shows its packed bytes to any code that reads `weight`.
"""

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn

from stridewise.engine.bitsandbytes_extra import bitsandbytes
from stridewise.utils.errors import brief

BLOCK = 64
"""The number of a weight's values that share one float32 scale."""

VALUES_AT_ONCE = 2**22
"""Without bitsandbytes' kernels, so many values of a weight are dequantized at a time. Any block's size divides it."""

TOLERANCE = 0.02
"""The share of its norm by which a product may be off. That is five times the largest rounding of a bfloat16 value."""


class QuantizedLinear(nn.Linear):
    packed: Tensor
    absmax: Tensor
    """The scale of each block."""
    pairs: Tensor | None
    """The two values that each byte stands for, if the layer does without bitsandbytes' kernels."""

    def __init__(self, packed: Tensor, state: Any, bias: Tensor | None, dtype: torch.dtype) -> None:
        """`state` is bitsandbytes' QuantState, and `dtype` that of the matmul."""
        nn.Module.__init__(self)  # nn.Linear would allocate a whole weight.
        self.out_features, self.in_features = state.shape
        self.dtype = dtype
        self._block = state.blocksize
        self._kind = state.quant_type
        absmax = state.absmax
        if state.nested:  # The scales were quantized too.
            absmax = bitsandbytes().functional.dequantize_blockwise(absmax, state.state2) + state.offset
        self.register_buffer("packed", packed.view(torch.uint8), persistent=False)
        self.register_buffer("absmax", absmax.float(), persistent=False)
        self.register_buffer("pairs", None, persistent=False)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias, requires_grad=False))

    @classmethod
    def rounded(cls, layer: nn.Linear, dtype: torch.dtype) -> Self:
        """Round a layer's weight to nf4."""
        packed, state = bitsandbytes().functional.quantize_4bit(layer.weight.data, blocksize=BLOCK, quant_type="nf4")
        return cls(packed, state, layer.bias, dtype)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """A new, dequantized copy, for models that hand a layer's weight to a kernel of their own."""
        if self.pairs is not None:
            return self._looked_up(self.pairs)
        return bitsandbytes().functional.dequantize_4bit(self.packed, self._state())

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(self.dtype)
        if self.pairs is not None:
            return _PlainProduct.apply(x.to(self.dtype), self, bias)
        return bitsandbytes().matmul_4bit(x.to(self.dtype), self.packed, self._state(), bias=bias)

    def dequantized(self) -> nn.Linear:
        layer = nn.Linear(self.in_features, self.out_features, bias=False, device="meta")
        layer.weight = nn.Parameter(self.weight, requires_grad=False)
        layer.bias = self.bias
        return layer

    def do_without_kernels(self) -> None:
        """Dequantize the weight with torch's own operations for each product, from now on."""
        values = bitsandbytes().functional.get_4bit_type(self._kind, device="cpu").float()
        self.pairs = torch.cartesian_prod(values, values).to(self.packed.device)

    def kernel_fault(self, device: torch.device) -> str | None:
        """Compare the device's kernels, for few rows and for many, with a plain matmul on the host."""
        plain = copy.deepcopy(self).cpu()
        plain.dtype = torch.float32
        plain.do_without_kernels()
        weight = plain.weight
        inputs = torch.randn(256, self.in_features, generator=torch.Generator().manual_seed(0))
        expected = nn.functional.linear(inputs, weight, None if plain.bias is None else plain.bias.float())
        try:
            placed = copy.deepcopy(self).to(device)
            pairs = [(placed(inputs[:rows].to(device)), expected[:rows]) for rows in (1, 16, 256)]
            pairs.append((placed.weight, weight))  # The backward pass multiplies by this.
            close = all((ours.float().cpu() - right).norm() <= TOLERANCE * right.norm() for ours, right in pairs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as failure:
            return f"bitsandbytes failed with '{brief(failure)}'"
        return None if close else "bitsandbytes gives other products than a plain matmul"

    def _looked_up(self, pairs: Tensor) -> Tensor:
        size = self.out_features * self.in_features
        weight = torch.empty(size, dtype=self.dtype, device=self.packed.device)
        parts = zip(
            weight.split(VALUES_AT_ONCE),
            self.packed.flatten().split(VALUES_AT_ONCE // 2),
            self.absmax.split(VALUES_AT_ONCE // self._block),
            strict=True,
        )
        for part, packed, absmax in parts:
            values = nn.functional.embedding(packed.int(), pairs).flatten()[: len(part)]
            scales = absmax[:, None].expand(-1, self._block).flatten()[: len(part)]
            part.copy_(values * scales)
        return weight.view(self.out_features, self.in_features)

    def _state(self) -> Any:
        shape = torch.Size([self.out_features, self.in_features])
        return bitsandbytes().functional.QuantState(
            self.absmax, shape, blocksize=self._block, quant_type=self._kind, dtype=self.dtype
        )


class _PlainProduct(torch.autograd.Function):
    """A product that dequantizes the weight again in the backward pass, since all layers' would not fit together."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: QuantizedLinear, bias: Tensor | None) -> Tensor:
        ctx.layer = layer
        return nn.functional.linear(x, layer.weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ ctx.layer.weight, None, None
