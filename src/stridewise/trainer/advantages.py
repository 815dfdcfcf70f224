"""Apply a phase's bonus and credit to a step's groups. What any credit returns is checked here, and only here."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stridewise.core.protocols import Phase
from stridewise.core.types import Floats, Group, Metrics, Rollout, rollouts_of
from stridewise.utils.errors import InputError


def with_credit(groups: Sequence[Group], phase: Phase) -> tuple[list[Group], Metrics]:
    """The groups with advantages and weights, which are 0 on context tokens and on unjudged responses."""
    if bonus := phase.bonus:
        groups = [group.having(replace(r, bonus=bonus(r)) for r in group.rollouts) for group in groups]
    assignment = phase.credit.assign(groups)
    rollouts = list(rollouts_of(groups))
    weights: Sequence[Floats | None] = assignment.weights or [None] * len(rollouts)
    credited = (
        replace(r, advantage=_checked(advantage, r), weight=None if weight is None else _checked(weight, r))
        for r, advantage, weight in zip(rollouts, assignment.advantages, weights, strict=True)
    )
    return [group.having([next(credited) for _ in group.rollouts]) for group in groups], assignment.metrics


def _checked(values: Floats, rollout: Rollout) -> Floats:
    if values.shape != rollout.tokens.shape:
        raise InputError(
            f"The credit gave {values.size} values for a response of {len(rollout.tokens)} tokens. "
            "Give one number per response, or one per token."
        )
    values = np.where(rollout.mask & (rollout.reward is not None), values, 0.0)
    if not np.isfinite(values).all():
        raise InputError("The credit gave a NaN or an infinite value. Look for a division by zero in it.")
    return values
