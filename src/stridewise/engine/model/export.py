"""Write a checkpoint as an ordinary Hugging Face folder."""

from pathlib import Path

import torch

from stridewise.engine.learner.checkpoint import load_weights, stored_names, writing
from stridewise.engine.model.image_processor import TRAINED_SIZE
from stridewise.engine.model.model import choose_trained
from stridewise.engine.model.source import ModelSource, no_progress_bars
from stridewise.engine.model.vision import tower_modules


def write_model(source: ModelSource, folder: Path, checkpoint: Path | None, lora: int, dtype: str = "float32") -> None:
    """Write the source with a checkpoint's weights. An adapter is merged in, in float32."""
    model = source.load(torch.float32)
    if checkpoint:
        tower = tuple(f"{name}." for name, _ in tower_modules(model)) if source.image_processor else ()
        frozen = bool(tower) and not any(name.startswith(tower) for name in stored_names(checkpoint))
        adapter = choose_trained(model, lora, 0, frozen)
        load_weights(checkpoint, {name: w for name, w in model.named_parameters() if w.requires_grad})
        if adapter:
            model = adapter.merge_and_unload()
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
