"""The embeddings and the head add their gradients to `grad` in place.

Autograd would first make a float32 tensor of [vocabulary, width] for each micro-batch, which for Qwen2.5-7B is 2 GiB,
and another for each chunk of logits.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stridewise.engine.model.logprobs import rows_at_once


def embed(layer: Any, tokens: Tensor) -> Tensor:
    plain = type(layer) is nn.Embedding and layer.weight.requires_grad and layer.weight.dtype == torch.float32
    return _Embedding.apply(layer.weight, tokens, layer) if plain else layer(tokens)


def head_in(dtype: torch.dtype, layer: Any) -> Callable[[Tensor], Tensor]:
    """Return the output layer as autocast would run it, but with its weight cast once for all calls."""
    cast = layer.weight.detach().to(dtype)

    def logits(hidden: Tensor) -> Tensor:
        product = _Head.apply(layer.weight, hidden.to(dtype), cast)
        return product if layer.bias is None else product + layer.bias.to(dtype)

    return logits


def _gradient_of(weight: Tensor) -> Tensor:
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, tokens: Tensor, layer: nn.Embedding) -> Tensor:
        ctx.weight, ctx.tokens, ctx.padding = weight, tokens.flatten(), layer.padding_idx
        return layer(tokens)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        rows = gradient.flatten(0, -2)
        if ctx.padding is not None:  # As in nn.Embedding, that row does not train.
            rows = rows.masked_fill((ctx.tokens == ctx.padding)[:, None], 0)
        _gradient_of(ctx.weight).index_add_(0, ctx.tokens, rows)
        return None, None, None


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, hidden: Tensor, cast: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(hidden, cast)
        return hidden @ cast.T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        hidden, cast = ctx.saved_tensors
        if ctx.needs_input_grad[0] and ctx.weight.dtype == cast.dtype:
            _gradient_of(ctx.weight).addmm_(gradient.T, hidden)
        elif ctx.needs_input_grad[0]:
            total = _gradient_of(ctx.weight)
            size = rows_at_once(total)  # The product is in bfloat16, and exists only for so many rows at a time.
            for rows, columns in zip(total.split(size), gradient.split(size, dim=1), strict=True):
                rows.add_(columns.T @ hidden)
        return None, gradient @ cast, None
