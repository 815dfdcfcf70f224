"""One model's samplers: which of them serves a request, how they get new weights, and how they free their memory."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, TypeAlias

import torch

from stridewise.core.samples import Request, Sample
from stridewise.engine.learner.checkpoint import gathered
from stridewise.engine.model.model import Model
from stridewise.engine.sampler.fast import FastSampler
from stridewise.engine.sampler.plain import PlainSampler
from stridewise.engine.settings import cache_bytes

if TYPE_CHECKING:
    from stridewise.engine.vllm.colocated import LocalService
    from stridewise.engine.vllm.service import ServerService

Service: TypeAlias = "ServerService | LocalService"
"""vLLM's sampling for one model, on servers or in this process."""


class WeightReceiver(Protocol):
    def publish(self, model: Model) -> None: ...


def sampler_for(model: Model, cache_gb: float | None = None, keep_graphs: bool = False) -> FastSampler | PlainSampler:
    """Return the built-in sampler. It takes no memory of its own until it samples."""
    card = torch.cuda.get_device_properties(model.device).total_memory if model.device.type == "cuda" else None
    size = cache_bytes(cache_gb, card)
    return FastSampler(model, size, keep_graphs) if model.fast else PlainSampler(model, size)


class ModelSamplers:
    """The Sampler of one model: vLLM, the built-in sampler, or vLLM with the built-in one for guided requests."""

    def __init__(
        self,
        model: Model,
        decoded: Model | None,
        cache_gb: float | None = None,
        service: "Service | None" = None,
        receiver: WeightReceiver | None = None,
        keep_graphs: bool = False,
    ) -> None:
        """The built-in sampler runs `decoded`: the model itself, a whole copy of a sharded one, or None for no sampler.

        `receiver` takes the model's weights to the service.
        """
        self._model = model
        self._decoded = decoded
        self._builtin = sampler_for(decoded, cache_gb, keep_graphs) if decoded else None
        self._service = service
        self._receiver = receiver

    def sample(self, requests: Sequence[Request]) -> list[list[Sample]]:
        guided = any(request.guide for request in requests)
        if self._service and not (guided and self._builtin):
            return self._service.sampler.sample(requests)
        assert self._builtin, "this model was loaded only to score"
        return self._builtin.sample(requests)

    def publish(self) -> None:
        """Let all later samples come from the model's present weights."""
        if self._receiver:
            self._receiver.publish(self._model)
        if self._decoded and self._decoded is not self._model:
            _copy_weights(self._model, self._decoded)
        if self._builtin:
            self._builtin.refresh()

    def release(self) -> None:
        """Free the memory that sampling holds on this device, unless that is kept for the graphs."""
        if self._service:
            self._service.release()
        if self._builtin and not self._builtin.keeps_graphs:
            self._builtin.release()

    def give_up_graphs(self) -> bool:
        """Free what is kept for the graphs, and keep it no more. Return whether there was anything."""
        if not (self._builtin and self._builtin.keeps_graphs):
            return False
        self._builtin.release()
        return True


class SamplerMemory:
    """The samplers of all models on one device. Any model's update needs the memory of all of them."""

    def __init__(self) -> None:
        self._samplers: list[ModelSamplers] = []

    def add(self, samplers: ModelSamplers) -> None:
        self._samplers.append(samplers)

    def release(self) -> None:
        for samplers in self._samplers:
            samplers.release()

    def give_up_graphs(self) -> bool:
        """Return whether any memory was freed."""
        freed = [samplers.give_up_graphs() for samplers in self._samplers]
        return any(freed)


@torch.no_grad()
def _copy_weights(source: Model, target: Model) -> None:
    copies = target.trainable()
    for name, weight in source.trainable().items():
        copies[name].copy_(gathered(weight))
