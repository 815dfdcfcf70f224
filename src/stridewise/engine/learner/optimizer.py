"""AdamW updates a model's trained weights, some of which may be sharded."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from torch import Tensor

from stridewise.core.ranks import Ranks
from stridewise.engine.distributed import sum_over_ranks
from stridewise.engine.learner import checkpoint
from stridewise.engine.learner.adamw import AdamW, AdamW8bit, fault_of_8_bits
from stridewise.engine.learner.checkpoint import is_sharded, local
from stridewise.engine.learner.loss_scale import LossScale
from stridewise.engine.settings import LearnerSettings
from stridewise.utils import console
from stridewise.utils.errors import RunError


class Optimizer:
    def __init__(
        self,
        weights: Mapping[str, torch.nn.Parameter],
        settings: LearnerSettings,
        ranks: Ranks,
        dtype: torch.dtype = torch.float32,
        embeddings: Collection[Tensor] = (),
    ) -> None:
        """`dtype` is that of the matmuls. `embeddings` are the weights with a row for each token."""
        self._weights = weights
        self._settings = settings
        self._ranks = ranks
        self._whole = [weight for weight in weights.values() if not is_sharded(weight)]
        self._shards = [weight for weight in weights.values() if is_sharded(weight)]
        self._scale = LossScale() if dtype == torch.float16 else None
        self._adam: AdamW | AdamW8bit
        if settings.optimizer == "adamw-8bit" and _works_in_8_bits(list(weights.values()), ranks):
            self._adam = AdamW8bit(list(weights.values()), settings, embeddings)
        else:
            self._adam = AdamW(list(weights.values()), settings)

    @property
    def loss_scale(self) -> float:
        """The factor by which the loss must be multiplied before it is backpropagated."""
        return self._scale.value if self._scale else 1.0

    def rate(self, step: int) -> float:
        """Return a step's learning rate. After the warm-up the schedule is transformers', by the earlier steps.

        The first step of the warm-up has lr / warmup_steps, where transformers has 0.
        """
        settings = self._settings
        warmup = settings.warmup_steps
        if step <= warmup:
            return settings.lr * (step / warmup)
        progress = (step - 1 - warmup) / max(1, settings.steps - warmup)
        factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return settings.lr * factors[settings.lr_schedule]

    def apply(self, step: int) -> float | None:
        """Step along the sum of all ranks' gradients, and return its norm before clipping.

        If float16 overflowed, skip the step, drop the gradient, lower the loss scale and return None.
        """
        whole = _gradients(self._whole)
        shards = _gradients(self._shards)
        if self._ranks.count > 1:
            sum_over_ranks(whole)  # FSDP has already summed the sharded gradients.
        counted_here = [*shards, *([] if self._ranks.index else whole)]
        norm = math.hypot(*self._ranks.gather(float(torch.nn.utils.get_total_norm(counted_here))))
        norm /= self.loss_scale
        if not math.isfinite(norm):
            if self._scale and self._scale.back_off():
                self._adam.optimizer.zero_grad()
                return None
            raise RunError(f"The gradient of step {step} is not finite. Try a lower --lr, or dtype=float32.")

        factor = 1 / self.loss_scale
        if 0 < self._settings.max_grad_norm < norm:
            factor *= self._settings.max_grad_norm / (norm + 1e-6)
        if factor != 1:
            for gradient in (*whole, *shards):
                gradient.mul_(factor)

        for kind in self._adam.optimizer.param_groups:
            kind["lr"] = self.rate(step)
        self._adam.optimizer.step()
        self._adam.optimizer.zero_grad()
        if self._scale:
            self._scale.count_step()
        return norm

    def save(self, folder: Path) -> None:
        """Write the weights, their moments and any loss scale. All ranks must call this."""
        states = {name: self._adam.state_of(weight) for name, weight in self._weights.items()}
        checkpoint.save(folder, self._weights, states, self._ranks)
        if scale := self._scale:
            self._ranks.lead(lambda: scale.save(folder))

    def load(self, folder: Path) -> None:
        """Read the moments and any loss scale. A fork may have changed the optimizer, whose moments then do not fit."""
        if self._scale:
            self._scale = LossScale.load(folder)
        stored_keys = checkpoint.state_keys(folder)
        if not stored_keys:  # No optimizer step had been made.
            return
        if self._adam.first_moment not in stored_keys:
            console.warn(
                f"The optimizer's moments and step count start afresh, since {folder} has another optimizer's. "
                "The weights and the learning rate's schedule go on."
            )
            return
        states = {name: self._adam.empty_state(weight) for name, weight in self._weights.items()}
        checkpoint.load_states(folder, states)
        for name, weight in self._weights.items():
            self._adam.restore(weight, states[name])


def _works_in_8_bits(weights: list[torch.nn.Parameter], ranks: Ranks) -> bool:
    """All ranks fall back if one must, since their weights would otherwise drift apart."""
    device = weights[0].device
    faults = [fault for fault in ranks.gather(fault_of_8_bits(device)) if fault]
    if faults:
        size = 2 * sum(weight.nbytes for weight in weights) / 2**30
        console.warn(
            f"The optimizer falls back to AdamW, whose moments take {size:.1f} GiB, which is more than was planned: "
            f"on {device.type}, {faults[0]}. Run `python -m bitsandbytes` to check its installation."
        )
    return not faults


def _gradients(weights: list[torch.nn.Parameter]) -> list[Tensor]:
    """Return this rank's part of each weight's gradient."""
    for weight in weights:
        if weight.grad is None:  # Adam's momentum goes on, as if the skipped responses had run.
            weight.grad = torch.zeros_like(weight)
    return [local(weight.grad) for weight in weights if weight.grad is not None]
