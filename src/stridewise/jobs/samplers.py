"""Decide what samples for each of a command's models, and refuse what that cannot do.

No guide runs on a server, since an exact weight needs each token's probability both with and without the guide. The
learned guide reads hidden states, so it cannot run in vLLM at all. With LongRoPE, vLLM keeps one set of rotary
frequencies at every length, unlike the learner, so it is not the default there.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from stridewise.config.configs import AuditConfig, EvalConfig, TrainConfig, VerifyConfig
from stridewise.config.places import with_values
from stridewise.core.problems import Problem
from stridewise.core.protocols import POLICY, Actor, Sampler
from stridewise.core.ranks import ALONE, Ranks
from stridewise.engine.settings import BUILTIN, VLLM, LearnerSettings, ModelSettings, SamplerSettings, ServerSettings
from stridewise.engine.vllm import installed
from stridewise.engine.vllm.arguments import checked_arguments
from stridewise.engine.vllm.client import Server
from stridewise.jobs.launch import launched
from stridewise.jobs.models import Sources, fitted_to_policy
from stridewise.methods.spec import Needs
from stridewise.runs.manifest import Manifest
from stridewise.tasks.envs.task import TaskEnv
from stridewise.utils import console
from stridewise.utils.errors import InputError

if TYPE_CHECKING:
    import torch

    from stridewise.engine.actors import Service
    from stridewise.engine.learner.correction import TruncatedIS
    from stridewise.engine.model.source import ModelSource

SampledConfig = TrainConfig | EvalConfig | VerifyConfig
C = TypeVar("C", bound=SampledConfig)

QUANTIZED = "vLLM would sample from other weights than the 4-bit ones"


@dataclass(frozen=True)
class SamplerChoice:
    """The parts of a config that decide what samples."""

    model: ModelSettings
    sampler: SamplerSettings
    needs: Needs
    learner: LearnerSettings | None = None
    """None for a command that trains nothing."""

    @classmethod
    def of(cls, config: SampledConfig) -> Self:
        if isinstance(config, EvalConfig):
            return cls(config.model, config.sampler, config.retrying.needs)
        if isinstance(config, AuditConfig | VerifyConfig):
            return cls(config.model, config.sampler, Needs())
        return cls(config.model, config.sampler, config.method.needs, config.learner)

    @property
    def in_process(self) -> bool:
        """Whether vLLM samples in this process."""
        return self.sampler.sampler == (VLLM,)

    @property
    def lora(self) -> int:
        return self.learner.lora if self.learner else 0

    @property
    def correction(self) -> "TruncatedIS":
        from stridewise.engine.learner.correction import TruncatedIS  # It imports torch.

        cap = self.sampler.gap_cap if isinstance(self.sampler, ServerSettings) else 1
        return TruncatedIS(cap, self.sampler.max_gap)

    @property
    def sampled_models(self) -> list[str]:
        """The names of the models that sample. Any other only scores."""
        return [POLICY, *(name for name, model in self.needs.models.items() if model.writing)]

    @property
    def servers(self) -> dict[str, list[Server]]:
        """The servers of each model that has any. A second adapter on the policy's base may use the policy's."""
        of_policy = None if self.sampler.sampler in ((VLLM,), (BUILTIN,)) else self.sampler.sampler
        addresses = {POLICY: of_policy}
        for name, model in self.needs.models.items():
            if model.writing:
                shares_servers = self.lora and model.begins_as(self.model.model)
                addresses[name] = model.writing.servers or (of_policy if shares_servers else None)
        patience = self.sampler.patience_seconds
        return {name: [Server(url, patience) for url in urls] for name, urls in addresses.items() if urls}


def check_sampler(config: SampledConfig) -> None:
    """Refuse a sampler that cannot serve this recipe. Neither torch nor vLLM is imported, and no server is asked."""
    choice = SamplerChoice.of(config)
    _refuse_names_as_servers(choice.needs)
    refuse_vllm_if_quantized(choice, bool(choice.model.quantize))
    checked_arguments(choice.model.vllm_args)
    servers = choice.servers
    if choice.in_process:
        _check_vllm_in_process()
    if not choice.learner:
        return
    if isinstance(choice.sampler, ServerSettings) and choice.sampler.sample_ahead:
        _check_sampling_ahead(choice.needs, has_servers=POLICY in servers)
    addresses = [server.address for of_model in servers.values() for server in of_model]
    if not choice.lora and len(set(addresses)) < len(addresses):
        raise InputError("A server holds one set of full weights. Name each only once, or train with --lora.")
    for name, model in choice.needs.models.items():
        scoring_server = model.server and Server(model.server, choice.sampler.patience_seconds)
        if scoring_server and scoring_server.address in addresses and not choice.lora:
            raise InputError(f"The policy's weights would replace those of the {name}. Give each a server of its own.")


def servers_for(config: SampledConfig) -> dict[str, list[Server]]:
    return SamplerChoice.of(config).servers


def with_sampler(config: C, source: "ModelSource", previous: Manifest | None = None) -> C:
    """Fill in the default sampler of work that has no memory plan, and say why if a GPU must do without vLLM."""
    from stridewise.engine.model.model import chosen_device, chosen_dtype

    choice = SamplerChoice.of(config)
    refuse_vllm_if_quantized(choice, source.quantized)
    if config.sampler.sampler:
        return config
    device = chosen_device(config.model.device)
    dtype = chosen_dtype(config.model.dtype, device, source.config.get_text_config())
    if source.quantized:
        obstacle: str | None = QUANTIZED
    else:
        obstacle = vllm_obstacle(choice, source.config, device.type, dtype, launched()[1], previous)
    if not obstacle:
        return with_values(config, {"sampler": (VLLM,)})
    if device.type == "cuda" or _had_vllm(previous):
        console.note(f"Sampling with the built-in sampler, since {obstacle}.")
    return config


def vllm_obstacle(
    choice: SamplerChoice, model_config: Any, device: str, dtype: "torch.dtype", ranks: int, previous: Manifest | None
) -> str | None:
    """Say why vLLM in this process is not the default sampler, unless it is.

    Work that has begun, whose manifest is `previous`, keeps vLLM only if it had it.
    """
    from stridewise.engine.model.image_processor import FAMILIES
    from stridewise.engine.model.rope import rope_switches

    if device != "cuda" and not _had_vllm(previous):
        return "the device is no CUDA GPU"
    if ranks > 1:
        return "vLLM in the process serves a single rank"
    if fault := _installation_fault():
        return f"{fault} ({installed.INSTALL})"
    if previous:
        return None if _had_vllm(previous) else "the work began without vLLM"
    if model_config.model_type in FAMILIES:
        return "the model reads images"
    if choice.needs.hidden_states:
        return "the guide reads hidden states, which vLLM does not give"
    if rope_switches(model_config):
        return "vLLM keeps one set of rotary frequencies for all lengths, unlike this model"
    if str(dtype) != "torch.bfloat16":
        return "vLLM is the default only in bfloat16"

    from stridewise.engine.vllm.engine import knows

    return None if knows(model_config) else "vLLM lacks the model's architecture"


def refuse_vllm_if_quantized(choice: SamplerChoice, quantized: bool) -> None:
    if quantized and (choice.in_process or POLICY in choice.servers):
        raise InputError(f"{QUANTIZED}. Leave out --sampler, or use a model that is not quantized.")


def _had_vllm(previous: Manifest | None) -> bool:
    return previous is not None and previous.settings.get("sampler") == [VLLM]


@contextmanager
def services_for(
    choice: SamplerChoice, sources: Sources, folder: Path | None = None, ranks: Ranks = ALONE
) -> Iterator[dict[str, "Service"]]:
    """Yield a service for each model that vLLM samples. Servers get new weights through `folder`, if there is one."""
    sampled = {name: source for name, source in sources.items() if name in choice.sampled_models}
    with ExitStack() as stack:
        services = _on_servers(choice, sampled, folder, ranks, stack)
        if choice.in_process:
            services |= _in_process(choice, sampled, stack)
        if POLICY in services:
            _tell_of_builtin_sampler(choice.needs, services)
        yield services


@contextmanager
def samplers_for(config: SampledConfig, sources: Sources) -> Iterator[Mapping[str, Sampler]]:
    """Yield the samplers of a command that trains nothing."""
    from stridewise.engine.actors import inference_samplers

    with services_for(SamplerChoice.of(config), sources) as services:
        yield inference_samplers(config.model, sources, services, config.sampling.temperature)


@contextmanager
def actors_for(config: AuditConfig, sources: Sources) -> Iterator[Mapping[str, Actor]]:
    """Yield frozen actors for a command that scores and trains nothing. Only the policy samples."""
    from stridewise.engine.actors import ActorSpec, load_actors

    specs = {name: ActorSpec(source, samples=name == POLICY) for name, source in sources.items()}
    with services_for(SamplerChoice.of(config), sources) as services:
        actors = load_actors(specs, config.model, config.sampling.temperature, config.seed, services=services)
        for name in sources.keys() - {POLICY}:
            actors[name] = fitted_to_policy(actors[name], name, sources[name])
        yield actors


def guided_apart(needs: Needs, service: "Service") -> bool:
    """Return whether the method has a guide that needs the built-in sampler beside this service."""
    return needs.hidden_states if service.serves_guides else needs.local_logits


def refuse_short_context(context: int, max_new_tokens: int, env: TaskEnv, problems: Sequence[Problem]) -> None:
    """`context` is the servers'. The length of a multi-turn episode shows only when it is played."""
    if context >= env.tokenizer.context:
        return
    questions = [problem for problem in problems if not env.has_state(problem)]
    if too_long := env.questions.longer_than(questions, context - max_new_tokens):
        longest = max(length for _, length in too_long)
        needed = min(longest + max_new_tokens, env.tokenizer.context)
        raise InputError(
            f"A server takes {context:,} tokens, and the longest prompt with its response needs {needed:,}. "
            "Start it with a larger --max-model-len, or lower --max-new-tokens."
        )


def _on_servers(
    choice: SamplerChoice, sources: Sources, folder: Path | None, ranks: Ranks, stack: ExitStack
) -> dict[str, "Service"]:
    from stridewise.engine.vllm.service import ServerService

    services: dict[str, Service] = {}
    servers = choice.servers
    for name, source in sources.items():
        if name not in servers:
            continue
        if choice.learner and source.base and not folder:
            console.note(f"The trial sends the servers no weights, so it samples {source.name} itself.")
            continue
        outbox = folder / name if folder else None
        service = ServerService(
            servers[name], source, choice.correction, choice.sampler.requests, bool(choice.lora), outbox, ranks
        )
        stack.enter_context(service.borrowed())
        services[name] = service
    return services


def _in_process(choice: SamplerChoice, sources: Sources, stack: ExitStack) -> dict[str, "Service"]:
    """One engine samples every model that has no servers and has the policy's architecture."""
    from stridewise.engine.vllm.colocated import Colocated, LocalService, same_architecture

    servers = choice.servers
    without_servers = {name: source for name, source in sources.items() if name not in servers}
    local = {name: source for name, source in without_servers.items() if same_architecture(source, sources[POLICY])}
    engine = Colocated(choice.model, list(local.values()), choice.lora, trains=bool(choice.learner))
    stack.callback(engine.close)
    engine.beside_builtin = len(local) + len(servers) < len(choice.sampled_models) or choice.needs.hidden_states
    return {name: LocalService(engine, source, choice.correction) for name, source in local.items()}


def _tell_of_builtin_sampler(needs: Needs, services: Mapping[str, "Service"]) -> None:
    if guided_apart(needs, services[POLICY]):
        console.note("Guided rollouts come from the built-in sampler. vLLM samples the rest.")
    for name, model in needs.models.items():
        if model.writing and name not in services:
            setting = model.writing.servers_setting
            console.note(f"The {name} has the built-in sampler. Set {setting} to give it servers of its own.")


def _refuse_names_as_servers(needs: Needs) -> None:
    for name, model in needs.models.items():
        if model.writing and {VLLM, BUILTIN} & {address.lower() for address in model.writing.servers or ()}:
            raise InputError(
                f"Setting {model.writing.servers_setting}: give only servers' addresses. With --sampler {VLLM}, "
                f"a {name} shares that engine."
            )


def _check_sampling_ahead(needs: Needs, has_servers: bool) -> None:
    if has_servers and not needs.local_logits:
        return
    fix = "Leave it out" if needs.local_logits else "Give --sampler its address, or leave it out"
    raise InputError(
        f"sample_ahead needs a server that samples while the ranks learn, and guided rollouts come from none. {fix}."
    )


def _check_vllm_in_process() -> None:
    if fault := _installation_fault():
        raise InputError(f"--sampler {VLLM} cannot be used: {fault}. {installed.INSTALL}")
    if launched()[1] > 1:
        raise InputError(
            f"--sampler {VLLM} serves a single process. Under torchrun, start `vllm serve` on GPUs of its own and "
            f"give --sampler its address, or use --sampler {BUILTIN}."
        )


def _installation_fault() -> str | None:
    version = installed.installed_version()
    if version and installed.is_supported(version):
        return None
    return f"vLLM {version} is not supported" if version else "vLLM is not installed"
