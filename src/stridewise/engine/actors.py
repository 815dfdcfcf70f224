"""Put a model's sampler and learner together."""

from stridewise.engine.learner import TorchLearner
from stridewise.engine.network import Network
from stridewise.engine.plain import PlainSampler
from stridewise.engine.sampler import FastSampler
from stridewise.engine.settings import LearnerSettings
from stridewise.seams import Actor


def sampler_for(network: Network, cache_gb: float | None = None) -> FastSampler | PlainSampler:
    return FastSampler(network, cache_gb) if network.fast else PlainSampler(network)


def actor_for(
    network: Network, settings: LearnerSettings, temperature: float, cache_gb: float | None, needs_reference: bool
) -> Actor:
    sampler = sampler_for(network, cache_gb)
    return Actor(TorchLearner(network, settings, temperature, sampler.refresh, needs_reference), sampler)
