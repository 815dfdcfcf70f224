"""Find by trial what a model's own cache takes, and what the plain sampler may do with it."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stridewise.core.arrays import as_tokens
from stridewise.engine.model.agreement import agrees
from stridewise.engine.model.model import Model
from stridewise.engine.model.rope import has_dynamic_rope
from stridewise.engine.sampler.plain_batch import PlainBatch
from stridewise.utils import console

_Prompt = tuple[int, ...]

_PROMPT: _Prompt = (1, 2, 3)
_EQUALLY_LONG: _Prompt = (3, 0, 1)
_SHORTER: _Prompt = (2,)
_CONTINUATION = (0, 3)


@dataclass(frozen=True)
class CacheTraits:
    """Each ability is one with which the model's logits equal those of a forward pass over a single row."""

    is_usable: bool
    can_batch: bool
    can_pad: bool
    """Whether prompts of different lengths can be padded on the left."""
    can_select: bool
    """Whether rows can be repeated and dropped."""
    row_bytes: int
    """The state of a row's recurrent layers and convolutions, which does not grow."""
    token_bytes: int
    """A sliding window is counted as if it grew without end."""


def cache_traits(model: Model) -> CacheTraits:
    """Try each ability on a few tokens. Say in one line if the sampler must do without a basic one."""
    expected = {
        prompt: PlainBatch(model, [as_tokens(prompt + _CONTINUATION)], use_cache=False).logits[0]
        for prompt in (_PROMPT, _EQUALLY_LONG, _SHORTER)
    }
    if not all(logits.isfinite().all() for logits in expected.values()):  # The first draw reports that.
        return CacheTraits(False, False, False, False, row_bytes=0, token_bytes=0)

    def works(prompts: Sequence[_Prompt], use_cache: bool, rows: Sequence[int] | None = None) -> bool:
        wanted = [expected[prompts[row]] for row in rows or range(len(prompts))]
        return agrees(lambda: _decoded_logits(model, prompts, use_cache, rows), wanted, model.dtype)

    is_usable = works([_PROMPT], use_cache=True)
    can_batch = works([_PROMPT, _EQUALLY_LONG], is_usable)
    can_select = can_batch and works([_PROMPT, _EQUALLY_LONG], is_usable, rows=[1, 1, 0])
    can_pad = can_batch and _takes_padding(model) and works([_PROMPT, _SHORTER], is_usable)
    for works_here, fallback in (
        (is_usable, "computes the whole sequence for each token"),
        (can_batch, "takes one response at a time"),
        (can_select, "computes a prompt for each of its responses, and keeps finished rows"),
    ):
        if not works_here:
            name = type(model.module).__name__
            console.note(f"The sampler {fallback}, which is slower: {name} otherwise differs from its plain pass.")
            break
    row_bytes, token_bytes = _sizes(model) if is_usable else (0, 0)
    return CacheTraits(is_usable, can_batch, can_pad, can_select, row_bytes, token_bytes)


def _takes_padding(model: Model) -> bool:
    arguments = inspect.signature(model.module.forward).parameters
    return "attention_mask" in arguments and "position_ids" in arguments and not has_dynamic_rope(model.module.config)


def _decoded_logits(
    model: Model, prompts: Sequence[_Prompt], use_cache: bool, rows: Sequence[int] | None
) -> list[Tensor]:
    batch = PlainBatch(model, [as_tokens(prompt) for prompt in prompts], use_cache)
    if rows:
        batch.select(rows)
    for token in _CONTINUATION:
        batch.advance(torch.full((len(batch.logits),), token, device=model.device))
    return list(batch.logits)


def _sizes(model: Model) -> tuple[int, int]:
    """Return the bytes of a row and of a token, from how the cache grows by one token."""
    batch = PlainBatch(model, [as_tokens(_SHORTER)], use_cache=True)
    with_one_token = _bytes_in(batch.cache)
    batch.advance(torch.zeros(1, dtype=torch.int64, device=model.device))
    token_bytes = _bytes_in(batch.cache) - with_one_token
    return with_one_token - token_bytes, token_bytes


def _bytes_in(value: Any) -> int:
    """Count the tensors of a cache, which keeps them in attributes, lists and dictionaries."""
    if isinstance(value, Tensor):
        return value.nbytes
    if isinstance(value, list | tuple):
        return sum(map(_bytes_in, value))
    parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return 0 if callable(value) else sum(map(_bytes_in, parts.values()))
