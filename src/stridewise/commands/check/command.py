"""The Python call, which runs the checks in order."""

from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Unpack

from stridewise.analysis.cheats import paid_cheats
from stridewise.commands.check.report import CheckConfig, CheckReport
from stridewise.commands.check.survey import Survey
from stridewise.commands.check.trial import try_reward, try_step, try_tools
from stridewise.commands.options import MoreSettings, TrainOptions
from stridewise.config.mixtures import own_rewards
from stridewise.config.places import with_values
from stridewise.config.resolve import recipe_values, resolve
from stridewise.engine.settings import BUILTIN, VLLM, ModelSettings
from stridewise.jobs.data import task_for
from stridewise.jobs.models import sources_for
from stridewise.jobs.planning.workload import USUAL_PROMPT, Workload, has_episodes, longest_prompt
from stridewise.jobs.samplers import check_sampler, with_sampler
from stridewise.tasks.graders.manager import RewardManager
from stridewise.trainer.on_step import OnStep
from stridewise.utils import console
from stridewise.utils.errors import InputError
from stridewise.utils.paths import PathLike

if TYPE_CHECKING:
    from stridewise.engine.model.source import ModelSource
    from stridewise.jobs.planning.planner import PlannedRun


def check(
    recipe: PathLike | None = None,
    *,
    out: PathLike | None = None,
    settings: MoreSettings = None,
    on_step: OnStep | None = None,
    gpu_memory: float | None = None,
    ranks: int | None = None,
    prompt_tokens: int | None = None,
    **options: Unpack[TrainOptions],
) -> CheckReport:
    """Find what is wrong with the data, and with a `model` plan the memory and try one step.

    It takes the arguments of `train`. Nothing is written, so `out` and `on_step` are ignored. Unusable records are
    reported. Data that cannot be read at all, or that the method or the model cannot take, raises InputError.

    With `gpu_memory`, in GiB, it only plans the memory of `ranks` such GPUs, and reads nothing but the model's config.
    """
    for name, number in {"gpu-memory": gpu_memory, "ranks": ranks, "prompt-tokens": prompt_tokens}.items():
        if number is not None and not 1 <= number < 2**30:
            raise InputError(f"--{name} is {number}. Give 1 or more{', in GiB' * (name == 'gpu-memory')}.")
    if ranks and not gpu_memory:
        raise InputError("--ranks counts GPUs of the size --gpu-memory. Give that too, such as --gpu-memory 80.")
    values = recipe_values(recipe) if recipe else {}
    values.pop("out", None)
    if gpu_memory:
        config = resolve(CheckConfig, {"data": "unread"} | values, settings or {}, options, origin=recipe)
        return _plan_only(config, gpu_memory, ranks or 1, Workload(prompt_tokens or USUAL_PROMPT))
    config = resolve(CheckConfig, values, settings or {}, options, origin=recipe)
    check_sampler(config)
    with RewardManager(config.task.grading) as reward_manager, ExitStack() as stack, console.collected() as printed:
        tools = try_tools(config.task) if config.task.tools.tools else ()
        source = _source(config.model)
        env = stack.enter_context(task_for(config.task, source.tokenizer, reward_manager)) if source else None
        survey = Survey(config, reward_manager, env.questions if env else None)
        report = replace(survey.report(), tools=tools)
        failures = []
        has_functions = bool(config.task.grading.reward or own_rewards(config.batches.data))
        if has_functions and survey.sample:
            failures = try_reward(reward_manager, survey.sample, decisive=not source)
        if survey.wide_sample and not has_episodes(config):
            report = report.with_warnings(paid_cheats(reward_manager, survey.wide_sample, has_functions))
        report = report.with_warnings(failures)
        if source and env and survey.first and report.ok:
            workload = Workload(prompt_tokens or longest_prompt(env, survey.longest), report.eval_problems)
            planned = _plan_here(config, source, workload)
            plan = planned.memory if planned else None
            report = replace(report, memory=plan)
            if not plan or plan.fits:
                config = with_values(config, planned.changes) if planned else with_sampler(config, source)
                report = try_step(report, config, source, env, survey.first, survey.sample)
            else:
                needs = f"At the length limit the run needs about {plan.peak_gb:.1f} GiB, and does not fit here"
                report = report.with_warnings([f"{needs}, so no step was tried."])
    return replace(report, warnings=tuple(dict.fromkeys([*printed, *report.warnings])))


def _plan_only(config: CheckConfig, gpu_memory: float, ranks: int, workload: Workload) -> CheckReport:
    """vLLM need not be installed to be planned for. If it is, it is the default where it would be on that GPU."""
    if not config.model.model:
        raise InputError("--gpu-memory plans the memory of a model. Give --model, or a recipe that names one.")
    if config.sampler.sampler == (VLLM,) and ranks > 1:
        raise InputError(f"--sampler {VLLM} serves a single process. With --ranks, give servers or {BUILTIN}.")
    from stridewise.engine.memory.machine import Machine
    from stridewise.jobs.planning.planner import Planner

    plan = Planner(config, Machine.of_size(gpu_memory, ranks), workload).plan().memory
    return CheckReport.of_plan(plan, config.warnings())


def _plan_here(config: CheckConfig, source: "ModelSource", workload: Workload) -> "PlannedRun | None":
    from stridewise.engine.gpus import usable_device
    from stridewise.engine.memory.machine import Machine
    from stridewise.jobs.planning.stage import plan_if_possible

    sources = sources_for(source, config.model, config.method.needs.models)
    return plan_if_possible(config, sources, Machine.of(usable_device(config.model.device)), workload)


def _source(settings: ModelSettings) -> "ModelSource | None":
    if not settings.model:
        return None
    from stridewise.engine.model.source import ModelSource

    source = ModelSource(settings)
    source.tokenizer.template.refuse_unread_kwargs()
    return source
