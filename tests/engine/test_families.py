"""On hybrids, mixtures of experts and models that cap their logits, the sampler and the learner equal a plain pass."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch

from stridewise.core.arrays import as_tokens
from stridewise.core.rollouts import Rollout
from stridewise.core.samples import Request
from stridewise.engine.actors import sampler_for
from stridewise.engine.learner import passes
from stridewise.engine.learner.learner import TorchLearner
from stridewise.engine.learner.scorer import TorchScorer
from stridewise.engine.settings import LearnerSettings

FAST = ("gemma3_text", "qwen3_moe")
PROMPTS = [as_tokens(prompt) for prompt in ([1], [1, 7, 4, 11, 8, 8, 9, 3, 5], [1, 7, 3])]
REQUESTS = [Request(prompt, 3, 10, 0.7, seed, frozenset({tiny.EOS, 5})) for seed, prompt in enumerate(PROMPTS)]


@pytest.fixture(scope="module", params=tiny.devices())
def device(request):
    return request.param


@pytest.fixture(scope="module", params=tiny.FAMILIES)
def folder(request, tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"), request.param, **tiny.FAMILIES[request.param])


def sampled_groups(model):
    results = sampler_for(model).sample(REQUESTS)
    return [tiny.group(map(Rollout.of, samples), prompt) for prompt, samples in zip(PROMPTS, results, strict=True)]


def plain_logprobs(plain, group, rollout):
    return tiny.plain_logprobs(plain, group.prompt, rollout.tokens, 0.7)[range(rollout.length), rollout.tokens]


def test_the_sampler_the_scorer_and_the_learner_equal_a_plain_pass_over_each_response(folder, device, monkeypatch):
    """The plain pass sees one response at a time, so none of them depends on its neighbours."""
    monkeypatch.setattr(passes, "LOGITS_AT_ONCE", 7 * len(tiny.WORDS))
    model = tiny.network(folder, device=device)
    plain = tiny.plain_model(folder)
    assert model.fast == (plain.config.model_type in FAST)
    groups = sampled_groups(model)
    assert len({rollout.length for group in groups for rollout in group.rollouts}) > 2

    rng = np.random.default_rng(0)
    scores = iter(TorchScorer(model).score(groups, 0.7))
    credited = []
    for group in groups:
        for rollout in group.rollouts:
            expected = plain_logprobs(plain, group, rollout)
            np.testing.assert_allclose(rollout.logprobs, expected.detach(), atol=5e-5)
            np.testing.assert_allclose(next(scores).logprobs, expected.detach(), atol=5e-5)
            advantage = rng.normal(size=rollout.length).astype(np.float32)
            (-expected @ torch.from_numpy(advantage)).backward()
            graded = tiny.rollout(rollout.tokens, advantage=advantage, weights_version=0)
            credited.append(group.with_rollouts([replace(graded, logprobs=rollout.logprobs)]))

    for checkpointing, budget in ((False, 4000), (True, 40)):
        model = tiny.network(folder, device=device, gradient_checkpointing=checkpointing)
        learner = TorchLearner(model, LearnerSettings(micro_batch_tokens=budget), 0.7, None)
        tokens = learner.accumulate(credited, tiny.loss(mean="token"))["trained_tokens"]
        for name, weight in model.trainable().items():
            expected = plain.get_parameter(name).grad / tokens
            torch.testing.assert_close(weight.grad.cpu(), expected, atol=2e-5, rtol=1e-3, msg=name)


@pytest.mark.parametrize(
    ("folder", "lora"),
    [("qwen3_5_text", 0), ("qwen3_5_text", 2), ("qwen3_moe", 0), ("qwen3_moe", 2), ("gpt_oss", 2), ("gemma4_text", 0)],
    indirect=["folder"],
)
def test_in_bfloat16_the_sampler_and_the_learner_are_near_a_plain_pass(folder, device, lora):
    """The median is compared, because rounding can send a token to another expert."""
    model = tiny.network(folder, "bfloat16", device, lora=lora)
    plain = tiny.plain_model(folder)
    groups = sampled_groups(model)
    with torch.no_grad():
        expected = torch.cat([plain_logprobs(plain, group, r) for group in groups for r in group.rollouts])
    sampled = np.concatenate([rollout.logprobs for group in groups for rollout in group.rollouts])
    learnt, _ = passes.run_pass(model, groups, 0.7, lambda _, logprobs, __: logprobs.sum())
    for found in (torch.from_numpy(sampled), learnt.cpu()):
        assert (found - expected).abs().median() < 0.03
    assert all(weight.grad.isfinite().all() for weight in model.trainable().values())
