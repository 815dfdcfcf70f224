"""`report`: read a run or a study, and write its page."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path

from stridewise.analysis.comparison import Comparison, held_out_sampling
from stridewise.analysis.evaluation import Answered, summarise
from stridewise.analysis.report.curves import GENERATOR, phase_of
from stridewise.analysis.report.ngrams import Ngrams
from stridewise.analysis.report.page import render
from stridewise.analysis.report.run import History, RunPage, describe_training, paired_change
from stridewise.analysis.report.sample import RolloutReader, draw_sample, explain
from stridewise.analysis.report.stored import read_vocabulary
from stridewise.analysis.report.study import StudyPage, study_page
from stridewise.commands.compare import compare
from stridewise.config.resolve import flatten
from stridewise.runs.folder import RunFolder, StudyFolder
from stridewise.runs.manifest import read_manifest
from stridewise.trainer.rollout import Sampling
from stridewise.utils import files
from stridewise.utils.errors import InputError
from stridewise.utils.paths import PathLike

MAX_EVALUATIONS = 25
"""Of a run with more, only every so many are read."""


def report(
    folder: PathLike, *, out: PathLike | None = None, steps: Iterable[int] = (), problems: str | Iterable[str] = ()
) -> Path:
    """Write one HTML page about a run or a study, finished or not, and return its path.

    `steps` and `problems` choose a run's rollouts. A problem is named by text from its id or its question.
    """
    path = Path(folder).expanduser()
    target = Path(out).expanduser() if out else path / "report.html"
    if target.suffix.lower() not in (".html", ".htm") or target.is_dir():
        raise InputError(f"{target} cannot be the page. Give --out the name of a file that ends in .html.")
    texts = [problems] if isinstance(problems, str) else list(problems)
    if "" in texts:
        raise InputError("--problem is empty. Give it text from a problem's id or question.")

    page: RunPage | StudyPage
    if (path / StudyFolder.MANIFEST).is_file():
        if texts or any(True for _ in steps):
            raise InputError(f"{path} is a study, whose page has no rollouts to choose. Name a run: {path}/ARM/seed-N.")
        page = _study(StudyFolder(path))
    elif RunFolder(path).begun:
        page = _run(RunFolder(path), steps, texts)
    else:
        raise InputError(
            f"{path} is not a run or a study: it has no {RunFolder.MANIFEST} or {StudyFolder.MANIFEST}. "
            "Name the folder that train, sft or study wrote."
        )
    try:
        with files.atomic_write(target) as scratch:
            scratch.write_bytes(render(page.name, page).encode())
    except OSError as error:
        raise InputError(f"{target} cannot be written: {error.strerror}. Choose another --out.") from None
    return target


def _run(run: RunFolder, steps: Iterable[int], problems: Sequence[str]) -> RunPage:
    manifest, stored = run.manifest(), {step: run.rollouts(step) for step in run.steps("rollouts")}
    asked = _stored_steps(run, steps)
    history = _history(run)
    vocabulary = cache(lambda model: read_vocabulary(run.vocabulary(model)))
    phases = {line["step"]: phase_of(line) for line in history.metrics}
    ngrams = Ngrams(files.read_lines(run.patterns), vocabulary("policy"))
    sample = draw_sample(RolloutReader(stored, phases, vocabulary, run.images, ngrams), asked or list(stored), problems)
    if problems and not sample.groups:
        raise InputError(
            f"No problem in {'those steps of ' * bool(asked)}{run.path} matches {' or '.join(map(repr, problems))}. "
            "Give --problem text from a problem's id or question."
        )
    last = max(history.evaluations, default=0)
    return RunPage(
        name=_name(run.path),
        job=manifest["job"],
        settings=dict(flatten(manifest["settings"])),
        versions=manifest["versions"],
        training=describe_training(history),
        change=paired_change(_answered(run, 0), _answered(run, last)) if last and 0 in history.evaluations else None,
        patterns=ngrams.patterns,
        phases={group.step: phases.get(group.step, GENERATOR) for group in sample.groups},
        sample=sample,
        sample_note=explain(sample, len(stored), asked, problems),
    )


def _stored_steps(run: RunFolder, steps: Iterable[int]) -> list[int]:
    stored, asked = set(run.steps("rollouts")), set()
    for step in steps:
        if step not in stored:
            mend = f"Choose from {min(stored)} to {max(stored)}." if stored else "It has none: leave --step out."
            raise InputError(f"{run.path} has no rollouts of step {step!r}. {mend}")
        asked.add(step)
    return sorted(asked)


def _study(study: StudyFolder) -> StudyPage:
    manifest = read_manifest(study.path / StudyFolder.MANIFEST)
    runs = {arm: [study.run(arm, seed) for seed in manifest["seeds"]] for arm in manifest["arms"]}
    comparison, notes = _comparison(study, runs)
    step = comparison.step if comparison else 0
    arms = {arm: [_history(run, step) for run in seeds if run.begun] for arm, seeds in runs.items()}
    return study_page(_name(study.path), len(manifest["seeds"]), arms, comparison, notes)


def _comparison(study: StudyFolder, runs: Mapping[str, Sequence[RunFolder]]) -> tuple[Comparison | None, list[str]]:
    """With its notes, or else with why there is none: the curves are worth seeing all the same."""
    finished = [
        sum(run.begun and run.evaluation(run.manifest()["settings"]["steps"]).exists() for run in seeds)
        for seeds in runs.values()
    ]
    total = sum(map(len, runs.values()))
    notes = [f"{sum(finished)} of the {total} runs have finished, and only those are compared."]
    notes = notes if sum(finished) < total else []
    if sum(map(bool, finished)) < 2:
        return None, notes
    try:
        comparison = compare(study.path)
    except InputError as error:
        return None, [*notes, str(error)]
    about_one_run = tuple(str(run.path) for seeds in runs.values() for run in seeds)
    return comparison, [*notes, *(note for note in comparison.notes if not note.startswith(about_one_run))]


def _history(run: RunFolder, needed: int = 0) -> History:
    """It has the first evaluation, the last, and that of the `needed` step."""
    settings, steps = run.manifest()["settings"], run.steps("evals")
    held_out = held_out_sampling(settings)
    sampling = Sampling(held_out["samples"], held_out["max_new_tokens"], held_out["temperature"])
    read = {*steps[:: math.ceil(len(steps) / MAX_EVALUATIONS) or 1], *steps[-1:], needed}
    evaluations = {
        step: summarise(settings["eval_data"] or "", answered, sampling, settings["seed"])
        for step in steps
        if step in read and (answered := _answered(run, step))
    }
    return History(files.read_lines(run.metrics), evaluations)


def _answered(run: RunFolder, step: int) -> list[Answered]:
    return [Answered.restored(line) for line in files.read_lines(run.evaluation(step))]


def _name(path: Path) -> str:
    """A study's run is named with its arm."""
    path = path.resolve()
    return f"{path.parent.name}/{path.name}" if (path.parent.parent / StudyFolder.MANIFEST).is_file() else path.name
