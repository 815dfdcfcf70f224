"""The fast path runs the modules of transformers, and an AttentionLayout decides what each token attends to."""

from typing import Any, Protocol

from torch import Tensor
from transformers import AttentionInterface

from stridewise.engine.model.image_processor import FAMILIES
from stridewise.engine.model.rope import has_dynamic_rope

NAME = "stridewise"

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma3_text", "gpt2", "olmo2", "phi3")
"""A test compares each of these with a plain forward pass. An unknown mask rule would be wrong with no error."""


class AttentionLayout(Protocol):
    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """Map [rows, heads, tokens, dim] to [rows, tokens, heads, dim]."""


def fast_path_blocker(config: Any) -> str | None:
    """Name what keeps the fast path from running this model exactly, if anything does."""
    if config.model_type in FAMILIES:
        config = config.get_text_config()
    if config.model_type not in (*ARCHITECTURES, "qwen2_5_vl_text"):
        return f"the architecture '{config.model_type}'"
    for option in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
        if getattr(config, option, None):
            return option
    return "rotary positions that change with the length" if has_dynamic_rope(config) else None


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: Tensor | None,
    *,
    layout: AttentionLayout,
    scaling: float,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    return layout.attend(module.layer_idx, query, key, value, scaling, sliding_window), None


AttentionInterface.register(NAME, _attend)
