"""VinePPO (arXiv 2410.01679) gives each step of a response the change that it makes in the Monte Carlo value.

V(s) = the mean reward of K whole continuations from the step's start s
A    = V(the next step's start) - V(s)        after the last step, V is the response's own reward

Each reward includes the bonuses of its whole episode. The continuations count in `sampled_tokens` and are not trained
on. A response of T steps costs about K T / 2 further responses.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from pydantic import Field

from stridewise.core.arrays import Floats, Metrics, Tokens
from stridewise.core.columns import Column, read_cuts, read_numbers
from stridewise.core.rollouts import Assignment, Group, Rollout, rollouts_of
from stridewise.core.settings import Settings
from stridewise.methods.spec import CreditMethod, Needs, Resources
from stridewise.methods.values import continuation_rewards, episode_steps, known_mean, known_or_next, token_text
from stridewise.trainer.context import StepContext
from stridewise.trainer.metrics import mean
from stridewise.trainer.plan import Plan

_SAMPLED = "Only rollouts of vineppo have Monte Carlo values."
STARTS: Column[Tokens] = Column("step_starts", [int], partial(read_cuts, "step_starts"), _SAMPLED)
VALUES: Column[Floats] = Column(
    "values", [float], lambda value, r: read_numbers("values", value, len(STARTS.of(r)), "step"), _SAMPLED
)


class VineSettings(Settings):
    continuations: int = Field(9, ge=1)
    """K, the number of continuations from the start of each reasoning step."""
    max_steps: int = Field(16, ge=1)
    """The most reasoning steps in a response, each a line or a sentence. Beyond that, neighbours are joined."""


@dataclass(unsafe_hash=True)
class VinePpo(CreditMethod):
    vineppo: VineSettings

    name = "vineppo"
    presets = {name: {"credit": name}}
    columns = (STARTS, VALUES)

    @property
    def needs(self) -> Needs:
        return Needs(branching=True)

    def build(self, plan: Plan, resources: Resources | None) -> Plan:
        return plan.changed(lambda phase: replace(phase, prober=self))

    def probe(self, groups: Sequence[Group], context: StepContext) -> tuple[list[Group], Metrics]:
        text_of = token_text(context.tokenizer)
        judged = [r for r in rollouts_of(groups) if r.reward is not None]
        starts = {r: episode_steps(r, text_of, self.vineppo.max_steps, context.rollouts.env) for r in judged}
        rewards = continuation_rewards(groups, starts, self.vineppo.continuations, context, "value")

        def with_values(rollout: Rollout) -> Rollout:
            values = known_or_next(known_mean(rewards[rollout]), rollout.reward)
            return VALUES.put(STARTS.put(rollout, starts[rollout]), values)

        groups = [group.with_rollouts(with_values(r) if r in starts else r for r in group.rollouts) for group in groups]
        return groups, {"segments": mean(map(len, starts.values()))}

    def assign(self, groups: Sequence[Group]) -> Assignment:
        return Assignment([_advantages(rollout) for rollout in rollouts_of(groups)])


def _advantages(rollout: Rollout) -> Floats:
    if rollout.reward is None or not len(rollout.tokens):
        return np.zeros(len(rollout.tokens))
    lengths = np.diff(STARTS.of(rollout), append=len(rollout.tokens))
    return np.repeat(np.diff(VALUES.of(rollout), append=rollout.reward), lengths)
