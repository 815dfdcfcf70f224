"""A view reads all runs at the same amount of one thing: steps, sampled tokens or compute."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

from stridewise.analysis.answers import Answered
from stridewise.runs.manifest import Manifest
from stridewise.runs.study_manifest import At
from stridewise.utils.errors import InputError

NEAR = 0.25
"""A run is interpolated between two evaluations only if one of them lies within this share of the amount."""


@dataclass(frozen=True)
class Point:
    """One evaluation of a run, and what the run had spent by then."""

    step: int
    sampled_tokens: int
    seconds: float
    answered: Callable[[], Sequence[Answered]]
    flops: int | None = 0
    """None if a release that did not count them made any of the steps."""


@dataclass(frozen=True)
class Trace:
    """One seed of an arm. An evaluation with no run behind it is a trace of one point, at step 0."""

    name: str
    sampling: Mapping[str, object]
    """The sampling settings, which must agree for scores to be comparable."""
    points: Sequence[Point]
    in_training: frozenset[str] = frozenset()
    """The keys of the evaluated problems that the run has in its training data too."""
    manifest: Manifest | None = None
    """The manifest of the run or the evaluation."""
    needs_compute: bool = False
    """Whether only equal compute is fair to the other runs, or the run's budget is in compute."""


Mixture = Sequence[tuple[float, Point]]
"""A weighted mean of evaluations."""


@dataclass(frozen=True)
class View:
    amount: int
    """The steps, the sampled tokens or the FLOPs."""
    mixtures: Mapping[str, Mixture]
    """Each trace's score at that amount, by the trace's name."""

    @property
    def points(self) -> list[Point]:
        return [point for mixture in self.mixtures.values() for _, point in mixture]


def last_shared_step(traces: Sequence[Trace]) -> int:
    """Return the last step at which every run was evaluated."""
    evaluated = [{point.step for point in trace.points} for trace in traces if _is_trained(trace)]
    return max(set.intersection(*evaluated), default=0) if evaluated else 0


def views_of(traces: Sequence[Trace], notes: list[str]) -> dict[At, View]:
    """Return the views that the evaluations allow, with the default first. `notes` gets the reason for any other."""
    by_compute = any(trace.needs_compute for trace in traces)
    found: dict[At, View | None] = {
        "steps": _at_equal_steps(traces, notes),
        "tokens": _at_equal(traces, attrgetter("sampled_tokens")),
        "compute": _at_equal_compute(traces, by_compute, notes),
    }
    views = {at: view for at, view in found.items() if view}
    if not views:
        raise InputError("These runs share no evaluated step after 0. Train them equally far, or set eval_every.")
    if by_compute and "compute" in views:
        return {"compute": views["compute"], **views}
    if "tokens" not in views and all(trace.points[-1].sampled_tokens for trace in traces):
        notes.append(
            "No comparison at equal tokens: the runs were not evaluated near the same count. "
            "Set max_sampled_tokens or eval_every."
        )
    return views


def _is_trained(trace: Trace) -> bool:
    return trace.points[-1].step > 0


def _at_equal_steps(traces: Sequence[Trace], notes: list[str]) -> View | None:
    step = last_shared_step(traces)
    if not step and any(map(_is_trained, traces)):
        return None
    if any(trace.points[-1].step > step for trace in traces):
        notes.append(f"Some runs went past step {step}, the last at which all were evaluated.")
    mixtures = {}
    for trace in traces:
        point = next((point for point in trace.points if point.step == step), trace.points[0])
        mixtures[trace.name] = [(1.0, point)]
    return View(step, mixtures)


def _at_equal_compute(traces: Sequence[Trace], is_needed: bool, notes: list[str]) -> View | None:
    if not all(map(_is_trained, traces)):
        return None
    if uncounted := next((trace for trace in traces if trace.points[-1].flops is None), None):
        notes.append(
            f"No comparison at equal compute: a release that did not count flops trained {uncounted.name}, "
            "or the model with which it began."
        )
        return None
    view = _at_equal(traces, attrgetter("flops"))
    if is_needed and not view:
        notes.append(
            "No comparison at equal compute: the runs were not evaluated near the same flops. Set max_flops or "
            "eval_every. Equal steps and equal tokens leave out what else an arm has spent."
        )
    return view


def _at_equal(traces: Sequence[Trace], spent: Callable[[Point], int]) -> View | None:
    """Find the largest amount at which some run was evaluated after a step, and every run can be interpolated."""
    reach = min(spent(trace.points[-1]) for trace in traces)
    amounts = {spent(point) for trace in traces for point in trace.points if point.step and 0 < spent(point) <= reach}
    for amount in sorted(amounts, reverse=True):
        mixtures = {trace.name: _interpolated(trace, spent, amount) for trace in traces}
        if all(mixtures.values()):
            return View(amount, mixtures)
    return None


def _interpolated(trace: Trace, spent: Callable[[Point], int], amount: int) -> Mixture:
    """Interpolate linearly between the evaluations on either side. The result is empty if both are far away."""
    above = next(point for point in trace.points if spent(point) >= amount)
    if spent(above) == amount:
        return [(1.0, above)]
    below = next((point for point in reversed(trace.points) if spent(point) <= amount), None)
    if not below or min(amount - spent(below), spent(above) - amount) > NEAR * amount:
        return []
    share = (amount - spent(below)) / (spent(above) - spent(below))
    return [(1 - share, below), (share, above)]
