"""Ask the verifier for critiques. It sees a problem's question and images, a solution's steps, and nothing else.

The metrics `verifier_accuracy_right` and `verifier_accuracy_wrong` are the shares of true final verdicts on right and
on wrong solutions. A critique with no final verdict is `unparsable`, and counts as a miss. One with a final verdict and
one for each step is `well_formed`.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stridewise.core.arrays import Metrics
from stridewise.core.columns import Column
from stridewise.core.env import Env
from stridewise.core.problems import Message, Problem
from stridewise.core.protocols import Tokenizer
from stridewise.core.rollouts import Group, Rollout, rollouts_of
from stridewise.core.samples import Request, Sample
from stridewise.methods.feedback.critiques import Review, parse_critique
from stridewise.methods.feedback.episodes import observed, quotable, turn_steps
from stridewise.methods.feedback.prompts import verifier_prompt
from stridewise.methods.feedback.settings import FeedbackPrompts
from stridewise.methods.feedback.steps import split_steps
from stridewise.trainer.metrics import mean

_KINDS = {"case": str, "steps": [str], "ends": [int], "right": bool, "critique": str, "analyses": [str]}
REVIEW: Column[Review] = Column(
    "review", _KINDS | {"verdicts": [bool], "final": bool, "anchor": int}, lambda value, _: Review.restored(value)
)


def is_right(rollout: Rollout, bar: float | None) -> bool:
    """A reward that says neither right nor wrong counts as right if it is above the bar."""
    if rollout.correct is None and rollout.reward is not None and bar is not None:
        return rollout.reward - rollout.bonus > bar
    return bool(rollout.correct)


@dataclass(frozen=True)
class Solution:
    problem: Problem
    review: Review
    """The solution's steps, with no critique yet."""
    tail: str = ""

    @classmethod
    def of(cls, case: str, group: Group, rollout: Rollout, env: Env, tokenizer: Tokenizer) -> "Solution":
        """An Env with a state poses its problem in the first observation. The problem's name may hold the answer."""
        tokens = rollout.tokens.tolist()
        turn_spans: tuple[tuple[int, int], ...] = ()
        if rollout.mask[rollout.revealed :].all():
            tokens = tokens[:-1] if tokens and tokens[-1] in tokenizer.stop_ids else tokens
            steps = split_steps([tokenizer.token_bytes[token] for token in tokens])
        else:
            turn_spans = tuple(rollout.turn_spans)
            steps = turn_steps(rollout, group.prompt, tokenizer)
        right = bool(rollout.correct)
        review = Review(case, steps.texts, steps.ends, right, tuple(tokens), turn_spans, row_starts=rollout.row_starts)
        if not env.has_state(group.problem):
            return cls(group.problem, review, steps.tail)

        first_turn = int(rollout.mask.argmax()) if rollout.length else 0
        opening = observed(np.concatenate([group.prompt, rollout.tokens[:first_turn]]), tokenizer)
        posed = replace(group.problem, messages=(Message("user", opening),))
        return cls(posed, replace(review, seed=group.seed, prompt=tuple(group.prompt.tolist())), steps.tail)

    def after(self, steps: tuple[str, ...]) -> "Solution":
        """Put earlier steps before its own. They have none of its tokens."""
        review = self.review
        return replace(self, review=replace(review, steps=steps + review.steps, ends=(0,) * len(steps) + review.ends))


@dataclass(frozen=True)
class VerifierClient:
    prompts: FeedbackPrompts
    tokenizer: Tokenizer
    """The verifier's own tokenizer."""
    limit: int

    def critique(
        self,
        solutions: Sequence[Solution],
        count: int,
        sample: Callable[[Sequence[Request]], list[list[Sample]]],
        temperature: float,
        seeds: Sequence[int],
    ) -> tuple[list[Group | None], Metrics]:
        """Return a group of judged critiques for each solution, or None if it has no steps or is too long."""
        requests: dict[int, Request] = {}
        skipped: Counter[str] = Counter(skipped_no_steps=0, skipped_too_long=0, skipped_no_such_step=0)
        for place, solution in enumerate(solutions):
            problem = solution.problem
            steps = [quotable(step, problem) for step in solution.review.steps]
            text = verifier_prompt(self.prompts, problem.question, steps, quotable(solution.tail, problem))
            prompt = self.tokenizer.render([Message("user", text)], problem.images)
            room = min(self.prompts.critique_tokens or self.limit, self.tokenizer.context - len(prompt))
            if solution.review.steps and room > 0:
                stop_ids = self.tokenizer.stop_ids
                requests[place] = Request(
                    prompt, count, room, temperature, seeds[place], stop_ids, images=problem.images
                )
            else:
                skipped["skipped_too_long" if solution.review.steps else "skipped_no_steps"] += 1

        def judged(review: Review, drawn: Sample) -> Rollout:
            text = self.tokenizer.decode(drawn.tokens)
            found = parse_critique(text, len(review.steps))
            skipped["skipped_no_such_step"] += found.phantom
            review = replace(review, critique=text, analyses=found.analyses, verdicts=found.verdicts, final=found.final)
            return REVIEW.put(replace(Rollout.of(drawn), text=text, verdict=found.judged(review.right)), review)

        groups: list[Group | None] = [None] * len(solutions)
        for (place, request), samples in zip(requests.items(), sample(list(requests.values())), strict=True):
            solution = solutions[place]
            groups[place] = Group(solution.problem, request.prompt, tuple(judged(solution.review, s) for s in samples))
        reviews = [REVIEW.of(r) for r in rollouts_of(filter(None, groups))]
        return groups, {
            "verifier_accuracy_right": mean(review.final is True for review in reviews if review.right),
            "verifier_accuracy_wrong": mean(review.final is False for review in reviews if not review.right),
            "unparsable": mean(review.final is None for review in reviews),
            "well_formed": mean(bool(review.verdicts) for review in reviews),
            **skipped,
        }
