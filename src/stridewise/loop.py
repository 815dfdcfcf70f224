"""One training step. It names no method and no engine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from stridewise.crediting import with_credit
from stridewise.outcomes import describe
from stridewise.records import Group, Metrics, rollouts_of
from stridewise.seams import Actor, Method
from stridewise.stage import Scene, StepStage


@dataclass(frozen=True)
class Setup:
    method: Method
    actors: Mapping[str, Actor]
    scene: Scene


def run_step(setup: Setup, step: int, commit: Callable[[], None]) -> tuple[list[Group], Metrics]:
    """Returns the credited groups and the step's metrics.

    Until `commit` is called nothing has changed, and the step can be dropped and run again.
    """
    phase = setup.method.plan(step)
    actor = setup.actors[phase.model]
    stage = StepStage(setup.scene, {name: each.sampler for name, each in setup.actors.items()}, step, phase.guide)

    with stage.timing("rollout"):
        groups = stage.roll_out(stage.problems(step), "rollout", phase.group_size)
        metrics = describe(groups)  # before an explorer picks among them, so that methods compare fairly
        if phase.explorer:
            groups, explored = phase.explorer.explore(groups, stage)
            metrics |= explored
        if any(np.isnan(rollout.entropy).any() for rollout in rollouts_of(groups)):
            groups = actor.learner.score(groups)

    if phase.prober:
        with stage.timing("probe"):
            groups, probed = phase.prober.probe(groups, stage)
            metrics |= probed

    commit()
    with stage.timing("credit"):
        groups, credited = with_credit(groups, phase)

    with stage.timing("update"):
        updated = actor.learner.update(groups, phase.loss, step)
        actor.learner.publish()
        if phase.guide:
            updated |= phase.guide.learn(groups)

    named: Metrics = {"phase": phase.name} if phase.name else {}
    return groups, named | metrics | credited | updated | stage.accounts()
