"""One training step. It names no method and no engine, and every rank runs it on the whole step."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from stridewise.core.arrays import Metrics
from stridewise.core.columns import Column
from stridewise.core.diagnostics import IdleCheck
from stridewise.core.protocols import POLICY, Actor, Stateful
from stridewise.core.rollouts import Group
from stridewise.trainer.context import RolloutContext, StepContext
from stridewise.trainer.metrics import describe
from stridewise.trainer.plan import Phase, Plan, with_bonuses, with_credit
from stridewise.trainer.rescoring import ScoredBatch
from stridewise.trainer.reward_failures import RewardFailures
from stridewise.trainer.sources import FreshRollouts, RolloutSource


@dataclass(frozen=True)
class Collected:
    """A step's groups before their credit. Nothing has changed yet, so the step can still be dropped and run again."""

    context: StepContext
    groups: Sequence[Group]
    metrics: Metrics
    scored: ScoredBatch | None
    """The first groups that this rank sampled for the step, which were graded together."""


@dataclass(frozen=True)
class StepResult:
    groups: Sequence[Group]
    """The credited groups."""
    metrics: Metrics


@dataclass(frozen=True)
class Trainer:
    plan: Plan
    actors: Mapping[str, Actor]
    rollouts: RolloutContext
    source: RolloutSource = field(default_factory=FreshRollouts)
    stored_columns: Sequence[Column[Any]] | None = None
    """The methods' columns that are stored with the rollouts. With None, no rollouts are stored."""
    idle_checks: Sequence[IdleCheck] = ()
    store_entropy: bool = False
    """Whether every rollout gets its entropies, even if the phase reads none."""
    _failures: RewardFailures = field(default_factory=RewardFailures)

    def step(self, step: int) -> StepResult:
        return self.learn(self.collect(step))

    def collect(self, step: int) -> Collected:
        """Get the step's graded groups, then explore and probe."""
        phase = self.plan.phase(step)
        context = self._context(step)

        with context.timing("rollout"):
            group_size = self._group_size(step)
            groups = self.source.groups(context, group_size) if group_size else []
            self._failures.count_step(context.rolled_out, self.rollouts.trainer_state(step - 1))
            scored = self._scored_batch(context)
            groups = self._with_entropies(groups, phase, POLICY, context)
            metrics = describe(_fresh(groups))  # before an explorer picks among them, so that methods compare fairly
            for explorer in phase.explorers:
                groups, explorer_metrics = explorer.explore(groups, context)
                groups = self._with_entropies(groups, phase, phase.model, context)
                metrics |= explorer_metrics

        if phase.prober:
            with context.timing("probe"):
                groups, prober_metrics = phase.prober.probe(with_bonuses(groups, phase), context)
                metrics |= prober_metrics

        return Collected(context, groups, metrics, scored)

    def learn(self, collected: Collected) -> StepResult:
        """Credit the groups, update the model, and publish its weights. A frozen model stays as it is."""
        context = collected.context
        step = context.step
        phase = self.plan.phase(step)
        learner = self.actors[phase.model].learner

        metrics: Metrics = {"phase": phase.name} if phase.name else {}
        metrics |= collected.metrics
        metrics |= self.rollouts.order.observe(step, context.rolled_out)  # before the next step is sampled ahead
        if self.rollouts.prefixes:
            metrics |= self.rollouts.prefixes.observe(context.rolled_out)

        with context.timing("credit"):
            groups, credit_metrics = with_credit(collected.groups, phase)
            metrics |= credit_metrics
            metrics |= self.source.observe(step, groups)

        with context.timing("update"):
            if learner:
                with self._preparing(step + 1):
                    update_metrics = learner.update(groups, phase.loss, step)
                learner.publish()
                context.flops += int(update_metrics.pop("flops", None) or 0)
                if phase.model != POLICY:
                    update_metrics.pop("entropy", None)  # That metric is the policy's.
                metrics |= update_metrics
            if phase.guide:
                metrics |= phase.guide.learn(_fresh(groups))

        return StepResult(groups, metrics | context.costs())

    @property
    def learners(self) -> dict[str, Stateful]:
        """The learners of the models that are trained, by the models' names."""
        return {name: actor.learner for name, actor in self.actors.items() if actor.learner}

    @property
    def state(self) -> dict[str, Stateful]:
        """Everything that a checkpoint keeps, by the name of its folder there."""
        return {**self.learners, **self.plan.state}

    def _context(self, step: int, weights_version: int | None = None) -> StepContext:
        phase = self.plan.phase(step)
        return StepContext(self.rollouts, self.actors, step, phase.guide, phase.bonuses, weights_version)

    def _group_size(self, step: int) -> int:
        override = self.plan.phase(step).group_size
        return self.rollouts.sampling.group_size if override is None else override

    def _preparing(self, next_step: int) -> AbstractContextManager[None]:
        """Let the source work for the next step during an update, while the samplers hold the weights before it."""
        group_size = self._group_size(next_step)
        if not group_size:
            return nullcontext()
        return self.source.preparing(self._context(next_step, weights_version=next_step - 2), group_size)

    def _with_entropies(self, groups: Sequence[Group], phase: Phase, model: str, context: StepContext) -> list[Group]:
        if phase.reads_entropy or self.store_entropy:
            return context.with_entropies(groups, model)
        return list(groups)

    def _scored_batch(self, context: StepContext) -> ScoredBatch | None:
        groups = list(context.rolled_out)
        if not groups:
            return None
        return ScoredBatch(self.rollouts.ranks.share(groups), self.rollouts.trainer_state(context.step - 1))


def _fresh(groups: Sequence[Group]) -> list[Group]:
    return [group for group in groups if not group.replayed]
