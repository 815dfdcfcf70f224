"""Redirection takes a wrong solution up again at each step up to t*, the first that the verifier marks wrong.

At an anchor t the policy is shown steps 1 to t with their critiques. At t* it must fix that step; before t* it must go
on. Its response starts empty, with a whole length limit. With `keep_steps` it begins with the very ids of the steps
that it keeps, which are not trained. An anchor's samples are a group, rewarded by outcome alone: a bad critique teaches
nothing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stridewise.core.arrays import Metrics, as_tokens
from stridewise.core.env import Env
from stridewise.core.problems import Problem, with_question
from stridewise.core.protocols import Tokenizer
from stridewise.core.rollouts import Group
from stridewise.methods.feedback.client import REVIEW
from stridewise.methods.feedback.critiques import Review
from stridewise.methods.feedback.prompts import kept_steps, redirect_prompt
from stridewise.methods.feedback.settings import FeedbackPrompts, FeedbackSettings
from stridewise.methods.feedback.verifying import Casebook
from stridewise.trainer.context import StepContext
from stridewise.trainer.continuations import Prefix
from stridewise.trainer.metrics import describe, mean


def prefix_at(
    prompts: FeedbackPrompts, problem: Problem, review: Review, env: Env, tokenizer: Tokenizer
) -> Prefix | None:
    """Return what the policy continues at the review's anchor, or None if that leaves no room in the context."""
    assert review.anchor
    question = redirect_prompt(prompts, problem.question, review, review.anchor)
    prompt = env.prompt(replace(problem, messages=with_question(problem.messages, question)))
    end = (0, *review.ends)[kept_steps(review, review.anchor)] if prompts.keep_steps else 0
    kept = as_tokens(review.solution[:end])
    mask = np.full(len(kept), not review.turn_spans)
    for start, stop in review.turn_spans:
        mask[start:stop] = True
    return Prefix(problem, prompt, kept, mask) if len(prompt) + len(kept) < tokenizer.context else None


def anchors_of(failures: Sequence[Review], most: int) -> list[Review]:
    return [
        replace(review, anchor=step)
        for review in failures
        if review.can_redirect
        for step in range(1, (review.first_error or 0) + 1)[-most:]
    ]


def prefixes_for(
    prompts: FeedbackPrompts, anchors: Sequence[Review], problems: Mapping[str, Problem], context: StepContext
) -> dict[Review, Prefix]:
    """`problems` has the problem of each case. An anchor that does not fit the context is left out."""
    env = context.rollouts.env
    tokenizer = context.tokenizer
    return {r: prefix for r in anchors if (prefix := prefix_at(prompts, problems[r.case], r, env, tokenizer))}


@dataclass(frozen=True)
class Redirection:
    """An explorer that takes up the failures of the last verifier step."""

    settings: FeedbackSettings
    casebook: Casebook

    def explore(self, groups: Sequence[Group], context: StepContext) -> tuple[list[Group], Metrics]:
        problems = {review.case: _problem_of(review, context) for review in self.casebook.failures}
        wanted = anchors_of(self.casebook.failures, self.settings.anchors)
        anchors = prefixes_for(self.settings, wanted, problems, context)
        groups = context.continue_and_grade(list(anchors.values()), self.settings.redirections, "redirection")
        groups = [
            g.with_rollouts(REVIEW.put(r, review) for r in g.rollouts)
            for g, review in zip(groups, anchors, strict=True)
        ]
        cases = [review.case for review in anchors]
        helped = solved_cases(cases, groups)
        metrics = describe(groups) | {
            "failures": len(problems),
            "anchors": len(anchors),
            "skipped_too_long": len(wanted) - len(anchors),
            "critique_helped": mean(helped.values()),
        }
        return groups, metrics


def _problem_of(review: Review, context: StepContext) -> Problem:
    step, place = map(int, review.case.split("-"))
    return context.rollouts.order.batch(step)[place]


def solved_cases(cases: Sequence[str], groups: Sequence[Group]) -> dict[str, bool]:
    right = {case for case, group in zip(cases, groups, strict=True) if any(r.correct for r in group.rollouts)}
    return {case: case in right for case in cases}
