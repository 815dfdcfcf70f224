"""Hold a model's linear layers in 4 bits, and refuse the checkpoints and the settings with which that cannot work."""

from typing import Any

import torch
from torch import nn

from stridewise.engine.bitsandbytes_extra import bitsandbytes
from stridewise.engine.model.quantized_linear import QuantizedLinear
from stridewise.engine.model.vision import has_tower
from stridewise.engine.settings import LearnerSettings
from stridewise.utils import console
from stridewise.utils.errors import InputError

_USE_THE_ORIGINAL = "Use the model from which it was made, with --quantize nf4 and --lora if memory is short."
_USE_A_COPY = (
    "Use its release in bfloat16. If it has none, load it in transformers with "
    "quantization_config={}(dequantize=True), and give the folder that save_pretrained then writes."
)
_ADVICE = {"mxfp4": _USE_A_COPY.format("Mxfp4Config"), "fp8": _USE_A_COPY.format("FineGrainedFP8Config")}
"""Some models are released only in these formats."""


def stored_in_4_bits(config: Any, name: str) -> bool:
    """Return whether a model's files hold bitsandbytes' 4-bit weights. Refuse any other quantization."""
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))
    stored = next(filter(None, found), None)
    if not stored:
        return False
    if stored.get("load_in_4bit"):
        return True
    method = "bitsandbytes in 8 bits" if stored.get("load_in_8bit") else stored.get("quant_method")
    raise InputError(
        f"The model {name} is quantized with {method or 'a method that its config.json does not name'}, and of "
        f"quantized models only those of bitsandbytes in 4 bits can be used. {_ADVICE.get(method, _USE_THE_ORIGINAL)}"
    )


def refuse_untrainable(quantized: bool, settings: LearnerSettings, ranks: int) -> None:
    if quantized and not settings.lora:
        raise InputError("The model's weights are in 4 bits, and cannot train. Give --lora RANK, as in --lora 16.")
    if quantized and settings.is_sharded(ranks):
        raise InputError("The model's weights are in 4 bits, and cannot be sharded. Leave shard out.")


def quantizable(module: Any) -> dict[str, nn.Linear]:
    """Return the language model's plain linear layers. That leaves out the head, a tower and stacked experts."""
    body = set((module.get_decoder() if has_tower(module.config) else module.base_model).modules())
    body.discard(module.get_output_embeddings())
    return {name: layer for name, layer in module.named_modules() if layer in body and type(layer) is nn.Linear}


def quantized_layers(module: Any) -> dict[str, QuantizedLinear]:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, QuantizedLinear)}


def check_kernels(module: Any, device: torch.device) -> None:
    """Let all layers do without bitsandbytes' kernels, if those fail for the first of them on this device."""
    layers = list(quantized_layers(module).values())
    if fault := layers[0].kernel_fault(device):
        console.note(
            f"The 4-bit weights are dequantized by torch for each product, which is much slower: on {device}, {fault}. "
            "Run `python -m bitsandbytes` to check its installation."
        )
        for layer in layers:
            layer.do_without_kernels()


def note_unquantized_experts(module: Any) -> None:
    stacks = [weight for name, weight in module.named_parameters() if ".experts." in name and weight.ndim == 3]
    if stacks:
        size = sum(weight.nbytes for weight in stacks) / 2**30
        console.note(
            f"The experts ({size:.1f} GiB) are not in 4 bits, since bitsandbytes quantizes only linear layers."
        )


def quantize(module: Any, dtype: torch.dtype) -> None:
    """Round the layers to nf4. That is done on the host, so that every device and the export get the same bits."""
    names = list(quantizable(module))
    if not names:
        raise InputError(f"{type(module).__name__} has no linear layer that can be quantized. Leave quantize out.")
    for name in names:
        module.set_submodule(name, QuantizedLinear.rounded(module.get_submodule(name), dtype))


def adopt_4_bit_layers(module: Any, dtype: torch.dtype) -> None:
    """Replace the layers that transformers has loaded from a 4-bit checkpoint with ours, which hold the same bits."""
    for name, layer in list(module.named_modules()):
        if not isinstance(layer, bitsandbytes().nn.Linear4bit):
            continue
        if layer.source_cls is not nn.Linear:
            raise InputError(f"{type(module).__name__} cannot be used in 4 bits. Use the model from which it was made.")
        module.set_submodule(name, QuantizedLinear(layer.weight.data, layer.weight.quant_state, layer.bias, dtype))
    module.hf_quantizer.remove_quantization_config(module)
    module.is_loaded_in_4bit = False
