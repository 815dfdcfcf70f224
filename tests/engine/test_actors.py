"""Scores, frozen models, episodes of several rows and the count of FLOPs, each against a plain version."""

from dataclasses import replace
from unittest import mock

import episodes
import numpy as np
import pytest
import tiny
import torch
from torch.utils.flop_counter import FlopCounterMode

from stridewise.core.arrays import as_tokens
from stridewise.core.cost import Work
from stridewise.core.samples import Request
from stridewise.engine.actors import ActorSpec, load_actors
from stridewise.engine.learner import scorer
from stridewise.engine.learner.learner import TorchLearner
from stridewise.engine.memory.machine import Machine
from stridewise.engine.memory.parts import Footprint
from stridewise.engine.memory.shape import shape_of
from stridewise.engine.model.cost import cost_of
from stridewise.engine.model.source import ModelSource
from stridewise.engine.settings import LearnerSettings, ModelSettings


def loaded(folder, dtype="float32", **specs):
    settings = ModelSettings(model=str(folder), dtype=dtype, device="cpu")
    source = ModelSource(settings)
    return load_actors({name: ActorSpec(source, **spec) for name, spec in specs.items()}, settings, 1.0)


@pytest.mark.parametrize("kind", ["llama", "gpt_neox"])
def test_scores_equal_a_plain_forward_pass(tmp_path, kind):
    folder = tiny.save_model(tmp_path, kind)
    groups = episodes.random_episodes()
    repeated = groups[0].rollouts[0]
    groups += [tiny.group([]), tiny.group([tiny.rollout([]), repeated, tiny.rollout([4], mask=[0]), repeated])]
    for budget in (1, 1000):
        model = loaded(folder, policy={"learner": LearnerSettings(micro_batch_tokens=budget)})["policy"]
        episodes.assert_plain(model.scorer.score(groups, 0.7), folder, groups, 0.7)
    assert model.scorer.score([], 1.0) == []


def test_responses_with_a_long_common_beginning_are_scored_in_one_pass(tiny_model):
    response = np.random.default_rng(0).integers(3, 12, 800)
    probes = [
        tiny.rollout([*response[:end], 9, 4], mask=[0] * (end + 1) + [1]) for end in range(100, len(response), 100)
    ]
    with mock.patch.object(scorer, "run_pass", wraps=scorer.run_pass) as passes:
        scores = loaded(tiny_model, frozen={})["frozen"].scorer.score([tiny.group(probes)], 1.0)
    assert passes.call_count == 1
    episodes.assert_plain(scores, tiny_model, [tiny.group(probes)], 1.0)


@pytest.mark.parametrize(
    ("kind", "mean", "whole_responses"),
    [
        ("llama", "token", False),
        ("llama", "sequence", False),
        ("llama", "constant", False),
        ("llama", "sequence", True),
        ("gpt_neox", "token", True),
    ],
)
def test_an_episode_of_several_rows_counts_once_and_each_row_has_its_own_context(tmp_path, kind, mean, whole_responses):
    folder = tiny.save_model(tmp_path, kind)
    groups = episodes.random_episodes()
    expected = episodes.plain_gradient(folder, groups, mean, whole_responses)
    for budget in (1, 1000):
        model = tiny.network(folder)
        learner = TorchLearner(model, LearnerSettings(micro_batch_tokens=budget), 1.0, None)
        learner.accumulate(groups, episodes.loss(mean, whole_responses))
        torch.testing.assert_close({n: w.grad for n, w in model.trainable().items()}, expected, atol=2e-6, rtol=1e-4)


def test_a_frozen_model_takes_two_bytes_a_weight_as_its_plan_says(tiny_model):
    teacher = loaded(tiny_model, "bfloat16", teacher={"samples": False})["teacher"]
    teacher.scorer.score(tiny.random_groups(0), 1.0)
    weights = list(teacher.model.module.parameters())
    assert teacher.learner is None and not any(weight.requires_grad or weight.grad is not None for weight in weights)
    assert all(weight.element_size() == 2 for weight in weights if weight.ndim > 1)

    footprint = Footprint(shape_of(teacher.model.module.config, None), None, Machine("cpu", 0), 2)
    assert sum(footprint.held(False).values()) == pytest.approx(sum(weight.nbytes for weight in weights), rel=0.02)
    assert sum(footprint.held(False, shares_base=True).values()) == 0


@pytest.mark.parametrize("lora", [0, 2])
@pytest.mark.parametrize("samples", [False, True])
def test_a_frozen_start_stays_as_it_was_and_shares_an_adapters_base(tiny_model, lora, samples):
    actors = loaded(tiny_model, start={"samples": samples}, policy={"learner": LearnerSettings(lora=lora, lr=0.03)})
    start, policy = actors.values()
    groups = episodes.random_episodes()[1:2]
    for step in (1, 2):
        assert policy.learner.update(groups, tiny.loss(), step)["grad_norm"] > 0
        policy.learner.publish()
        scores = start.scorer.score(groups, 1.0)
        episodes.assert_plain(scores, tiny_model, groups, 1.0)
    assert np.abs(policy.scorer.score(groups, 1.0)[0].logprobs - scores[0].logprobs).max() > 0.01

    memory = [{weight.data_ptr() for weight in actor.model.module.parameters()} for actor in (start, policy)]
    assert memory[0] <= memory[1] if lora else memory[0].isdisjoint(memory[1])
    assert start.cost == loaded(tiny_model, alone={})["alone"].cost
    if samples:
        [[sample]] = start.sampler.sample([Request(as_tokens([1, 7]), 1, 4, 1.0, 0)])
        episodes.assert_plain([sample], tiny_model, [tiny.group([tiny.rollout(sample.tokens)], [1, 7])], 1.0)


def matmul_flops(work):
    with FlopCounterMode(display=False) as counter:
        result = work()
    counts = counter.get_flop_counts()["Global"]
    return result, sum(count for operation, count in counts.items() if "attention" not in str(operation))


@pytest.mark.parametrize(
    ("settings", "loss"),
    [({}, {}), ({}, {"kl": 0.1, "updates": 2, "mini_batches": 2}), ({"target_kl": 1e-3}, {})],
)
def test_the_updates_flops_are_those_that_torch_counts(tiny_model, settings, loss):
    """Torch counts padded attention, so both leave attention out. It also misses the head's `addmm_`."""

    def actor(budget):
        policy = {"learner": LearnerSettings(micro_batch_tokens=budget, **settings), "needs_reference": True}
        with mock.patch("stridewise.engine.model.cost._attention_width", return_value=0):
            return loaded(tiny_model, policy=policy)["policy"]

    groups = [g.with_rollouts(replace(r, advantage=r.entropy) for r in g.rollouts) for g in tiny.random_groups(0, 2, 2)]
    policy = actor(1000)
    metrics, counted = matmul_flops(lambda: policy.learner.update(groups, tiny.loss(**loss), 1))
    counted += 2 * policy.cost.head * metrics["trained_tokens"] * loss.get("updates", 1)
    assert metrics["flops"] == pytest.approx(counted, rel=0.01)
    assert actor(1).learner.update(groups, tiny.loss(**loss), 1)["flops"] == metrics["flops"]


def test_only_a_tokens_own_experts_count(tmp_path):
    folder = tiny.save_model(tmp_path, "mixtral", num_local_experts=4, num_experts_per_tok=2)
    cost = cost_of(tiny.network(folder))
    attention, router, expert = 2 * 32 * 32 + 2 * 32 * 16, 32 * 4, 3 * 32 * 48
    assert (cost.body, cost.head, cost.attention) == (2 * (attention + router + 2 * expert), 12 * 32, 2 * 4 * 8)
    assert cost.backward(Work(5, 3, 15)) == 2 * cost.forward(Work(5, 3, 15))
