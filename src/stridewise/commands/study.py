"""The `study` command trains every arm with every seed, and then compares the arms."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, Unpack

from stridewise.analysis.arms import idle_notes
from stridewise.analysis.comparison import Comparison
from stridewise.analysis.duplicates import count_overlap
from stridewise.analysis.evaluation import Evaluation
from stridewise.commands.compare import compare
from stridewise.commands.options import Function, MoreSettings, TrainOptions
from stridewise.commands.train import run_training
from stridewise.config.recipes import TrainRecipe
from stridewise.config.resolve import resolve
from stridewise.runs.folder import RunFolder, StudyFolder
from stridewise.runs.interrupts import Interrupts
from stridewise.runs.manifest import claim, read_manifest
from stridewise.session.data import gradable_problems
from stridewise.session.held_out import recorded_recipe, stored_evaluation
from stridewise.session.resume import check_resume, values_of
from stridewise.session.samplers import check_sampler, servers_for
from stridewise.session.session import run_recipe
from stridewise.session.study_plan import StudyPlan, read_plan
from stridewise.session.study_record import study_record
from stridewise.session.study_workers import StudyRun, Workers, as_workers_get
from stridewise.tasks.graders.manager import RewardManager
from stridewise.utils import console, files
from stridewise.utils.errors import InputError, RunError
from stridewise.utils.paths import PathLike

TUNING_SEED = 1_000_003
"""This is not among a study's seeds, or the luck that chose a step size would inflate its score."""


@dataclass(frozen=True)
class Study:
    folder: Path
    comparison: Comparison
    learning_rates: Mapping[str, float]
    """This gives the learning rate that was chosen for each tuned arm."""
    failures: Mapping[str, str]
    """This says why each failed run failed. The same call tries them again."""
    target_kls: Mapping[str, float] = field(default_factory=dict)
    """This gives the `target_kl` that was chosen for each tuned arm, if that was tuned in place of the rate."""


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
    first = resolve(TrainRecipe, next(iter(plan.arms.values())))
    _check_inputs(plan, first)
    recipes = [resolve(TrainRecipe, settings) for settings in plan.arms.values()]
    for arm in recipes:
        check_sampler(arm)
    if any(servers_for(arm) and not arm.lora for arm in recipes) and plan.settings.workers != 1:
        raise InputError("A server holds the full weights of one run at a time. Set workers = 1.")
    failures: dict[str, str] = {}
    count = sum(len(plan.seeds_of(arm)) for arm in plan.arms)
    workers = Workers(f"{__name__}:train_arm", plan.settings.workers, count, first.device)
    with claim(folder.path, StudyFolder.MANIFEST), Interrupts(), closing(workers):
        manifest = folder.path / StudyFolder.MANIFEST
        stored = read_manifest(manifest) if manifest.exists() else {}
        record, setting = study_record(plan, folder, stored), plan.settings.grid[0]
        run = partial(_run, workers, failures, manifest)
        sizes = _tune(plan, folder, record["tuning_seeds"], partial(run, stored | record))
        chosen = {arm: {setting: size} for arm, size in sizes.items()}
        rates, kls = (sizes, {}) if setting == "lr" else ({}, sizes)
        ready = {
            arm: _as_begun({**changes, **chosen.get(arm, {})}, arm, stored.get("seeds", ()), folder)
            for arm, changes in plan.arms.items()
            if arm in sizes or arm not in plan.tuned
        }
        trials = [
            StudyRun(folder.run(arm, seed).path, {**changes, "seed": seed})
            for seed in plan.seeds
            for arm, changes in ready.items()
            if seed in plan.seeds_of(arm)
        ]
        run(record | {"learning_rates": rates, "target_kls": kls}, trials)
    try:
        return Study(folder.path, compare(folder.path), rates, failures, kls)
    except InputError:
        if not failures:
            raise
        raise RunError(
            f"{len(failures)} runs failed, which leaves nothing to compare. Fix that, and run the same command."
        ) from None


def train_arm(out: str, settings: Mapping[str, Any]) -> None:
    """A worker calls this for each run."""
    folder = next(parent for parent in Path(out).parents if (parent / StudyFolder.MANIFEST).is_file())
    run_training(*run_recipe(TrainRecipe, None, out, settings), starts=StudyFolder(folder).starts)


def _as_begun(settings: Mapping[str, Any], arm: str, seeds: Sequence[int], folder: StudyFolder) -> Mapping[str, Any]:
    """An arm keeps the values that its first run recorded, so a changed default cannot set its later seeds apart."""
    for seed in seeds:
        if (run := folder.run(arm, seed)).has_steps:
            recipe = resolve(TrainRecipe, settings, {"seed": seed})
            now, then = values_of(recipe), values_of(check_resume(run, "train", recipe)[0])
            return {**settings, **{name: "none" if v is None else v for name, v in then.items() if v != now[name]}}
    return settings


def _check_inputs(plan: StudyPlan, first: TrainRecipe) -> None:
    """Find the errors that would fail every run, before any starts."""
    from stridewise.engine.model.source import ModelSource

    with RewardManager(first) as reward_manager:
        gradable_problems(first.data, first, reward_manager, held_out=False)
        final = gradable_problems(first.eval_data or "", first, reward_manager, held_out=True)
        if source := plan.settings.validation_data:
            validation = gradable_problems(source, first, reward_manager, held_out=True)
            if shared := count_overlap(final.problems, validation.problems):
                raise InputError(f"{shared:,} problems of validation_data are in eval_data too. Tune on others.")
    for arm in plan.arms.values():
        resolve(TrainRecipe, arm).plan()  # This loads a user's credit, and checks its arguments.
    ModelSource(first)


def _tune(
    plan: StudyPlan, folder: StudyFolder, seeds: int, run: Callable[[Sequence[StudyRun]], set[Path]]
) -> dict[str, float]:
    """Return each arm's best step size, or the first of a tie. One with a failed run is not chosen."""
    held_out, (setting, grid) = {"eval_data": plan.settings.validation_data, "eval_every": 0}, plan.settings.grid
    trials = {
        (arm, size): [
            StudyRun(
                folder.tuning(arm, setting, size, n).path,
                {**plan.arms[arm], **held_out, setting: size, "seed": TUNING_SEED + n},
            )
            for n in range(seeds)
        ]
        for arm in plan.tuned
        for size in grid
    }
    finished = run([trial for tries in trials.values() for trial in tries])
    results = {key: list(map(_result, tries)) for key, tries in trials.items() if {t.out for t in tries} <= finished}
    measure = "reward" if any(result.accuracy is None for own in results.values() for result in own) else "accuracy"
    scores: dict[str, dict[float, float]] = {}
    for (arm, size), own in results.items():
        scores.setdefault(arm, {})[size] = fmean(getattr(result, measure) or 0.0 for result in own)
    chosen = {arm: max(tried, key=tried.__getitem__) for arm, tried in scores.items()}
    for arm, tried in scores.items():
        listed = ", ".join(f"{size:g} ({score:.3f})" for size, score in tried.items())
        console.note(f"{arm}: {setting} {chosen[arm]:g}, of {listed}")
    return chosen


def _result(trial: StudyRun) -> Evaluation:
    run = RunFolder(trial.out)
    return stored_evaluation(run, recorded_recipe(run.manifest()), run.last_step(run.manifest()["settings"]))


def _run(
    workers: Workers, failures: dict[str, str], manifest: Path, record: Mapping[str, Any], trials: Sequence[StudyRun]
) -> set[Path]:
    """Return the runs that finished. Changed settings are refused before anything is written."""
    for trial in trials:
        check_resume(RunFolder(trial.out), "train", resolve(TrainRecipe, trial.settings))
    files.write_json(manifest, record)
    finished, warnings = set(), console.Warnings()
    with console.Progress("run", len(trials)) as progress:
        for done, (trial, failure) in enumerate(workers.run(trials), 1):
            if failure:
                failures[str(trial.out)] = failure
                console.warn(f"{trial.out} failed: {failure.rstrip('.')}. See {trial.log}.")
            else:
                finished.add(trial.out)
                for title, note in idle_notes([RunFolder(trial.out)]).items():
                    warnings.once(title, note)
            progress.update(done, str(trial.out))
    return finished
