"""The stage of an audit that forecasts. The sampler is gone by then, so the model that trains has the whole device."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from stridewise.analysis.forecast import changes_by_problem, gradient_batches, informative, target_kl
from stridewise.config.configs import AuditConfig
from stridewise.config.places import with_values
from stridewise.core.arrays import Floats
from stridewise.core.loss import Loss
from stridewise.core.protocols import POLICY
from stridewise.core.rollouts import Group, rollouts_of
from stridewise.engine import gpus
from stridewise.engine.learner.trial_step import TrialStep
from stridewise.engine.memory.machine import Machine
from stridewise.engine.model.model import load_model
from stridewise.engine.model.source import ModelSource
from stridewise.engine.settings import BUILTIN
from stridewise.jobs.audit.arms import with_default_method
from stridewise.jobs.planning.planner import LORA_RANK
from stridewise.jobs.planning.stage import plan_if_possible
from stridewise.jobs.planning.workload import Workload
from stridewise.jobs.samplers import SamplerChoice
from stridewise.utils import console
from stridewise.utils.errors import RunError

_AS_A_TRIAL = {
    "keep_graphs": False,
    "optimizer": "adamw",
    "target_kl": None,
    "shard": False,
    "sampler": (BUILTIN,),
    "eval_data": None,
}
"""The settings of a run whose update takes as much memory as a trial step."""


@dataclass(frozen=True)
class Forecasts:
    changes: Mapping[str, Floats]
    """Each credit's change in the mean reward, on each of the fresh problems."""
    lora: int


def forecast(
    config: AuditConfig,
    source: ModelSource,
    credits: Mapping[str, tuple[Sequence[Group], Loss]],
    fresh: Sequence[Group],
) -> Forecasts:
    """Take a step along each credit's gradient, and judge it on the fresh groups."""
    judged_on = [group for group in informative(fresh) if group.rollouts]
    if not judged_on:
        raise RunError("No fresh group has both better and worse responses, so no step would change its reward.")
    gc.collect()  # The sampler's model may be held by a cycle.
    torch.cuda.empty_cache()
    audited, _ = next(iter(credits.values()))
    machine = Machine.of(gpus.usable_device(config.model.device))
    config = fitted(config, source, machine, Workload.of_examples([*audited, *judged_on], held_out=0))
    model = load_model(source, config.model, config.learner, config.seed)
    correction = SamplerChoice.of(config).correction
    trial = TrialStep(model, config.learner, config.sampling.temperature, correction, judged_on)
    kl = target_kl(list(rollouts_of(judged_on)))

    changes = {}
    with console.Progress("forecast", len(credits), log_every=10) as progress:
        for name, (groups, loss) in credits.items():
            changes[name] = changes_by_problem(fresh, trial.log_ratios(gradient_batches(groups), loss, kl))
            progress.update(len(changes))
    return Forecasts(changes, config.learner.lora)


def fitted(config: AuditConfig, source: ModelSource, machine: Machine, workload: Workload) -> AuditConfig:
    """Return the config with which a trial step fits: the user's, or failing that one with an adapter."""
    config = with_values(with_default_method(config), _AS_A_TRIAL)
    ranks = [config.learner.lora] if config.learner.lora else [LORA_RANK] if source.quantized else [0, LORA_RANK]
    for rank in ranks:
        tried = with_values(config, {"lora": rank})
        planned = plan_if_possible(tried, {POLICY: source}, machine, workload)
        if planned and planned.memory.update_gb > planned.memory.device_gb:
            needed = f"{planned.memory.update_gb:.1f} GiB, and the device has {planned.memory.device_gb:.1f}"
            continue
        if rank != config.learner.lora:
            console.note(f"The forecast moves a LoRA adapter of rank {rank}, since all weights cannot be trained here.")
        return with_values(tried, planned.changes) if planned else tried
    raise RunError(
        f"Even with LoRA its gradients need {needed}. Audit with --quantize nf4 --lora 16, or on a larger GPU."
    )
