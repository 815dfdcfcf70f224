"""One training step. It names no method and no engine, and is the same on any number of ranks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from stridewise.core.protocols import POLICY, Actor, Method
from stridewise.core.types import Group, Metrics
from stridewise.trainer.advantages import with_credit
from stridewise.trainer.context import Scene, StepStage
from stridewise.trainer.metrics import describe
from stridewise.trainer.prefetch import Ahead


@dataclass(frozen=True)
class Setup:
    method: Method
    actors: Mapping[str, Actor]
    scene: Scene
    ahead: Ahead = field(default_factory=Ahead)

    def stage(self, step: int) -> StepStage:
        samplers = {name: actor.sampler for name, actor in self.actors.items()}
        return StepStage(self.scene, samplers, step, self.method.plan(step).guide)


def run_step(setup: Setup, step: int, commit: Callable[[], None]) -> tuple[list[Group], Metrics]:
    """Returns the credited groups and the step's metrics.

    Until `commit` is called nothing has changed, and the step can be dropped and run again.
    """
    phase, stage = setup.method.plan(step), setup.stage(step)
    learner = setup.actors[phase.model].learner

    with stage.timing("rollout"):
        groups = setup.actors[POLICY].learner.score(setup.ahead.groups(stage, phase.group_size))
        metrics = describe(groups)  # before an explorer picks among them, so that methods compare fairly
        if phase.explorer:
            groups, explored = phase.explorer.explore(groups, stage)
            groups, metrics = learner.score(groups), metrics | explored

    if phase.prober:
        with stage.timing("probe"):
            groups, probed = phase.prober.probe(groups, stage)
            metrics |= probed

    commit()
    with stage.timing("credit"):
        groups, credited = with_credit(groups, phase)

    with stage.timing("update"):
        with setup.ahead.sampling(setup.stage(step + 1), setup.method.plan(step + 1).group_size):
            updated = learner.update(groups, phase.loss, step)
        learner.publish()
        if phase.guide:
            updated |= phase.guide.learn(groups)

    named: Metrics = {"phase": phase.name} if phase.name else {}
    return groups, named | metrics | credited | updated | stage.accounts()
