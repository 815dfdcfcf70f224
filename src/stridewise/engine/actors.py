"""Load a job's models, and give each its sampler, its scorer and, unless it is frozen, its learner."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from stridewise.core.protocols import Actor, Sampler
from stridewise.core.ranks import ALONE, Ranks
from stridewise.core.samples import Request, Sample
from stridewise.engine.cpu.memory import catch_oom
from stridewise.engine.learner.correction import DEFAULT_CORRECTION, TruncatedIS
from stridewise.engine.learner.learner import TorchLearner
from stridewise.engine.learner.scorer import TorchScorer
from stridewise.engine.model.cost import cost_of
from stridewise.engine.model.model import Model, chosen_device, chosen_dtype, like, load_model
from stridewise.engine.model.source import ModelSource
from stridewise.engine.model_samplers import ModelSamplers, SamplerMemory, Service, sampler_for
from stridewise.engine.settings import LearnerSettings, ModelSettings, PatienceSettings
from stridewise.engine.vllm.scorer import ServedSource, ServerScorer

__all__ = ["ActorSpec", "Service", "actor_for", "inference_samplers", "load_actors", "sampler_for"]


@dataclass(frozen=True)
class ActorSpec:
    """What a job needs of one model."""

    source: ModelSource
    """Models with the same source object share what is frozen in it, which with LoRA is the whole base."""
    learner: LearnerSettings | None = None
    """How it trains, or None if it is frozen."""
    needs_reference: bool = False
    """Whether its loss reads the log-probs of its starting weights."""
    samples: bool = True
    """Whether it draws tokens. A model that only scores has no sampler."""
    guided: bool = False
    """Whether its guided requests need the built-in sampler although it has a service."""


@dataclass(frozen=True, kw_only=True)
class TorchActor(Actor):
    model: Model
    """The model on its device."""
    sampler: ModelSamplers


def load_actors(
    specs: Mapping[str, ActorSpec],
    settings: ModelSettings,
    temperature: float,
    seed: int = 0,
    ranks: Ranks = ALONE,
    services: Mapping[str, Service] | None = None,
    correction: TruncatedIS = DEFAULT_CORRECTION,
) -> dict[str, Actor]:
    """Load each model onto its device. vLLM samples those that have a service, and the built-in sampler the others.

    A model that a server scores is not loaded, and its server is checked before any other model loads.
    """
    services = services or {}
    patience = next((spec.learner for spec in specs.values() if spec.learner), PatienceSettings()).patience_seconds
    served = {
        name: Actor(_NoSampler(), ServerScorer(spec.source, patience, ranks), cost=spec.source.cost)
        for name, spec in specs.items()
        if isinstance(spec.source, ServedSource)
    }
    local = {name: spec for name, spec in specs.items() if name not in served}
    return _load_here(local, settings, temperature, seed, ranks, services, correction) | served


class _NoSampler:
    def sample(self, requests: Sequence[Request]) -> list[list[Sample]]:
        raise AssertionError("A model that only scores was asked to sample.")


def _load_here(
    specs: Mapping[str, ActorSpec],
    settings: ModelSettings,
    temperature: float,
    seed: int,
    ranks: Ranks,
    services: Mapping[str, Service],
    correction: TruncatedIS,
) -> dict[str, Actor]:
    """A frozen model takes the micro-batches of the first trained one, and is sharded with it if it only scores."""
    trained = {name: spec.learner for name, spec in specs.items() if spec.learner}
    first_settings = next(iter(trained.values()), LearnerSettings(shard=False))
    on_host = _load_trained(specs, settings, seed, ranks)

    # A frozen model borrows the base of a trained one that has the same start and an adapter. To sample, it needs
    # modules with no adapter in them, which can be copied only before the weights are sharded.
    adapted = {id(specs[name].source): name for name, model in on_host.items() if model.adapter}
    lenders = {name: adapted.get(id(spec.source)) for name, spec in specs.items() if name not in trained}
    bases = {name: on_host[lender].base() for name, lender in lenders.items() if lender and specs[name].samples}

    memory = SamplerMemory()
    actors: dict[str, TorchActor] = {}
    for name, learner_settings in trained.items():
        actors[name] = actor_for(
            on_host[name],
            learner_settings,
            temperature,
            settings.cache_gb,
            specs[name].needs_reference,
            ranks,
            services.get(name),
            specs[name].guided,
            memory,
            correction,
        )

    for name, lender in lenders.items():
        spec = specs[name]
        if name in bases:
            model = _placed(bases[name], shard=False)
        elif lender:
            model = actors[lender].model.without_adapter()
        elif first_settings.is_sharded(ranks.count) and not spec.samples:
            model = _placed(load_model(spec.source, settings, ranks=ranks), shard=True)
        else:
            model = load_model(spec.source, settings)
        actors[name] = _frozen_actor(model, spec, first_settings, settings.cache_gb, ranks, services.get(name))
        memory.add(actors[name].sampler)

    for name, service in services.items():  # vLLM starts last, since it takes the memory that the models leave.
        service.check_against(actors[name].scorer, actors[name].sampler.publish, temperature or 1.0)
    return {name: actors[name] for name in specs}


@catch_oom("hold the model", "Train with --lora, on more ranks, or a smaller model.")
def actor_for(
    model: Model,
    settings: LearnerSettings,
    temperature: float,
    cache_gb: float | None,
    needs_reference: bool,
    ranks: Ranks = ALONE,
    service: "Service | None" = None,
    guided: bool = False,
    memory: SamplerMemory | None = None,
    correction: TruncatedIS = DEFAULT_CORRECTION,
) -> TorchActor:
    """Move a model that trains to its device. A `service` samples every request, or if `guided` those with no guide."""
    shard = settings.is_sharded(ranks.count)
    samples_here = guided or not service

    # These three copy the model's modules, which they cannot do once it is sharded.
    reference = _starting_copy(model, shard) if needs_reference and not model.adapter else None
    receiver = service.publisher(model) if service else None
    whole_copy = _for_sampling(model) if shard and samples_here else None
    model = _placed(model, shard)

    decoded = (whole_copy or model) if samples_here else None
    samplers = ModelSamplers(model, decoded, cache_gb, service, receiver, bool(settings.keep_graphs))
    memory = memory or SamplerMemory()
    memory.add(samplers)
    learner = TorchLearner(
        model,
        settings,
        temperature,
        samplers.publish,
        reference,
        ranks,
        correction,
        before_update=memory.release,
        one_sampler=not service,
        give_up_graphs=memory.give_up_graphs,
    )
    scorer = TorchScorer(model, settings, ranks)
    return TorchActor(sampler=samplers, scorer=scorer, learner=learner, cost=cost_of(model), model=model)


def inference_samplers(
    settings: ModelSettings,
    sources: Mapping[str, ModelSource],
    services: Mapping[str, Service],
    temperature: float,
) -> dict[str, Sampler]:
    """Return the samplers of a command that neither trains nor scores.

    A model that vLLM samples is loaded only to be sent or compared, and so stays on the host.
    """
    samplers: dict[str, Sampler] = {}
    for name, source in sources.items():
        if name not in services:
            samplers[name] = sampler_for(load_model(source, settings), settings.cache_gb)
    for name, service in services.items():
        samplers[name] = service.sampler
        if service.needs_model:
            model = load_model(sources[name], _on_host(settings, sources[name]))
            service.publisher(model)
            service.check_against(TorchScorer(model), lambda: None, temperature or 1.0)
    return samplers


def _load_trained(specs: Mapping[str, ActorSpec], settings: ModelSettings, seed: int, ranks: Ranks) -> dict[str, Model]:
    """Load the models that train onto the host. A source is read once, however many of them start from it."""
    models: dict[str, Model] = {}
    for name, spec in specs.items():
        if not spec.learner:
            continue
        same_start = next((model for other, model in models.items() if specs[other].source is spec.source), None)
        models[name] = same_start.twin() if same_start else load_model(spec.source, settings, spec.learner, seed, ranks)
    return models


def _frozen_actor(
    model: Model,
    spec: ActorSpec,
    settings: LearnerSettings,
    cache_gb: float | None,
    ranks: Ranks,
    service: "Service | None",
) -> TorchActor:
    receiver = service.publisher(model) if service else None
    if not spec.source.base:  # vLLM has these weights already. Of a checkpoint or an adapter, it has only the base.
        receiver = None
    samples_here = spec.samples and (spec.guided or not service)
    samplers = ModelSamplers(model, model if samples_here else None, cache_gb, service, receiver)
    scorer = TorchScorer(model, settings, ranks)
    return TorchActor(sampler=samplers, scorer=scorer, learner=None, cost=cost_of(model), model=model)


def _starting_copy(model: Model, shard: bool) -> Model:
    """Return a frozen copy of the present weights on the device, as the reference of a model that trains them all."""
    values = torch.detach if shard else torch.clone  # Sharding makes its own copy.
    return _placed(model.copied(lambda tensor: like(tensor, values(tensor.detach()), False)), shard)


def _on_host(settings: ModelSettings, source: ModelSource) -> ModelSettings:
    dtype = chosen_dtype(settings.dtype, chosen_device(settings.device), source.config.get_text_config())
    return settings.model_copy(update={"device": "cpu", "dtype": str(dtype).removeprefix("torch.")})


def _placed(model: Model, shard: bool) -> Model:
    if shard:
        from stridewise.engine.learner.sharding import sharded

        return sharded(model)
    model.module.to(model.device)
    return model


def _for_sampling(model: Model) -> Model:
    """Copy the model in the matmuls' precision for a sampler, which cannot wait for other ranks at each token."""
    from stridewise.engine.learner.sharding import replicated

    return replicated(model.copied(lambda old: like(old, old.detach(), True) if old.requires_grad else old))
