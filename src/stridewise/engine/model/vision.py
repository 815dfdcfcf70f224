"""Encode images with the vision tower, and find where in a packed row their features go.

A sequence's first placeholders stand for its images, as many as those need. Any later one was sampled or typed, and is
an ordinary token.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache, cached
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from stridewise.core.arrays import Tokens
from stridewise.engine.model.image_processor import ImageProcessor
from stridewise.utils.errors import RunError

Images = tuple[bytes, ...]

CACHE_BYTES = 2**29


def feature_cache() -> LRUCache[bytes, Tensor]:
    return LRUCache(CACHE_BYTES, getsizeof=lambda features: features.nbytes)


@dataclass(frozen=True)
class VisionEncoder:
    image_processor: ImageProcessor
    cache: LRUCache[bytes, Tensor] | None
    """There is no cache while the tower trains, since its features then change and need a gradient."""

    def features(self, model: Any, images: Sequence[bytes]) -> Tensor:
        """Return [placeholders, width]. Each image goes through the tower alone, whatever it is batched with."""

        def encode(image: bytes) -> Tensor:
            pixels = [part.to(model.device) for part in self.image_processor.pixels(image)]
            parts = model.base_model.get_image_features(*pixels, return_dict=True).pooler_output
            return torch.cat([part.flatten(0, -2) for part in parts]).float()

        lookup = encode if self.cache is None else cached(self.cache, key=lambda image: image)(encode)
        found = {image: lookup(image) for image in dict.fromkeys(images)}
        return torch.cat([found[image] for image in images])

    def places(self, tokens: Tokens, images: Images) -> Tokens:
        """Return the indices of the placeholders that stand for the images."""
        count = sum(map(self.image_processor.count, images))
        places = np.flatnonzero(tokens == self.image_processor.placeholder_id)
        if len(places) < count:
            raise RunError(f"A prompt has {len(places)} placeholders for images that need {count}.")
        return places[:count]

    def displacement(self, tokens: Tokens, images: Images) -> Tokens | None:
        """Return how far each token's position is from its index, as [3, tokens + 1].

        The last column holds for all later tokens. The result is None if the positions are simply the indices.
        """
        grids = [grid for image in images if (grid := self.image_processor.offsets(image)) is not None]
        if not grids:
            return None
        places, moved = self.places(tokens, images), np.zeros((3, len(tokens) + 1), np.int64)
        for grid in grids:
            count = grid.shape[1]
            moved[:, places[:count]] += grid - np.arange(count)
            moved[:, places[count - 1] + 1 :] += grid.max() + 1 - count
            places = places[count:]
        return moved


def tower_modules(model: Any) -> Iterator[tuple[str, torch.nn.Module]]:
    """Yield the vision tower and its projection, which are all of the model's body but its language model."""
    text = {model.get_decoder(), model.get_output_embeddings()}
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    for name, module in model.base_model.named_children():
        if text.isdisjoint(module.modules()):
            yield f"{prefix}{name}", module


def has_tower(config: Any) -> bool:
    """Return whether the model is a causal language model with a vision tower, whether or not we can show it images."""
    if config.is_encoder_decoder or any(name.endswith("ForCausalLM") for name in config.architectures or ()):
        return False
    return config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and config.get_text_config() is not config
