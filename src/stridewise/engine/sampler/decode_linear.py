"""A copy of the model that shares the learner's weights, with linear layers that are made for decoding."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from stridewise.engine.cpu.matmul import FewRowsLinear, can_pack, packed_linear
from stridewise.engine.model.model import Model
from stridewise.engine.model.vision import tower_modules
from stridewise.engine.sampler.fused_lora import FusedLora, has_lora

FUSED = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
"""On the fast path, the layers with these names have the same input."""

LARGE = 2**16
"""In float32, a layer with fewer weights than this is left as it is."""


class DecodeLinear(nn.Module):
    """One or more linear layers with the same input, as one matmul.

    The result is what autocast would give, but the weights are cast and packed once per update and not once per token.
    """

    def __init__(self, dtype: torch.dtype, *layers: Any) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self._dtype = dtype
        self._cast: Callable[[Tensor], Tensor] | None = None
        self._joined: list[Tensor] = []
        """The weight and any bias that `_cast` reads, unless it has packed a copy of them."""

    def forward(self, x: Tensor) -> Tensor:
        if not self._cast:
            weight = self._join(self._weights)
            bias = self._join(self._biases) if self._biases else None
            self._cast = packed_linear(weight, bias)
            if not can_pack(weight.device, weight.dtype):
                self._joined = [weight] if bias is None else [weight, bias]
        return self._cast(x.to(self._dtype))

    def free(self) -> None:
        self._cast = None
        self._joined = []

    def refresh(self) -> None:
        """Copy the present weights into the cast. One that is packed cannot be written to, and is freed."""
        if not self._joined:
            self.free()
        for joined, parts in zip(self._joined, (self._weights, self._biases), strict=False):
            for rows, part in zip(joined.split([len(part) for part in parts]), parts, strict=True):
                rows.copy_(part)

    @property
    def _weights(self) -> list[Tensor]:
        layers: list[Any] = list(self.layers)
        return [layer.weight.T if isinstance(layer, Conv1D) else layer.weight for layer in layers]

    @property
    def _biases(self) -> list[Tensor]:
        layers: list[Any] = list(self.layers)
        return [layer.bias for layer in layers if layer.bias is not None]

    def _join(self, parts: Sequence[Tensor]) -> Tensor:
        cast = [part.detach().to(self._dtype) for part in parts]
        return cast[0] if len(cast) == 1 else torch.cat(cast)


class DecodeLora(nn.Module):
    """A layer with its adapter as two more matmuls. Merged in bfloat16, a small update would be rounded away."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        super().__init__()
        [name] = layer.active_adapters
        self.base_layer = layer.base_layer
        self.down = layer.lora_A[name].weight
        self.up = layer.lora_B[name].weight
        self._scaling = layer.scaling[name]
        self._dtype = dtype
        self._cast: tuple[Tensor, Tensor] | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self._cast is None:
            self._cast = self.down.T.to(self._dtype), self.up.T.to(self._dtype)
        down, up = self._cast
        rows = x.to(self._dtype).reshape(-1, x.shape[-1])
        output = self.base_layer(rows)
        output.addmm_(rows @ down, up, alpha=self._scaling)
        return output.view(*x.shape[:-1], -1)

    def free(self) -> None:
        self._cast = None

    def refresh(self) -> None:
        """Copy the adapter's present weights into the cast."""
        if self._cast:
            down, up = self._cast
            down.copy_(self.down.T)
            up.copy_(self.up.T)


class FusedLinearSlice(nn.Module):
    """One of several layers with the same input. The first to be called runs the matmul for all."""

    def __init__(self, whole: DecodeLinear | FusedLora, index: int, waiting: dict[int, tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.whole = whole
        self._index = index
        self._waiting = waiting
        """The input and the output of each slice that has not taken its output yet. All slices share this."""
        self._sizes = [layer.out_features for layer in whole.layers]

    def forward(self, x: Tensor) -> Tensor:
        if self._index not in self._waiting or self._waiting[self._index][0] is not x:
            outputs = self.whole.forward(x).split(self._sizes, dim=-1)
            for index, output in enumerate(outputs):
                self._waiting[index] = x, output
        _, output = self._waiting.pop(self._index)
        return output


class Autocast(nn.Module):
    """A module that runs as it does in the learner. A mixture's router and experts are no linear layers to replace."""

    def __init__(self, module: nn.Module, autocast: Callable[[], torch.autocast]) -> None:
        super().__init__()
        self.module = module
        self._autocast = autocast

    def forward(self, x: Tensor) -> Any:
        with self._autocast():
            return self.module(x)


def for_decoding(model: Model) -> Model:
    in_float32 = model.dtype == torch.float32
    on_mkl = model.device.type == "cpu" and torch.backends.mkl.is_available()
    shared = {id(tensor): tensor for tensor in chain(model.module.parameters(), model.module.buffers())}
    module = copy.deepcopy(model.module, shared)
    tower = tuple(f"{name}." for name, _ in tower_modules(module)) if model.vision else ()
    packs = can_pack(model.device, model.dtype) and model.adapter is None

    def copied(layer: Any) -> bool:
        """A float32 weight is copied only if it is trained: the copy then takes the room of its gradient."""
        return not in_float32 or (packs and layer.weight.requires_grad and layer.weight.numel() >= LARGE)

    def fused(layers: Sequence[Any]) -> DecodeLinear | FusedLora | None:
        """Without an adapter, fuse only float32 layers whose weights are copied in any case."""
        if model.device.type != "cpu" and any(map(has_lora, layers)):
            return FusedLora(model.dtype, *layers)
        plain = all(type(layer) is nn.Linear and layer.weight.dtype == torch.float32 for layer in layers)
        return DecodeLinear(model.dtype, *layers) if plain and copied(layers[0]) else None

    def convert(place: str, parent: nn.Module) -> None:
        _fuse_linears(parent, fused)
        for name, layer in list(parent.named_children()):
            if f"{place}{name}.".startswith(tower) or isinstance(layer, FusedLinearSlice):  # No tower decodes.
                continue
            if hasattr(layer, "experts"):
                layer = Autocast(layer, model.autocast)
            elif has_lora(layer) and (whole := fused([layer])):
                layer = whole
            elif type(layer) not in (nn.Linear, Conv1D):
                layer = DecodeLora(layer, model.dtype) if hasattr(layer, "lora_A") else layer
                convert(f"{place}{name}.", layer)
            elif copied(layer):
                layer = _decode_linear(layer, model.dtype)
            elif on_mkl and isinstance(layer, nn.Linear) and layer.weight.numel() >= LARGE:
                layer = FewRowsLinear(layer)
            parent.add_module(name, layer)

    convert("", module)
    if model.adapter and model.device.type == "cuda":
        torch.cuda.empty_cache()  # The base weights have moved, and their old memory would count as taken.
    return replace(model, module=module, adapter=None)


def _fuse_linears(parent: nn.Module, fused: Callable[[Sequence[Any]], DecodeLinear | FusedLora | None]) -> None:
    for names in FUSED:
        layers = [getattr(parent, name, None) for name in names]
        if all(layers) and (whole := fused(layers)):
            waiting: dict[int, tuple[Tensor, Tensor]] = {}
            for index, name in enumerate(names):
                parent.add_module(name, FusedLinearSlice(whole, index, waiting))


_LAYERS: WeakValueDictionary[int, DecodeLinear] = WeakValueDictionary()


def _decode_linear(layer: nn.Module, dtype: torch.dtype) -> DecodeLinear:
    """Each frozen weight gets one layer, so that two adapters on one base share its packed copy."""
    if layer.weight.requires_grad:
        return DecodeLinear(dtype, layer)
    return _LAYERS.get(id(layer.weight)) or _LAYERS.setdefault(id(layer.weight), DecodeLinear(dtype, layer))


def free_casts(model: Model) -> None:
    """Free the casts of the trained weights. They are made again when they are next needed."""
    for layer in _trained_layers(model):
        layer.free()


@torch.inference_mode()
def refresh_casts(model: Model) -> None:
    """Bring the casts of the trained weights up to date in place, so that a graph that reads them stays right."""
    for layer in _trained_layers(model):
        layer.refresh()


def _trained_layers(model: Model) -> list[DecodeLinear | DecodeLora]:
    layers = [layer for layer in model.module.modules() if isinstance(layer, DecodeLinear | DecodeLora)]
    return [layer for layer in layers if any(weight.requires_grad for weight in layer.parameters())]


def load_adapters(model: Model) -> None:
    """Bring the fused copies of the adapter up to date, before the model samples."""
    for layer in model.module.modules():
        if isinstance(layer, FusedLora):
            layer.load_adapters()
