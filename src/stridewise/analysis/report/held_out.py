"""A run's held-out scores and their verdict, over all its problems and for each named set."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from stridewise.analysis.answers import Answered, Reply
from stridewise.analysis.comparison import compare_arms, held_out_sampling
from stridewise.analysis.evaluation import Evaluation
from stridewise.analysis.overlap import summarise_held_out
from stridewise.analysis.standings import Standing
from stridewise.analysis.views import Point, Trace
from stridewise.core.verdicts import TRACKED_ACCURACY, Reason
from stridewise.runs.folder import RunFolder
from stridewise.trainer.play import Sampling
from stridewise.utils import files
from stridewise.utils.errors import InputError

MAX_EVALUATIONS = 25
"""If a run has more, only evenly spaced ones are read."""


@dataclass(frozen=True)
class HeldOutSet:
    name: str
    evaluations: Mapping[int, Evaluation]
    change: Standing | None
    """The last evaluation against the first. Its intervals hold for all of the run's sets at once."""


class Scores:
    """A reader of a run's evaluations, which leaves out the problems whose keys are `in_training`.

    With `by_grader`, the grader's verdict stands in for the reward's, wherever it was recorded beside that.
    """

    def __init__(self, run: RunFolder, in_training: Collection[str], by_grader: bool = False) -> None:
        self._by_grader = by_grader
        self._run = run
        self._in_training = frozenset(in_training)
        self._settings = run.manifest().settings

    def answered(self, step: int, subject: str | None = None) -> list[Answered]:
        lines = files.read_lines(self._run.evaluation(step))
        answered = [Answered.restored(line, self._settings) for line in lines if subject in (None, line.get("subject"))]
        if not self._by_grader:
            return answered
        return [replace(problem, responses=tuple(map(_as_graded, problem.responses))) for problem in answered]

    def summary(self, answered: Sequence[Answered]) -> Evaluation:
        held_out = held_out_sampling(self._settings)
        sampling = Sampling(held_out["samples"], held_out["max_new_tokens"], held_out["temperature"])
        return summarise_held_out("", answered, self._in_training, sampling, self._settings["seed"])

    def by_step(self, steps: Sequence[int]) -> dict[int, Evaluation]:
        return {step: self.summary(answered) for step in steps if (answered := self.answered(step))}

    def change(
        self, evaluations: Mapping[int, Evaluation], subject: str | None = None, comparisons: int = 1
    ) -> Standing | None:
        """Judge the last evaluation against the start, as `compare` would, if enough problems were judged in both."""
        last = max(evaluations, default=0)
        if not (last and 0 in evaluations and evaluations[last].problems > 1):
            return None
        arms = {}
        for name, step in {"before": 0, "after": last}.items():
            point = Point(0, 0, 0.0, cache(partial(self.answered, step, subject)))
            arms[name] = [Trace(name, {}, [point], self._in_training)]
        try:
            return compare_arms(arms, dropped_arms=comparisons - 1).equal_steps[1]
        except InputError:
            return None


def _as_graded(reply: Reply) -> Reply:
    if TRACKED_ACCURACY not in reply.metrics:
        return reply
    correct = bool(reply.metrics[TRACKED_ACCURACY])
    return replace(reply, correct=correct, reason=Reason.RIGHT if correct else Reason.WRONG)


def graders_accuracy(
    run: RunFolder, in_training: Collection[str], evaluations: Mapping[int, Evaluation]
) -> HeldOutSet | None:
    """Score a run by the grader, if that is no part of its reward but has judged every evaluation."""
    if not (evaluations and all(TRACKED_ACCURACY in result.metrics for result in evaluations.values())):
        return None
    scores = Scores(run, in_training, by_grader=True)
    results = scores.by_step(list(evaluations))
    if any(result.accuracy is None for result in results.values()):
        return None
    return HeldOutSet("grader", results, scores.change(results))


def evaluated_steps(run: RunFolder, needed: int) -> list[int]:
    """Choose the evaluations to read. The first, the last and that of the `needed` step are among them."""
    steps = run.steps("evals")
    stride = math.ceil(len(steps) / MAX_EVALUATIONS) or 1
    chosen = {*steps[::stride], *steps[-1:], needed}
    return [step for step in steps if step in chosen]


def by_reward(evaluations: Mapping[int, Evaluation]) -> dict[int, Evaluation]:
    """Drop every accuracy. A curve shows the mean reward throughout if one of its evaluations has no accuracy."""
    return {step: replace(result, accuracy=None, pass_at_k={}) for step, result in evaluations.items()}


def named_sets(run: RunFolder, in_training: Collection[str], steps: Sequence[int]) -> list[HeldOutSet]:
    """Score each set of `eval_data` by itself, so that one with an accuracy keeps it beside one that has none."""
    names = run.manifest().settings["eval_data"]
    if not isinstance(names, Mapping):
        return []
    scores = Scores(run, in_training)
    evaluations: dict[str, dict[int, Evaluation]] = defaultdict(dict)
    for step in steps:
        answered = scores.answered(step)
        for name in names:
            if members := [problem for problem in answered if problem.subject == name]:
                evaluations[name][step] = scores.summary(members)
    sets = []
    for name, results in evaluations.items():
        scored = any(result.accuracy is None for result in results.values())
        change = scores.change(results, name, comparisons=len(evaluations))
        sets.append(HeldOutSet(name, by_reward(results) if scored else results, change))
    return sets
