"""Choose which of a model's weights train: all of them, or a LoRA adapter."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from stridewise.core.seeds import derive
from stridewise.engine.bitsandbytes_extra import import_before_peft
from stridewise.engine.learner.checkpoint import common_name
from stridewise.engine.model.vision import tower_modules
from stridewise.engine.settings import ALL_LINEAR, PEFT_DEFAULT, LoraSettings
from stridewise.utils.errors import InputError, brief, suggest

Layers = Mapping[str, torch.nn.Module]


def choose_trained(
    module: Any, settings: LoraSettings, seed: int, freeze_tower: bool, stored: Collection[str] = ()
) -> Any:
    """Turn off the gradients of all that does not train. Return the PEFT model, if the settings ask for LoRA.

    `stored` names the weights of a checkpoint that will be loaded. `all-linear` then gives the adapter that it has.
    """
    frozen = dict(tower_modules(module)) if freeze_tower else {}
    for layer in frozen.values():
        layer.requires_grad_(False)
    return _add_lora(module, settings, seed, list(frozen), stored) if settings.lora else None


def _add_lora(module: Any, settings: LoraSettings, seed: int, tower: Sequence[str], stored: Collection[str]) -> Any:
    import_before_peft()
    from peft import LoraConfig, get_peft_model

    prefixes = tuple(f"{name}." for name in tower)
    layers = {name: layer for name, layer in module.named_modules() if not name.startswith(prefixes)}
    excluded = [rf"({'|'.join(tower)})\..*"] if tower else []
    alpha = settings.lora_alpha or 2 * settings.lora
    config = LoraConfig(
        r=settings.lora,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
        target_modules=_targets(module, layers, settings.lora_targets),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in module.modules()),
    )
    if ALL_LINEAR in settings.lora_targets:
        adapted = {common_name(name).partition(".lora_")[0] for name in stored}
        experts = [name for name in layers if not stored or common_name(name) in adapted]
        config.target_parameters = [stack for name in experts for stack in _expert_stacks(name, layers[name])] or None
        excluded += [re.escape(name) for name in _unadaptable(layers) if common_name(name) not in adapted]
    config.exclude_modules = "|".join(excluded) or None
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive(seed, "lora"))
        try:
            return get_peft_model(module, config)
        except ValueError as error:
            raise InputError(f"PEFT cannot adapt this model: {brief(error)} Choose other lora_targets.") from None


def _expert_stacks(name: str, layer: torch.nn.Module) -> list[str]:
    """Name the weights of a mixture's experts. transformers stacks their linear layers as [experts, rows, columns].

    PEFT folds their adapter into them in each pass, so in bfloat16 it acts with that rounding.
    """
    if not type(layer).__name__.endswith("Experts"):
        return []
    return [f"{name}.{part}" for part, weight in layer.named_parameters(recurse=False) if weight.ndim == 3]


def _unadaptable(layers: Layers) -> Iterator[str]:
    """Name the linear layers that the model does not simply call for their product, so that LoRA cannot wrap them.

    A Mamba mixer, known by its A and D, hands the weights of all but its input projection to fused kernels.
    """
    for name, layer in layers.items():
        if not isinstance(layer, torch.nn.Linear):
            continue
        path, _, last = name.rpartition(".")
        in_mamba = all(hasattr(layers.get(path), part) for part in ("A_log", "D"))
        if (in_mamba and last != "in_proj") or not _returns_its_product(layer):
            yield name


def _returns_its_product(layer: torch.nn.Linear) -> bool:
    """A subclass may do more, as a router does that also picks the experts."""
    if type(layer).forward is torch.nn.Linear.forward:
        return True
    try:
        output = layer(layer.weight.new_zeros(1, layer.in_features))
    except (RuntimeError, TypeError):
        return False
    return isinstance(output, torch.Tensor) and output.shape == (1, layer.out_features)


def _targets(module: Any, layers: Layers, targets: Sequence[str]) -> str | list[str]:
    """Return PEFT's `target_modules`. Each must match, since PEFT itself objects only when none does."""
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as DEFAULTS

    if ALL_LINEAR in targets:
        return ALL_LINEAR
    if PEFT_DEFAULT in targets:
        targets = DEFAULTS.get(module.config.model_type, targets)
    head = module.get_output_embeddings()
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
