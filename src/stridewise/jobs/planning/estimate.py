"""Estimate one rank's memory for one choice of settings: what the models hold, and what each stage of a step adds."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from stridewise.core.protocols import POLICY
from stridewise.engine.memory.batch import Batch
from stridewise.engine.memory.duration import sampling_seconds, update_seconds
from stridewise.engine.memory.machine import GIB, Machine
from stridewise.engine.memory.parts import Footprint, Parts
from stridewise.engine.settings import BUILTIN, VLLM, LearnerSettings, cache_bytes
from stridewise.engine.vllm.memory import vllm_share
from stridewise.jobs.planning.report import MemoryPlan, in_order

SERVERS = "servers"


@dataclass(frozen=True)
class PlannedModel:
    footprint: Footprint
    batch: Batch
    """What it samples, scores or learns from in a step."""
    samplers: tuple[str, ...]
    """The model's samplers, of which the first takes its rollouts. A model that only scores has none."""
    trains: bool
    needs_reference: bool
    shares_base: bool
    """Whether it starts from the policy's model, so that with LoRA their base is held once."""


@dataclass(frozen=True)
class SamplingStage:
    parts: Parts
    rows: int | None
    """The number of a step's responses that decode at once. Servers decide that themselves."""


@dataclass(frozen=True)
class Estimate:
    models: Mapping[str, PlannedModel]
    machine: Machine
    learner: LearnerSettings
    cache_gb: float | None
    keeps_ended: bool
    """Whether the KV cache keeps responses that have ended, for a method that branches from them."""
    held_out_batch: Batch | None
    dtype: str
    updates: int
    """The number of times that a step learns from each response."""

    @property
    def micro_batch_tokens(self) -> int:
        return self.learner.micro_batch_on(self.machine.device, self.models[POLICY].batch.prompt)

    @property
    def can_checkpoint(self) -> bool:
        return all(model.footprint.shape.can_checkpoint for model in self.models.values() if model.trains)

    @property
    def has_builtin_sampler(self) -> bool:
        return bool(self._with_builtin_sampler)

    @property
    def can_keep_graphs(self) -> bool:
        return any(map(_has_graphs, self.models.values()))

    def plan(self) -> MemoryPlan:
        machine = self.machine
        policy = self.models[POLICY]
        stages = [self._sampling(model, sampler) for model in self.models.values() for sampler in model.samplers]
        stages = stages or [SamplingStage(self._held, None)]
        passes = [_added(self._held, self._pass(model)) for model in self.models.values()]
        sampling = self._in_gib(max((stage.parts for stage in stages), key=_total))
        update = self._in_gib(max(passes, key=_total))
        host_gb = max(model.footprint.on_host() for model in self.models.values()) / GIB
        peak_gb = max(_total(sampling), _total(update), 0 if machine.card else host_gb)
        return MemoryPlan(
            fits=peak_gb <= machine.memory / GIB and all(stage.rows != 0 for stage in stages),
            device=machine.device,
            device_gb=machine.memory / GIB,
            ranks=machine.ranks,
            sampler=policy.samplers[0] if policy.samplers else BUILTIN,
            tokens=policy.batch.prompt + policy.batch.response,
            rows=stages[0].rows,
            sampling=sampling,
            update=update,
            sampling_gb=_total(sampling),
            update_gb=_total(update),
            host_gb=host_gb,
            peak_gb=peak_gb,
            dtype=self.dtype,
            card=machine.assumed.name if machine.assumed else None,
            step_seconds=self._step_seconds(stages[0].rows),
        )

    def _step_seconds(self, rows: int | None) -> float | None:
        """`rows` decode at once. The time that servers take to sample is unknown, and is left out."""
        card = self.machine.assumed
        if not card:
            return None
        policy = self.models[POLICY]
        seconds = update_seconds(card, policy.footprint, policy.batch, self.updates, policy.needs_reference)
        if rows:
            seconds += sampling_seconds(card, policy.footprint, policy.batch, rows, policy.samplers[0] == VLLM)
        return seconds

    @cached_property
    def _held(self) -> Parts:
        """What stays on the device throughout. Each model beside the policy is one part, under its name."""
        layers = []
        for name, model in self.models.items():
            parts = model.footprint.held(model.needs_reference, model.shares_base)
            layers.append(parts if name == POLICY else {name: _total(parts)})
        for model in self._with_builtin_sampler:
            kept_copy, casts = model.footprint.decoding_copy(model.shares_base)
            layers.append({"decoding copy": kept_copy})
            if self._keeps_graphs(model):
                cache = cache_bytes(self.cache_gb, self.machine.card)
                layers.append({"decoding copy": casts} | model.footprint.kept_for_graphs(model.batch, cache))
        return _added(*layers)

    def _keeps_graphs(self, model: PlannedModel) -> bool:
        return bool(self.learner.keep_graphs) and _has_graphs(model)

    @property
    def _with_builtin_sampler(self) -> list[PlannedModel]:
        return [model for model in self.models.values() if BUILTIN in model.samplers]

    def _pass(self, model: PlannedModel) -> Parts:
        if model.trains:
            return model.footprint.update(model.batch)
        return model.footprint.scoring(model.batch, self.learner)

    def _sampling(self, model: PlannedModel, sampler: str) -> SamplingStage:
        if sampler == SERVERS:
            return SamplingStage(self._held, None)
        casting = [other for other in self._with_builtin_sampler if not self._keeps_graphs(other)]
        casts = sum(other.footprint.decoding_copy()[1] for other in casting)
        held = _added(self._held, {"decoding copy": casts})
        return self._with_vllm(model, held) if sampler == VLLM else self._with_builtin(model, held)

    def _with_vllm(self, model: PlannedModel, held: Parts) -> SamplingStage:
        """vLLM reserves its whole cache, and leaves room for that of a built-in sampler."""
        card = self.machine.card
        cache: float = cache_bytes(self.cache_gb, card)
        if not all(map(self._keeps_graphs, self._with_builtin_sampler)):
            held = _added(held, {"KV cache": cache})
        engine = model.footprint.vllm(model.batch)
        if card and not self.cache_gb:
            reserved = card * vllm_share(card, _total(held) + self.machine.overhead(0))
            cache = max(reserved - _total(engine), 0)
        return SamplingStage(_added(held, engine, {"KV cache": cache}), model.footprint.rows_in(cache, model.batch))

    def _with_builtin(self, model: PlannedModel, held: Parts) -> SamplingStage:
        cache = cache_bytes(self.cache_gb, self.machine.card)
        batches = [model.batch]
        if self.held_out_batch and model is self.models[POLICY]:
            batches.append(self.held_out_batch)
        busiest = max((model.footprint.decoding(batch, cache, self.keeps_ended) for batch in batches), key=_total)
        if self._keeps_graphs(model):  # Its pool is among what is held.
            del busiest["KV cache"]
        return SamplingStage(_added(held, busiest), max(model.footprint.rows_in(cache, model.batch), 1))

    def _in_gib(self, parts: Parts) -> Parts:
        parts = _added(parts, {"overhead": self.machine.overhead(_total(parts))})
        return {name: parts[name] / GIB for name in in_order(parts) if parts[name]}


def _has_graphs(model: PlannedModel) -> bool:
    """Say whether a model that trains decodes in CUDA graphs. A frozen one's are never kept."""
    return model.trains and BUILTIN in model.samplers and model.footprint.varlen


def _total(parts: Parts) -> float:
    return sum(parts.values())


def _added(*layers: Parts) -> Parts:
    names = dict.fromkeys(name for parts in layers for name in parts)
    return {name: sum(parts.get(name, 0) for parts in layers) for name in names}
