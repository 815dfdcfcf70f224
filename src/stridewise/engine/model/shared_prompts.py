"""Compute each prompt of a padded batch once. Its responses continue from the model's cache, with a gradient.

That is done only once a check has shown it to equal a plain pass, as it does for Qwen3.5.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.generation.utils import ALL_CACHE_NAMES

from stridewise.core.arrays import as_tokens
from stridewise.core.rollouts import EpisodeRow
from stridewise.engine.model.agreement import agrees
from stridewise.engine.model.model import Model
from stridewise.engine.model.output_layer import output_layer_input
from stridewise.engine.model.packing import upload
from stridewise.engine.model.padding import left_padded, padded_pass, right_padded
from stridewise.engine.model.rope import has_dynamic_rope
from stridewise.utils import console

ARCHITECTURES = ("qwen3_5_text", "qwen3_5_moe_text")
"""A test compares the gradient of each with a plain pass's. Another model's cache could lose a part of it."""

_CHECKED: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def can_share_prompts(model: Model) -> bool:
    """A checkpointed layer drops its cache, and sharded ranks must make equally many passes, so neither can share."""
    config = model.module.config.get_text_config()
    if config.model_type not in ARCHITECTURES or has_dynamic_rope(config) or model.root:
        return False
    if any(getattr(layer, "gradient_checkpointing", False) for layer in model.module.modules()):
        return False
    if model.module not in _CHECKED:
        _CHECKED[model.module] = _equals_padded_pass(model)
        if not _CHECKED[model.module]:
            console.note(
                "The learner computes a prompt for each of its responses, which is slower: with these versions of "
                "transformers and its kernels, a pass through the model's cache differs from a plain one."
            )
    return _CHECKED[model.module]


def has_shared_prompt(rows: Sequence[EpisodeRow]) -> bool:
    prompts = [row.prompt.tobytes() for row in rows if len(row.prompt) > 1]
    return len(set(prompts)) < len(prompts)


def shared_pass(model: Model, rows: Sequence[EpisodeRow]) -> Tensor:
    """Return the hidden states that predict the rows' policy tokens, end to end, as [policy tokens, width]."""
    # A response starts with its prompt's last token, so that its t-th hidden state predicts its t-th token.
    prefixes = {row.prompt.tobytes(): row.prompt[:-1] for row in rows}
    numbers = {key: number for number, key in enumerate(prefixes)}
    sources = upload(as_tokens([numbers[row.prompt.tobytes()] for row in rows]), model.device)
    prompts, padding = (upload(part, model.device) for part in left_padded(list(prefixes.values())))
    # A single token would take the decoding kernels, which have no gradient.
    responses = right_padded([np.concatenate([row.prompt[-1:], row.tokens[:-1]]) for row in rows], least=2)

    prompt_width = prompts.shape[1]
    width = responses.shape[1]
    positions = torch.arange(prompt_width + width, device=model.device) - padding[:, None]  # [prompts, tokens]
    cache = _PromptCache(config=model.module.config)

    def both_passes() -> Tensor:
        _continue(model.module, cache, prompts, positions[:, :prompt_width])
        cache.reorder_cache(sources)
        cache.holds_prompts = True
        return _continue(model.module, cache, upload(responses, model.device), positions[sources])

    places = np.concatenate([number * width + np.flatnonzero(row.mask) for number, row in enumerate(rows)])
    return model.forward(both_passes).flatten(0, 1).index_select(0, upload(places, model.device))


def _continue(module: Any, cache: DynamicCache, tokens: Tensor, positions: Tensor) -> Tensor:
    """Return the hidden states of `tokens`. `positions` covers the cached tokens too, and is negative for padding."""
    arguments = inspect.signature(module.forward).parameters
    cache_name = next(name for name in ALL_CACHE_NAMES if name in arguments)
    inputs: dict[str, Any] = {
        cache_name: cache,
        "use_cache": True,
        "attention_mask": (positions >= 0).long(),
        "position_ids": positions[:, -tokens.shape[1] :].clamp(min=0),
    }
    return output_layer_input(module, tokens, **inputs)


class _PromptCache(DynamicCache):  # type: ignore[misc]
    """A cache that keeps the prompts' recurrent states for the backward pass, where transformers overwrites them."""

    holds_prompts = False

    def update_recurrent_state(self, recurrent_states: Any, *args: Any, **kwargs: Any) -> Any:
        if self.holds_prompts:
            return recurrent_states
        return super().update_recurrent_state(recurrent_states, *args, **kwargs)


_PROBE_PROMPTS = (1, 2, 3, 4, 5, 6), (3, 1, 2), (1, 2, 3, 4, 5, 6)
_PROBE_RESPONSES = (7, 8, 9), (9, 7), (8, 8, 7, 9)
_PROBE_VOCABULARY = 10
_PROBE_PREFIX_TOKENS = slice(1, 6, 3)
"""The tokens 1 and 4 occur only before a prompt's last one, so all their gradient comes through the cache."""


def _equals_padded_pass(model: Model) -> bool:
    rows = [
        EpisodeRow(as_tokens(prompt), as_tokens(response), np.ones(len(response), bool), slice(0, len(response)))
        for prompt, response in zip(_PROBE_PROMPTS, _PROBE_RESPONSES, strict=True)
    ]
    expected = _hidden_and_gradient(model, lambda: padded_pass(model, rows, output_layer_input))
    return agrees(lambda: _hidden_and_gradient(model, lambda: shared_pass(model, rows)), expected, model.dtype)


@torch.enable_grad()
def _hidden_and_gradient(model: Model, run: Callable[[], Tensor]) -> list[Tensor]:
    """Return a pass's result, and its gradient by the embeddings of the prompts' tokens. No weight's `grad` changes."""
    layer = model.module.get_input_embeddings()
    shifts = torch.zeros(_PROBE_VOCABULARY, layer.embedding_dim, device=model.device, requires_grad=True)
    with layer.register_forward_hook(lambda _, inputs, output: output + shifts[inputs[0]].to(output.dtype)):
        hidden = run()
    [gradient] = torch.autograd.grad(hidden[:, ::2].float().sum(), shifts)
    return [hidden.detach(), gradient[_PROBE_PREFIX_TOKENS]]
