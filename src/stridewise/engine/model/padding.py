"""The plain path's batch: a row for each sequence, padded on the right.

In a causal model no token depends on a later one, so the padding needs no mask. Unlike packing, that also holds for
convolutions and recurrent layers, whose state would pass from one packed sequence to the next.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stridewise.core.arrays import Tokens, as_tokens
from stridewise.core.rollouts import EpisodeRow
from stridewise.engine.model.model import Model
from stridewise.engine.model.packing import upload
from stridewise.engine.model.rope import rope_switches

Forward = Callable[[Any, Tensor], Tensor]
"""A function from a transformers model and [rows, tokens] to a vector for each of the tokens."""


def right_padded(sequences: Sequence[Tokens], least: int = 1) -> Tokens:
    """Return [rows, tokens], at least `least` wide."""
    width = max(least, *map(len, sequences))
    return np.stack([np.pad(sequence, (0, width - len(sequence)), mode="edge") for sequence in sequences])


def left_padded(prompts: Sequence[Tokens]) -> tuple[Tokens, Tokens]:
    """Return [rows, tokens], and the length of each row's padding, which needs a mask."""
    width = max(map(len, prompts))
    padding = as_tokens([width - len(prompt) for prompt in prompts])
    return np.stack([np.pad(prompt, (width - len(prompt), 0)) for prompt in prompts]), padding


def padded_pass(model: Model, rows: Sequence[EpisodeRow], forward: Forward) -> Tensor:
    """Return the vectors that predict the rows' policy tokens, end to end, as [policy tokens, size]."""
    tokens = upload(right_padded([np.concatenate([row.prompt, row.tokens[:-1]]) for row in rows]), model.device)
    width = tokens.shape[1]
    places = [number * width + len(row.prompt) - 1 + np.flatnonzero(row.mask) for number, row in enumerate(rows)]
    index = upload(np.concatenate(places), model.device)
    return model.forward(lambda: _in_own_context(model, tokens, forward).flatten(0, 1).index_select(0, index))


def _in_own_context(model: Model, tokens: Tensor, forward: Forward) -> Tensor:
    """Run a pass for each set of rotary frequencies, so that no place's vector depends on the width of the batch."""
    width = tokens.shape[1]
    parts = []
    start = 0
    for end in [*rope_switches(model.module.config), width]:
        if start < width or model.root:  # Sharded ranks must make equally many passes.
            parts.append(forward(model.module, tokens[:, :end])[:, start:])
        start = end
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
