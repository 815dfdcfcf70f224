"""What the page of a study holds."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

from stridewise.analysis.comparison import Comparison
from stridewise.analysis.estimates import Interval, mean_interval
from stridewise.analysis.evaluation import Evaluation
from stridewise.analysis.report.curves import Curve, across, metric_curves, steps_per_point
from stridewise.analysis.report.diagnostics import Diagnostic, diagnose
from stridewise.analysis.report.run import History

MAX_POINTS = 25
"""Of an arm's training curve. The noise of single steps would hide the arms behind each other."""


@dataclass(frozen=True)
class ShownEstimate:
    """A mean over seeds with its interval over them; with one seed, the interval is over problems."""

    value: float
    interval: Interval | None


@dataclass(frozen=True)
class Level:
    """An arm's evaluations at one step."""

    step: int
    seeds: int
    score: ShownEstimate | None
    tokens: ShownEstimate | None
    pass_at_k: Curve


@dataclass(frozen=True)
class Arm:
    name: str
    before: Level | None
    after: Level | None
    score_by_step: Curve
    score_by_sampled_tokens: Curve
    curves: Mapping[str, Mapping[str, Curve]]


@dataclass(frozen=True)
class StudyPage:
    name: str
    seeds: int
    scored: bool
    """The reward says neither right nor wrong, so a score is the mean reward and not the accuracy."""
    comparison: Comparison | None
    notes: Sequence[str]
    arms: Sequence[Arm]
    diagnostics: Sequence[Diagnostic]
    steps_per_point: int
    kind: Literal["study"] = "study"


def study_page(
    name: str, seeds: int, arms: Mapping[str, Sequence[History]], comparison: Comparison | None, notes: Sequence[str]
) -> StudyPage:
    runs = [run for histories in arms.values() for run in histories]
    width = steps_per_point(max((run.step for run in runs), default=0), MAX_POINTS)
    return StudyPage(
        name=name,
        seeds=seeds,
        scored=any(result.accuracy is None for run in runs for result in run.evaluations.values()),
        comparison=comparison,
        notes=notes,
        arms=[_arm(arm, histories, comparison, width) for arm, histories in arms.items()],
        diagnostics=_diagnostics(arms),
        steps_per_point=width,
    )


def _arm(name: str, runs: Sequence[History], comparison: Comparison | None, width: int) -> Arm:
    scores = across({step: _score(result) for step, result in run.evaluations.items()} for run in runs)
    spent = across({s: run.spent("sampled_tokens", s) for s in run.evaluations if s in scores.x} for run in runs)
    last = comparison.step if comparison else max((step for run in runs for step in run.evaluations), default=0)
    return Arm(
        name=name,
        before=_level(runs, 0),
        after=_level(runs, last) if last else None,
        score_by_step=scores,
        score_by_sampled_tokens=replace(scores, x=spent.y),
        curves=metric_curves([run.metrics for run in runs], width),
    )


def _score(result: Evaluation) -> float | None:
    return result.reward if result.accuracy is None else result.accuracy


def _level(runs: Sequence[History], step: int) -> Level | None:
    results = [run.evaluations[step] for run in runs if step in run.evaluations]
    if not results:
        return None

    first = results[0]
    score = _estimate([_score(result) for result in results], first.accuracy_interval)
    if score and score.interval and first.accuracy is not None:
        score = replace(score, interval=(max(0.0, score.interval[0]), min(1.0, score.interval[1])))
    return Level(
        step=step,
        seeds=len(results),
        score=score,
        tokens=_estimate([result.tokens for result in results], first.tokens_interval),
        pass_at_k=across(result.pass_at_k for result in results),
    )


def _estimate(seeds: Sequence[float | None], over_problems: Interval | None) -> ShownEstimate | None:
    values = [value for value in seeds if value is not None]
    return ShownEstimate(fmean(values), mean_interval(values) if len(seeds) > 1 else over_problems) if values else None


def _diagnostics(arms: Mapping[str, Sequence[History]]) -> list[Diagnostic]:
    """Each diagnostic once, with the runs that have it."""
    first: dict[str, Diagnostic] = {}
    counts: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for arm, runs in arms.items():
        for diagnostic in (diagnostic for run in runs for diagnostic in diagnose(run.metrics)):
            first.setdefault(diagnostic.title, diagnostic)
            counts[diagnostic.title][arm] += 1
    diagnostics = []
    for title, diagnostic in first.items():
        where = ", ".join(f"{arm} ({count} of {len(arms[arm])})" for arm, count in counts[title].items())
        diagnostics.append(replace(diagnostic, finding=f"Seen in runs of {where}. For example: {diagnostic.finding}"))
    return diagnostics
