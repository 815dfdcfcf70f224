"""`train`: the main job."""

import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from typing import Unpack

from stridewise.analysis.evaluation import Evaluator
from stridewise.analysis.faults import count_duplicates, count_overlap
from stridewise.commands.options import MoreSettings, TrainOptions
from stridewise.config.recipes import TrainRecipe
from stridewise.core.protocols import POLICY
from stridewise.core.seeds import derive
from stridewise.core.types import Group, Metrics, rollouts_of
from stridewise.methods.feedback.client import VERIFIER
from stridewise.methods.ngram.table import PatternTable
from stridewise.runs.folder import RunFolder
from stridewise.runs.images import keep_thumbnail
from stridewise.runs.rollouts import write_rollouts
from stridewise.session.build import build_trainer, extras_for, library_for
from stridewise.session.data import (
    check_method_supports_task,
    fitting_problems,
    gradable_problems,
    held_out_problems,
    task_for,
)
from stridewise.session.driver import Work
from stridewise.session.guiding import HmmStore
from stridewise.session.run import Run, evaluator_for, opened, run_recipe
from stridewise.session.servers import refuse_short_context, servers_for, services_for
from stridewise.tasks.data.problems import ProblemSet
from stridewise.tasks.graders.manager import RewardManager
from stridewise.trainer.metrics import why_no_signal
from stridewise.trainer.sharing import SharedState
from stridewise.trainer.trainer import Trainer, run_step
from stridewise.utils import console, files
from stridewise.utils.paths import PathLike

IDLE_STEPS = 3
PATTERNS_SHOWN = 1000


def train(
    recipe: PathLike | None = None,
    *,
    out: PathLike | None = None,
    settings: MoreSettings = None,
    **options: Unpack[TrainOptions],
) -> Run:
    """Train a model by reinforcement learning. The same call again resumes the run.

    Keyword arguments override the TOML `recipe`. Any other setting goes in `settings`, as in `{"loss.kl": 0.01}`.
    """
    resolved, folder = run_recipe(TrainRecipe, recipe, out, settings or {}, options)
    servers_for(resolved)  # their faults, before an address is written anywhere
    with opened(folder, "train", resolved) as run, RewardManager(resolved) as reward_manager, ExitStack() as stack:
        resolved = run.recipe
        for warning in resolved.warnings():
            console.warn(warning)
        data = gradable_problems(resolved.data, resolved, reward_manager, held_out=False)
        held_out = held_out_problems(resolved, reward_manager)
        check_method_supports_task(resolved, data.problems)
        _warn_of_repeats(data, held_out)
        library = library_for(resolved, data.problems)
        source = run.source()
        env = stack.enter_context(task_for(resolved, source.tokenizer, reward_manager))
        data, held_out = fitting_problems(data, resolved, env), held_out and fitting_problems(held_out, resolved, env)
        extras = extras_for(resolved, source, library, run.verifier_commit)
        hashes = {
            "data": data.digest,
            "eval_data": held_out.digest if held_out else None,
            "patterns": f"{derive(json.dumps(extras.library)):016x}" if resolved.ctrl_r.uses_patterns else None,
        }
        sources = {POLICY: source} | ({VERIFIER: extras.verifier} if extras.verifier else {})

        def start() -> Work:
            services = stack.enter_context(services_for(resolved, sources, folder.outbox, run.ranks))
            if service := services.get(POLICY):
                problems = [*data.problems, *(held_out.problems if held_out else ())]
                refuse_short_context(resolved, service.context, env, problems)
            store = HmmStore.of(folder, resolved, source.revision, data.digest)
            trainer = build_trainer(resolved, source, env, data.problems, extras, store, run.ranks, services)
            evaluator = evaluator_for(
                resolved, trainer.actors[POLICY].sampler, env, reward_manager, run.ranks, extras.library
            )
            return _work(folder, trainer, evaluator, held_out)

        def keep_vocabularies() -> None:
            for name, own in sources.items():
                folder.write_vocabulary(name, own.tokenizer.token_bytes)

        return run.finish(source, hashes, start, extras.verifier, keep_vocabularies)


def _work(folder: RunFolder, trainer: Trainer, evaluator: Evaluator, held_out: ProblemSet | None) -> Work:
    idle: list[Sequence[Group]] = []
    ranks = trainer.rollout_context.ranks

    def record(number: int, groups: Sequence[Group]) -> None:
        for image in {image for group in groups for image in group.problem.images}:
            keep_thumbnail(folder.images, image)
        write_rollouts(folder.rollouts(number), number, groups, trainer.method.plan(number).model)

    def step(number: int, commit: Callable[[], None]) -> Metrics:
        groups, metrics = run_step(trainer, number, commit)
        ranks.lead(lambda: record(number, groups))
        if metrics.get("uniform_groups") is None:
            return metrics
        if any(r.advantage is not None and r.advantage.any() for r in rollouts_of(groups)):
            idle.clear()
        else:
            idle.append(groups if len(idle) < IDLE_STEPS else [])
        if len(idle) == IDLE_STEPS:
            reason = why_no_signal([group for groups in idle for group in groups])
            console.warn(f"The last {IDLE_STEPS} steps had no advantage at all, so they taught nothing. {reason}")
        return metrics

    def write_patterns() -> None:
        for part in trainer.method.parts.values():
            if isinstance(part, PatternTable):
                files.write_lines(
                    folder.patterns, map(asdict, part.extremes(PATTERNS_SHOWN, trainer.rollout_context.tokenizer))
                )

    learners = {name: actor.learner for name, actor in trainer.actors.items()}
    shared = {name: SharedState(part, ranks) for name, part in trainer.method.parts.items()}
    return Work(step, {**learners, **shared}, evaluator, held_out, write_patterns)


def _warn_of_repeats(data: ProblemSet, held_out: ProblemSet | None) -> None:
    if count := count_duplicates(data.problems):
        console.warn(f"{count:,} of the {len(data.problems):,} problems of {data.name} repeat an earlier one.")
    if held_out and (count := count_overlap(data.problems, held_out.problems)):
        console.warn(f"{count:,} held-out problems occur in training too, which flatters the held-out accuracy.")
