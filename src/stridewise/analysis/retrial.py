"""Compare a method that retries responses at inference with majority voting, at equal sampled tokens.

Prompt tokens are not counted.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stridewise.analysis.answers import Reply, majority_vote
from stridewise.analysis.estimates import mean_interval, share_interval
from stridewise.analysis.evaluation import Retrial
from stridewise.analysis.evaluator import RESPONSES_AT_ONCE, Evaluator
from stridewise.core.problems import Problem
from stridewise.core.seeds import derive
from stridewise.methods.spec import Retrier
from stridewise.trainer.rollout import roll_out


@dataclass(frozen=True)
class RetrialRunner:
    evaluator: Evaluator
    retrier: Retrier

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
        """For each problem, return whether it is right at first and at last, its tokens, the first response's
        tokens, and whether it was retried."""
        evaluator = self.evaluator

        def seed(purpose: str, attempt: int, place: int) -> int:
            return derive(evaluator.seed, purpose, attempt, start + place)

        seeds = [seed("first try", 0, place) for place in range(len(problems))]
        once = replace(evaluator.sampling, group_size=1)
        groups = roll_out(problems, seeds, evaluator.sampler, evaluator.env, evaluator.tokenizer, once)
        first = [group.rollouts[0] for group in groups]
        latest, tokens = self.retrier.retry(groups, seed)
        return [
            (bool(before.correct), bool(after.correct), spent, before.length, before is not after)
            for before, after, spent in zip(first, latest, tokens, strict=True)
        ]

    def _vote(self, problems: Sequence[Problem], votes: float, report: Callable[[int], None]) -> list[float]:
        """Interpolate linearly between the two nearest whole numbers of votes."""
        evaluator = self.evaluator
        most = math.floor(votes) + 1
        temperature = evaluator.sampling.temperature or 1
        voter = replace(evaluator, sampling=replace(evaluator.sampling, group_size=most, temperature=temperature))
        shares: list[float] = []
        for batch in voter.answer(problems):
            for answered in batch:
                problem = problems[len(shares)]
                fewer = self._majority(problem, answered.responses[: most - 1])
                more = self._majority(problem, answered.responses)
                shares.append(fewer + (votes % 1) * (more - fewer))
            report(len(shares))
        return shares

    def _majority(self, problem: Problem, replies: Sequence[Reply]) -> float:
        """Where there are no answers to vote on, as in an environment, any one of the responses is chosen."""
        voted = majority_vote(problem, replies, self.evaluator.same_answer)
        return float(np.mean([bool(reply.correct) for reply in replies])) if voted is None else voted
