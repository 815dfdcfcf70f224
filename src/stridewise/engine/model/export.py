"""Write a checkpoint as an ordinary Hugging Face folder, or as a PEFT adapter."""

from pathlib import Path

import torch

from stridewise.engine.learner.checkpoint import writing
from stridewise.engine.model.image_processor import TRAINED_SIZE
from stridewise.engine.model.source import ModelSource, no_progress_bars
from stridewise.engine.model.trained import Checkpoint
from stridewise.utils.errors import InputError


def write_adapter(source: ModelSource, folder: Path, checkpoint: Checkpoint, dtype: str = "float32") -> None:
    """Write a checkpoint's LoRA weights as PEFT does, with the tokenizer."""
    if source.base:
        raise InputError(
            f"The run began from {source.name}, which PEFT cannot load as a base. Export it without --adapter."
        )
    adapter = checkpoint.unmerged(source.load(torch.float32), bool(source.image_processor))
    config = adapter.active_peft_config
    config.base_model_name_or_path, config.revision = source.name, source.commit
    config.task_type = None if source.image_processor else "CAUSAL_LM"
    with writing():
        adapter.to(getattr(torch, dtype)).save_pretrained(folder, save_embedding_layers=False)
    source.tokenizer.hf.save_pretrained(folder)


def write_model(source: ModelSource, folder: Path, checkpoint: Checkpoint | None, dtype: str = "float32") -> None:
    """Write the source with a checkpoint's weights, and any adapter merged in. Merging is done in float32."""
    model = source.load(torch.float32)
    if checkpoint:
        model = checkpoint.applied(model, bool(source.image_processor))
    if source.image_processor and source.image_processor.size:
        setattr(model.config, TRAINED_SIZE, source.image_processor.size)
    generation = model.generation_config
    if stops := sorted(source.tokenizer.stop_ids):
        generation.eos_token_id = stops if len(stops) > 1 else stops[0]
    try:
        generation.validate(strict=True)
    except ValueError:  # transformers reads sampling settings without do_sample, but will not write them.
        generation.do_sample = True
    with writing(), no_progress_bars():
        model.to(getattr(torch, dtype)).save_pretrained(folder)
    source.tokenizer.hf.save_pretrained(folder)
    if source.image_processor:
        source.image_processor.save(folder)
