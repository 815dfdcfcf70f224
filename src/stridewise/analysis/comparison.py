"""Compare arms with a baseline, at equal steps and at equal sampled tokens."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from stridewise.analysis.claims import Finding, findings
from stridewise.analysis.differences import Difference, difference
from stridewise.analysis.evaluation import Answered, judged_by_grader, pattern_use
from stridewise.analysis.overlap import overlap_note
from stridewise.core.arrays import Floats
from stridewise.runs.manifest import Manifest
from stridewise.runs.study_manifest import RecordedClaim
from stridewise.utils.errors import InputError
from stridewise.utils.secrets import redacted

NEAR = 0.25
"""A run is interpolated between two evaluations only if one of them lies within this share of the token budget."""


@dataclass(frozen=True)
class Point:
    """One evaluation of a run, and what the run had spent by then."""

    step: int
    sampled_tokens: int
    seconds: float
    answered: Callable[[], Sequence[Answered]]


@dataclass(frozen=True)
class Trace:
    """One seed of an arm. An evaluation with no run behind it is a trace of one point, at step 0."""

    name: str
    sampling: Mapping[str, Any]
    """The sampling settings, which must agree for scores to be comparable."""
    points: Sequence[Point]
    in_training: frozenset[str] = frozenset()
    """The keys of the evaluated problems that the run has in its training data too."""
    manifest: Manifest | None = None
    """The manifest of the run or the evaluation."""


@dataclass(frozen=True)
class Standing:
    """An arm's means over seeds and, unless it is the baseline, its differences from the baseline."""

    arm: str
    seeds: int
    accuracy: float | None
    """The accuracy, its spread and its difference are set if the comparison's `measure` is the accuracy."""
    accuracy_sd: float | None
    """The standard deviation is over seeds."""
    tokens: float
    pass_at_k: float | None
    sampled_tokens: float
    seconds: float
    accuracy_difference: Difference | None
    tokens_difference: Difference | None
    pass_at_k_difference: Difference | None
    pattern_use: Mapping[str, float] = field(default_factory=dict)
    """For each pattern that was counted, the share of held-out responses that contain it."""
    reward: float | None = None
    """The mean reward, its spread and its difference are set if the comparison's `measure` is the reward."""
    reward_sd: float | None = None
    reward_difference: Difference | None = None


@dataclass(frozen=True)
class Comparison:
    baseline: str
    problems: int
    k: int
    """The number of responses to each problem, and the k of pass@k."""
    step: int
    equal_steps: Sequence[Standing]
    """The baseline comes first. This is empty if the runs ended at equal tokens and share no evaluated step."""
    sampled_tokens: int | None
    equal_tokens: Sequence[Standing]
    """The standings at equal sampled tokens, or empty if the runs cannot be interpolated to those."""
    notes: Sequence[str]
    measure: Literal["accuracy", "reward"] = "accuracy"
    """The mean reward is compared unless every evaluation has an accuracy."""
    claims: Sequence[Finding] = ()
    """The verdicts on the claims that a study named."""
    in_training: int = 0
    """The number of evaluated problems that are in the training data of any run."""
    held_out: bool = True
    """Whether those are left out for all arms. They are, unless fewer than two problems would be left."""


Mixture = Sequence[tuple[float, Point]]
"""A weighted mean of evaluations."""


def held_out_sampling(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings with which a run or an evaluation samples and judges its held-out problems."""
    temperature = settings.get("eval_temperature")
    by_grader = judged_by_grader(settings)
    return {
        "temperature": settings["temperature"] if temperature is None else temperature,
        "max_new_tokens": settings.get("eval_max_new_tokens") or settings["max_new_tokens"],
        "samples": settings.get("eval_samples") or settings["samples"],
        "grader": settings["grader"],
        "strict": settings["strict"],
        "reward": None if by_grader else [Path(redacted(spec)).name for spec in settings["reward"]],
        "reward_threshold": settings["reward_threshold"],
        "reward_acc_key": None if by_grader else settings["reward_acc_key"] or "acc",
    }


def compare_arms(
    arms: Mapping[str, Sequence[Trace]], claims: Mapping[str, RecordedClaim] | None = None, dropped_arms: int = 0
) -> Comparison:
    """Compare on the problems that no run trains on. Intervals are widened for the `dropped_arms` too."""
    traces = [trace for seeds in arms.values() for trace in seeds]
    problems = _check_comparable(traces)
    trained_keys = frozenset[str]().union(*(trace.in_training for trace in traces))
    in_training = sum(problem.key in trained_keys for problem in problems)
    if not in_training:
        return _compare(arms, claims, dropped_arms)
    held_out = len(problems) - in_training >= 2
    if held_out:
        arms = {name: [_without(trace, trained_keys) for trace in seeds] for name, seeds in arms.items()}
    comparison = _compare(arms, claims, dropped_arms)
    notes = [overlap_note(in_training, held_out), *comparison.notes]
    return replace(comparison, notes=notes, in_training=in_training, held_out=held_out)


def _without(trace: Trace, keys: frozenset[str]) -> Trace:
    def others(point: Point) -> list[Answered]:
        return [problem for problem in point.answered() if problem.key not in keys]

    return replace(trace, points=[replace(point, answered=cache(partial(others, point))) for point in trace.points])


def _compare(
    arms: Mapping[str, Sequence[Trace]], claims: Mapping[str, RecordedClaim] | None, dropped_arms: int
) -> Comparison:
    traces = [trace for seeds in arms.values() for trace in seeds]
    problems = traces[0].points[-1].answered()
    notes = []
    views: dict[str, Mapping[str, Mixture]] = {}
    trained = [trace for trace in traces if len(trace.points) > 1 or trace.points[0].step]
    step = max(set.intersection(*({point.step for point in t.points} for t in trained)), default=0) if trained else 0
    budget = _token_budget(traces)
    if step or not trained:
        if any(trace.points[-1].step > step for trace in trained):
            notes.append(f"Some runs went past step {step}, the last at which all were evaluated.")
        views["steps"] = {t.name: [(1.0, next((p for p in t.points if p.step == step), t.points[0]))] for t in traces}
    elif not budget:
        raise InputError("These runs share no evaluated step after 0. Train them equally far, or set eval_every.")
    if budget:
        views["tokens"] = {trace.name: _at_tokens(trace, budget) for trace in traces}
    elif all(trace.points[-1].sampled_tokens for trace in traces):
        notes.append(
            "No comparison at equal tokens: the runs were not evaluated near the same count. "
            "Set max_sampled_tokens or eval_every."
        )
    comparisons = (len(arms) - 1 + dropped_arms) * len(views)
    scored = any(_is_scored(point) for view in views.values() for mixture in view.values() for _, point in mixture)
    tables = {at: _tables(arms, view, scored) for at, view in views.items()}
    standings = {at: _standings(arms, view, tables[at], comparisons, scored) for at, view in views.items()}
    found = findings(claims or {}, tables, notes)
    points = {id(point): point for view in views.values() for mixture in view.values() for _, point in mixture}
    replies = [reply for point in points.values() for problem in point.answered() for reply in problem.responses]
    if unjudged := sum(reply.reward is None for reply in replies):
        notes.append(
            f"{unjudged:,} of the {len(replies):,} responses got no reward, and are left out. If the reward fails on "
            "wrong responses, the scores are too high."
        )
    if scored:
        notes.append(
            "The mean reward is compared. For an accuracy, return acc, add the grader or set reward_threshold."
        )

    if single := [name for name, seeds in arms.items() if len(seeds) == 1]:
        notes.append(
            f"With one seed ({', '.join(single)}), a verdict speaks of these two models and not of the methods: "
            "another seed may reverse it. Run a study of three seeds or more."
        )
    if comparisons > 1:
        whose = "The arms' intervals" if found else "Intervals"
        notes.append(f"{whose} are 95% for all {comparisons} comparisons of a measure at once (Bonferroni).")
    k, by_steps, by_tokens = len(problems[0].responses), standings.get("steps", []), standings.get("tokens", [])
    measure: Literal["accuracy", "reward"] = "reward" if scored else "accuracy"
    return Comparison(next(iter(arms)), len(problems), k, step, by_steps, budget, by_tokens, notes, measure, found)


def _check_comparable(traces: Sequence[Trace]) -> Sequence[Answered]:
    first = traces[0]
    problems, wanted = first.points[-1].answered(), first.sampling
    for trace in traces[1:]:
        if unlike := [f"{k} is {wanted[k]!r} against {v!r}" for k, v in trace.sampling.items() if v != wanted[k]]:
            raise InputError(
                f"{first.name} and {trace.name} were evaluated differently: {'; '.join(unlike)}. "
                "Evaluate both alike with `eval --out`."
            )
        others = trace.points[-1].answered()
        if sorted(p.key for p in others) != sorted(p.key for p in problems):
            shared = len({p.key for p in others} & {p.key for p in problems})
            raise InputError(
                f"{first.name} and {trace.name} were evaluated on different problems: {len(problems):,} and "
                f"{len(others):,}, of which {shared:,} are in both. Evaluate both on the same data with `eval --out`."
            )
    return problems


def _token_budget(traces: Sequence[Trace]) -> int | None:
    """Return the largest token count at which some run was evaluated and every run can be interpolated."""
    reach = min(trace.points[-1].sampled_tokens for trace in traces)
    counts = {point.sampled_tokens for trace in traces for point in trace.points if 0 < point.sampled_tokens <= reach}
    return next((count for count in sorted(counts, reverse=True) if all(_at_tokens(t, count) for t in traces)), None)


def _at_tokens(trace: Trace, budget: int) -> Mixture:
    """Interpolate linearly between the evaluations on either side. The result is empty if both are far away."""
    below = [point for point in trace.points if point.sampled_tokens <= budget][-1:]
    above = next(point for point in trace.points if point.sampled_tokens >= budget)
    if above.sampled_tokens == budget:
        return [(1.0, above)]
    if not below or min(budget - below[0].sampled_tokens, above.sampled_tokens - budget) > NEAR * budget:
        return []
    share = (budget - below[0].sampled_tokens) / (above.sampled_tokens - below[0].sampled_tokens)
    return [(1 - share, below[0]), (share, above)]


def _is_scored(point: Point) -> bool:
    """Say whether some response has a reward, but is neither right nor wrong."""
    return any(r.correct is None and r.reward is not None for problem in point.answered() for r in problem.responses)


def _scores(point: Point, scored: bool) -> Floats:
    """Return [problems, 3] scores: accuracy or reward, tokens and pass@k, with NaN for what could not be judged."""
    answered = sorted(point.answered(), key=lambda problem: problem.key)
    rows = []
    for problem in answered:
        values = [r.reward if scored else r.correct for r in problem.responses if r.reward is not None]
        passed = None if scored else problem.pass_at(len(problem.responses))
        rows.append([np.mean(np.array(values, float)) if values else None, problem.tokens, passed])
    return np.array(rows, dtype=float)


def _pattern_use(seeds: Sequence[Mixture]) -> dict[str, float]:
    use: dict[str, float] = {}
    for weight, point in (part for points in seeds for part in points):
        for name, share in pattern_use([reply for problem in point.answered() for reply in problem.responses]).items():
            use[name] = use.get(name, 0.0) + weight * share / len(seeds)
    return use


def _tables(arms: Mapping[str, Sequence[Trace]], view: Mapping[str, Mixture], scored: bool) -> dict[str, Floats]:
    """Return each arm's scores as [seeds, problems, 3]."""
    return {
        name: np.array([sum(weight * _scores(point, scored) for weight, point in view[trace.name]) for trace in seeds])
        for name, seeds in arms.items()
    }


def _standings(
    arms: Mapping[str, Sequence[Trace]],
    view: Mapping[str, Mixture],
    tables: Mapping[str, Floats],
    comparisons: int,
    scored: bool,
) -> list[Standing]:
    judged = ~np.isnan(np.concatenate(list(tables.values()))).any(axis=0)  # [problems, 3]: every run judged it.
    if judged[:, 0].sum() < 2:
        raise InputError("A comparison needs at least two problems that were judged in every run. Evaluate on more.")
    baseline = next(iter(arms))
    measures = [0, 1, 2] if judged[:, 2].sum() > 1 else [0, 1]
    standings = []
    for name, seeds in arms.items():
        scores = [tables[name][:, judged[:, m], m] for m in measures]
        base = [tables[baseline][:, judged[:, m], m] for m in measures]
        differences = [difference(base[m], scores[m], comparisons, m != 1) for m in measures if name != baseline]
        score = float(scores[0].mean())
        spread = float(scores[0].mean(axis=1).std(ddof=1)) if len(seeds) > 1 else None
        gain = differences[0] if differences else None
        costs = [sum(w * np.array([p.sampled_tokens, p.seconds]) for w, p in view[trace.name]) for trace in seeds]
        spent = np.mean(costs, axis=0)
        standings.append(
            Standing(
                arm=name,
                seeds=len(seeds),
                accuracy=None if scored else score,
                accuracy_sd=None if scored else spread,
                accuracy_difference=None if scored else gain,
                reward=score if scored else None,
                reward_sd=spread if scored else None,
                reward_difference=gain if scored else None,
                tokens=float(scores[1].mean()),
                pass_at_k=float(scores[2].mean()) if len(scores) > 2 else None,
                sampled_tokens=float(spent[0]),
                seconds=float(spent[1]),
                tokens_difference=differences[1] if differences else None,
                pass_at_k_difference=differences[2] if len(differences) > 2 else None,
                pattern_use=_pattern_use([view[trace.name] for trace in seeds]),
            )
        )
    return standings
