"""Read a run into the content of its page."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from stridewise.analysis.diagnosis.watch import diagnose_run
from stridewise.analysis.evaluation import Evaluation
from stridewise.analysis.overlap import keys_in_training, overlap_note
from stridewise.analysis.report.curves import GENERATOR, Curve, known, metric_curves, phase_of, steps_per_point
from stridewise.analysis.report.decoder import Decoder
from stridewise.analysis.report.feedback import FeedbackSummary, Reviews
from stridewise.analysis.report.held_out import (
    HeldOutSet,
    Scores,
    by_reward,
    evaluated_steps,
    graders_accuracy,
    named_sets,
)
from stridewise.analysis.report.held_out_responses import HeldOutResponses, held_out_responses
from stridewise.analysis.report.page import encoded_size
from stridewise.analysis.report.sample import ShownRollouts, draw_sample, explain, stored_steps
from stridewise.analysis.report.totals import step_totals
from stridewise.analysis.scoring_settings import may_have_accuracy
from stridewise.analysis.standings import Standing
from stridewise.core.diagnostics import Diagnostic, Line
from stridewise.methods.ngram.table import Pattern
from stridewise.runs.folder import RunFolder, StudyFolder
from stridewise.runs.record_migrations import migrate_metrics
from stridewise.utils import files

MAX_POINTS = 1000


@dataclass(frozen=True)
class RunProgress:
    """The metrics and evaluations that a run has recorded so far."""

    metrics: Sequence[Line]
    evaluations: Mapping[int, Evaluation]
    diagnostics: Sequence[Diagnostic]

    @property
    def step(self) -> int:
        return self.metrics[-1]["step"] if self.metrics else 0

    def spent(self, key: str, step: int) -> float:
        return sum(line[key] for line in self.metrics if line["step"] <= step and known(line.get(key)))

    @property
    def scored(self) -> bool:
        return any(result.accuracy is None for result in self.evaluations.values())

    def without_accuracy(self) -> "RunProgress":
        return replace(self, evaluations=by_reward(self.evaluations))


@dataclass(frozen=True)
class BestStep:
    step: int
    score: float
    saved: bool


@dataclass(frozen=True)
class RunPage:
    name: str
    job: str
    settings: Mapping[str, Any]
    versions: Mapping[str, str]
    step: int
    seconds: float
    sampled_tokens: float
    evaluations: Mapping[int, Evaluation]
    diagnostics: Sequence[Diagnostic]
    steps_per_point: int
    curves: Mapping[str, Mapping[str, Curve]]
    totals: Mapping[str, Mapping[str, Curve]]
    """The curves of the counts that the rates are out of."""
    has_accuracy: bool
    """Whether the responses of training, or those of one of its data sets, are right or wrong."""
    change: Standing | None
    """The last evaluation against the first."""
    by_grader: HeldOutSet | None
    """The held-out scores by the grader, if that is no part of the reward."""
    held_out_sets: Sequence[HeldOutSet]
    held_out_responses: HeldOutResponses | None
    best: BestStep | None
    feedback: FeedbackSummary | None
    patterns: Sequence[Pattern]
    phases: Mapping[int, str]
    """The phase of each step in the sample, and of the step after it."""
    sample: ShownRollouts
    sample_note: str
    held_out: bool
    """False if the scores include problems that are also in training."""
    overlap_note: str | None
    kind: Literal["run"] = "run"


def run_page(
    run: RunFolder, settings: Mapping[str, Any], steps: Iterable[int], problems: Sequence[str], best: BestStep | None
) -> RunPage:
    manifest = run.manifest()
    stored = run.steps("rollouts")
    asked = stored_steps(run, steps)
    in_training = keys_in_training(run)
    progress = read_progress(run, in_training, best.step if best else 0)
    decoder = Decoder(run)
    progress = progress.without_accuracy() if progress.scored else progress
    phases = {line["step"]: phase_of(line) for line in progress.metrics}
    by_grader = graders_accuracy(run, in_training, progress.evaluations)
    judge = Scores(run, in_training, by_grader=by_grader is not None)
    answers = held_out_responses(judge, list(progress.evaluations), in_training, len(run.steps("evals")))
    wanted = {step: phases.get(step, GENERATOR) for step in asked or stored}
    sample = draw_sample(run, decoder, wanted, problems, taken=encoded_size(answers))
    width = steps_per_point(progress.step, MAX_POINTS)
    curves = metric_curves([progress.metrics], width)
    reviews = Reviews(run, progress.metrics)
    forked = manifest.forked_from.step if manifest.forked_from else 0
    # A fork's first steps are its parent's, whose settings may differ.
    totals = [step_totals(line, settings) | reviews.totals(line["step"]) for line in progress.metrics[forked:]]
    latest = progress.evaluations.get(max(progress.evaluations, default=0))
    return RunPage(
        name=page_name(run.path),
        job=manifest.job,
        settings=settings,
        versions=manifest.versions,
        step=progress.step,
        seconds=progress.spent("seconds", progress.step),
        sampled_tokens=progress.spent("sampled_tokens", progress.step),
        evaluations=progress.evaluations,
        diagnostics=progress.diagnostics,
        steps_per_point=width,
        curves=curves,
        totals=metric_curves([totals], width),
        has_accuracy=any(re.fullmatch(r"(subject/.*/)?accuracy", key, re.DOTALL) for key in curves),
        change=Scores(run, in_training).change(progress.evaluations),
        by_grader=by_grader,
        held_out_sets=named_sets(run, in_training, list(progress.evaluations)),
        held_out_responses=answers,
        best=best,
        feedback=reviews.summary(),
        patterns=decoder.patterns,
        phases={step: phases[step] for g in sample.groups for step in (g.step, g.step + 1) if step in phases},
        sample=sample,
        sample_note=explain(sample, len(stored), asked, problems),
        held_out=not latest or latest.held_out,
        overlap_note=overlap_note(latest.in_training, latest.held_out) if latest and latest.in_training else None,
    )


def read_progress(run: RunFolder, in_training: Collection[str], needed: int = 0) -> RunProgress:
    """The result always includes the first evaluation, the last, and that of the `needed` step."""
    settings = run.manifest().settings
    evaluations = Scores(run, in_training).by_step(evaluated_steps(run, needed))
    metrics = [
        migrate_metrics(line, may_have_accuracy(settings)) if phase_of(line) == GENERATOR else line
        for line in files.read_lines(run.metrics)
    ]
    return RunProgress(metrics, evaluations, diagnose_run(run))


def page_name(path: Path) -> str:
    """A study's run is named with its arm."""
    path = path.resolve()
    return f"{path.parent.name}/{path.name}" if (path.parent.parent / StudyFolder.MANIFEST).is_file() else path.name
