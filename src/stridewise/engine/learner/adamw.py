"""The two kinds of AdamW: torch's, and bitsandbytes' with its moments in 8 bits. Each gives its state as tensors."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from stridewise.engine.bitsandbytes_extra import bitsandbytes
from stridewise.engine.learner.checkpoint import is_sharded
from stridewise.engine.settings import LearnerSettings
from stridewise.utils.errors import brief

State = dict[str, Tensor]

TOLERANCE = 0.05
"""The share of AdamW's steps by which the 8-bit ones may differ in the check. Rounding accounts for about 0.01."""


class AdamW:
    first_moment = "exp_avg"
    """The key of the first moment, by which a stored state shows which optimizer wrote it."""

    def __init__(self, weights: Sequence[Tensor], settings: LearnerSettings) -> None:
        whole = [weight for weight in weights if not is_sharded(weight)]
        shards = [weight for weight in weights if is_sharded(weight)]
        kinds = [{"params": kind} for kind in (whole, shards) if kind]
        self.optimizer = torch.optim.AdamW(kinds, **_options(settings), fused=True)

    def state_of(self, weight: Tensor) -> State:
        return self.optimizer.state.get(weight, {})

    def empty_state(self, weight: Tensor) -> State:
        step = torch.zeros((), device=weight.device)
        return {"step": step, "exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}

    def restore(self, weight: Tensor, state: State) -> None:
        self.optimizer.state[weight] = state


class AdamW8bit:
    first_moment = "state1"

    def __init__(self, weights: Sequence[Tensor], settings: LearnerSettings, embeddings: Collection[Tensor]) -> None:
        """The moments of `embeddings` stay in float32, since a rare token's second moment would round to zero."""
        self.optimizer = bitsandbytes().optim.AdamW8bit(weights, **_options(settings))
        for weight in set(embeddings).intersection(weights):
            moments = {"state1": torch.zeros_like(weight), "state2": torch.zeros_like(weight)}
            self.optimizer.state[weight] = {"step": 0, **moments}

    def state_of(self, weight: Tensor) -> State:
        """The tables that map bytes to values are constants, and are left out."""
        state = self.optimizer.state.get(weight)
        if not state or not state["step"]:
            return {}
        return self._as_tensors(state)

    def empty_state(self, weight: Tensor) -> State:
        if not self.optimizer.state.get(weight):
            self.optimizer.init_state(self.optimizer.param_groups[0], weight, 0, 0)
        return self._as_tensors(self.optimizer.state[weight])

    def restore(self, weight: Tensor, state: State) -> None:
        self.optimizer.state[weight].update(state, step=int(state["step"]))

    @staticmethod
    def _as_tensors(state: dict[str, Any]) -> State:
        return {key: torch.as_tensor(value) for key, value in state.items() if not key.startswith("qmap")}


def fault_of_8_bits(device: torch.device) -> str | None:
    """Compare a few steps of the 8-bit optimizer on the device with AdamW's on the host."""
    settings = LearnerSettings(lr=0.01, weight_decay=0.1)
    expected = _steps(lambda weights: AdamW(weights, settings), torch.device("cpu"))
    try:  # A weight whose moments stay in float32, as the first one's do, has another kernel.
        found = _steps(lambda weights: AdamW8bit(weights, settings, embeddings=weights[:1]), device)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as failure:
        return f"bitsandbytes failed with '{brief(failure)}'"
    close = (found - expected).norm(dim=1) <= TOLERANCE * expected.norm(dim=1)
    return None if close.all() else "bitsandbytes takes other steps than AdamW"


def _steps(make: Callable[[list[Tensor]], AdamW | AdamW8bit], device: torch.device) -> Tensor:
    """Return how far two made-up weights move in three steps, as [2, values]."""
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(2, 8192, generator=generator)  # bitsandbytes leaves the moments of a small weight in float32.
    weights = [row.to(device, copy=True).requires_grad_() for row in start]
    optimizer = make(weights).optimizer
    for _ in range(3):
        for weight in weights:
            weight.grad = torch.randn(weight.shape, generator=generator).to(device)
        optimizer.step()
    return torch.stack([weight.detach().cpu() for weight in weights]) - start


def _options(settings: LearnerSettings) -> dict[str, Any]:
    return {"lr": settings.lr, "betas": settings.adam_betas, "weight_decay": settings.weight_decay}
