"""At inference: the verifier critiques and the policy retries, set beside majority voting at equal tokens."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stridewise.analysis.estimates import mean_interval, share_interval
from stridewise.analysis.evaluation import RESPONSES_AT_ONCE, Evaluator, Retrial, majority_vote
from stridewise.core.protocols import Sampler
from stridewise.core.seeds import derive
from stridewise.core.types import Problem, Rollout
from stridewise.methods.feedback.client import Solution
from stridewise.methods.feedback.schedule import Cast
from stridewise.methods.feedback.verifying import can_redirect
from stridewise.trainer.rollout import roll_out


@dataclass(frozen=True)
class Retrier:
    evaluator: Evaluator
    verifier: Sampler
    cast: Cast
    retries: int

    def compare(self, problems: Sequence[Problem], report: Callable[[int], None]) -> Retrial:
        """`report` gets how many problems are done, and counts each twice: once retried, and once voted on."""
        outcomes = []
        for start in range(0, len(problems), RESPONSES_AT_ONCE):
            outcomes += self._retry(problems[start : start + RESPONSES_AT_ONCE], start)
            report(len(outcomes))
        first, last, tokens, length, retried = np.array(outcomes, float).T
        votes = tokens.mean() / length.mean()
        majority = np.array(self._vote(problems, votes, lambda done: report(len(problems) + done)))
        return Retrial(
            first_try=float(first.mean()),
            accuracy=float(last.mean()),
            accuracy_interval=share_interval(last.tolist()),
            retried=float(retried.mean()),
            tokens=float(tokens.mean()),
            votes=float(votes),
            majority=float(majority.mean()),
            majority_interval=share_interval(majority.tolist()),
            difference_interval=mean_interval((last - majority).tolist()),
        )

    def _retry(self, problems: Sequence[Problem], start: int) -> list[tuple[bool, bool, int, int, bool]]:
        """For each problem: right at first, and at last; all tokens, and the first response's; whether retried.

        Only the verifier decides when to stop. No grade is looked at until then.
        """
        own, redirector = self.evaluator, self.cast.redirector
        sampling = replace(own.sampling, group_size=1)

        def seeds(purpose: str, attempt: int, places: Sequence[int]) -> list[int]:
            return [derive(own.seed, purpose, attempt, start + place) for place in places]

        going = list(range(len(problems)))
        groups = roll_out(problems, seeds("first try", 0, going), own.sampler, own.env, own.tokenizer, sampling)
        first: list[Rollout] = [group.rollouts[0] for group in groups]
        latest, tokens = list(first), [rollout.length for rollout in first]
        for attempt in range(self.retries):
            solutions = [Solution.of("", problems[place], latest[place], own.tokenizer) for place in going]
            critiques, _ = self.cast.client.critique(
                solutions, 1, self.verifier.sample, sampling.temperature, seeds("critique", attempt, going)
            )
            anchors = {}
            for place, group in zip(going, critiques, strict=True):
                tokens[place] += group.rollouts[0].length if group else 0
                review = group.rollouts[0].review if group else None
                if review and can_redirect(review):
                    anchors[place] = redirector.anchor(problems[place], review, review.first_error or 1)
            fitting = {place: anchor for place, anchor in anchors.items() if anchor}
            going = list(fitting)
            groups = redirector.redirect(
                list(fitting.values()), 1, own.sampler.sample, sampling.temperature, seeds("retry", attempt, going)
            )
            for (place, anchor), group in zip(fitting.items(), groups, strict=True):
                latest[place] = anchor.whole(group.rollouts[0])
                tokens[place] += group.rollouts[0].length
        return [
            (bool(a.correct), bool(b.correct), spent, a.length, a is not b)
            for a, b, spent in zip(first, latest, tokens, strict=True)
        ]

    def _vote(self, problems: Sequence[Problem], votes: float, report: Callable[[int], None]) -> list[float]:
        """Between the two whole numbers of votes, linearly."""
        own, most = self.evaluator, math.floor(votes) + 1
        voter = replace(own, sampling=replace(own.sampling, group_size=most, temperature=own.sampling.temperature or 1))
        shares: list[float] = []
        for batch in voter.answer(problems):
            for answered in batch:
                problem, replies = problems[len(shares)], answered.responses
                fewer, more = (majority_vote(problem, replies[:k], own.same_answer) or 0.0 for k in (most - 1, most))
                shares.append(fewer + (votes % 1) * (more - fewer))
            report(len(shares))
        return shares
