"""What is particular to `train`: reading its inputs, and putting its trainer together."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from stridewise.analysis.duplicates import count_duplicates
from stridewise.config.configs import TrainConfig
from stridewise.config.parts import TrainBatchSettings
from stridewise.core.problems import Problem
from stridewise.core.protocols import POLICY, Actor
from stridewise.core.ranks import ALONE, Ranks
from stridewise.core.seeds import derive
from stridewise.engine.settings import ModelSettings
from stridewise.jobs.code import columns_hash, user_functions
from stridewise.jobs.data import (
    answer_probe_for,
    fitting_problems,
    gradable_problems,
    held_out_problems,
    task_for,
)
from stridewise.jobs.inputs import Inputs
from stridewise.jobs.models import Sources, fitted_to_policy, source_at, sources_for
from stridewise.jobs.samplers import SamplerChoice, guided_apart, refuse_short_context, services_for
from stridewise.jobs.solutions import with_revealable
from stridewise.jobs.start import Start
from stridewise.jobs.writers import refuse_unreadable_images
from stridewise.methods.built_in_phrases import FOR_IMAGES, FOR_TEXT
from stridewise.methods.losses import build_loss
from stridewise.methods.phrase_files import fitting, read_library
from stridewise.methods.phrases import Library, PhraseFinder
from stridewise.methods.registry import COLUMNS
from stridewise.methods.spec import Resources
from stridewise.runs.bases import held_copy, inherited_place
from stridewise.runs.folder import RunFolder
from stridewise.tasks.envs.task import TaskEnv
from stridewise.tasks.graders.manager import RewardManager
from stridewise.trainer.context import RolloutContext, StepContext
from stridewise.trainer.curriculum import Curriculum
from stridewise.trainer.data_order import Order
from stridewise.trainer.mixture_order import MixtureOrder
from stridewise.trainer.plan import Plan
from stridewise.trainer.play import Sampling
from stridewise.trainer.prefixes import AdaptivePrefixes
from stridewise.trainer.replay import ReplayedRollouts
from stridewise.trainer.sources import FreshRollouts, RolloutsAhead, RolloutSource
from stridewise.trainer.trainer import Trainer
from stridewise.utils import console

if TYPE_CHECKING:
    from stridewise.engine.actors import Service
    from stridewise.engine.model.source import ModelSource


def read_inputs(config: TrainConfig, start: Start, stack: ExitStack) -> Inputs:
    """Read and check the data, and then the model's small files. `stack` closes the graders and the environment."""
    task = config.task
    reward_manager = stack.enter_context(RewardManager(task.grading))
    for warning in config.method.warnings():
        console.warn(warning)
    rewards_optional = config.method.needs.rewards_optional
    data = gradable_problems(config.batches.data, task, reward_manager, held_out=False, optional=rewards_optional)
    held_out = held_out_problems(config.evaluation, task, reward_manager)
    if repeats := count_duplicates(data.problems):
        console.warn(f"{repeats:,} of the {len(data.problems):,} problems of {data.name} repeat an earlier one.")
    library = library_for(config, data.problems)

    from stridewise.engine.model.source import ModelSource  # Importing torch takes seconds, so bad data fails first.

    source = ModelSource(config.model, start.pinned_revision(config, POLICY))
    env = stack.enter_context(task_for(task, source.tokenizer, reward_manager))
    data = fitting_problems(data, task, config.sampling.max_new_tokens, env)
    if held_out:
        held_out = fitting_problems(held_out, task, config.sampling.max_new_tokens, env)
    inputs = method_inputs(config, source, env, library, data.problems, partial(start.pinned_revision, config))

    hashes = {"data_hash": data.digest}
    if config.method.needs.phrases:
        hashes["patterns_hash"] = f"{derive(json.dumps(inputs.library)):016x}"
    if user_functions(config) or config.batches.prefix_column or config.method.needs.reads_columns:
        hashes["data_columns_hash"] = columns_hash(data.problems)
    return replace(inputs, held_out=held_out, hashes=hashes)


def library_for(config: TrainConfig, problems: Sequence[Problem]) -> Library:
    guided = FOR_IMAGES if all(problem.images for problem in problems) else FOR_TEXT
    return read_library(config.patterns, guided if config.method.needs.phrases else None)


def method_inputs(
    config: TrainConfig,
    source: "ModelSource",
    env: TaskEnv,
    library: Library,
    problems: Sequence[Problem],
    pinned_revision: Callable[[str], str | None] = lambda _: None,
) -> Inputs:
    """Check what the method reads besides the problems: its pattern library, its files and its further models."""
    needs = config.method.needs
    if needs.phrases:
        library = fitting(library, source.tokenizer, config.sampling.max_new_tokens, config.patterns)
    for method in config.method.methods:
        method.check(source.tokenizer)
    if column := config.batches.prefix_column:
        problems = with_revealable(problems, column, env, config.sampling.max_new_tokens)
    sources = sources_for(source, config.model, needs.models, pinned_revision)
    refuse_unreadable_images(needs.models, sources, problems)
    return Inputs(sources, env, library, problems, models=needs.models)


def start_services(
    config: TrainConfig, inputs: Inputs, folder: RunFolder, ranks: Ranks, stack: ExitStack
) -> Mapping[str, "Service"]:
    """Return vLLM's service for each model that it samples. `stack` closes them."""
    # A server has a model's base, and not the weights that a fork has inherited for it.
    served = {name: source for name, source in inputs.sources.items() if not inherited_place(folder, name).exists()}
    services = stack.enter_context(services_for(SamplerChoice.of(config), served, folder.weight_sync, ranks))
    if service := services.get(POLICY):
        limit = config.sampling.max_new_tokens
        if inputs.held_out:
            limit = max(limit, config.held_out_sampling.max_new_tokens)
        refuse_short_context(service.context, limit, inputs.env, [*inputs.problems, *inputs.held_out_problems])
    return services


def build_trainer(
    config: TrainConfig,
    inputs: Inputs,
    ranks: Ranks = ALONE,
    services: Mapping[str, "Service"] | None = None,
    folder: Path | None = None,
    order_offset: int = 0,
) -> Trainer:
    """Load the weights. A model with no service samples in this process. Without a folder, this is for a trial step."""
    services = services or {}
    source = inputs.sources[POLICY]
    rollouts = _rollout_context(config, inputs, ranks, order_offset)
    sources = _with_inherited_weights(inputs, config.model, RunFolder(folder)) if folder else inputs.sources
    actors = _load_actors(config, sources, ranks, services)

    sampled_with = config.seed, config.sampling.temperature, config.sampling.max_new_tokens, config.task.system_prompt
    resources = Resources(
        context=StepContext(rollouts, actors, 0),
        library=inputs.library,
        hidden_size=source.config.get_text_config().hidden_size,
        tokenizers={name: model.tokenizer for name, model in sources.items()},
        folder=folder,
        origin=(source.revision, inputs.hashes.get("data_hash") or "", repr(sampled_with)),
    )
    plan = config.method.plan(resources)
    if isinstance(rollouts.order, Curriculum):
        plan = replace(plan, state={**plan.state, "curriculum": rollouts.order})
    if rollouts.prefixes:
        plan = replace(plan, state={**plan.state, "prefixes": rollouts.prefixes})

    samples_ahead = config.sampler.sample_ahead and folder and POLICY in services
    supplier: RolloutSource = RolloutsAhead(config.length.steps) if samples_ahead else FreshRollouts()
    if config.batches.replay.size:
        supplier = _replaying(supplier, config.batches, plan, rollouts.order.records)
        plan = replace(plan, state={**plan.state, "replay": supplier})
    return Trainer(
        plan,
        actors,
        rollouts,
        supplier,
        stored_columns=COLUMNS,
        idle_checks=config.method.idle_checks,
        store_entropy=config.records.store_entropy,
    )


def _replaying(
    fresh: RolloutSource, batches: TrainBatchSettings, plan: Plan, problems: Sequence[Problem]
) -> ReplayedRollouts:
    def trains_policy(step: int) -> bool:
        return plan.phase(step).model == POLICY

    return ReplayedRollouts(fresh, batches.replay.size, batches.replayed_prompts, problems, trains_policy)


def _rollout_context(config: TrainConfig, inputs: Inputs, ranks: Ranks, order_offset: int) -> RolloutContext:
    env = inputs.env
    needs = config.method.needs
    answer_probe = answer_probe_for(config, env, inputs.problems)
    problems = inputs.problems
    for method in config.method.methods:
        problems = method.prepare(problems, inputs.library, config.seed)
    order = _order_of(problems, config.batches, config.seed, order_offset)
    sampling = Sampling(
        config.sampling.group_size, config.sampling.max_new_tokens, config.sampling.temperature, keep=needs.branching
    )
    finder = PhraseFinder(inputs.library, env.tokenizer) if needs.phrases or config.patterns.patterns else None
    prefixes = AdaptivePrefixes(problems, env.tokenizer.encode) if config.batches.prefix_column else None
    return RolloutContext(
        env, env.tokenizer, order, sampling, config.seed, finder, ranks, answer_probe, config.length.steps, prefixes
    )


def _order_of(problems: Sequence[Problem], batches: TrainBatchSettings, seed: int, offset: int) -> Order[Problem]:
    if batches.curriculum:
        return Curriculum(problems, batches.fresh_prompts, seed, offset, batches.data_weights)
    if batches.data_weights:
        return MixtureOrder(problems, batches.fresh_prompts, seed, offset, batches.data_weights)
    return Order(problems, batches.fresh_prompts, seed, offset)


def _with_inherited_weights(inputs: Inputs, settings: ModelSettings, folder: RunFolder) -> Sources:
    """A model that a fork has frozen is read from the weights that it had in the parent."""
    sources = dict(inputs.sources)
    for name in inputs.sources.keys() - inputs.trained.keys():
        if weights := held_copy(inherited_place(folder, name)):
            sources[name] = source_at(str(weights), settings)
    return sources


def _load_actors(
    config: TrainConfig, sources: Sources, ranks: Ranks, services: Mapping[str, "Service"]
) -> dict[str, Actor]:
    from stridewise.engine.actors import ActorSpec, load_actors

    needs = config.method.needs
    needs_reference = build_loss(config.method.loss, config.sampling.max_new_tokens).needs_reference
    guided = POLICY in services and guided_apart(needs, services[POLICY])
    specs = {POLICY: ActorSpec(sources[POLICY], config.learner, needs_reference, guided=guided)}
    for name, model in needs.models.items():
        learner = config.learner.model_copy(update=model.training) if model.trains else None
        specs[name] = ActorSpec(sources[name], learner, needs_reference and model.trains, samples=bool(model.writing))

    correction = SamplerChoice.of(config).correction
    actors = load_actors(specs, config.model, config.sampling.temperature, config.seed, ranks, services, correction)
    for name, model in needs.models.items():
        if model.scores_policy:
            actors[name] = fitted_to_policy(actors[name], name, sources[name])
    return actors
