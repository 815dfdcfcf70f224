"""One training step. It names no method and no engine."""

from collections.abc import Callable

import numpy as np

from stridewise.crediting import with_bonus, with_credit
from stridewise.outcomes import describe
from stridewise.records import Group, Metrics, rollouts_of
from stridewise.stage import Setup, StepStage


def run_step(setup: Setup, step: int, commit: Callable[[], None]) -> tuple[list[Group], Metrics]:
    """Returns the credited groups and the step's metrics.

    Until `commit` is called nothing has changed, and the step can be dropped and run again.
    """
    phase = setup.method.plan(step)
    actor = setup.actors[phase.model]
    stage = StepStage(setup, actor.sampler, step)

    with stage.timing("rollout"):
        groups = stage.roll_out(setup.order.batch(step), "rollout")
        metrics = describe(groups)  # before an explorer picks among them, so that methods compare fairly
        if phase.explorer:
            groups, explored = phase.explorer.explore(groups, stage)
            metrics |= explored
        if any(np.isnan(rollout.entropy).any() for rollout in rollouts_of(groups)):
            groups = actor.learner.score(groups)

    commit()
    with stage.timing("credit"):
        if phase.bonus:
            groups = with_bonus(groups, phase.bonus)
        groups, credited = with_credit(groups, phase.credit)

    with stage.timing("update"):
        updated = actor.learner.update(groups, phase.loss, step)
        actor.learner.publish()

    return groups, metrics | credited | updated | stage.accounts()
