"""Read a study into the content of its page."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Literal

from stridewise.analysis.arms import compare_folders, study_runs
from stridewise.analysis.comparison import Comparison, bonferroni_notes
from stridewise.analysis.compute import Spending, shared_training
from stridewise.analysis.estimates import Interval, mean_interval
from stridewise.analysis.overlap import keys_in_training, overlap_note
from stridewise.analysis.report.curves import Curve, across, metric_curves, steps_per_point
from stridewise.analysis.report.run import RunProgress, page_name, read_progress
from stridewise.analysis.study_changes import change_notes, has_finished
from stridewise.core.diagnostics import Diagnostic
from stridewise.runs.folder import RunFolder, StudyFolder
from stridewise.utils.errors import InputError

MAX_POINTS = 25
"""An arm's training curve is averaged to this many points, since the noise of single steps would hide other arms."""


@dataclass(frozen=True)
class ShownEstimate:
    """A mean over seeds with its interval over them; with one seed or a shared start, it is over problems."""

    value: float
    interval: Interval | None


@dataclass(frozen=True)
class StepSummary:
    """An arm's evaluations at one step."""

    step: int
    seeds: int
    score: ShownEstimate | None
    tokens: ShownEstimate | None
    pass_at_k: Curve


@dataclass(frozen=True)
class Arm:
    name: str
    seeds: int
    before: StepSummary | None
    after: StepSummary | None
    score_by_step: Curve
    score_by_sampled_tokens: Curve
    score_by_flops: Curve | None
    """None if a run's release did not count them."""
    curves: Mapping[str, Mapping[str, Curve]]


@dataclass(frozen=True)
class StudyPage:
    name: str
    seeds: int
    scored: bool
    """Whether the reward says neither right nor wrong, so that a score is the mean reward."""
    held_out: bool
    """False if the scores include problems that are also in training."""
    comparison: Comparison | None
    claimed_arms: Sequence[str]
    """The arms whose claims say how many seeds they need."""
    notes: Sequence[str]
    arms: Sequence[Arm]
    diagnostics: Sequence[Diagnostic]
    steps_per_point: int
    kind: Literal["study"] = "study"


def study_page(folder: Path) -> StudyPage:
    folders = study_runs(folder)
    comparison, notes = _comparison(folder, folders)
    step = _shown_step(comparison) if comparison else 0
    begun = {arm: [run for run in seeds if run.begun] for arm, seeds in folders.items()}
    in_training = {key for seeds in begun.values() for run in seeds for key in keys_in_training(run)}
    if comparison and not comparison.held_out:
        in_training.clear()
    arms = {arm: [read_progress(run, in_training, step) for run in seeds] for arm, seeds in begun.items()}
    if scored := any(run.scored for seed_runs in arms.values() for run in seed_runs):
        arms = {arm: [run.without_accuracy() for run in seed_runs] for arm, seed_runs in arms.items()}
    runs = [run for seed_runs in arms.values() for run in seed_runs]
    width = steps_per_point(max((run.step for run in runs), default=0), MAX_POINTS)
    held_out = comparison.held_out if comparison else True
    shown = next((result for run in runs for result in run.evaluations.values()), None)
    if shown and shown.in_training and not (comparison and comparison.in_training):
        held_out = shown.held_out
        notes.append(overlap_note(shown.in_training, held_out))
    shared = shared_training([run for seeds in begun.values() for run in seeds])
    spendings = {arm: [Spending.of(run, shared) for run in seeds] for arm, seeds in begun.items()}
    return StudyPage(
        name=page_name(folder),
        seeds=max(map(len, folders.values())),
        scored=scored,
        held_out=held_out,
        comparison=comparison,
        claimed_arms=comparison.claimed_arms() if comparison else [],
        notes=notes,
        arms=[_arm(arm, len(folders[arm]), arms[arm], spendings[arm], comparison, width) for arm in arms],
        diagnostics=_diagnostics(arms),
        steps_per_point=width,
    )


def _comparison(study: Path, runs: Mapping[str, Sequence[RunFolder]]) -> tuple[Comparison | None, list[str]]:
    """Return the comparison and its notes, or None and the reason, since the curves are useful without it."""
    finished = [sum(map(has_finished, seeds)) for seeds in runs.values()]
    total = sum(map(len, runs.values()))
    notes = [f"{sum(finished)} of the {total} runs have finished, and only those are compared."]
    notes = notes if sum(finished) < total else []
    changes = change_notes(StudyFolder(study))
    if sum(map(bool, finished)) < 2:
        return None, [*notes, *changes]
    try:
        comparison = compare_folders([study])
    except InputError as error:
        return None, [*notes, *changes, str(error)]
    about_one_run = tuple(str(run.path) for seeds in runs.values() for run in seeds)  # The page sums these up itself.
    with_their_tables = bonferroni_notes(comparison.comparisons, bool(comparison.claims))
    general = [note for note in comparison.notes if not note.startswith((*about_one_run, *with_their_tables))]
    return comparison, [*notes, *general]


def _shown_step(comparison: Comparison) -> int:
    """Return the step that the page shows as "after", or 0 for each run's last."""
    return 0 if comparison.default_view == "compute" else comparison.step


def _arm(
    name: str,
    seeds: int,
    runs: Sequence[RunProgress],
    spendings: Sequence[Spending],
    comparison: Comparison | None,
    width: int,
) -> Arm:
    last = _shown_step(comparison) if comparison else max((step for run in runs for step in run.evaluations), default=0)
    ends = [last or max(run.evaluations, default=0) for run in runs]
    # Runs that end at a budget have last steps of their own, which are drawn as one point.
    places = [{s: max(ends) if s == end else s for s in run.evaluations} for run, end in zip(runs, ends, strict=True)]
    pairs = list(zip(runs, places, strict=True))
    scores = across({x: run.evaluations[s].score for s, x in place.items()} for run, place in pairs)
    spent = across(
        {x: run.spent("sampled_tokens", s) for s, x in place.items() if x in scores.x} for run, place in pairs
    )
    flops = [
        {x: spending.flops(s) for s, x in place.items() if x in scores.x}
        for spending, place in zip(spendings, places, strict=True)
    ]
    has_flops = all(None not in by_step.values() for by_step in flops)
    return Arm(
        name=name,
        seeds=seeds,
        before=_step_summary(runs, [0] * len(runs)),
        after=_step_summary(runs, ends) if any(ends) else None,
        score_by_step=scores,
        score_by_sampled_tokens=replace(scores, x=spent.y),
        score_by_flops=replace(scores, x=across(flops).y) if has_flops else None,
        curves=metric_curves([run.metrics for run in runs], width),
    )


def _step_summary(runs: Sequence[RunProgress], steps: Sequence[int]) -> StepSummary | None:
    """A run that has not come as far as its first evaluation after 0 is left out of a later summary."""
    pairs = zip(runs, steps, strict=True)
    results = [run.evaluations[step] for run, step in pairs if step in run.evaluations and (step or not any(steps))]
    if not results:
        return None

    first = results[0]
    interval = first.reward_interval if first.accuracy is None else first.accuracy_interval
    score = _estimate([result.score for result in results], interval)
    if score and score.interval and first.accuracy is not None:
        score = replace(score, interval=(max(0.0, score.interval[0]), min(1.0, score.interval[1])))
    return StepSummary(
        step=max(steps),
        seeds=len(results),
        score=score,
        tokens=_estimate([result.tokens for result in results], first.tokens_interval),
        pass_at_k=across(result.pass_at_k for result in results),
    )


def _estimate(seeds: Sequence[float | None], over_problems: Interval | None) -> ShownEstimate | None:
    values = [value for value in seeds if value is not None]
    return (
        ShownEstimate(fmean(values), mean_interval(values) if len(set(values)) > 1 else over_problems)
        if values
        else None
    )


def _diagnostics(arms: Mapping[str, Sequence[RunProgress]]) -> list[Diagnostic]:
    """List each diagnostic once, with the arms in which it occurs."""
    first: dict[str, Diagnostic] = {}
    counts: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for arm, runs in arms.items():
        for diagnostic in (diagnostic for run in runs for diagnostic in run.diagnostics):
            first.setdefault(diagnostic.title, diagnostic)
            counts[diagnostic.title][arm] += 1
    diagnostics = []
    for title, diagnostic in first.items():
        where = ", ".join(f"{arm} ({count} of {len(arms[arm])})" for arm, count in counts[title].items())
        diagnostics.append(replace(diagnostic, finding=f"Seen in runs of {where}. For example: {diagnostic.finding}"))
    return diagnostics
