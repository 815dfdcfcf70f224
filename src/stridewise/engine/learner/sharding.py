"""A network whose matrices are spread over the ranks by FSDP2.

Each layer is a unit, gathered in the precision of the products. The embeddings and the head stay gathered through a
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
    """FSDP gathers weights when a module is called, and a pass calls a model's parts in place of the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return work()


def sharded(network: Model) -> Model:
    """In place, from a network that is still on the host, so that no device ever holds all of it."""
    model, mesh = network.model, init_device_mesh(network.device.type, (dist.get_world_size(),))
    tower = [module for _, module in tower_modules(model)] if network.vision else []
    whole = {w for w in model.parameters() if w.ndim < 2 or (network.adapter and w.requires_grad)}
    whole.update(weight for module in tower for weight in module.parameters())
    body = model.get_decoder() if network.vision else model
    layers = [module for module in body.modules() if isinstance(module, GradientCheckpointingLayer)]
    products = MixedPrecisionPolicy(network.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    units: list[Any] = [fully_shard(layer, mesh=mesh, mp_policy=products, ignored_params=whole) for layer in layers]
    root: Any = fully_shard(_Root(model), mesh=mesh, reshard_after_forward=False, ignored_params=whole)
    for unit in (*units, root):  # each rank's loss is divided by the whole step's count already
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        unit.set_reduce_scatter_unused_params(True, recurse=False)
    model.to(network.device)
    return replace(network, root=root)
