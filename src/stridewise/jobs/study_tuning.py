"""Choose each arm's step sizes on the validation data, with seeds that are not the study's."""

import math
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from statistics import fmean

from stridewise.analysis.evaluation import Evaluation
from stridewise.analysis.overlap import overlap_note
from stridewise.jobs.scores import stored_evaluation
from stridewise.jobs.study_plan import StudyPlan
from stridewise.jobs.study_runner import StudyRunner
from stridewise.jobs.study_workers import StudyRun
from stridewise.runs.folder import RunFolder, StudyFolder
from stridewise.utils import console

TUNING_SEED = 1_000_003
"""The first seed of the tuning runs. Were it a study's own, the luck that chose a step size would inflate its score."""

Candidate = tuple[tuple[str, float], ...]
"""A value for each setting that an arm tunes."""


def tune(plan: StudyPlan, folder: StudyFolder, runner: StudyRunner) -> dict[str, dict[str, float]]:
    """Return each tuned arm's best values, or the first of a tie. A candidate with a failed run is not chosen."""
    held_out = {"eval_data": plan.settings.validation_data, "eval_every": 0}
    trials = {
        (arm, candidate): [
            StudyRun(
                _trial_folder(folder, arm, candidate, number),
                {**plan.arms[arm], **held_out, **dict(candidate), "seed": TUNING_SEED + number},
            )
            for number in range(runner.manifest.tuning_seeds)
        ]
        for arm, grids in plan.grids.items()
        for candidate in _candidates(grids)
    }
    finished = {trial.out for trial in runner.run([trial for tries in trials.values() for trial in tries])}
    results = {key: list(map(_result, tries)) for key, tries in trials.items() if {t.out for t in tries} <= finished}
    evaluations = [result for tries in results.values() for result in tries]
    if affected := next((result for result in evaluations if result.in_training), None):
        console.warn(f"validation_data: {overlap_note(affected.in_training, affected.held_out)}")

    measure = "reward" if any(result.accuracy is None for result in evaluations) else "accuracy"
    scores: dict[str, dict[Candidate, float]] = {}
    for (arm, candidate), tries in results.items():
        values = [getattr(result, measure) for result in tries]
        scores.setdefault(arm, {})[candidate] = -math.inf if None in values else fmean(values)
    chosen = {arm: max(tried, key=tried.__getitem__) for arm, tried in scores.items()}
    for arm, tried in scores.items():
        listed = ", ".join(f"{_in_words(candidate)} ({score:.3f})" for candidate, score in tried.items())
        console.note(f"{arm}: {' and '.join(plan.grids[arm])} {_in_words(chosen[arm])}, of {listed}")
    return {arm: dict(candidate) for arm, candidate in chosen.items()}


def _candidates(grids: Mapping[str, tuple[float, ...]]) -> list[Candidate]:
    return [tuple(zip(grids, values, strict=True)) for values in product(*grids.values())]


def _trial_folder(folder: StudyFolder, arm: str, candidate: Candidate, number: int) -> Path:
    """Each tuned setting is one level of folders."""
    *outer, (setting, value) = candidate
    above = Path(arm, *(f"{name}-{size!r}" for name, size in outer))
    return folder.tuning(str(above), setting, value, number).path


def _in_words(candidate: Candidate) -> str:
    return " and ".join(f"{value:g}" for _, value in candidate)


def _result(trial: StudyRun) -> Evaluation:
    folder = RunFolder(trial.out)
    return stored_evaluation(folder, folder.last_step(folder.manifest()))
