"""Compare arms with a baseline, at equal steps, at equal sampled tokens and at equal compute."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

from stridewise.analysis.answers import Answered
from stridewise.analysis.claims import Finding, findings
from stridewise.analysis.overlap import overlap_note
from stridewise.analysis.scoring_settings import judged_by_grader
from stridewise.analysis.standings import Scores, Standing
from stridewise.analysis.tables import COLUMNS, Ranking, claim_record, claims_table, standing_records, standing_rows
from stridewise.analysis.views import Mixture, Point, Trace, View, last_shared_step, views_of
from stridewise.runs.study_manifest import At, RecordedClaim
from stridewise.utils.errors import InputError
from stridewise.utils.secrets import redacted
from stridewise.utils.table_formats import Table, as_csv, as_latex, as_markdown

Arms = Mapping[str, Sequence[Trace]]

_LEGEND = "Differences are paired by problem, with 95% intervals; ± is the spread over seeds."
_CLAIMS_LEGEND = "Each claim is one comparison, with a plain 95% interval."


@dataclass(frozen=True)
class SubjectStandings:
    """The arms on one named held-out set."""

    problems: int
    standings: Sequence[Standing]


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
    flops: int | None = None
    equal_compute: Sequence[Standing] = ()
    """The standings at equal `flops`, or empty if the runs cannot be interpolated to those."""
    default_view: At = "steps"
    """The view to read first. It is `compute` wherever an arm spends what sampled tokens do not count."""
    subjects: Mapping[str, SubjectStandings] = field(default_factory=dict)
    """Each named held-out set, in the default view."""
    patterns_named: bool = False
    """Whether any run was given `patterns`. Only then do tables show their use."""
    comparisons: int = 1
    """The number of comparisons for which the arms' intervals hold at once."""

    def to_csv(self) -> str:
        """Return a row for each claim, and for each view, set, arm and measure. Numbers are not rounded."""
        records = [claim_record(found, self.measure) for found in self.claims]
        for ranking in self._rankings():
            records += standing_records(ranking, self.measure, self.k, self.comparisons)
        return as_csv(COLUMNS, records)

    def to_latex(self) -> str:
        """Return the tables for a document that uses the packages booktabs and graphicx."""
        return as_latex(self.tables(), self.notes)

    def to_markdown(self) -> str:
        return as_markdown(self.tables(), self.footnotes())

    def tables(self) -> list[Table]:
        """Return the claims, the default view, each named set in that view, and then the other views."""
        tables = [claims_table(self.claims, self.measure, _CLAIMS_LEGEND)] if self.claims else []
        caption = " ".join([_LEGEND, *bonferroni_notes(self.comparisons, has_claims=False)])
        claimed = self.claimed_arms()
        for ranking in self._rankings():
            rows = standing_rows(ranking.standings, self.k, self.patterns_named, claimed)
            tables.append(Table(self._title(ranking), rows, caption))
        return tables

    def footnotes(self) -> list[str]:
        return [_LEGEND, *self.notes]

    def claimed_arms(self) -> list[str]:
        """Return the arms whose score a claim compares with the baseline's. That claim says how many seeds it needs."""
        pairs = [(found.arm, found.against) for found in self.claims if found.measure == "accuracy"]
        return [arm for pair in pairs if self.baseline in pair for arm in pair if arm != self.baseline]

    def _rankings(self) -> list[Ranking]:
        views = {
            "steps": Ranking("steps", self.step, None, self.problems, self.equal_steps),
            "tokens": Ranking("tokens", self.sampled_tokens or 0, None, self.problems, self.equal_tokens),
            "compute": Ranking("compute", self.flops or 0, None, self.problems, self.equal_compute),
        }
        first = views.pop(self.default_view)
        on_sets = [
            replace(first, subject=name, problems=subject.problems, standings=subject.standings)
            for name, subject in self.subjects.items()
        ]
        return [first, *on_sets, *(view for view in views.values() if view.standings)]

    def _title(self, ranking: Ranking) -> str:
        opening = f"{ranking.where}, against" if ranking.amount else "Compared against"
        count = f"{ranking.problems:,} problems"
        problems = f"the {count} of {ranking.subject}" if ranking.subject else count
        return f"{opening} {self.baseline}, on {problems}" + ("" if self.held_out else " that are not held out")


def bonferroni_notes(comparisons: int, has_claims: bool) -> list[str]:
    whose = "The arms' intervals" if has_claims else "Intervals"
    note = f"{whose} are 95% for all {comparisons} comparisons of a measure at once (Bonferroni)."
    return [note] if comparisons > 1 else []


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


def compare_arms(arms: Arms, claims: Mapping[str, RecordedClaim] | None = None, dropped_arms: int = 0) -> Comparison:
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


def _compare(arms: Arms, claims: Mapping[str, RecordedClaim] | None, dropped_arms: int) -> Comparison:
    traces = [trace for seeds in arms.values() for trace in seeds]
    problems = traces[0].points[-1].answered()
    notes: list[str] = []
    views = views_of(traces, notes)
    default_view = next(iter(views))
    points = list({id(point): point for view in views.values() for point in view.points}.values())
    scored = any(map(_is_scored, points))
    set_names = _set_names(traces)
    comparisons = (len(arms) - 1 + dropped_arms) * (len(views) + len(set_names))

    def scores(at: At, subject: str | None = None) -> Scores:
        return Scores(_seeds_in(views[at], arms), scored, subject)

    standings = {at: scores(at).standings(comparisons) for at in views}
    if not all(standings.values()):
        raise InputError("A comparison needs at least two problems that were judged in every run. Evaluate on more.")
    subjects = {}
    for name in set_names:
        if on_set := scores(default_view, name).standings(comparisons):
            subjects[name] = SubjectStandings(sum(problem.subject == name for problem in problems), on_set)
        else:
            notes.append(f"The set '{name}' has no verdict: fewer than two of its problems are held out and judged.")
    found = findings(claims or {}, lambda at, subject: scores(at, subject).tables() if at in views else {}, notes)

    notes += _reward_notes(points, scored)
    notes += _single_seed_notes(arms)
    notes += bonferroni_notes(comparisons, has_claims=bool(found))
    return Comparison(
        baseline=next(iter(arms)),
        problems=len(problems),
        k=len(problems[0].responses),
        step=last_shared_step(traces),
        equal_steps=standings.get("steps", []),
        sampled_tokens=views["tokens"].amount if "tokens" in views else None,
        equal_tokens=standings.get("tokens", []),
        flops=views["compute"].amount if "compute" in views else None,
        equal_compute=standings.get("compute", []),
        default_view=default_view,
        subjects=subjects,
        notes=notes,
        measure="reward" if scored else "accuracy",
        claims=found,
        comparisons=comparisons,
        patterns_named=any(trace.manifest.settings.get("patterns") for trace in traces if trace.manifest),
    )


def _seeds_in(view: View, arms: Arms) -> dict[str, list[Mixture]]:
    return {arm: [view.mixtures[trace.name] for trace in seeds] for arm, seeds in arms.items()}


def _set_names(traces: Sequence[Trace]) -> list[str]:
    """Return the names of the held-out sets, if there are several and all runs have named them alike."""
    stated = [trace.manifest.settings.get("eval_data") if trace.manifest else None for trace in traces]
    names = [list(sets) if isinstance(sets, Mapping) else [] for sets in stated]
    subjects = {_subject_by_key(trace) for trace in traces} if len(names[0]) > 1 else set()
    return names[0] if len(subjects) == 1 else []


def _subject_by_key(trace: Trace) -> frozenset[tuple[str, str | None]]:
    return frozenset((problem.key, problem.subject) for problem in trace.points[-1].answered())


def _reward_notes(points: Sequence[Point], scored: bool) -> list[str]:
    notes = []
    replies = [reply for point in points for problem in point.answered() for reply in problem.responses]
    if unjudged := sum(reply.reward is None for reply in replies):
        notes.append(
            f"{unjudged:,} of the {len(replies):,} responses got no reward, and are left out. If the reward fails on "
            "wrong responses, the scores are too high."
        )
    if scored:
        notes.append(
            "The mean reward is compared. For an accuracy, return acc, add the grader or set reward_threshold."
        )
    return notes


def _single_seed_notes(arms: Arms) -> list[str]:
    single = [name for name, seeds in arms.items() if len(seeds) == 1]
    note = (
        f"With one seed ({', '.join(single)}), a verdict speaks of these two models and not of the methods: "
        "another seed may reverse it. Run a study of three seeds or more."
    )
    return [note] if single else []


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


def _is_scored(point: Point) -> bool:
    """Say whether some response has a reward, but is neither right nor wrong."""
    return any(r.correct is None and r.reward is not None for problem in point.answered() for r in problem.responses)
