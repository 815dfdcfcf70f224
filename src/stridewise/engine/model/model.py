"""Load a model onto its device, in the precision that it computes in."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from stridewise.core.ranks import ALONE, Ranks
from stridewise.engine.cpu.memory import catch_oom
from stridewise.engine.model import attention
from stridewise.engine.model.layers import replace_layers
from stridewise.engine.model.linear_attention import note_missing_kernels
from stridewise.engine.model.lora import choose_trained
from stridewise.engine.model.meta import loaded_once
from stridewise.engine.model.packing import Packing
from stridewise.engine.model.quantization import (
    check_kernels,
    note_unquantized_experts,
    quantized_layers,
    refuse_untrainable,
)
from stridewise.engine.model.source import ModelSource
from stridewise.engine.model.vision import Images, VisionEncoder, feature_cache
from stridewise.engine.model.vocabulary import embed
from stridewise.engine.settings import LearnerSettings, ModelSettings
from stridewise.utils import console
from stridewise.utils.errors import InputError

_OVERFLOW_FLOAT16 = ("gemma", "glm4")
"""The families whose activations are known to pass float16's largest value."""


@dataclass(frozen=True)
class Model:
    module: Any
    """The transformers model, with any LoRA layers inside it."""
    device: torch.device
    dtype: torch.dtype
    """The dtype of the matmuls. Trained weights and the residual stream are float32."""
    fast: bool
    adapter: Any = None
    """PEFT's wrapper of `module`, if it has LoRA layers."""
    vision: VisionEncoder | None = None
    root: Any = None
    """FSDP's wrapper of `module`, if its weights are sharded."""
    adapter_disabled: bool = False
    """Whether `forward` leaves the LoRA layers out, and so computes the starting model."""

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        """Run `work` as a forward pass. If the weights are sharded, all ranks must run one."""
        with self.autocast(), self.adapter.disable_adapter() if self.adapter_disabled else nullcontext():
            return self.root(work) if self.root else work()

    def most_on_any_rank(self, passes: int) -> int:
        """Return how many passes this rank must make. With sharded weights, that is the most that any rank needs."""
        if not self.root:
            return passes
        most = torch.tensor(passes, device=self.device)
        torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX)
        return int(most)

    def end_pass(self) -> None:
        if self.root:
            self.root.reshard()

    def autocast(self) -> torch.autocast:
        if self.dtype == torch.float32:
            return torch.autocast(self.device.type, torch.bfloat16, enabled=False)
        return torch.autocast(self.device.type, self.dtype)

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Put the checkpointed layers in training mode, which they need, but only briefly, since it drops their cache.

        Their children stay in evaluation mode, so there is no dropout.
        """
        layers = _checkpointed(self.module)
        for layer in layers:
            layer.training = True
        try:
            with torch.enable_grad():
                yield
        finally:
            for layer in layers:
                layer.training = False

    def hidden(self, tokens: Tensor, positions: Tensor, layout: attention.AttentionLayout) -> Tensor:
        """Map [rows, tokens] to the last hidden states, [rows, tokens, width], on the fast path."""
        return self._body(self._embedded(tokens), positions, layout)

    def packed_hidden(self, packing: Packing, images: Sequence[Images]) -> Tensor:
        """Return the last hidden states of a packed row, with each prompt's images in place of their placeholders."""
        if not any(images):
            return self.hidden(packing.tokens, packing.positions, packing)
        assert self.vision, "only a vision model's tokenizer renders images"
        places, positions = [], packing.positions
        for (prompt, group), shown in zip(packing.groups, images, strict=True):
            places.append(group.start + self.vision.places(prompt, shown))
            if (moved := self.vision.displacement(prompt, shown)) is not None:
                positions = positions if positions.ndim == 3 else positions.repeat(3, 1, 1)
                whole = moved[:, np.arange(group.stop - group.start).clip(max=len(prompt))]
                positions[:, 0, group] += torch.from_numpy(whole).to(self.device)
        with self.autocast():
            features = self.vision.features(self.module, list(chain(*images)))
        embedded = self._embedded(packing.tokens)
        embedded = embedded.index_copy(1, torch.from_numpy(np.concatenate(places)).to(self.device), features[None])
        return self._body(embedded, positions, packing)

    def _embedded(self, tokens: Tensor) -> Tensor:
        return embed(self.module.get_input_embeddings(), tokens).float()

    def _body(self, embedded: Tensor, positions: Tensor, layout: attention.AttentionLayout) -> Tensor:
        body = self.module.get_decoder() if self.vision else self.module.base_model
        return body(inputs_embeds=embedded, position_ids=positions, use_cache=False, layout=layout).last_hidden_state

    def head(self, hidden: Tensor) -> Tensor:
        return self.module.get_output_embeddings()(hidden)

    def trainable(self) -> dict[str, torch.nn.Parameter]:
        return {name: weight for name, weight in self.module.named_parameters() if weight.requires_grad}

    def embeddings(self) -> list[Tensor]:
        """Return the weights that have a row for each token: the embeddings and the head."""
        return [self.module.get_input_embeddings().weight, self.module.get_output_embeddings().weight]

    def twin(self) -> "Model":
        """Return a copy that trains separately and shares what is frozen. With LoRA, that is a second adapter."""
        return self.copied(lambda weight: copy.deepcopy(weight) if weight.requires_grad else weight)

    def without_adapter(self) -> "Model":
        """Return the starting model of one that has an adapter, for scoring. It runs the same modules."""
        return replace(self, adapter_disabled=True)

    def base(self) -> "Model":
        """Return the starting model of one that has an adapter, as modules of its own that share the weights."""
        shared = self.twin()
        return replace(shared, module=shared.adapter.unload(), adapter=None)

    def copied(self, convert: Callable[[Tensor], Tensor]) -> "Model":
        """Copy the modules, and replace each weight and buffer with what `convert` makes of it."""
        converted = {id(tensor): convert(tensor) for tensor in chain(self.module.parameters(), self.module.buffers())}
        module, adapter = copy.deepcopy((self.module, self.adapter), converted)
        return replace(self, module=module, adapter=adapter)


def like(tensor: Tensor, values: Tensor, trained: bool) -> Tensor:
    """Wrap `values` as a parameter if `tensor` is one."""
    return torch.nn.Parameter(values, trained) if isinstance(tensor, torch.nn.Parameter) else values


@catch_oom("load the model", "Choose a smaller one, or another device.")
def load_model(
    source: ModelSource,
    settings: ModelSettings,
    training: LearnerSettings | None = None,
    seed: int = 0,
    ranks: Ranks = ALONE,
) -> Model:
    """Load a model, which is frozen without `training`. Give a frozen one `ranks` only if it is to be sharded.

    Weights that train or are to be sharded stay on the host, until `actors` places them. If they are to be sharded,
    only the first rank loads them. The others build the model on the meta device.
    """
    if training:
        refuse_untrainable(source.quantized, training, ranks.count)
    if training and not training.is_sharded(ranks.count):
        ranks = ALONE
    device = chosen_device(settings.device)
    dtype = chosen_dtype(settings.dtype, device, source.config.get_text_config())
    blocker = attention.fast_path_blocker(source.config)
    if blocker and source.image_processor:
        raise InputError(f"{source.name} has {blocker}, which is not served in a vision model. Choose another.")
    if blocker:
        console.note(f"Taking the plain transformers path, which is slower: the fast one does not serve {blocker}.")
        note_missing_kernels(source.config, device)
    full = training is not None and not training.lora
    ours = {"text_config": attention.NAME} if source.image_processor else attention.NAME
    options = {} if blocker else {"attn_implementation": ours}
    module = loaded_once(lambda: source.load(torch.float32 if full else dtype, **options), ranks).requires_grad_(full)
    for weight in module.parameters():
        if weight.ndim == 1 and not blocker:  # Norms act on the float32 residual stream.
            weight.data = weight.data.float()
    if quantized_layers(module):
        check_kernels(module, device)
        note_unquantized_experts(module)
    frozen = training is None or training.freeze_vision or not source.image_processor
    adapter = choose_trained(module, training, seed, source.has_tower and frozen, source.stored) if training else None
    if not blocker:
        replace_layers(module)
    place = "meta" if ranks.index else "cpu" if training or ranks.count > 1 else device
    module.to(place).eval()  # Dropout would make the learner differ from the sampler.
    if training and training.gradient_checkpointing:
        checkpoint_layers(module)
    images = source.image_processor
    vision = VisionEncoder(images, feature_cache() if frozen else None) if images else None
    return Model(module, device, dtype, fast=not blocker, adapter=adapter, vision=vision)


def checkpoint_layers(module: Any) -> None:
    """Turn gradient checkpointing on, at any time between two passes."""
    if not module.supports_gradient_checkpointing:
        raise InputError(f"{type(module).__name__} has no gradient checkpointing. Set gradient_checkpointing=false.")
    # Newer versions of transformers have renamed this method.
    (getattr(module, "activation_checkpointing_enable", None) or module.gradient_checkpointing_enable)()
    for layer in _checkpointed(module):
        if isinstance(getattr(layer, "dropout", None), float):
            layer.dropout = 0.0


def _checkpointed(module: Any) -> list[Any]:
    return [m for m in module.modules() if isinstance(m, GradientCheckpointingLayer) and m.gradient_checkpointing]


def chosen_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    with suppress(RuntimeError):  # Torch does not know the name.
        device = torch.device(name)
        if (device.index or 0) < torch.get_device_module(device).device_count():
            return device
    raise InputError(f"torch {torch.__version__} finds no device '{name}' here. Set device=auto or device=cpu.")


def chosen_dtype(name: str, device: torch.device, config: Any) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        return auto_dtype(config, torch.cuda.is_bf16_supported(including_emulation=False), has_float16=True)
    has_bfloat16 = device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return auto_dtype(config, has_bfloat16, has_float16=False)


def auto_dtype(config: Any, has_bfloat16: bool, has_float16: bool) -> torch.dtype:
    """Return the fastest dtype that suits a language model, on a device with fast matmuls in these dtypes."""
    if getattr(config, "hidden_size", 256) < 256:  # In so narrow a model the casts cost more than they save.
        return torch.float32
    if has_bfloat16:
        return torch.bfloat16
    overflows = getattr(config, "model_type", "").startswith(_OVERFLOW_FLOAT16)
    return torch.float16 if has_float16 and not overflows else torch.float32
