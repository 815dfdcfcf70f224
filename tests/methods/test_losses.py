"""Each loss and the mini-batches equal a slow obvious version, and a faulty loss function is named."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import stridewise
from stridewise.core.rollouts import rollouts_of
from stridewise.engine.learner import passes
from stridewise.engine.learner.correction import TruncatedIS
from stridewise.engine.learner.learner import TorchLearner
from stridewise.engine.learner.partition import mini_batches
from stridewise.engine.settings import LearnerSettings
from stridewise.methods.registry import MethodSettings
from stridewise.utils.errors import InputError

EXAMPLE = f"{Path(__file__).parents[2]}/examples/loss.py:soft_sequence"
LOW, HIGH, CAP, LR = 0.02, 0.03, 0.1, 2e-3


def user_loss(folder, parameters, expression):
    (folder / "mine.py").write_text(f"import torch\n\ndef mine({parameters}):\n    return {expression}\n")
    return f"{folder}/mine.py:mine"


def credited():
    """The responses have masks, weights and per-token advantages. One has no advantage, and one is cut off."""
    rng = np.random.default_rng(0)

    def credit(r, place):
        advantage, weight = rng.normal(size=len(r.mask)) * r.mask * (place != 2), rng.random(len(r.mask))
        return replace(r, advantage=advantage, weight=weight, cut_off=place == 1, weights_version=0)

    return [
        g.with_rollouts(credit(r, place) for place, r in enumerate(g.rollouts)) for g in tiny.random_groups(0, groups=2)
    ]


def gradient(module):
    return torch.cat([weight.grad.flatten() for weight in module.parameters()])


def obvious_policy_loss(kind, new, old, reference, advantage):
    ratio = (new - old).exp()
    if kind == "cispo":
        return -ratio.detach().clamp(max=1 + HIGH) * advantage * new
    if kind == "mine":
        return ((new - reference + 1).sum() ** 2 * (1 + advantage.sum())).expand(len(new)) / 100
    if kind == "gspo":
        ratio = (ratio.prod() ** (1 / len(new))).detach() * new.exp() / new.exp().detach()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - LOW, 1 + HIGH) * advantage)


def obvious_gradients(folder, parts, kind, mean):
    module, start = tiny.plain_model(folder), tiny.plain_model(folder)
    adam = torch.optim.AdamW(module.parameters(), lr=LR, weight_decay=0)
    for part in parts * 2:
        sums, lengths = [], []
        for group in part:
            for r in (r for r in group.rollouts if not r.cut_off):
                every, first = (tiny.plain_logprobs(m, group.prompt, r.tokens)[r.mask] for m in (module, start))
                new, old = (values[range(r.length), r.tokens[r.mask]] for values in (every, first.detach()))
                advantage, weight = (torch.from_numpy(values[r.mask]) for values in (r.advantage, r.weight))
                losses = obvious_policy_loss(kind, new, old, old, advantage) * weight
                losses += 0.3 * (new - old).exp() * ((old - new).exp() - (old - new) - 1)
                losses *= old.exp().clamp(max=CAP)
                sums.append((losses + 0.01 * (every.exp() * every).sum(-1)).sum())
                lengths.append(r.length)
        divisors = {
            "token": sum(lengths),
            "sequence": torch.tensor(lengths) * len(lengths),
            "constant": 12 * len(list(rollouts_of(part))),
        }
        (torch.stack(sums) / divisors[mean]).sum().backward()
        yield gradient(module)
        adam.step()
        adam.zero_grad()


@pytest.mark.parametrize(
    ("kind", "mean", "architecture"),
    [
        ("ppo", "constant", "llama"),
        ("cispo", "token", "llama"),
        ("gspo", "sequence", "llama"),
        ("mine", "token", "llama"),
        ("gspo", "token", "granite"),
    ],
)
def test_mini_batches_equal_the_obvious_version_however_they_are_split(tmp_path, monkeypatch, kind, mean, architecture):
    folder, groups = tiny.save_model(tmp_path / "model", architecture), credited()
    own = "(logprobs - ref_logprobs + mask).sum(-1) ** 2 * (1 + advantages.sum(-1)) / 100"
    name = user_loss(tmp_path, "logprobs, ref_logprobs, advantages, mask", own) if kind == "mine" else kind
    terms = {"kl": 0.3, "entropy": 0.01, "clip_low": LOW, "clip_high": HIGH, "mask_cut_off": True}
    loss = tiny.loss(kind=name, mean=mean, mini_batches=3, updates=2, **terms)
    expected = list(obvious_gradients(folder, mini_batches(groups, 3, 7), kind, mean))
    for tokens, logits in ((1000, 2**26), (1000, 3 * len(tiny.WORDS)), (1, 2**26)):
        monkeypatch.setattr(passes, "LOGITS_AT_ONCE", logits)
        model, settings = tiny.network(folder), LearnerSettings(lr=LR, max_grad_norm=0, micro_batch_tokens=tokens)
        learner = TorchLearner(model, settings, 1.0, None, tiny.network(folder), correction=TruncatedIS(CAP, 100))
        found = []
        with register_optimizer_step_pre_hook(lambda *_, m=model, found=found: found.append(gradient(m.module))):
            metrics = learner.update(groups, loss, 7)
        for ours, theirs in zip(found, expected, strict=True):
            assert (ours - theirs).norm() < 2e-3 * theirs.norm()
        assert metrics["trained_tokens"] == sum(r.length for r in rollouts_of(groups) if not r.cut_off)
        assert (metrics["clip_fraction"] > 0) == (kind != "mine")


@pytest.mark.parametrize("count", [2, 5, 12, 100])
def test_mini_batches_are_even_disjoint_and_set_by_the_step(count):
    groups = tiny.random_groups(0)

    def split(step):
        return [list(rollouts_of(part)) for part in mini_batches(groups, count, step)]

    assert len(split(1)) == min(count, 12) and np.ptp([len(part) for part in split(1)]) <= 1
    assert sorted(id(r) for part in split(1) for r in part) == sorted(map(id, rollouts_of(groups)))
    assert split(1) == split(1) and any(split(1) != split(step) for step in (2, 3, 4))


def test_a_loss_of_whole_responses_runs_the_body_once_and_keeps_no_logits(tiny_model, monkeypatch):
    monkeypatch.setattr(passes, "LOGITS_AT_ONCE", 3 * len(tiny.WORDS))
    model, bodies, rows = tiny.network(tiny_model), [], []
    model.module.base_model.register_forward_hook(lambda *_: bodies.append(1))
    real = passes.token_statistics
    monkeypatch.setattr(passes, "token_statistics", lambda x, *rest: rows.append(len(x)) or real(x, *rest))
    TorchLearner(model, LearnerSettings(), 1.0, None).update(credited(), tiny.loss(kind="gspo"), 7)
    assert (len(bodies), max(rows)) == (1, 3)


def test_a_users_loss_sees_responses_with_no_advantage_and_may_use_only_the_entropy(tiny_model, tmp_path):
    groups, gradients = credited(), []
    for loss in (tiny.loss(kind=user_loss(tmp_path, "entropy", "-entropy")), tiny.loss(entropy=1)):
        model = tiny.network(tiny_model)
        unweighted = {"weight": None, "weights_version": None}
        flat = [
            g.with_rollouts(replace(r, advantage=0 * r.advantage, **unweighted) for r in g.rollouts) for g in groups
        ]
        TorchLearner(model, LearnerSettings(), 1.0, None).accumulate(flat, loss)
        gradients.append(gradient(model.module))
    assert gradients[0].norm() > 0.01
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("parameters", "expression", "message"),
    [
        ("logprobs", "logprobs.mean()", r"returned the shape \[\] for log-probs"),
        ("logprobs", "logprobs[:, None]", r"returned the shape \[1, 1, "),
        ("logprobs", "logprobs, {}", "returned a tuple"),
        ("logprobs", "logprobs.log()", "returned a NaN"),
        ("logprobs, old_logprobs", "(logprobs - old_logprobs).sqrt()", "has a NaN or an infinite gradient"),
        ("logprobs", "logprobs.detach()", "returned a value with no gradient"),
        ("logprobs", "1 / 0", "raised ZeroDivisionError"),
        ("log_probs", "0", "has the parameter 'log_probs'.*Did you mean 'logprobs'"),
        ("advantages", "0", "can have no gradient"),
    ],
)
def test_a_faulty_function_is_named(tiny_model, tmp_path, parameters, expression, message):
    learner = TorchLearner(tiny.network(tiny_model), LearnerSettings(), 1.0, None)
    with pytest.raises(InputError, match=rf"The loss .*mine\.py:mine {message}"):
        learner.update(credited(), tiny.loss(kind=user_loss(tmp_path, parameters, expression)), 1)


@pytest.mark.parametrize(
    ("kind", "message"),
    [("gsop", "ppo, gspo, cispo or file"), ("gone.py:f", "no such file"), (EXAMPLE + "s", "has no function")],
)
def test_a_missing_loss_is_found_before_the_weights_load(tiny_data, tmp_path, kind, message):
    folder = tiny.save_model(tmp_path / "model")
    (folder / "model.safetensors").write_text("These are no weights.")
    with pytest.raises(InputError, match=message):
        stridewise.train(model=folder, data=tiny_data, out=tmp_path / "run", settings={"loss.kind": kind})


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"clip_low": 0.1}, "loss.clip_low can change nothing"),
        ({"clip_low": 0.1, "updates": 2}, None),
        ({"kind": "gspo", "mini_batches": 4, "clip_low": 3e-4, "clip_high": 4e-4}, None),
        ({"kind": "gspo", "mini_batches": 4}, "hardly ever clip"),
        ({"kind": "cispo"}, "has the gradient of ppo"),
        ({"kind": "cispo", "updates": 2, "clip_low": 0.1}, "loss.clip_low has no effect"),
        ({"kind": EXAMPLE, "clip_high": 0.3}, "loss.clip_high has no effect"),
    ],
)
def test_a_setting_that_cannot_act_gets_a_warning(settings, words):
    assert [words in warning for warning in MethodSettings(loss=settings).warnings()] == [True] * bool(words)


def test_the_example_trains_and_four_mini_batches_clip(tiny_model, tiny_data, tmp_path):
    def train(name, settings):
        small = {"steps": 1, "prompts": 8, "group_size": 16, "max_new_tokens": 8, "lr": 0.02, "device": "cpu"}
        run = stridewise.train(model=tiny_model, data=tiny_data, out=tmp_path / name, settings=small | settings)
        return json.loads((run.folder / "metrics.jsonl").read_text().splitlines()[-1])

    plain, clipped = train("plain", {}), train("clipped", {"loss.mini_batches": 4})
    assert plain["clip_fraction"] == 0 < clipped["clip_fraction"]
    assert clipped["logprob_gap"] < 1e-4 and clipped["nll"] == pytest.approx(plain["nll"], rel=1e-4)
    assert train("own", {"loss.kind": EXAMPLE})["grad_norm"] == pytest.approx(plain["grad_norm"], rel=1e-4)
