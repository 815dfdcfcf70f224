"""The stage of a run that plans its memory, and says in one line how it will train."""

from dataclasses import replace
from typing import TypeVar

import torch

from stridewise.config.configs import RunConfig, TrainConfig
from stridewise.config.places import with_values
from stridewise.core.protocols import POLICY
from stridewise.core.ranks import Ranks
from stridewise.engine import gpus
from stridewise.engine.memory.machine import Machine
from stridewise.engine.memory.shape import UnknownShape
from stridewise.engine.settings import BUILTIN, VLLM
from stridewise.jobs.inputs import Inputs
from stridewise.jobs.models import Sources
from stridewise.jobs.planning.planner import PlannedRun, Planner
from stridewise.jobs.planning.report import MemoryPlan, as_flags
from stridewise.jobs.planning.workload import Workload, longest_prompt
from stridewise.jobs.samplers import with_sampler
from stridewise.runs.manifest import Manifest
from stridewise.utils import console
from stridewise.utils.errors import InputError

C = TypeVar("C", bound=RunConfig)


def with_plan(config: C, inputs: Inputs, previous: Manifest | None, ranks: Ranks) -> C:
    """Return the config with the planned settings, or refuse a run that fits its GPU with no choice of them.

    The first rank plans for the rank with the least memory, so that all have the same settings.
    """
    policy = inputs.sources[POLICY]
    device = ranks.on_every_rank(lambda: gpus.usable_device(config.model.device))
    machine = Machine.of(device)
    machine = replace(machine, memory=min(ranks.gather(machine.memory)), ranks=ranks.count)

    planned = ranks.lead(lambda: plan_if_possible(config, inputs.sources, machine, _workload(inputs), previous))
    if planned:
        if machine.card and not planned.memory.fits:
            _refuse_unless_all_is_set(planned.memory)
        config = with_values(config, planned.changes)
    elif isinstance(config, TrainConfig):
        config = with_sampler(config, policy, previous)

    dtype = machine.dtype(config.model.dtype, policy.config)
    console.note(_opening_line(config, device, dtype, policy.quantized, ranks, planned))
    return config


def _workload(inputs: Inputs) -> Workload:
    held_out = len(inputs.held_out_problems)
    if inputs.examples:
        return Workload.of_examples(inputs.examples, held_out)
    return Workload(longest_prompt(inputs.env, inputs.problems), held_out)


def plan_if_possible(
    config: RunConfig, sources: Sources, machine: Machine, workload: Workload, previous: Manifest | None = None
) -> PlannedRun | None:
    """Return None for a model whose sizes cannot be read from its config, which may still load and train."""
    model_configs = {name: source.config for name, source in sources.items()}
    try:
        return Planner(config, machine, workload, model_configs, previous).plan()
    except UnknownShape as error:
        console.note(f"{error} The memory settings keep their usual values.")
        return None


def _refuse_unless_all_is_set(plan: MemoryPlan) -> None:
    """A plan may be wrong, so a user who leaves it nothing to choose is only warned."""
    if not plan.chosen:
        console.warn(f"The run may run out of memory. {_shortfall(plan)}")
        return
    flags = " ".join(as_flags(plan.chosen))
    raise InputError(f"{_shortfall(plan)}\nTo try it all the same, set all that the plan would choose: {flags}")


def _shortfall(plan: MemoryPlan) -> str:
    need = f"At the length limit the run needs about {plan.peak_gb:.1f} GiB, and the GPU has {plan.device_gb:.1f}."
    if plan.peak_gb <= plan.device_gb:
        need = f"The GPU's {plan.device_gb:.1f} GiB leave vLLM no room for one response at the length limit."
    if not plan.fixes:
        return f"{need} No setting makes it fit. Choose a smaller model."
    lines = []
    for fix in plan.fixes:
        cards = [f"{fix.ranks} such GPUs under torchrun"] if fix.ranks != plan.ranks else []
        lines.append(f"  {' '.join([*cards, *fix.flags()])}  ({fix.peak_gb:.1f} GiB)")
    return "\n".join([f"{need} It would fit with:", *lines])


def _opening_line(
    config: RunConfig,
    device: torch.device,
    dtype: torch.dtype,
    quantized: bool,
    ranks: Ranks,
    planned: PlannedRun | None,
) -> str:
    learner = config.learner
    trained = f"a LoRA adapter of rank {learner.lora}" if learner.lora else "all weights"
    if quantized:
        trained += f" over a base in {config.model.quantize or '4 bits'}"
    place = str(device)
    if device.type == "cuda":
        place += f" ({torch.cuda.get_device_name(device)})"
    elif config.model.device == "auto" and gpus.are_hidden():
        place += " (CUDA_VISIBLE_DEVICES hides any GPU)"
    if ranks.count > 1:
        place += f" with {ranks.count} ranks"

    clauses = [f"Training {trained} on {place} in {str(dtype).removeprefix('torch.')}"]
    if isinstance(config, TrainConfig):
        names = config.sampler.sampler or (BUILTIN,)
        sampler = {BUILTIN: "the built-in sampler", VLLM: "vLLM"}.get(names[0], "vLLM's servers")
        fallback = planned and planned.memory.fallback
        clauses.append(f"sampling with {sampler}" + (f", since {fallback}" if fallback else ""))
    if planned:
        plan = planned.memory
        memory = f"planned memory {max(plan.sampling_gb, plan.update_gb):.1f} of {plan.device_gb:.1f} GiB"
        chosen = [f"{name}={str(value).lower()}" for name, value in planned.changes.items() if name != "sampler"]
        clauses.append(memory + (f", with {', '.join(chosen)}" if chosen else ""))
    return f"{'; '.join(clauses)}."
