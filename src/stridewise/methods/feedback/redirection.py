"""Redirection: a wrong solution is taken up again at each step up to t*, the first that the verifier marks wrong.

At an anchor t the policy is shown steps 1 to t with their critiques. At t* it must mend that step; before t* it must go
on in another way. The steps that it keeps are the very ids that it sampled, and are part of the prompt, so only the
continuation is trained. An anchor's samples are a group, rewarded by outcome alone: a bad critique teaches nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from stridewise.core.protocols import Attempt, Env, StepContext, Tokenizer
from stridewise.core.types import Group, Metrics, Problem, Request, Review, Rollout, Tokens, Verdict, as_tokens
from stridewise.methods.feedback.client import Sampling
from stridewise.methods.feedback.prompts import kept_steps, redirect_prompt
from stridewise.methods.feedback.settings import FeedbackPrompts, FeedbackSettings
from stridewise.methods.feedback.verifying import Casebook, can_redirect
from stridewise.trainer.metrics import describe, mean


@dataclass(frozen=True, eq=False)
class Anchor:
    problem: Problem
    review: Review
    """With its `anchor`."""
    asked: Tokens
    kept: Tokens

    def whole(self, continuation: Rollout) -> Rollout:
        """The solution that a continuation completes."""
        tokens, blank = np.concatenate([self.kept, continuation.tokens]), np.zeros(len(self.kept), np.float32)
        return replace(
            continuation,
            tokens=tokens,
            mask=np.arange(len(tokens)) >= len(self.kept),
            logprobs=np.concatenate([blank, continuation.logprobs]),
            entropy=np.concatenate([blank, continuation.entropy]),
        )


@dataclass(frozen=True)
class Redirector:
    prompts: FeedbackPrompts
    env: Env
    tokenizer: Tokenizer
    limit: int

    def anchor(self, problem: Problem, review: Review, step: int) -> Anchor | None:
        """None if its prompt leaves no room in the context."""
        *earlier, last = problem.messages
        message = replace(last, content=redirect_prompt(self.prompts, last.content, review, step))
        asked = self.env.prompt(replace(problem, messages=(*earlier, message)))
        kept = as_tokens(review.solution[: (0, *review.ends)[kept_steps(review, step)]])
        fits = len(asked) + len(kept) < self.tokenizer.context
        return Anchor(problem, replace(review, anchor=step), asked, kept) if fits else None

    def redirect(
        self, anchors: Sequence[Anchor], count: int, sample: Sampling, temperature: float, seeds: Sequence[int]
    ) -> list[Group]:
        """A group of continuations for each anchor. It is the whole solution that is graded."""
        tokenizer, prompts = self.tokenizer, [np.concatenate([anchor.asked, anchor.kept]) for anchor in anchors]
        requests = [
            Request(
                p,
                count,
                min(self.limit - len(a.kept), tokenizer.context - len(p)),
                temperature,
                seed,
                tokenizer.stop_ids,
            )
            for a, p, seed in zip(anchors, prompts, seeds, strict=True)
        ]
        drawn = [[Rollout.of(one) for one in samples] for samples in sample(requests)]
        attempts = [
            Attempt((number, member), anchor.problem, anchor.asked, replace(whole, text=tokenizer.decode(whole.tokens)))
            for number, (anchor, rollouts) in enumerate(zip(anchors, drawn, strict=True))
            for member, whole in enumerate(map(anchor.whole, rollouts))
        ]
        verdicts = iter(verdict for verdict in self.env.respond(attempts) if isinstance(verdict, Verdict))
        judged = [
            tuple(
                replace(r, text=tokenizer.decode(r.tokens), verdict=next(verdicts), review=anchor.review) for r in own
            )
            for anchor, own in zip(anchors, drawn, strict=True)
        ]
        return [Group(a.problem, prompt, own) for a, prompt, own in zip(anchors, prompts, judged, strict=True)]


@dataclass(frozen=True)
class Redirection:
    """The Explorer. It takes up the failures of the last verifier step."""

    settings: FeedbackSettings
    redirector: Redirector
    casebook: Casebook

    def explore(self, groups: Sequence[Group], context: StepContext) -> tuple[list[Group], Metrics]:
        problems = {review.case: _problem_of(review, context) for review in self.casebook.failures}
        wanted = [
            self.redirector.anchor(problems[review.case], review, step)
            for review in filter(can_redirect, self.casebook.failures)
            for step in range(1, (review.first_error or 0) + 1)[-self.settings.anchors :]
        ]
        anchors = [anchor for anchor in wanted if anchor]
        seeds = [context.seed("redirection", number) for number in range(len(anchors))]
        groups = self.redirector.redirect(
            anchors, self.settings.redirections, context.sample, context.temperature, seeds
        )
        helped = _solved([anchor.review.case for anchor in anchors], groups)
        metrics = describe(groups) | {
            "failures": len(problems),
            "anchors": len(anchors),
            "skipped_too_long": len(wanted) - len(anchors),
            "critique_helped": mean(helped.values()),
        }
        return groups, metrics | (self._correction(problems, anchors, helped, context) if self.settings.measure else {})

    def _correction(
        self, problems: dict[str, Problem], anchors: Sequence[Anchor], helped: dict[str, bool], context: StepContext
    ) -> Metrics:
        """Of the problems that a whole fresh group gets wrong too: the share that a redirection gets right, and the
        share that as many plain retries do."""
        solved = _solved(list(problems), context.roll_out(list(problems.values()), "stuck"))
        stuck = [case for case in problems if not solved[case]]
        cases = [anchor.review.case for anchor in anchors if anchor.review.case in stuck]
        retried = _solved(cases, context.roll_out([problems[c] for c in cases], "retry", self.settings.redirections))
        return {
            "stuck_problems": len(stuck),
            "correction_rate": mean(helped.get(case, False) for case in stuck),
            "correction_control": mean(retried.get(case, False) for case in stuck),
        }


def _problem_of(review: Review, context: StepContext) -> Problem:
    step, place = map(int, review.case.split("-"))
    return context.problems(step)[place]


def _solved(cases: Sequence[str], groups: Sequence[Group]) -> dict[str, bool]:
    right = {case for case, group in zip(cases, groups, strict=True) if any(r.correct for r in group.rollouts)}
    return {case: case in right for case in cases}
