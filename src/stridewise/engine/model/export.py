"""Write a checkpoint as an ordinary Hugging Face folder, or as a PEFT adapter."""

import re
import shutil
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from stridewise.engine.learner.checkpoint import writing
from stridewise.engine.model.deferred import DeferredModel
from stridewise.engine.model.image_processor import TRAINED_SIZE
from stridewise.engine.model.source import PROCESSOR_TEMPLATE, ModelSource
from stridewise.engine.model.trained import Checkpoint
from stridewise.engine.model.vision import tower_modules
from stridewise.engine.model.weight_files import stored_layers, write_weights
from stridewise.utils import console

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def write_adapter(
    source: ModelSource, folder: Path, checkpoint: Checkpoint, dtype: str = "float32", base_name: str | None = None
) -> None:
    """Write a checkpoint's LoRA weights as PEFT does, with the tokenizer. `base_name` is a copy of the source.

    An adapter of a 4-bit run fits the rounded base. In PEFT, load that base with
    `BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")`, with the head and any vision tower in
    `llm_int8_skip_modules`. An adapter of a model with a tower is for the whole architecture, which
    AutoPeftModel loads.
    """
    adapter = checkpoint.unmerged(source.load_deferred().module, source.has_tower)
    config = adapter.active_peft_config
    config.base_model_name_or_path = base_name or source.name
    config.revision = None if base_name else source.commit
    config.task_type = None if source.has_tower else "CAUSAL_LM"
    for weight in adapter.parameters():
        if weight.requires_grad:
            weight.data = weight.data.to(getattr(torch, dtype))
    with writing():
        adapter.save_pretrained(folder, save_embedding_layers=False)
    source.tokenizer.hf.save_pretrained(folder)
    if checkpoint.base.settings.get("quantize") and not base_name:
        console.note(
            "The adapter was trained on its base in nf4. In PEFT, load it with "
            'quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4").'
        )


def write_model(source: ModelSource, folder: Path, checkpoint: Checkpoint | None, dtype: str = "float32") -> None:
    """Write the source with a checkpoint's weights, and any adapter merged in, in float32 and one tensor at a time.

    A 4-bit weight is written dequantized, with its adapter added, which is what the policy computed with.
    """
    if checkpoint:
        source.continue_from(checkpoint.folder)
    model = source.load_deferred()
    if checkpoint:
        checkpoint.apply_to(model, source.has_tower)
    _write_configs(source, model.module, folder, getattr(torch, dtype))

    def value_of(held: Tensor) -> Tensor:
        value = model.value_of(held)
        return value.to(getattr(torch, dtype)) if value.is_floating_point() else value

    layers = stored_layers(model.module, _exported(source, model), value_of)
    with writing():
        write_weights(folder, chain(layers, [_skipped(source, model.module)]))
    source.tokenizer.hf.save_pretrained(folder)
    if source.image_processor:
        source.image_processor.save(folder)
    elif source.has_tower:
        _copy_processor(source, folder)


def _write_configs(source: ModelSource, model: Any, folder: Path, dtype: torch.dtype) -> None:
    model.config.architectures = [type(model).__name__]
    for config in filter(None, [model.config, *(getattr(model.config, name) for name in model.config.sub_configs)]):
        config.dtype = dtype
    if source.image_processor and source.image_processor.size:
        setattr(model.config, TRAINED_SIZE, source.image_processor.size)
    generation = model.generation_config
    if stops := sorted(source.tokenizer.stop_ids):
        generation.eos_token_id = stops if len(stops) > 1 else stops[0]
    try:
        generation.validate(strict=True)
    except ValueError:  # transformers reads sampling settings without do_sample, but will not write them.
        generation.do_sample = True
    model.config.save_pretrained(folder)
    generation.save_pretrained(folder)


def _exported(source: ModelSource, model: DeferredModel) -> dict[str, Tensor]:
    """Return what the model holds for each of its weights, without a tower that the source lacked."""
    if source.unexpected:
        console.warn(
            f"The export leaves out the weights of {source.name} that {type(model.module).__name__} does not know: "
            f"{', '.join(source.unexpected)}."
        )
    tower = tuple(f"{name}." for name, _ in tower_modules(model.module)) if source.has_tower else ()
    absent = {name for name in source.missing if name.startswith(tower)}
    return {name: weight for name, weight in model.held().items() if name not in absent}


def _skipped(source: ModelSource, model: Any) -> dict[str, Tensor]:
    """Read the parts that the model's class skips on purpose, such as a head that predicts several tokens."""
    config, patterns = source.file("config.json"), model._keys_to_ignore_on_load_unexpected or ()
    assert config
    loaded = {name for part in (model, model.base_model) for name, _ in part.named_modules()}
    skipped = {}
    for file in config.parent.glob("model*.safetensors"):
        with safe_open(file, "pt") as stored:
            for name in stored.keys():  # noqa: SIM118
                if name.rpartition(".")[0] not in loaded and any(re.search(pattern, name) for pattern in patterns):
                    skipped[name] = stored.get_tensor(name)
    return skipped


def _copy_processor(source: ModelSource, folder: Path) -> None:
    """Copy the processor's files. Its own chat template would override one that the run was given."""
    names = PROCESSOR_FILES if source.template_hash else (*PROCESSOR_FILES, PROCESSOR_TEMPLATE)
    found = list(filter(None, map(source.file, names)))
    for file in found:
        shutil.copyfile(file, folder / file.name)
    if not found:
        console.warn(f"No processor's files were found for {source.name}, so the export has none.")
