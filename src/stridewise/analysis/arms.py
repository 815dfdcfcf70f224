"""Read studies, runs and evaluations from their folders, as arms to compare."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from stridewise.analysis.answers import Answered
from stridewise.analysis.comparison import Comparison, compare_arms, held_out_sampling
from stridewise.analysis.compute import Spending, shared_training
from stridewise.analysis.earlier_training import EarlierRun, earlier_runs
from stridewise.analysis.overlap import keys_in_training
from stridewise.analysis.scoring_settings import judged_by_grader
from stridewise.analysis.study_changes import change_notes, has_finished
from stridewise.analysis.views import Point, Trace
from stridewise.methods.registry import idle_parts
from stridewise.runs.folder import EvalFolder, RunFolder, StudyFolder
from stridewise.runs.manifest import Manifest
from stridewise.runs.study_manifest import StudyManifest
from stridewise.utils import files
from stridewise.utils.errors import InputError, suggest
from stridewise.utils.secrets import without_secrets

Seeds = Sequence[RunFolder | EvalFolder]


def compare_folders(folders: Sequence[Path], baseline: str | None = None) -> Comparison:
    folders_by_arm: dict[str, Seeds] = {}
    notes: list[str] = []
    for folder in folders:
        for name, seeds in _arms(folder, notes).items():
            label = str(folder) if not name else name if len(folders) == 1 else str(folder / name)
            folders_by_arm[f"{label} (again)" if label in folders_by_arm else label] = seeds
    shared = shared_training([run for seeds in folders_by_arm.values() for run in seeds if isinstance(run, RunFolder)])
    arms = {
        arm: [_run(seed, shared) if isinstance(seed, RunFolder) else _evaluation(seed) for seed in seeds]
        for arm, seeds in folders_by_arm.items()
    }
    if len(arms) < 2:
        raise InputError(" ".join([*notes, "There is nothing to compare: give a study, or two runs or evaluations."]))
    if baseline is not None:
        if baseline not in arms:
            raise InputError(f"There is no arm '{baseline}'. {suggest(baseline, arms)}")
        arms = {baseline: arms[baseline], **arms}
    notes += _scoring_notes([trace.manifest for traces in arms.values() for trace in traces if trace.manifest])
    if len(folders) == 1 and (folders[0] / StudyFolder.MANIFEST).is_file():
        manifest = StudyManifest.read(StudyFolder(folders[0]))
        comparison = compare_arms(arms, manifest.claims, len(manifest.changes.dropped_arms))
    else:
        comparison = compare_arms(arms)
    return replace(comparison, notes=[*notes, *comparison.notes])


def study_runs(folder: Path) -> dict[str, list[RunFolder]]:
    """Return each arm's runs, including those that have not begun."""
    study = StudyFolder(folder)
    manifest = StudyManifest.read(study)
    return {arm: [study.run(arm, seed) for seed in manifest.counted_seeds(arm)] for arm in manifest.arms}


def idle_notes(runs: Sequence[RunFolder]) -> dict[str, str]:
    """Say where an arm's method did nothing, since a verdict on that arm is then none on the method."""
    found: dict[str, list[str]] = {}
    for run in runs:
        for diagnostic in idle_parts(run.manifest().settings, files.read_lines(run.metrics)):
            found.setdefault(diagnostic.title, []).append(f"{run.path}: {diagnostic}")
    return {
        title: notes[0] + f" This holds for {len(notes)} of the arm's {len(runs)} runs." * (len(runs) > 1)
        for title, notes in found.items()
    }


def _scoring_notes(manifests: Sequence[Manifest]) -> list[str]:
    """Name what may have scored the same response otherwise in two folders whose settings agree."""
    causes = []
    if len({manifest.format for manifest in manifests}) > 1:
        causes.append("different releases of Stridewise")
    rewards: dict[str, set[str]] = {}
    for manifest in manifests:
        code = manifest.reward_code
        if code and not judged_by_grader(manifest.settings):  # Fingerprints compare within a version of Python.
            rewards.setdefault(manifest.versions["python"], set()).add(json.dumps(code, sort_keys=True))
    if any(len(versions) > 1 for versions in rewards.values()):
        causes.append("different versions of the reward's code")
    return [
        f"These were scored by {cause}, which may show as a difference between the arms. Evaluate the models again "
        "with `eval --out`, and compare those folders."
        for cause in causes
    ]


def _arms(folder: Path, notes: list[str]) -> dict[str, Seeds]:
    """Return the folder's arms by name. The name is empty if the folder is a single arm."""
    if (folder / StudyFolder.MANIFEST).is_file():
        notes += change_notes(StudyFolder(folder))
        return {arm: seeds for arm, runs in study_runs(folder).items() if (seeds := _finished(runs, notes))}
    if RunFolder(folder).begun:
        notes += idle_notes([RunFolder(folder)]).values()
        return {"": [RunFolder(folder)]}
    if (folder / EvalFolder.MANIFEST).is_file():
        return {"": [EvalFolder(folder)]}
    if runs := [RunFolder(file.parent) for file in sorted(folder.glob(f"*/{RunFolder.MANIFEST}"))]:
        left_by_stages = ("model", "max_flops") if all(map(earlier_runs, runs)) else ()
        _check_seeds(folder, [run.manifest().settings for run in runs], may_differ=("steps", *left_by_stages))
        return {"": seeds} if (seeds := _finished(runs, notes)) else {}
    if manifests := sorted(folder.glob(f"*/{EvalFolder.MANIFEST}")):
        _check_seeds(folder, [Manifest.read(file).settings for file in manifests], may_differ=("model",))
        return {"": [EvalFolder(file.parent) for file in manifests]}
    raise InputError(f"{folder} is not a study, a run, an evaluation or a folder of seeds. Check the path.")


def _check_seeds(folder: Path, settings: Sequence[Mapping[str, Any]], may_differ: Sequence[str]) -> None:
    settings = without_secrets(settings)
    unlike = {key for other in settings for key in other if other[key] != settings[0].get(key)}
    unlike -= {"seed", "template_date", *may_differ}
    if unlike or len({other["seed"] for other in settings}) < len(settings):
        cause = f"differ in {min(unlike)}" if unlike else "repeat a seed"
        raise InputError(f"The folders in {folder} are not seeds of one arm: they {cause}. Name each.")


def _finished(runs: Sequence[RunFolder], notes: list[str]) -> list[RunFolder]:
    notes += [f"{run.path} has not finished, and is left out." for run in runs if not has_finished(run)]
    finished = list(filter(has_finished, runs))
    notes += idle_notes(finished).values()
    return finished


def _run(run: RunFolder, shared: Collection[EarlierRun]) -> Trace:
    manifest = run.manifest()
    settings = manifest.settings
    if not run.steps("evals"):
        raise InputError(f"{run.path} has no evaluation. Train with --eval-data, or compare outputs of `eval --out`.")
    spending = Spending.of(run, shared)
    points = [
        Point(
            step=step,
            sampled_tokens=spending.sampled_tokens(step),
            seconds=spending.seconds(step),
            flops=spending.flops(step),
            answered=_reader([run.evaluation(step)], settings),
        )
        for step in run.steps("evals")
    ]
    by_compute = bool(spending.earlier or manifest.unsampled or settings.get("max_flops"))
    return Trace(str(run.path), held_out_sampling(settings), points, keys_in_training(run), manifest, by_compute)


def _evaluation(folder: EvalFolder) -> Trace:
    """An evaluation's sets of problems are pooled into one."""
    manifest = Manifest.read(folder.path / EvalFolder.MANIFEST)
    settings = manifest.settings
    if not folder.results.exists():
        raise InputError(f"{folder.path} has not finished. Run its `eval` command again.")
    reader = _reader([folder.responses(place) for place in range(len(settings["data"]))], settings)
    return Trace(str(folder.path), held_out_sampling(settings), [Point(0, 0, 0.0, reader)], manifest=manifest)


def _reader(paths: Sequence[Path], settings: Mapping[str, Any]) -> Callable[[], Sequence[Answered]]:
    """Return a lazy reader. It drops the responses' text, which is most of a file and which no comparison needs."""

    def without_text(line: dict[str, Any]) -> Answered:
        responses = [reply | {"text": "", "logged": {}} for reply in line["responses"]]
        return Answered.restored(line | {"question": "", "responses": responses}, settings)

    return cache(lambda: [without_text(line) for path in paths for line in files.read_lines(path)])
