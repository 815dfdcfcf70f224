"""Choose which of a model's weights train: all of them, or a LoRA adapter."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from stridewise.core.seeds import derive
from stridewise.engine.model.vision import tower_modules
from stridewise.engine.settings import ALL_LINEAR, PEFT_DEFAULT, LoraSettings
from stridewise.utils.errors import InputError, suggest


def choose_trained(module: Any, settings: LoraSettings, seed: int, freeze_tower: bool) -> Any:
    """Turn off the gradients of all that does not train. Return the PEFT model, if the settings ask for LoRA."""
    frozen = dict(tower_modules(module)) if freeze_tower else {}
    for layer in frozen.values():
        layer.requires_grad_(False)
    return _add_lora(module, settings, seed, list(frozen)) if settings.lora else None


def _add_lora(module: Any, settings: LoraSettings, seed: int, excluded: Sequence[str]) -> Any:
    from peft import LoraConfig, get_peft_model

    alpha = settings.lora_alpha or 2 * settings.lora
    config = LoraConfig(
        r=settings.lora,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
        target_modules=_targets(module, settings.lora_targets, excluded),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in module.modules()),
    )
    if excluded:
        config.exclude_modules = rf"({'|'.join(excluded)})\..*"
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive(seed, "lora"))
        return get_peft_model(module, config)


def _targets(module: Any, targets: Sequence[str], excluded: Sequence[str]) -> str | list[str]:
    """Return PEFT's `target_modules`. Each must match, since PEFT itself objects only when none does."""
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as DEFAULTS

    if ALL_LINEAR in targets:
        return ALL_LINEAR
    if PEFT_DEFAULT in targets:
        targets = DEFAULTS.get(module.config.model_type, targets)
    frozen, head = tuple(f"{name}." for name in excluded), module.get_output_embeddings()
    layers = {name: layer for name, layer in module.named_modules() if not name.startswith(frozen)}
    linear = [
        name for name, layer in layers.items() if isinstance(layer, torch.nn.Linear | Conv1D) and layer is not head
    ]
    for target in targets:
        matched = {name for name in layers if f".{name}".endswith(f".{target}")}
        if not matched or not matched <= set(linear):
            fault = "is not a linear layer inside the model" if matched else "matches no layer that can train"
            known = dict.fromkeys(name.rpartition(".")[2] for name in linear)
            raise InputError(f"In lora_targets, '{target}' {fault}. {suggest(target, known)}")
    return list(targets)
