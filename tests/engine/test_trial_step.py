"""A forecast is compared with a plain one: autograd on transformers' model, and sums over every possible response."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch

from stridewise.analysis.forecast import changes_by_problem, informative, mean_estimate, target_kl
from stridewise.config.configs import AuditConfig
from stridewise.config.resolve import resolve
from stridewise.core.problems import Problem
from stridewise.core.rollouts import rollouts_of
from stridewise.engine.learner.correction import DEFAULT_CORRECTION
from stridewise.engine.learner.trial_step import TrialStep, scale_for
from stridewise.engine.memory.machine import Machine
from stridewise.engine.model.source import ModelSource
from stridewise.engine.settings import LearnerSettings
from stridewise.jobs.audit.forecasting import fitted
from stridewise.jobs.planning.workload import Workload
from stridewise.utils.errors import RunError

KL = 0.01


def credited(seed):
    rng = np.random.default_rng(seed)
    groups = tiny.random_groups(seed, groups=2, size=3)
    return [g.with_rollouts(replace(r, advantage=rng.normal(size=len(r.tokens))) for r in g.rollouts) for g in groups]


def distributions(model, groups):
    return [tiny.plain_logprobs(model, g.prompt, r.tokens)[r.mask] for g in groups for r in g.rollouts]


def chosen(model, groups):
    pairs = zip(distributions(model, groups), rollouts_of(groups), strict=True)
    return [logprobs[range(r.length), r.tokens[r.mask]] for logprobs, r in pairs]


def plain_log_ratios(folder, batches, judged_on):
    model = tiny.plain_model(folder)
    gradients = []
    for batch in batches:
        advantages = torch.cat([torch.tensor(r.advantage[r.mask]) for r in rollouts_of(batch)])
        objective = (torch.cat(chosen(model, batch)) * advantages).mean()
        gradients.append(torch.nn.utils.parameters_to_vector(torch.autograd.grad(objective, model.parameters())))
    gradients = torch.stack(gradients)
    direction = gradients.mean(0) / (gradients.square().mean(0).sqrt() + 1e-8)

    with torch.no_grad():
        start = torch.nn.utils.parameters_to_vector(model.parameters())
        before = torch.cat(distributions(model, judged_on))
        moved = copy.deepcopy(model)
        scale = 1e-4
        for _ in range(6):
            torch.nn.utils.vector_to_parameters(start + scale * direction, moved.parameters())
            kl = (before.exp() * (before - torch.cat(distributions(moved, judged_on)))).sum(-1).mean()
            scale *= float(KL / kl) ** 0.5
        pairs = zip(chosen(moved, judged_on), chosen(model, judged_on), strict=True)
        return np.array([float((after - old).sum()) for after, old in pairs])


def trial(model, judged_on, **settings):
    return TrialStep(model, LearnerSettings(**settings), 1.0, DEFAULT_CORRECTION, judged_on)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 0.04), ("float16", 0.1)])
def test_the_step_is_adams_at_the_target_kl(tiny_model, dtype, tolerance):
    batches = [credited(seed) for seed in range(3)]
    judged_on = credited(3)
    found = trial(tiny.network(tiny_model, dtype), judged_on).log_ratios(batches, tiny.loss(), KL)
    expected = plain_log_ratios(tiny_model, batches, judged_on)
    assert np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("power", [1, 2, 3.9, 4, 9])
def test_the_size_is_found_however_steeply_the_kl_grows(power):
    for size in (2e-7, 3e-5, 2e-4, 0.03):

        def kl_at(scale, size=size):
            return KL * (0.2 * (scale / size) ** 2 + 0.8 * (scale / size) ** power)

        assert kl_at(scale_for(kl_at, KL)) == pytest.approx(KL, rel=0.05)
    with pytest.raises(RunError, match="No step was found"):
        scale_for(lambda scale: 3 * KL * (scale > 1e-3), KL)


def test_an_adapter_moves_toward_its_credit_and_is_put_back(tiny_model):
    model = tiny.network(tiny_model, lora=2)
    weights = copy.deepcopy(model.module.state_dict())
    liked, disliked = (tiny.rollout([token] * 3, advantage=np.full(3, sign)) for token, sign in ((3, 1.0), (4, -1.0)))
    groups = [tiny.group([liked, disliked])]
    step = trial(model, groups, lora=2)
    up, down = step.log_ratios([groups], tiny.loss(kl=0.1), KL)
    assert up > 0 > down
    assert all(torch.equal(weight, weights[name]) for name, weight in model.module.state_dict().items())
    no_credit = [tiny.group([replace(liked, advantage=np.zeros(3))])]
    assert not step.log_ratios([no_credit], tiny.loss(), KL).any()


def test_the_interval_holds_the_exact_change():
    """Each problem has six possible responses, and some are not judged."""
    rng = np.random.default_rng(0)
    rewards = np.array([0, 0, 0, 0.5, 1, 1])

    def policies(problems):
        before = rng.dirichlet(np.full(6, 2.0), problems)
        after = before * np.exp(0.6 * rewards + rng.normal(0, 0.5, before.shape))
        return before, after / after.sum(axis=1, keepdims=True)

    before, after = policies(100_000)
    exact = ((after - before) @ rewards).mean()
    estimates = []
    for _ in range(100):
        groups = []
        log_weights = {}
        for number, (old, new) in enumerate(zip(*policies(32), strict=True)):
            drawn = rng.choice(6, 4, p=old)
            rollouts = [tiny.rollout([token], float(rewards[token])) for token in drawn]
            log_weights |= dict(zip(rollouts, np.log(new / old)[drawn], strict=True))
            groups.append(
                replace(tiny.group([*rollouts, tiny.rollout([0], None)]), problem=Problem(str(number), (), ""))
            )
        log_ratios = np.array([log_weights[r] for r in rollouts_of(informative(groups))])
        estimates.append(mean_estimate(changes_by_problem(groups, log_ratios)))
    assert np.mean([found.value for found in estimates]) == pytest.approx(exact, rel=0.07)
    assert sum(found.interval[0] < exact < found.interval[1] for found in estimates) >= 89


def test_long_responses_take_a_smaller_step():
    assert [target_kl([tiny.rollout([3] * length)]) for length in (20, 100, 2000)] == [0.01, 0.01, 0.0005]


@pytest.mark.parametrize(("gib", "lora"), [(80, 0), (24, 16), (2, None)])
def test_the_forecast_fits_the_card(tiny_model, gib, lora):
    """The sizes are those of a model of 1.7B weights."""
    config = resolve(AuditConfig, {"model": tiny_model, "data": "arithmetic", "optimizer": "adamw-8bit"})
    source = ModelSource(config.model)
    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "vocab_size": 151_936}
    source.config.update(sizes | {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128})
    if lora is None:
        with pytest.raises(RunError, match="Even with LoRA"):
            fitted(config, source, Machine.of_size(gib), Workload())
    else:
        assert fitted(config, source, Machine.of_size(gib), Workload()).learner.lora == lora
