"""Move the weights as Adam would after some batches, see how that changes other responses, and move them back.

The sums of the gradients and of their squares take the place of Adam's two moments, so a trial needs no more memory
than an update with `adamw`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from stridewise.core.arrays import Floats
from stridewise.core.loss import Loss
from stridewise.core.ranks import ALONE
from stridewise.core.rollouts import Group
from stridewise.engine.cpu.memory import catch_oom
from stridewise.engine.learner.batches import plan_mini_batch
from stridewise.engine.learner.correction import TruncatedIS
from stridewise.engine.learner.divergence import Divergence, measured_part
from stridewise.engine.learner.gradient import Passes
from stridewise.engine.learner.loss_scale import LossScale
from stridewise.engine.learner.partition import Partition, split_rows
from stridewise.engine.learner.retry import Retry
from stridewise.engine.learner.scorer import TorchScorer
from stridewise.engine.model.model import Model
from stridewise.engine.settings import LearnerSettings
from stridewise.utils.errors import RunError

EPSILON = 1e-8
"""Adam's."""
FIRST_SCALE = 1e-4
TRIES = 16
AIM = 1.05
"""The search for the step's size ends once the KL is within this factor of the target."""
TOLERANCE = 1.5
"""With 16-bit matmuls the KL is no smooth function of the size, so the nearest try may be off by up to this factor."""
_ACTIVITY = "make the forecast"
_FIX = "Set lora=16 or a lower micro_batch_tokens."


class TrialStep:
    def __init__(
        self,
        model: Model,
        settings: LearnerSettings,
        temperature: float,
        correction: TruncatedIS,
        judged_on: Sequence[Group],
    ) -> None:
        """`judged_on` has the responses whose probabilities are compared. The KL is measured on some of them."""
        self._model = model
        self._temperature = temperature
        self._correction = correction
        self._judged_on = judged_on
        self._weights = list(model.trainable().values())
        self._partition = Partition(model, settings, ALONE)
        self._scorer = TorchScorer(model, settings)
        self._retry = Retry(model, bool(settings.gradient_checkpointing), give_up_graphs=lambda: False)
        self._loss_scale = LossScale() if model.dtype == torch.float16 else None
        with catch_oom(_ACTIVITY, _FIX):
            model.module.to(model.device)
            self._logprobs_before = self._logprobs()
            measured = self._partition.for_learning(split_rows(measured_part(judged_on)).groups)
            self._divergence = Divergence(model, measured, temperature, ALONE)

    @catch_oom(_ACTIVITY, _FIX)
    def log_ratios(self, batches: Sequence[Sequence[Group]], loss: Loss, kl: float) -> Floats:
        """Return each response's log-prob after a step of this KL per token, minus that before it."""
        direction = self._direction(batches, loss)
        if not any(part.any() for part in direction):
            return np.zeros(len(self._logprobs_before))
        start = [weight.detach().clone() for weight in self._weights]

        def kl_at(scale: float) -> float:
            self._move(start, direction, scale)
            return self._divergence()

        try:
            self._move(start, direction, scale_for(kl_at, kl))
            return self._logprobs() - self._logprobs_before
        finally:
            self._move(start, direction, 0.0)

    def _logprobs(self) -> Floats:
        scores = self._scorer.score(self._judged_on, self._temperature)
        return np.array([score.logprobs.sum(dtype=np.float64) for score in scores])

    def _direction(self, batches: Sequence[Sequence[Group]], loss: Loss) -> list[Tensor]:
        """Return minus the mean of the batches' gradients, over their root mean square."""
        sums = [torch.zeros_like(weight) for weight in self._weights]
        squares = [torch.zeros_like(weight) for weight in self._weights]
        for batch in batches:
            self._set_gradient(batch, loss)
            for weight, total, square in zip(self._weights, sums, squares, strict=True):
                if weight.grad is not None:
                    total.add_(weight.grad)
                    square.addcmul_(weight.grad, weight.grad)
            self._model.module.zero_grad()
        for total, square in zip(sums, squares, strict=True):
            total.div_(-len(batches)).div_(square.div_(len(batches)).sqrt_().add_(EPSILON))
        return sums

    def _set_gradient(self, batch: Sequence[Group], loss: Loss) -> None:
        """The weights have not moved, so the model is its own reference, and the KL to that has no gradient."""
        loss = replace(loss, updates=1)
        passes = Passes(self._model, self._model, self._temperature, self._correction, ALONE, loss, 1, self._retry)
        while True:
            scale = self._loss_scale.value if self._loss_scale else 1.0
            passes.add_gradient(plan_mini_batch(batch, loss, self._partition), scale)
            gradients = [weight.grad.div_(scale) for weight in self._weights if weight.grad is not None]
            if math.isfinite(torch.nn.utils.get_total_norm(gradients)):
                return
            self._model.module.zero_grad()
            if not (self._loss_scale and self._loss_scale.back_off()):
                raise RunError("The gradient is not finite. Try dtype=float32.")

    def _move(self, start: Sequence[Tensor], direction: Sequence[Tensor], scale: float) -> None:
        for weight, before, part in zip(self._weights, start, direction, strict=True):
            torch.add(before, part, alpha=scale, out=weight.detach())


def scale_for(kl_at: Callable[[float], float], target: float) -> float:
    """Return the scale of a step whose KL is the target.

    The KL is taken for the square of the scale until two tries enclose the target, and then for the power through them.
    """
    misses: dict[float, float] = {}
    """The log of the target over the KL, for each scale that was tried."""
    scale = FIRST_SCALE
    for _ in range(TRIES):
        kl = kl_at(scale)
        misses[scale] = math.log(target / max(kl, 1e-30)) if math.isfinite(kl) else -math.inf
        if abs(misses[scale]) < math.log(AIM):
            return scale
        low = max((tried for tried, miss in misses.items() if miss > 0), default=None)
        high = min((tried for tried, miss in misses.items() if miss < 0), default=None)
        if low and high:
            share = misses[low] / (misses[low] - misses[high])
            scale = low * (high / low) ** float(np.clip(share, 0.2, 0.8))
        else:
            scale *= float(np.clip(math.exp(misses[scale] / 2), 0.1, 10))
    nearest = min(misses, key=lambda tried: abs(misses[tried]))
    if abs(misses[nearest]) > math.log(TOLERANCE):
        raise RunError(f"No step was found that moves the policy by a KL of {target:.2g}. Try dtype=float32.")
    return nearest
