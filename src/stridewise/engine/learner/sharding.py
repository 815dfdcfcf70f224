"""Shard a model's matrices over the ranks with FSDP2.

Each layer is a unit, gathered in the precision of the matmuls. The embeddings and the head stay gathered through a
pass, so that its logits can come in any number of chunks. Vectors, LoRA adapters and a vision tower stay whole on each
rank: they are small, and a rank without an image does not run the tower.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers.modeling_layers import GradientCheckpointingLayer

from stridewise.engine.model.model import Model
from stridewise.engine.model.vision import tower_modules


class _Root(nn.Module):
    """FSDP gathers weights when a module is called, but a pass calls the model's parts, so this wraps the pass."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return work()


def sharded(model: Model) -> Model:
    """Shard a model in place while it is still on the host, so that no device ever holds all of it."""
    module, mesh = model.module, init_device_mesh(model.device.type, (dist.get_world_size(),))
    tower = [part for _, part in tower_modules(module)] if model.vision else []
    whole = {w for w in module.parameters() if w.ndim < 2 or (model.adapter and w.requires_grad)}
    whole.update(weight for part in tower for weight in part.parameters())
    body = module.get_decoder() if model.vision else module
    layers = [part for part in body.modules() if isinstance(part, GradientCheckpointingLayer)]
    precision = MixedPrecisionPolicy(model.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    units: list[Any] = [fully_shard(layer, mesh=mesh, mp_policy=precision, ignored_params=whole) for layer in layers]
    root: Any = fully_shard(_Root(module), mesh=mesh, reshard_after_forward=False, ignored_params=whole)
    for unit in (*units, root):  # Each rank's loss is already divided by the count over all ranks.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        unit.set_reduce_scatter_unused_params(True, recurse=False)
    module.to(model.device)
    return replace(model, root=root)
