"""The sampler's view of the learner's model: the same modules and weights, with linear layers made for decoding."""

import copy
from dataclasses import replace
from itertools import chain
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from stridewise.engine.network import Network
from stridewise.engine.sight import tower_modules


class ServedLinear(nn.Module):
    """Computes what autocast would, but casts its weights once per update and not once per token.

    On a CPU it also packs them into oneDNN's own layout, which nearly halves the time of a product with few rows.
    LoRA layers stay unmerged, since bfloat16 would round a small update away.
    """

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.weight, self.bias, self._transposed = layer.weight, layer.bias, isinstance(layer, Conv1D)
        self._packed = layer.weight.device.type == "cpu" and _can_pack()
        self.refresh()

    def refresh(self) -> None:
        assert isinstance(self.weight, Tensor)
        weight = self.weight.detach().to(torch.bfloat16)
        weight = weight.T if self._transposed else weight
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 32) if self._packed else weight
        self._bias = self.bias.detach().to(torch.bfloat16) if isinstance(self.bias, Tensor) else None

    def forward(self, x: Tensor) -> Tensor:
        if self._packed:
            return torch.ops.mkldnn._linear_pointwise(x.to(torch.bfloat16), self._weight, self._bias, "none", [], "")
        return nn.functional.linear(x.to(torch.bfloat16), self._weight, self._bias)


class FewRowsLinear(nn.Module):
    """Float32 on a CPU. For a few rows MKL computes W xᵀ twice as fast as x Wᵀ, for which it first copies W."""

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


def _can_pack() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def served(network: Network) -> Network:
    exact = network.dtype == torch.float32
    if exact and not (network.device.type == "cpu" and torch.backends.mkl.is_available()):
        return network
    shared = {id(tensor): tensor for tensor in chain(network.model.parameters(), network.model.buffers())}
    model = copy.deepcopy(network.model, shared)
    tower = tuple(f"{name}." for name, _ in tower_modules(model)) if network.sight else ()
    for name, module in list(model.named_modules()):
        if type(module) not in (nn.Linear, Conv1D) or name.startswith(tower):  # a tower does not decode
            continue
        if not exact:
            model.set_submodule(name, _served_linear(module))
        elif isinstance(module, nn.Linear) and module.weight.numel() >= 2**16:
            model.set_submodule(name, FewRowsLinear(module))
    return replace(network, model=model, adapter=None)


_LAYERS: WeakValueDictionary[int, ServedLinear] = WeakValueDictionary()


def _served_linear(layer: nn.Module) -> ServedLinear:
    """One for each frozen weight, so that two adapters on one base share its packed copy."""
    if layer.weight.requires_grad:
        return ServedLinear(layer)
    return _LAYERS.get(id(layer.weight)) or _LAYERS.setdefault(id(layer.weight), ServedLinear(layer))


def refresh(network: Network) -> None:
    """Take up the weights as they are now."""
    for module in network.model.modules():
        if isinstance(module, ServedLinear) and any(weight.requires_grad for weight in module.parameters()):
            module.refresh()
