"""`compare`: read studies, runs and evaluations as arms, and compare them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from stridewise.analysis.comparison import Comparison, Point, Trace, compare_arms, held_out_sampling
from stridewise.analysis.evaluation import Answered
from stridewise.runs.folder import EvalFolder, RunFolder, StudyFolder
from stridewise.runs.manifest import read_manifest
from stridewise.utils import files
from stridewise.utils.errors import InputError, suggest
from stridewise.utils.paths import PathLike


def compare(*folders: PathLike, baseline: str | None = None) -> Comparison:
    """Compare arms with a baseline, which is the first unless it is named.

    A study gives its arms. A run, a folder of runs that differ in their seed, or the output of `evaluate` is one arm.
    """
    arms: dict[str, Sequence[Trace]] = {}
    notes: list[str] = []
    for folder in (Path(given).expanduser() for given in folders):
        for name, traces in _arms(folder, notes).items():
            whole = str(folder) if not name else name if len(folders) == 1 else str(folder / name)
            arms[f"{whole} (again)" if whole in arms else whole] = traces
    if len(arms) < 2:
        raise InputError(" ".join([*notes, "There is nothing to compare: give a study, or two runs or evaluations."]))
    if baseline is not None:
        if baseline not in arms:
            raise InputError(f"There is no arm '{baseline}'. {suggest(baseline, arms)}")
        arms = {baseline: arms[baseline], **arms}
    comparison = compare_arms(arms)
    return replace(comparison, notes=[*notes, *comparison.notes])


def _arms(folder: Path, notes: list[str]) -> dict[str, Sequence[Trace]]:
    """The name is empty where the folder is one arm."""
    if (folder / StudyFolder.MANIFEST).is_file():
        study, manifest = StudyFolder(folder), read_manifest(folder / StudyFolder.MANIFEST)
        arms = {arm: _finished([study.run(arm, seed) for seed in manifest["seeds"]], notes) for arm in manifest["arms"]}
        return {arm: traces for arm, traces in arms.items() if traces}
    if RunFolder(folder).begun:
        return {"": [_run(RunFolder(folder))]}
    if (folder / EvalFolder.MANIFEST).is_file():
        return {"": [_evaluation(EvalFolder(folder))]}
    runs = [run for run in map(RunFolder, sorted(folder.glob("*"))) if run.begun] if folder.is_dir() else []
    if not runs:
        raise InputError(
            f"{folder} is not a study, a run, a folder of runs or the output of `eval --out`. Check the path."
        )
    settings = [run.manifest()["settings"] for run in runs]
    unlike = {key for other in settings for key in other if other[key] != settings[0].get(key)} - {"seed", "steps"}
    if unlike or len({other["seed"] for other in settings}) < len(runs):
        raise InputError(
            f"The runs in {folder} are not seeds of one arm: "
            f"they {f'differ in {min(unlike)}' if unlike else 'repeat a seed'}. Name each."
        )
    return {"": traces} if (traces := _finished(runs, notes)) else {}


def _finished(runs: Sequence[RunFolder], notes: list[str]) -> list[Trace]:
    traces = []
    for run in runs:
        settings = run.manifest()["settings"] if run.begun else None
        if settings and (not settings["eval_data"] or run.evaluation(settings["steps"]).exists()):
            traces.append(_run(run))
        else:
            notes.append(f"{run.path} has not finished, and is left out.")
    return traces


def _run(run: RunFolder) -> Trace:
    settings, metrics = run.manifest()["settings"], files.read_lines(run.metrics)
    if not run.steps("evals"):
        raise InputError(
            f"{run.path} has no evaluation. Train with --eval-data, or compare the outputs of `eval --out`."
        )
    points = [
        Point(
            step,
            sum(m["sampled_tokens"] for m in metrics[:step]),
            sum(m["seconds"] for m in metrics[:step]),
            _reader([run.evaluation(step)]),
        )
        for step in run.steps("evals")
    ]
    return Trace(str(run.path), held_out_sampling(settings), points)


def _evaluation(folder: EvalFolder) -> Trace:
    """Its sets of problems count as one."""
    settings = read_manifest(folder.path / EvalFolder.MANIFEST)["settings"]
    if not folder.results.exists():
        raise InputError(f"{folder.path} has not finished. Run its `eval` command again.")
    reader = _reader([folder.responses(place) for place in range(len(settings["data"]))])
    return Trace(str(folder.path), held_out_sampling(settings), [Point(0, 0, 0.0, reader)])


def _reader(paths: Sequence[Path]) -> Callable[[], Sequence[Answered]]:
    """Reads on first use. The responses' text is most of a file, and no comparison needs it."""

    def without_text(line: dict[str, Any]) -> Answered:
        return Answered.restored(line | {"question": "", "responses": [r | {"text": ""} for r in line["responses"]]})

    return cache(lambda: [without_text(line) for path in paths for line in files.read_lines(path)])
