"""Redirection takes a wrong solution up again at each step up to t*, the first that the verifier marks wrong.

At an anchor t the policy is shown steps 1 to t with their critiques. At t* it must fix that step; before t* it must go
on. Its response starts empty, with a whole length limit. With `keep_steps` it begins with the very ids of the steps
that it keeps, which are not trained. An anchor's samples are a group, rewarded by outcome alone: a bad critique teaches
nothing.

An environment or an agent writes its own prompt. Its episode always keeps the steps, which are replayed, and the
critique is a note after the last of them.

A redirection happens in a later step than its failure, perhaps after a resume, so it cannot use an environment's
snapshots. The metric `critique_helped` is the share of redirected solutions that got a right continuation.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stridewise.core.arrays import Metrics, as_tokens
from stridewise.core.env import Env
from stridewise.core.problems import Problem, with_question
from stridewise.core.protocols import Tokenizer
from stridewise.core.rollouts import Group, Rollout
from stridewise.methods.feedback.client import REVIEW, is_right
from stridewise.methods.feedback.critiques import Review
from stridewise.methods.feedback.episodes import quotable
from stridewise.methods.feedback.prompts import kept_steps, redirect_note, redirect_prompt
from stridewise.methods.feedback.settings import FeedbackPrompts, FeedbackSettings
from stridewise.methods.feedback.verifying import Casebook
from stridewise.trainer.context import StepContext
from stridewise.trainer.continuations import Prefix
from stridewise.trainer.metrics import describe, mean
from stridewise.trainer.notes import with_note


def prefix_at(
    prompts: FeedbackPrompts, problem: Problem, review: Review, env: Env, tokenizer: Tokenizer
) -> Prefix | None:
    """Return what the policy continues at the review's anchor, or None if that leaves no room in the context."""
    steps = tuple(quotable(step, problem) for step in review.steps)
    review = replace(review, steps=steps, analyses=tuple(quotable(text, problem) for text in review.analyses))
    if not env.has_state(problem):
        prefix = _with_new_question(prompts, problem, review, env)
    elif review.seed is not None:
        prefix = _within_episode(prompts, problem, review, tokenizer)
    else:  # The casebook of an earlier release cannot repeat its episodes.
        return None
    return prefix if len(prefix.so_far.context_at(prefix.prompt)) < tokenizer.context else None


def _with_new_question(prompts: FeedbackPrompts, problem: Problem, review: Review, env: Env) -> Prefix:
    assert review.anchor
    question = redirect_prompt(prompts, problem.question, review, review.anchor)
    prompt = env.prompt(replace(problem, messages=with_question(problem.messages, question)))
    kept = _solution(review).part(0, _kept_tokens(review) if prompts.keep_steps else 0)
    return Prefix(problem, prompt, kept.tokens, kept.mask, row_starts=kept.row_starts)


def _within_episode(prompts: FeedbackPrompts, problem: Problem, review: Review, tokenizer: Tokenizer) -> Prefix:
    """The Env repeats the kept turns as they were, and the policy reads the critique after its latest observation."""
    assert review.anchor
    group = Group(problem, as_tokens(review.prompt), (), review.seed)
    plain = Prefix.of(group, _solution(review), _kept_tokens(review))
    kept = plain.so_far
    length = len(kept.tokens)
    observation_start = max((stop for _, stop in kept.turn_spans if stop < length), default=0)
    turn_start = next((start for start, stop in kept.turn_spans if stop == length), length)
    observation = kept.tokens[observation_start:turn_start]
    note = redirect_note(prompts, review, review.anchor)

    prompt = plain.prompt
    seen = kept.part(turn_start)
    if observation_start:
        noted = Rollout.unsampled(with_note(observation, note, tokenizer))
        seen = kept.part(0, observation_start).followed_by(noted).followed_by(seen)
    else:
        prompt = with_note(np.concatenate([prompt, observation]), note, tokenizer)
    return Prefix(problem, prompt, seen.tokens, seen.mask, row_starts=kept.row_starts, recording=plain.recording)


def _solution(review: Review) -> Rollout:
    mask = np.full(len(review.solution), not review.turn_spans)
    for start, stop in review.turn_spans:
        mask[start:stop] = True
    return Rollout.unsampled(as_tokens(review.solution), mask, review.row_starts)


def _kept_tokens(review: Review) -> int:
    assert review.anchor
    return (0, *review.ends)[kept_steps(review, review.anchor)]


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
        helped = solved_cases(list(anchors), groups)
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


def solved_cases(anchors: Sequence[Review], groups: Sequence[Group]) -> dict[str, bool]:
    """Say of each case whether the group of any of its anchors has a right rollout."""
    solved = dict.fromkeys((review.case for review in anchors), False)
    for review, group in zip(anchors, groups, strict=True):
        solved[review.case] |= any(is_right(rollout, review.bar) for rollout in group.rollouts)
    return solved
