from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from stridewise.core.arrays import as_tokens
from stridewise.core.rollouts import rollouts_of
from stridewise.core.samples import Request
from stridewise.engine.actors import actor_for
from stridewise.engine.settings import LearnerSettings
from stridewise.methods.grpo import GrpoCredit, GrpoSettings
from stridewise.methods.losses import LossSettings, build_loss
from stridewise.trainer.plan import Phase, with_credit

LOSSES = {
    "token": tiny.loss(),
    "sequence": tiny.loss(mean="sequence"),
    "kl": tiny.loss(kl=0.5),
    "entropy": tiny.loss(entropy=0.1),
}


def credited(groups):
    return with_credit(groups, Phase(GrpoCredit(GrpoSettings()), tiny.loss()))[0]


def actor(folder, temperature=1.0, dtype="float32", device="cpu", **settings):
    model = tiny.network(folder, dtype, device, **settings)
    return model, actor_for(model, LearnerSettings(**settings), temperature, None, needs_reference=True)


def nudge(module, size=0.02):
    """Move the weights away from the reference."""
    torch.manual_seed(1)
    with torch.no_grad():
        for weight in module.parameters():
            if weight.requires_grad:
                weight += size * torch.randn_like(weight)


def gradient(module):
    return torch.cat([w.grad.flatten() for w in module.parameters() if w.requires_grad])


@pytest.mark.parametrize("lora", [0, 2])
@pytest.mark.parametrize("loss", LOSSES)
def test_gradient_ignores_micro_batches_checkpointing_and_skipping(tiny_model, loss, lora):
    groups = credited([*tiny.random_groups(0), tiny.group([tiny.rollout([3, 4], 1.0), tiny.rollout([5], 1.0)])])
    results = []
    for settings in (
        {"micro_batch_tokens": 10_000, "keep_uniform": True},
        {"micro_batch_tokens": 1},
        {"micro_batch_tokens": 30, "gradient_checkpointing": True},
    ):
        model, pair = actor(tiny_model, lora=lora, **settings)
        nudge(model.module)
        results.append((pair.learner.accumulate(groups, LOSSES[loss]), gradient(model.module)))
    assert results[0][1].norm() > 0.01
    for metrics, other in results[1:]:
        torch.testing.assert_close(other, results[0][1], atol=1e-6, rtol=1e-5)
        assert metrics["loss"] == pytest.approx(results[0][0]["loss"], abs=1e-6)
        assert (metrics["trained_tokens"] < results[0][0]["trained_tokens"]) == (loss in ("token", "sequence"))


def test_checkpointing_keeps_fewer_activations(tiny_model):
    def saved(**settings):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            actor(tiny_model, **settings)[1].learner.accumulate(credited(tiny.random_groups(0)), tiny.loss())
        return sum(sizes)

    assert saved(gradient_checkpointing=True) < saved() / 3


@pytest.mark.parametrize(("mean", "expected"), [("token", 1.0), ("sequence", 2.0)])
def test_the_mean_is_over_the_whole_step(tiny_model, mean, expected):
    rollouts = [tiny.rollout([3], advantage=np.array([-4.0])), tiny.rollout([3, 4, 5], advantage=np.zeros(3))]
    unjudged = tiny.rollout([3, 3], None, advantage=np.zeros(2))
    learner = actor(tiny_model, micro_batch_tokens=1)[1].learner
    metrics = learner.accumulate([tiny.group([*rollouts, unjudged])], tiny.loss(mean=mean))
    assert metrics["loss"] == pytest.approx(expected)


TWICE = {"clip_low": 0.05, "clip_high": 0.1, "updates": 2}
TRL_CASES = {
    "token": ({}, {}),
    "sequence": ({"mean": "sequence"}, {"loss_type": "grpo"}),
    "kl": ({"kl": 0.5}, {}),
    "clipped": (TWICE, {}),
    "gspo": (
        TWICE | {"kind": "gspo", "mean": "sequence", "kl": 0.1},
        {"loss_type": "grpo", "importance_sampling_level": "sequence"},
    ),
    "cispo": (TWICE | {"kind": "cispo"}, {"loss_type": "cispo", "epsilon_high": 1.1}),
    "dr-grpo": (TWICE | {"mean": "constant"}, {"loss_type": "dr_grpo", "max_completion_length": 12}),
}


@pytest.mark.parametrize("case", TRL_CASES)
def test_gradient_equals_trls(tiny_model, tmp_path, monkeypatch, case):
    trl = pytest.importorskip("trl")
    from datasets import Dataset
    from transformers import TrainerCallback

    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    loss = LossSettings(**TRL_CASES[case][0])
    named = {"loss_type": "dapo", "epsilon_high": loss.clip_high} | TRL_CASES[case][1]
    groups = tiny.random_groups(2, groups=2, masked=False)
    rollouts = list(rollouts_of(groups))
    gradients = []

    def replay(prompts, trainer):
        return {
            "prompt_ids": [g.prompt.tolist() for g in groups for _ in g.rollouts],
            "completion_ids": [r.tokens.tolist() for r in rollouts],
            "logprobs": [[0.0] * r.length for r in rollouts],
        }

    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients.append(gradient(model).clone())

    config = trl.GRPOConfig(
        output_dir=str(tmp_path), use_cpu=True, bf16=False, report_to="none", save_strategy="no", disable_tqdm=True,
        model_init_kwargs={"dtype": "float32"}, gradient_checkpointing=False, max_grad_norm=0.0,
        per_device_train_batch_size=4, gradient_accumulation_steps=2, num_generations=4, temperature=0.8,
        learning_rate=3e-3, lr_scheduler_type="constant", max_steps=loss.updates, num_iterations=loss.updates,
        beta=loss.kl, epsilon=loss.clip_low, **named,
    )  # fmt: skip
    data = Dataset.from_list([{"prompt": "say 1"}, {"prompt": "say 0"}])
    trainer = trl.GRPOTrainer(
        tiny_model, lambda **_: [r.reward for r in rollouts], config, data, rollout_func=replay, callbacks=[Watch()]
    )
    nudge(trainer.model)
    trainer.train()

    model, pair = actor(tiny_model, 0.8, lr=3e-3, max_grad_norm=0)
    nudge(model.module)
    ours = []
    hook = register_optimizer_step_pre_hook(lambda *_: ours.append(gradient(model.module)))
    with hook:
        metrics = pair.learner.update(credited(groups), build_loss(loss, 12), 1)
    assert (metrics["clip_fraction"] > 0) == (loss.updates > 1)
    assert len(ours) == loss.updates
    for mine, theirs in zip(ours, gradients, strict=True):
        assert theirs.norm() > 0.05
        torch.testing.assert_close(mine, theirs, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("device", tiny.devices())
@pytest.mark.parametrize("kind", ["llama", "gpt2", "granite"])
@pytest.mark.parametrize("lora", [0, 2])
@pytest.mark.parametrize(("dtype", "limit"), [("float32", 1e-4), ("bfloat16", 0.05)])
def test_the_sampler_follows_the_learner(tmp_path, device, kind, lora, dtype, limit):
    """The models have dropout, and the updates are large enough to open the gap if they were not published."""
    folder = tiny.save_model(tmp_path, kind, attention_dropout=0.5)
    _, pair = actor(folder, 0.7, dtype, device, lr=0.03, lora=lora, gradient_checkpointing=True)
    prompts = [as_tokens([1, 7, 4]), as_tokens([1, 8, 8, 8, 7, 3])]
    for step in (1, 2):
        results = pair.sampler.sample([Request(p, 4, 8, 0.7, step, frozenset({tiny.EOS})) for p in prompts])
        groups = [
            tiny.group(
                [
                    replace(tiny.rollout(s.tokens, float(i % 2)), logprobs=s.logprobs, weights_version=step - 1)
                    for i, s in enumerate(samples)
                ],
                p,
            )
            for p, samples in zip(prompts, results, strict=True)
        ]
        assert pair.learner.update(credited(groups), tiny.loss(), step)["logprob_gap"] < limit
        pair.learner.publish()
    assert pair.learner.accumulate(credited(groups), tiny.loss())["logprob_gap"] > 0.1


def test_bfloat16_does_not_swallow_small_updates_across_a_resume(tmp_path):
    folder = tiny.save_model(tmp_path / "model", dtype="bfloat16")
    groups = credited(tiny.random_groups(0, groups=1))
    for steps in (range(1, 51), range(51, 101)):
        model, pair = actor(folder, dtype="bfloat16", lr=1e-6)
        if steps[0] > 1:
            pair.learner.load(tmp_path)
        for step in steps:
            pair.learner.update(groups, tiny.loss(), step)
        pair.learner.save(tmp_path)
    moved = (model.module.model.norm.weight - 1).abs()
    assert moved.median().item() == pytest.approx(1e-4, rel=0.1)


def test_warm_up_and_clipping(tiny_model):
    model, pair = actor(tiny_model, lr=1e-3, warmup_steps=4, max_grad_norm=0.01)
    norms = []
    with register_optimizer_step_pre_hook(lambda *_: norms.append(gradient(model.module).norm())):
        steps = [pair.learner.update(credited(tiny.random_groups(0)), tiny.loss(), step) for step in (1, 2, 4, 9)]
    assert [metrics["lr"] for metrics in steps] == pytest.approx([2.5e-4, 5e-4, 1e-3, 1e-3])
    assert all(metrics["grad_norm"] > 0.1 for metrics in steps)
    assert norms == pytest.approx([0.01] * 4, rel=1e-3)
