"""Choose the held-out responses that fit on a page, and say how each problem changed since the first evaluation."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any, Literal

from stridewise.analysis.answers import Answered, Reply
from stridewise.analysis.report.held_out import Scores
from stridewise.analysis.report.page import encoded_size
from stridewise.analysis.report.sample import halving
from stridewise.trainer.metrics import mean

MAX_BYTES = 4_000_000
"""Held-out responses take at most this much of a page's room."""

Change = Literal["better", "worse", "same", "not compared"]

_SHOWN = ("text", "tokens", "cut_off", "extracted", "reason", "correct", "reward")


@dataclass(frozen=True)
class ShownProblem:
    number: int
    """Its place in an evaluation's file, counted from 1."""
    problem: str
    question: str
    answer: str
    subject: str | None
    in_training: bool


@dataclass(frozen=True)
class ShownAnswers:
    change: Change
    responses: Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class ShownEvaluation:
    step: int
    changes: Mapping[Change, int]
    """The counts are over all problems, whether or not they are on the page."""
    answers: Sequence[ShownAnswers]
    """One for each problem on the page."""


@dataclass(frozen=True)
class HeldOutResponses:
    problems: Sequence[ShownProblem]
    evaluations: Sequence[ShownEvaluation]
    all_problems: int
    all_evaluations: int


def held_out_responses(
    scores: Scores, steps: Sequence[int], in_training: Collection[str], stored: int
) -> HeldOutResponses | None:
    """Take the first and last of `steps` for as many problems as fit, and then other steps for the same problems."""
    if not steps:
        return None
    first = scores.answered(steps[0])
    keys = [problem.key for problem in first]
    left_out = set(in_training) if set(keys) - set(in_training) else set()

    def answers_at(step: int) -> list[ShownAnswers] | None:
        answered = first if step == steps[0] else scores.answered(step)
        if [problem.key for problem in answered] != keys:
            return None
        return [_answers(before, after, left_out) for before, after in zip(first, answered, strict=True)]

    problems = [
        ShownProblem(number, one.problem, one.question, one.answer, one.subject, one.key in in_training)
        for number, one in enumerate(first, 1)
    ]
    ends = {step: answers for step in (steps[0], steps[-1]) if (answers := answers_at(step))}
    room = MAX_BYTES
    places = []
    for place in _changed_first(ends[max(ends)]):
        size = encoded_size([problems[place], *(answers[place] for answers in ends.values())])
        if size > room:
            break
        room -= size
        places.append(place)
    places.sort()

    def shown(step: int, answers: Sequence[ShownAnswers]) -> ShownEvaluation:
        return ShownEvaluation(step, Counter(one.change for one in answers), [answers[place] for place in places])

    evaluations = [shown(step, answers) for step, answers in ends.items()]
    for step in halving(steps):
        if step in ends or not (answers := answers_at(step)):
            continue
        evaluation = shown(step, answers)
        room -= encoded_size(evaluation)
        if room < 0:
            break
        evaluations.append(evaluation)
    evaluations.sort(key=lambda evaluation: evaluation.step)
    return HeldOutResponses([problems[place] for place in places], evaluations, len(problems), stored)


def _answers(before: Answered, after: Answered, left_out: Collection[str]) -> ShownAnswers:
    responses = [_response(reply) for reply in after.responses]
    return ShownAnswers("not compared" if after.key in left_out else _change(before, after), responses)


def _response(reply: Reply) -> dict[str, Any]:
    scores = {key.removeprefix("reward/"): value for key, value in reply.metrics.items() if key.startswith("reward/")}
    return {name: getattr(reply, name) for name in _SHOWN} | {"scores": scores}


def _change(before: Answered, after: Answered) -> Change:
    """Compare the shares of right responses, or the mean rewards if a response is neither right nor wrong."""
    replies = (*before.responses, *after.responses)
    scored = any(reply.correct is None and reply.reward is not None for reply in replies)
    then, now = (problem.reward if scored else mean(problem.verdicts) for problem in (before, after))
    if then is None or now is None:
        return "not compared"
    if abs(now - then) < 1e-9:
        return "same"
    return "better" if now > then else "worse"


def _changed_first(answers: Sequence[ShownAnswers]) -> list[int]:
    """Order the places of the problems: those that got worse and better in turn, and then the others."""
    worse = [place for place, one in enumerate(answers) if one.change == "worse"]
    better = [place for place, one in enumerate(answers) if one.change == "better"]
    changed = (place for place in chain(*zip_longest(worse, better)) if place is not None)
    return list(dict.fromkeys([*changed, *range(len(answers))]))
