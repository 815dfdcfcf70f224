"""The plain sampler's calls of the model: its own forward pass, over its own kind of cache."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.generation.utils import ALL_CACHE_NAMES

from stridewise.core.arrays import Tokens, as_tokens
from stridewise.engine.model.model import Model
from stridewise.engine.model.packing import upload
from stridewise.engine.model.padding import left_padded
from stridewise.engine.model.rope import rope_switches


class PlainBatch:
    """Rows that decode together. Their prompts are padded on the left, and are computed in the constructor."""

    logits: Tensor
    """The logits of each row's next token, as [rows, vocabulary]."""
    hidden: Tensor | None = None
    """The output layer's input for those, as [rows, width]."""

    def __init__(self, model: Model, prompts: Sequence[Tokens], use_cache: bool) -> None:
        self._module = model.module
        self._arguments = inspect.signature(model.module.forward).parameters
        self._use_cache = use_cache
        self._rope_switches = rope_switches(model.module.config)
        self.cache: dict[str, Any] = {}
        """The model's cache under the name by which the model takes it, or nothing if it keeps none."""

        padded, padding = left_padded(prompts)
        self._is_padded = bool(padding.any())
        self._padding = upload(padding, model.device)  # [rows]
        self._tokens = upload(padded, model.device)  # [rows, tokens]
        self._compute()

    def select(self, rows: Sequence[int]) -> None:
        """Make the batch these of its rows. A row may be named several times, or not at all."""
        index = upload(as_tokens(rows), self._tokens.device)
        for cache in self.cache.values():
            cache.reorder_cache(index)
        self._tokens = self._tokens[index]
        self._padding = self._padding[index]
        self.logits = self.logits[index]
        if self.hidden is not None:
            self.hidden = self.hidden[index]

    def advance(self, tokens: Tensor) -> None:
        """Append a token to each row, and compute the logits of the next."""
        if self._tokens.shape[1] in self._rope_switches:  # From here on all positions have other frequencies.
            self.cache = {}
        self._tokens = torch.cat([self._tokens, tokens[:, None]], dim=1)
        self._compute()

    def _compute(self) -> None:
        new = slice(-1, None) if self.cache else slice(None)
        positions = torch.arange(self._tokens.shape[1], device=self._tokens.device) - self._padding[:, None]
        optional = {"position_ids": positions[:, new].clamp(min=0), "logits_to_keep": 1}
        inputs = {name: value for name, value in optional.items() if name in self._arguments}
        if self._is_padded:
            inputs["attention_mask"] = (positions >= 0).long()

        tokens = self._tokens[:, new].contiguous()
        with self._module.get_output_embeddings().register_forward_pre_hook(self._note_hidden):
            output = self._module(input_ids=tokens, use_cache=self._use_cache, **inputs, **self.cache)
        self.logits = output.logits[:, -1]
        if self._use_cache:
            self.cache = {name: value for name, value in output.items() if name in ALL_CACHE_NAMES}

    def _note_hidden(self, _layer: nn.Module, inputs: tuple[Tensor]) -> None:
        self.hidden = inputs[0][:, -1]
