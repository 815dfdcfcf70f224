"""What a method gives the trainer: the parts that each step uses, and the state that checkpoints keep."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from stridewise.core.arrays import Floats, Metrics
from stridewise.core.loss import Loss
from stridewise.core.protocols import POLICY, Credit, Guide, Stateful
from stridewise.core.rollouts import Group, Rollout, regrouped, rollouts_of
from stridewise.trainer.context import StepContext
from stridewise.utils.errors import InputError


class Explorer(Protocol):
    def explore(self, groups: Sequence[Group], context: StepContext) -> tuple[list[Group], Metrics]:
        """Choose the groups to learn from, given those chosen so far. It may roll out more."""


class Prober(Protocol):
    def probe(self, groups: Sequence[Group], context: StepContext) -> tuple[list[Group], Metrics]:
        """Add the columns that the credit needs fresh samples for, so that the credit stays a pure function.

        The rewards already include the phase's bonuses.
        """


@dataclass(frozen=True)
class Phase:
    """The parts of one step."""

    credit: Credit
    loss: Loss
    model: str = POLICY
    """The name of the actor that trains. If it is frozen, the step makes no update."""
    explorers: tuple[Explorer, ...] = ()
    prober: Prober | None = None
    bonuses: tuple[Callable[[Rollout], float], ...] = ()
    """What is added to each rollout's reward."""
    guide: Guide | None = None
    group_size: int | None = None
    """The group size, or None for the run's. With 0, all groups come from the explorers."""
    reads_entropy: bool = False
    """Whether the prober or the credit reads entropies, so that those which the sampler did not give are scored."""
    name: str | None = None
    """The name in the metrics, for a method with several phases."""


@dataclass(frozen=True)
class Plan:
    phase: Callable[[int], Phase]
    """The phase of each step, counting from 1."""
    state: Mapping[str, Stateful] = field(default_factory=dict)
    """The parts that checkpoints keep, by the names of their folders there."""

    def changed(self, change: Callable[[Phase], Phase], **state: Stateful) -> "Plan":
        """Return the plan with this change to every phase, and with more state."""
        return Plan(lambda step: change(self.phase(step)), {**self.state, **state})


def with_bonuses(groups: Sequence[Group], phase: Phase) -> list[Group]:
    """Set each rollout's bonus to the sum of the phase's."""
    if not phase.bonuses:
        return list(groups)

    def with_bonus(rollout: Rollout) -> Rollout:
        return replace(rollout, bonus=sum(bonus(rollout) for bonus in phase.bonuses))

    return [group.with_rollouts(map(with_bonus, group.rollouts)) for group in groups]


def with_credit(groups: Sequence[Group], phase: Phase) -> tuple[list[Group], Metrics]:
    """Add advantages and weights, which are 0 on context tokens and on unjudged responses."""
    groups = with_bonuses(groups, phase)
    assignment = phase.credit.assign(groups)
    rollouts = list(rollouts_of(groups))
    weights: Sequence[Floats | None] = assignment.weights or [None] * len(rollouts)

    credited = []
    for rollout, advantage, weight in zip(rollouts, assignment.advantages, weights, strict=True):
        checked_weight = None if weight is None else _checked(weight, rollout)
        credited.append(replace(rollout, advantage=_checked(advantage, rollout), weight=checked_weight))
    return regrouped(groups, credited), assignment.metrics


def _checked(values: Floats, rollout: Rollout) -> Floats:
    """Check a credit's values for one rollout, and zero those that must not be trained on."""
    if values.shape != rollout.tokens.shape:
        raise InputError(
            f"The credit gave {values.size} values for a response of {len(rollout.tokens)} tokens. "
            "Give one number per response, or one per token."
        )
    values = np.where(rollout.mask & (rollout.reward is not None), values, 0.0)
    if not np.isfinite(values).all():
        raise InputError("The credit gave a NaN or an infinite value. Look for a division by zero in it.")
    return values
