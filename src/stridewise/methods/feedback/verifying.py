"""The verifier's phase. The policy solves each problem once, and the critiques of one solution are a group.

The verifier learns by GRPO from outcomes alone. So that always giving the commoner verdict pays less, a solution's
critiques are weighted by

    1 / √(the count of solutions with its outcome, averaged over steps with decay 0.8),     scaled to mean 1
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from stridewise.core.arrays import Metrics
from stridewise.core.rollouts import Assignment, Group, rollouts_of
from stridewise.methods.feedback.client import REVIEW, Solution, VerifierClient, is_right
from stridewise.methods.feedback.critiques import Review, first_usable
from stridewise.methods.feedback.settings import VERIFIER
from stridewise.methods.grpo import GrpoCredit
from stridewise.trainer.context import StepContext
from stridewise.trainer.metrics import mean

DECAY = 0.8


def critique_rollouts(
    client: VerifierClient, groups: Sequence[Group], count: int, context: StepContext
) -> tuple[list[Group | None], Metrics]:
    """Return critiques of each of the policy's rollouts that is right or wrong, and None for the others.

    A reward that says neither is compared with the mean of all these rollouts, unless they all earned the same.
    """
    rollouts = [(group, rollout) for group in groups for rollout in group.rollouts]
    rewards = [r.verdict.reward for _, r in rollouts if r.verdict and r.verdict.reward is not None]
    bar = mean(rewards) if len(set(rewards)) > 1 else None
    solutions = {}
    for place, (group, rollout) in enumerate(rollouts):
        if rollout.correct is not None or (rollout.reward is not None and bar is not None):
            solution = Solution.of(f"{context.step}-{place}", group, rollout, context.rollouts.env, context.tokenizer)
            review = replace(solution.review, right=is_right(rollout, bar), bar=bar)
            solutions[place] = replace(solution, review=review)
    seeds = [context.seed("critique", place) for place in solutions]
    sample = partial(context.sample, model=VERIFIER)
    found, metrics = client.critique(list(solutions.values()), count, sample, context.temperature, seeds)
    by_place = dict(zip(solutions, found, strict=True))
    metrics["steps_per_solution"] = mean(len(solution.review.steps) for solution in solutions.values())
    metrics["skipped_no_outcome"] = len(rollouts) - len(solutions)
    return [by_place.get(place) for place in range(len(rollouts))], metrics


@dataclass(frozen=True)
class Critiquing:
    """An explorer that turns solutions into groups of critiques."""

    client: VerifierClient
    count: int

    def explore(self, groups: Sequence[Group], context: StepContext) -> tuple[list[Group], Metrics]:
        found, metrics = critique_rollouts(self.client, groups, self.count, context)
        critiqued = [group for group in found if group]
        return critiqued, metrics | {
            "verifier_reward": mean(r.reward for r in rollouts_of(critiqued)),
            "uniform_groups": mean(group.uniform for group in critiqued),
        }


@dataclass
class Casebook:
    """A checkpoint keeps the counts of outcomes, the last step's wrong solutions, and the stuck problems."""

    counts: list[float] = field(default_factory=lambda: [0.0, 0.0])
    """The counts of wrong and right solutions."""
    failures: list[Review] = field(default_factory=list)
    """The wrong solutions, each with its first critique that can redirect it, if it has one."""
    stuck: list[int] = field(default_factory=list)
    searched_at: int = 0
    """The step that found the stuck problems."""
    depends_on = ("data", "prompts", "seed", "curriculum", "feedback.measured_problems", "feedback.stuck_samples")
    """A problem is named by its place in a batch."""

    def save(self, folder: Path) -> None:
        (folder / "casebook.json").write_text(json.dumps(asdict(self)))

    def load(self, folder: Path) -> None:
        stored = json.loads((folder / "casebook.json").read_text())
        self.counts = stored["counts"]
        self.failures = [Review.restored(review) for review in stored["failures"]]
        self.stuck = stored.get("stuck", [])
        self.searched_at = stored.get("searched_at", 0)


@dataclass(frozen=True)
class VerifierCredit:
    base: GrpoCredit
    casebook: Casebook
    frozen: bool

    def assign(self, groups: Sequence[Group]) -> Assignment:
        book = self.casebook
        cases = [list(filter(None, map(REVIEW.get, group.rollouts))) for group in groups]
        outcomes = np.array([reviews[0].right for reviews in cases], np.int64)
        book.failures = []
        if not groups:
            return Assignment([])
        book.counts = (DECAY * np.array(book.counts) + (1 - DECAY) * np.bincount(outcomes, minlength=2)).tolist()
        book.failures = [first_usable(reviews) for reviews in cases if not reviews[0].right]
        weights = np.array(book.counts)[outcomes] ** -0.5
        weights *= 0 if self.frozen else 1 / weights.mean()
        per_token = [np.full(len(r.tokens), w) for g, w in zip(groups, weights, strict=True) for r in g.rollouts]
        return Assignment(self.base.assign(groups).advantages, per_token)
