"""One training step. It names no method and no engine, and is the same on any number of ranks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from stridewise.core.protocols import POLICY, Actor, Method
from stridewise.core.types import Group, Metrics
from stridewise.trainer.advantages import with_credit
from stridewise.trainer.context import LocalStepContext, RolloutContext
from stridewise.trainer.metrics import describe
from stridewise.trainer.prefetch import RolloutPrefetcher


@dataclass(frozen=True)
class Trainer:
    method: Method
    actors: Mapping[str, Actor]
    rollout_context: RolloutContext
    ahead: RolloutPrefetcher = field(default_factory=RolloutPrefetcher)

    def context(self, step: int) -> LocalStepContext:
        samplers = {name: actor.sampler for name, actor in self.actors.items()}
        return LocalStepContext(self.rollout_context, samplers, step, self.method.plan(step).guide)


def run_step(trainer: Trainer, step: int, commit: Callable[[], None]) -> tuple[list[Group], Metrics]:
    """Returns the credited groups and the step's metrics.

    Until `commit` is called nothing has changed, and the step can be dropped and run again.
    """
    phase, context = trainer.method.plan(step), trainer.context(step)
    learner = trainer.actors[phase.model].learner

    with context.timing("rollout"):
        groups = trainer.actors[POLICY].learner.score(trainer.ahead.groups(context, phase.group_size))
        metrics = describe(groups)  # before an explorer picks among them, so that methods compare fairly
        if phase.explorer:
            groups, explored = phase.explorer.explore(groups, context)
            groups, metrics = learner.score(groups), metrics | explored

    if phase.prober:
        with context.timing("probe"):
            groups, probed = phase.prober.probe(groups, context)
            metrics |= probed

    commit()
    with context.timing("credit"):
        groups, credited = with_credit(groups, phase)

    with context.timing("update"):
        with trainer.ahead.sampling(trainer.context(step + 1), trainer.method.plan(step + 1).group_size):
            updated = learner.update(groups, phase.loss, step)
        learner.publish()
        if phase.guide:
            updated |= phase.guide.learn(groups)

    named: Metrics = {"phase": phase.name} if phase.name else {}
    return groups, named | metrics | credited | updated | context.accounts()
