"""What the page of one run holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from stridewise.analysis.comparison import Point, Standing, Trace, compare_arms
from stridewise.analysis.evaluation import Answered, Evaluation
from stridewise.analysis.report.curves import Curve, Line, known, metric_curves, steps_per_point
from stridewise.analysis.report.diagnostics import Diagnostic, diagnose
from stridewise.analysis.report.sample import ShownRollouts
from stridewise.methods.ngram.table import Pattern
from stridewise.utils.errors import InputError

MAX_POINTS = 1000


@dataclass(frozen=True)
class History:
    """What a run has recorded so far, but for its rollouts."""

    metrics: Sequence[Line]
    evaluations: Mapping[int, Evaluation]

    @property
    def step(self) -> int:
        return self.metrics[-1]["step"] if self.metrics else 0

    def spent(self, key: str, step: int) -> float:
        return sum(line[key] for line in self.metrics if line["step"] <= step and known(line.get(key)))


@dataclass(frozen=True)
class Training:
    step: int
    seconds: float
    sampled_tokens: float
    evaluations: Mapping[int, Evaluation]
    diagnostics: Sequence[Diagnostic]
    steps_per_point: int
    curves: Mapping[str, Mapping[str, Curve]]


@dataclass(frozen=True)
class RunPage:
    name: str
    job: str
    settings: Mapping[str, Any]
    versions: Mapping[str, str]
    training: Training
    change: Standing | None
    """The last evaluation against the first."""
    patterns: Sequence[Pattern]
    phases: Mapping[int, str]
    """Of the steps in the sample."""
    sample: ShownRollouts
    sample_note: str
    kind: Literal["run"] = "run"


def describe_training(history: History) -> Training:
    width = steps_per_point(history.step, MAX_POINTS)
    return Training(
        step=history.step,
        seconds=history.spent("seconds", history.step),
        sampled_tokens=history.spent("sampled_tokens", history.step),
        evaluations=history.evaluations,
        diagnostics=diagnose(history.metrics),
        steps_per_point=width,
        curves=metric_curves([history.metrics], width),
    )


def paired_change(before: Sequence[Answered], after: Sequence[Answered]) -> Standing | None:
    """As `compare` would judge the two models. None if too few problems were judged both times."""

    def alone(name: str, answered: Sequence[Answered]) -> list[Trace]:
        return [Trace(name, {}, [Point(0, 0, 0.0, lambda: answered)])]

    try:
        return compare_arms({"before": alone("before", before), "after": alone("after", after)}).equal_steps[1]
    except InputError:
        return None
