"""Tango (arXiv 2505.15034): one critique of each solution turns its T step verdicts into rewards of ±1/T.

A_step = the step rewards, standardised over the group and summed from the token's own step on
A_t    = (1 - a) A_grpo + a A_step,        with a decaying exponentially from 0.1 to 0.001

A critique that has not one verdict for each step gives no step rewards.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stridewise.core.arrays import Floats, Metrics
from stridewise.core.protocols import Credit
from stridewise.core.rollouts import Assignment, Group
from stridewise.methods.feedback.client import REVIEW, VerifierClient
from stridewise.methods.feedback.settings import FeedbackSettings
from stridewise.methods.feedback.verifying import critique_rollouts
from stridewise.methods.grpo import GrpoSettings, group_advantages
from stridewise.trainer.context import StepContext


def step_weight(settings: FeedbackSettings, step: int) -> float:
    progress = min(1.0, max(0, step - settings.warmup - 1) / settings.decay_steps)
    return settings.step_weight * (settings.last_step_weight / settings.step_weight) ** progress


def step_advantages(group: Group) -> list[Floats]:
    reviews = [REVIEW.get(rollout) for rollout in group.rollouts]
    verdicts = [review.verdicts if review else () for review in reviews]
    rewards = np.array(
        [(1 if verdict else -1) / len(of_solution) for of_solution in verdicts for verdict in of_solution]
    )
    standardised = iter(group_advantages(rewards, GrpoSettings()))
    advantages: list[Floats] = [np.zeros(len(r.tokens)) for r in group.rollouts]
    for review, advantage in zip(reviews, advantages, strict=True):
        for end in review.ends if review and review.verdicts else ():
            advantage[:end] += next(standardised)
    return advantages


@dataclass(frozen=True)
class TangoCredit:
    base: Credit
    a: float

    def assign(self, groups: Sequence[Group]) -> Assignment:
        base = self.base.assign(groups)
        by_steps = [advantage for group in groups for advantage in step_advantages(group)]
        pairs = zip(base.advantages, by_steps, strict=True)
        mixed = [(1 - self.a) * of_outcome + self.a * of_steps for of_outcome, of_steps in pairs]
        return Assignment(mixed, base.weights, base.metrics | {"step_weight": self.a})


@dataclass(frozen=True)
class Annotating:
    """An explorer that gives each rollout a critique, after any other has chosen the groups."""

    client: VerifierClient

    def explore(self, groups: Sequence[Group], context: StepContext) -> tuple[list[Group], Metrics]:
        found, metrics = critique_rollouts(self.client, groups, 1, context)
        reviews = (REVIEW.of(critiques.rollouts[0]) if critiques else None for critiques in found)
        return [g.with_rollouts([REVIEW.put(r, next(reviews)) for r in g.rollouts]) for g in groups], metrics
