"""One correction for every sampler and any lag, against exact enumeration, and the guard on fresh rollouts."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import tiny
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from stridewise.core.arrays import as_tokens
from stridewise.core.guidance import Guidance
from stridewise.core.rollouts import rollouts_of
from stridewise.core.samples import Request
from stridewise.engine.actors import actor_for
from stridewise.engine.learner import correction
from stridewise.engine.learner.correction import TruncatedIS
from stridewise.engine.settings import LearnerSettings
from stridewise.utils.errors import RunError

PROMPT = as_tokens([tiny.BOS, 3])
VOCABULARY = 4
TEMPERATURE = 0.8


def actor(folder, dtype="float32", cap=2.0, **settings):
    settings = LearnerSettings(max_grad_norm=0, **settings)
    model = tiny.network(folder, dtype)
    return actor_for(model, settings, TEMPERATURE, None, True, correction=TruncatedIS(cap))


def gradient(module):
    return torch.cat([weight.grad.flatten() for weight in module.parameters()])


def gradient_of_update(policy, groups, loss, step):
    found = []
    with register_optimizer_step_pre_hook(lambda *_: found.append(gradient(policy.model.module))):
        metrics = policy.learner.update(groups, loss, step)
    return found[0], metrics


def sampled(policy, version=0):
    [samples] = policy.sampler.sample([Request(PROMPT, 8, 8, TEMPERATURE, 0)])
    advantages = np.random.default_rng(0).normal(size=(8, 8))
    rollouts = [
        replace(tiny.rollout(sample.tokens, advantage=advantage, weights_version=version), logprobs=sample.logprobs)
        for sample, advantage in zip(samples, advantages, strict=True)
    ]
    return [tiny.group(rollouts, PROMPT)]


def changed(groups, change):
    return [group.with_rollouts(map(change, group.rollouts)) for group in groups]


def tables(module, length):
    """For each place t, the log-probs of its token after every prefix, as [vocabulary] * (t + 1)."""
    sequences = torch.tensor([[*PROMPT, *tokens] for tokens in product(range(VOCABULARY), repeat=length - 1)])
    logprobs = (module(sequences).logits[:, len(PROMPT) - 1 :].double() / TEMPERATURE).log_softmax(-1)
    by_prefix = logprobs.reshape(*[VOCABULARY] * (length - 1), length, VOCABULARY)
    return [by_prefix[(slice(None),) * t + (0,) * (length - 1 - t) + (t,)] for t in range(length)]


@pytest.mark.parametrize(("length", "cap", "kl"), [(1, 1e9, 0), (3, 1e9, 0), (3, 1e9, 0.5), (3, 1.1, 0)])
def test_two_updates_late_the_expected_gradient_is_that_of_the_surrogate(tmp_path, length, cap, kl):
    """With μ the sampler, the objective is Σ_t E_{prefix ~ μ} [Σ_v π(v | prefix) Q^μ(prefix, v) - kl · KL(π ‖ π_ref)].

    For one token that is E_π[R] itself. The cap puts min(π, cap · μ) ∇log π in the place of ∇π.
    """
    folder = tiny.save_model(tmp_path, vocab_size=VOCABULARY)
    policy = actor(folder, cap=cap, lr=2e-3)
    plain = tiny.plain_model(folder)
    start = [table.detach() for table in tables(plain, length)]
    rewards = np.random.default_rng(0).normal(size=[VOCABULARY] * length)

    every_response = []
    for tokens in product(range(VOCABULARY), repeat=length):
        logprobs = np.array([start[t][tokens[: t + 1]] for t in range(length)])
        rollout = tiny.rollout(tokens, advantage=np.full(length, rewards[tokens]), weights_version=0)
        every_response.append(replace(rollout, logprobs=logprobs))
    for step in (1, 2):
        policy.learner.update([tiny.group(every_response, PROMPT)], tiny.loss(), step)

    plain.load_state_dict(policy.model.module.state_dict())
    expected = 0
    for rollout in every_response:
        metrics = policy.learner.accumulate([tiny.group([rollout], PROMPT)], tiny.loss(1, mean="constant", kl=kl))
        expected = expected + np.exp(rollout.logprobs.sum()) * gradient(policy.model.module)
        policy.model.module.zero_grad()
        assert metrics["logprob_gap"] > 1e-3

    values = [torch.from_numpy(rewards)]
    for table in start[:0:-1]:
        values.insert(0, (table.exp() * values[0]).sum(-1))
    objective = 0
    reach = torch.ones(())
    capped = False
    for log_mu, log_pi, q in zip(start, tables(plain, length), values, strict=True):
        pi = log_pi.exp()
        capped |= bool((pi > cap * log_mu.exp()).any())
        gain = pi * q if cap > 100 else torch.minimum(pi, cap * log_mu.exp()).detach() * log_pi * q
        objective = objective + (reach[..., None] * (gain - kl * pi * (log_pi - log_mu))).sum()
        reach = reach[..., None] * log_mu.exp()
    (-objective).backward()
    assert capped == (cap < 100)
    assert (expected - gradient(plain)).norm() < 1e-4 * gradient(plain).norm()


@pytest.mark.parametrize(("dtype", "least", "most"), [("float32", 0, 1e-5), ("bfloat16", 1e-4, 0.05)])
def test_the_built_in_sampler_is_corrected_by_its_rounding(tiny_model, monkeypatch, dtype, least, most):
    monkeypatch.setattr(correction, "NEGLIGIBLE", 0)
    groups = sampled(actor(tiny_model, dtype))
    unsampled = changed(groups, lambda r: replace(r, weights_version=None))
    corrected, _ = gradient_of_update(actor(tiny_model, dtype), groups, tiny.loss(), 1)
    plain, _ = gradient_of_update(actor(tiny_model, dtype), unsampled, tiny.loss(), 1)
    assert least <= (corrected - plain).norm() / plain.norm() < most


def test_a_guides_ratio_and_unsampled_tokens_are_left_alone(tiny_model):
    groups = sampled(actor(tiny_model))
    plain, _ = gradient_of_update(actor(tiny_model), groups, tiny.loss(), 1)

    guided = changed(groups, lambda r: replace(r, guidance=Guidance(("a",), np.full(8, -3.0)), weight=np.full(8, 0.5)))
    found, metrics = gradient_of_update(actor(tiny_model), guided, tiny.loss(), 1)
    torch.testing.assert_close(found, plain / 2)
    assert metrics["logprob_gap"] < 1e-5

    taught = changed(groups, lambda r: replace(r, weights_version=None, logprobs=np.zeros(8)))
    found, metrics = gradient_of_update(actor(tiny_model), taught, tiny.loss(), 1)
    assert torch.equal(found, plain)
    assert metrics["logprob_gap"] is None


@pytest.mark.parametrize("case", ["trained", "skipped", "last mini-batch", "among older ones"])
def test_the_guard_stops_for_fresh_rollouts_alone_and_before_any_weight_changes(tiny_model, case):
    policy = actor(tiny_model, lr=0.01)
    [group] = sampled(policy, version=4)
    wrong = [replace(r, logprobs=r.logprobs - 2) for r in group.rollouts]
    rollouts = {
        "trained": wrong,
        "skipped": [replace(r, advantage=np.zeros(8)) for r in wrong],
        "last mini-batch": [replace(r, logprobs=r.logprobs - 0.01) for r in group.rollouts[:4]] + wrong[4:],
        "among older ones": [replace(r, weights_version=3) for r in group.rollouts * 20] + wrong[:4],
    }[case]
    groups = [group.with_rollouts(rollouts)]
    loss = tiny.loss(mini_batches=2)
    before = [weight.clone() for weight in policy.model.module.parameters()]
    with pytest.raises(RunError, match=r"In step 5 .* more than rounding"):
        policy.learner.update(groups, loss, 5)
    assert all(map(torch.equal, before, policy.model.module.parameters()))

    metrics = policy.learner.update(groups, loss, 6)
    assert metrics["logprob_gap"] > 0.04
    if case == "trained":
        assert metrics["truncated"] == 1 and metrics["trained_tokens"] == sum(r.length for r in rollouts_of(groups))
