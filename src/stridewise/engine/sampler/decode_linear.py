"""The sampler shares the learner's weights, in modules whose linear layers are made for decoding."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from stridewise.engine.cpu.matmul import FewRowsLinear, bfloat16_linear
from stridewise.engine.model.model import Model
from stridewise.engine.model.vision import tower_modules

FUSED = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
"""On the fast path, the layers with these names have the same input."""


class DecodeLinear(nn.Module):
    """This computes what autocast would, but casts its weights once per update and not once per token.

    LoRA layers stay unmerged, since bfloat16 would round a small update away. Several layers make one matmul.
    """

    def __init__(self, *layers: Any) -> None:
        super().__init__()
        self.layers, self.weight = nn.ModuleList(layers), layers[0].weight  # PEFT reads a base layer's weight.
        self.refresh()

    def refresh(self) -> None:
        weight = _joined([layer.weight.T if isinstance(layer, Conv1D) else layer.weight for layer in self.layers])
        bias = None if self.layers[0].bias is None else _joined([layer.bias for layer in self.layers])
        self._linear = bfloat16_linear(weight, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self._linear(x.to(torch.bfloat16))


class FusedLinearSlice(nn.Module):
    """This stands for one of several layers with the same input. The first to be called runs the matmul for all."""

    def __init__(self, whole: DecodeLinear, index: int, waiting: dict[int, tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.whole, self._index, self._waiting = whole, index, waiting
        self._sizes = [layer.out_features for layer in whole.layers]

    def forward(self, x: Tensor) -> Tensor:
        if self._index not in self._waiting or self._waiting[self._index][0] is not x:
            self._waiting.update(enumerate((x, part) for part in self.whole.forward(x).split(self._sizes, dim=-1)))
        return self._waiting.pop(self._index)[1]


def _joined(parts: Sequence[Any]) -> Tensor:
    cast = [part.detach().to(torch.bfloat16) for part in parts]
    return cast[0] if len(cast) == 1 else torch.cat(cast)


def for_decoding(model: Model) -> Model:
    exact = model.dtype == torch.float32
    if exact and not (model.device.type == "cpu" and torch.backends.mkl.is_available()):
        return model
    shared = {id(tensor): tensor for tensor in chain(model.module.parameters(), model.module.buffers())}
    module = copy.deepcopy(model.module, shared)
    tower = tuple(f"{name}." for name, _ in tower_modules(module)) if model.vision else ()
    for place, parent in list(module.named_modules()):
        if not exact and not f"{place}.".startswith(tower):
            _fuse_linears(parent)
        for name, layer in list(parent.named_children()):
            if type(layer) not in (nn.Linear, Conv1D) or f"{place}.{name}".startswith(
                tower
            ):  # The tower does not decode.
                continue
            if not exact:
                parent.add_module(name, _decode_linear(layer))
            elif isinstance(layer, nn.Linear) and layer.weight.numel() >= 2**16:
                parent.add_module(name, FewRowsLinear(layer))
    return replace(model, module=module, adapter=None)


def _fuse_linears(parent: nn.Module) -> None:
    """Fuse only layers that train, since their weights are copied in any case."""
    for names in FUSED:
        layers = [getattr(parent, name, None) for name in names]
        if all(type(layer) is nn.Linear and layer.weight.requires_grad for layer in layers):
            whole, waiting = DecodeLinear(*layers), dict[int, tuple[Tensor, Tensor]]()
            for index, name in enumerate(names):
                parent.add_module(name, FusedLinearSlice(whole, index, waiting))


_LAYERS: WeakValueDictionary[int, DecodeLinear] = WeakValueDictionary()


def _decode_linear(layer: nn.Module) -> DecodeLinear:
    """Each frozen weight gets one layer, so that two adapters on one base share its packed copy."""
    if layer.weight.requires_grad:
        return DecodeLinear(layer)
    return _LAYERS.get(id(layer.weight)) or _LAYERS.setdefault(id(layer.weight), DecodeLinear(layer))


def refresh(model: Model) -> None:
    """Cast the trained weights again after an update."""
    for layer in model.module.modules():
        if isinstance(layer, DecodeLinear) and any(weight.requires_grad for weight in layer.parameters()):
            layer.refresh()
