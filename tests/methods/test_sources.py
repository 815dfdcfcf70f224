"""The trainer takes its groups from any RolloutSource, and updates only models that have a learner."""

from dataclasses import replace

import pytest
import tiny
from methods.test_episodes import Tool

from stridewise.config.resolve import resolve
from stridewise.core.protocols import POLICY, Actor
from stridewise.core.rollouts import rollouts_of
from stridewise.engine.actors import sampler_for
from stridewise.engine.model.source import ModelSource
from stridewise.engine.settings import ModelSettings
from stridewise.methods.registry import MethodSettings
from stridewise.trainer.context import RolloutContext
from stridewise.trainer.data_order import Order
from stridewise.trainer.play import Sampling
from stridewise.trainer.sources import FreshRollouts, RolloutsAhead
from stridewise.trainer.trainer import Trainer


class Replaying(FreshRollouts):
    """Each step gets its own groups, and those of the step before."""

    earlier = ()

    def groups(self, context, group_size):
        fresh = super().groups(context, group_size)
        replayed, self.earlier = self.earlier, fresh
        return [*fresh, *replayed]


class RecordingLearner:
    def __init__(self):
        self.rollouts = {}

    def update(self, groups, loss, step):
        self.rollouts[step] = list(rollouts_of(groups))
        return {"flops": 0}

    def publish(self):
        pass


@pytest.fixture
def trainer(tiny_model):
    tokenizer = ModelSource(ModelSettings(model=tiny_model)).tokenizer
    rollouts = RolloutContext(Tool(), tokenizer, Order([tiny.PROBLEM], 1, 0), Sampling(2, 6, 1.0), 0)
    actor = Actor(sampler_for(tiny.network(tiny_model)), None, RecordingLearner())
    return Trainer(resolve(MethodSettings, {}).plan(), {POLICY: actor}, rollouts)


@pytest.mark.parametrize(
    ("source", "versions"),
    [
        (FreshRollouts(), [[0, 0], [1, 1], [2, 2]]),
        (RolloutsAhead(last_step=3), [[0, 0], [0, 0], [1, 1]]),
        (Replaying(), [[0, 0], [1, 1, 0, 0], [2, 2, 1, 1]]),
    ],
)
def test_rollouts_reach_the_learner_with_their_versions_and_are_paid_for_once(trainer, source, versions):
    trainer = replace(trainer, source=source)
    for step, expected in enumerate(versions, 1):
        collected = trainer.collect(step)
        metrics = trainer.learn(collected).metrics
        rollouts = trainer.learners[POLICY].rollouts[step]
        assert [rollout.weights_version for rollout in rollouts] == expected
        assert metrics["sampled_tokens"] == sum(rollout.length for rollout in rollouts[:2])
        assert len(collected.scored.groups) == 1


def test_a_phase_of_a_frozen_model_makes_no_update(trainer):
    frozen = replace(trainer.actors[POLICY], learner=None)
    plan = trainer.plan.changed(lambda phase: replace(phase, model="teacher"))
    trainer = replace(trainer, plan=plan, actors={**trainer.actors, "teacher": frozen})
    assert trainer.step(1).metrics["sampled_tokens"] > 0
    assert list(trainer.learners) == list(trainer.state) == [POLICY] and not trainer.learners[POLICY].rollouts
