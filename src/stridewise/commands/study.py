"""The `study` command trains every arm with every seed, and then compares the arms."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Unpack

from stridewise.analysis.comparison import Comparison
from stridewise.analysis.duplicates import count_overlap
from stridewise.analysis.overlap import overlap_note
from stridewise.commands.compare import compare
from stridewise.commands.options import Function, MoreSettings, TrainOptions
from stridewise.config.configs import TrainConfig
from stridewise.config.mixtures import Mixture
from stridewise.config.places import with_values
from stridewise.config.resolve import resolve
from stridewise.jobs.data import gradable_problems, held_out_problems
from stridewise.jobs.lessons import read_lessons
from stridewise.jobs.samplers import check_sampler, servers_for
from stridewise.jobs.start import run_config
from stridewise.jobs.study_plan import StudyPlan, read_plan
from stridewise.jobs.study_record import updated_manifest
from stridewise.jobs.study_runner import StudyRunner
from stridewise.jobs.study_stage import STAGE, has_stage, stage_config, stage_folder, train_settings, without_stage
from stridewise.jobs.study_tuning import tune
from stridewise.jobs.study_workers import Workers, as_workers_get
from stridewise.run import run
from stridewise.runs.folder import RunFolder, StudyFolder
from stridewise.runs.interrupts import Interrupts
from stridewise.runs.locking import claim
from stridewise.tasks.graders.manager import RewardManager
from stridewise.utils import console
from stridewise.utils.errors import InputError, RunError, suggest
from stridewise.utils.paths import PathLike


@dataclass(frozen=True)
class Study:
    folder: Path
    comparison: Comparison
    learning_rates: Mapping[str, float]
    """The learning rate that was chosen for each tuned arm."""
    failures: Mapping[str, str]
    """The reason why each failed run failed. The same call tries them again."""
    target_kls: Mapping[str, float] = field(default_factory=dict)
    """The `target_kl` that was chosen for each tuned arm, if that was tuned in place of the rate."""
    sft_learning_rates: Mapping[str, float] = field(default_factory=dict)
    """The learning rate that was chosen for each tuned stage of `sft`."""


def study(
    file: PathLike | None = None,
    *,
    out: PathLike | None = None,
    arms: Sequence[Function] | Mapping[str, Function | Mapping[str, Any]] | None = None,
    seeds: int | Sequence[int] | None = None,
    claims: Mapping[str, Mapping[str, Any]] | None = None,
    settings: MoreSettings = None,
    **options: Unpack[TrainOptions],
) -> Study:
    """Run every arm with every seed, and compare the arms. The same call again resumes.

    Keyword arguments override the study's TOML `file`. An arm is a method, a credit function, or a dict of settings.
    A claim names one comparison beforehand, as in `{"shorter": {"arm": "shape", "measure": "tokens"}}`.
    """
    plan = read_plan(file, arms, {**(settings or {}), **options}, {"out": out, "seeds": seeds}, claims=claims)
    plan = as_workers_get(plan)  # so that functions have the fingerprints that the workers will record
    folder = StudyFolder(Path(plan.settings.out).expanduser())
    configs = [resolve(TrainConfig, without_stage(settings)) for settings in plan.arms.values()]
    first = configs[0]
    _check_inputs(plan, configs)
    for arm in configs:
        check_sampler(arm)
    if any(servers_for(arm) and not arm.learner.lora for arm in configs) and plan.settings.workers != 1:
        raise InputError("A server holds the full weights of one run at a time. Set workers = 1.")
    count = sum(len(plan.seeds_of(arm)) for arm in plan.arms)
    workers = Workers(f"{__name__}:train_arm", plan.settings.workers, count, first.model.device)
    with claim(folder.path, StudyFolder.MANIFEST), Interrupts(), closing(workers):
        runner = StudyRunner(folder, workers, updated_manifest(plan, folder))
        chosen = tune(plan, folder, runner)
        rates = _chosen_values(chosen, "lr")
        kls = _chosen_values(chosen, "target_kl")
        stage_rates = _chosen_values(chosen, f"{STAGE}lr")
        runner.manifest = replace(
            runner.manifest, learning_rates=rates, target_kls=kls, sft_learning_rates=stage_rates or None
        )
        ready = {
            arm: runner.as_begun(arm, {**changes, **chosen.get(arm, {})})
            for arm, changes in plan.arms.items()
            if arm in chosen or arm not in plan.grids
        }
        runner.run_arms(ready)
    try:
        return Study(folder.path, compare(folder.path), rates, runner.failures, kls, stage_rates)
    except InputError:
        if not runner.failures:
            raise
        raise RunError(
            f"{len(runner.failures)} runs failed, which leaves nothing to compare. Fix that, and run the same command."
        ) from None


def train_arm(out: str, settings: Mapping[str, Any]) -> None:
    """Train one run, after its stage of `sft` if it has one. A worker calls this."""
    path = Path(out)
    folder = next(parent for parent in path.parents if (parent / StudyFolder.MANIFEST).is_file())
    stage = stage_folder(path)
    if has_stage(settings) and (stage.model.exists() or not RunFolder(path).has_steps):  # RL holds its starting model.
        run(stage_config(settings), stage)
    config, run_folder = run_config(TrainConfig, None, out, train_settings(path, settings))
    run(config, run_folder, shared_starts=StudyFolder(folder).starts)


def _chosen_values(chosen: Mapping[str, Mapping[str, float]], setting: str) -> dict[str, float]:
    return {arm: values[setting] for arm, values in chosen.items() if setting in values}


def _check_inputs(plan: StudyPlan, configs: Sequence[TrainConfig]) -> None:
    """Find the errors that would fail every run, before any starts."""
    from stridewise.engine.model.source import ModelSource

    first = configs[0]
    with RewardManager(first.task.grading) as reward_manager:
        training = gradable_problems(first.batches.data, first.task, reward_manager, held_out=False)
        final = held_out_problems(first.evaluation, first.task, reward_manager)
        assert final
        if shared := count_overlap(training.problems, final.problems):
            console.warn(overlap_note(shared, held_out=len(final.problems) - shared >= 2))
        if validation_data := plan.settings.validation_data:
            if isinstance(validation_data, Mixture):
                validation_data = validation_data.read_like(first.batches.data)
            evaluation = with_values(first.evaluation, {"eval_data": validation_data})
            validation = held_out_problems(evaluation, first.task, reward_manager)
            assert validation
            if shared := count_overlap(final.problems, validation.problems):
                raise InputError(f"{shared:,} problems of validation_data are in eval_data too. Tune on others.")
    _check_subjects(plan, {problem.subject for problem in final.problems if problem.subject})
    for config in configs:
        config.method.plan()  # This loads a user's credit, and checks its arguments.
    for arm in filter(has_stage, plan.arms.values()):
        read_lessons(stage_config(arm))
    source = ModelSource(first.model)
    if not (Path(plan.settings.out).expanduser() / StudyFolder.MANIFEST).exists():
        source.tokenizer.template.refuse_unread_kwargs()


def _check_subjects(plan: StudyPlan, subjects: set[str]) -> None:
    for name, stated in plan.claims.items():
        subject = stated.subject
        if subject is not None and subject not in subjects:
            fix = suggest(subject, sorted(subjects)) if subjects else "Name the sets, as in eval_data.NAME = FILE."
            raise InputError(f"The claim '{name}' is on '{subject}', which is no set or subject of eval_data. {fix}")
