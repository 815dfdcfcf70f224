"""An update that runs out of memory is made again in less, and ends as an unbroken one does."""

import json

import pytest
import tiny
import torch

import stridewise
from stridewise.engine.learner import gradient
from stridewise.engine.learner.optimizer import Optimizer

SETTINGS = {"steps": 2, "prompts": 3, "group_size": 4, "max_new_tokens": 8, "lr": 1e-3, "keep_uniform": True}


def by_length(completions, **_):
    return [len(str(completion)) % 5 for completion in completions]


def plant(monkeypatch, fails):
    """Make the passes that `fails` picks run out of memory, after they have added their gradient. Return those."""
    failures = []
    updates = []
    run_pass = gradient.run_pass
    apply = Optimizer.apply

    def failing(model, groups, *more):
        result = run_pass(model, groups, *more)
        checkpointed = any(getattr(layer, "gradient_checkpointing", False) for layer in model.module.modules())
        tokens = sum(len(group.prompt) + sum(r.length for r in group.rollouts) for group in groups)
        if fails(tokens=tokens, updates=len(updates), checkpointed=checkpointed, learns=len(more) > 1):
            failures.append(tokens)
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return result

    monkeypatch.setattr(gradient, "run_pass", failing)
    monkeypatch.setattr(Optimizer, "apply", lambda *arguments: updates.append(1) or apply(*arguments))
    return failures


FAULTS = {
    "first pass": ({}, lambda tokens, **_: tokens > 30),
    "later mini-batch": (
        {"loss.mini_batches": 2, "loss.updates": 2, "loss.kl": 0.1, "loss.kind": "gspo"},
        lambda tokens, updates, **_: updates >= 1 and tokens > 20,
    ),
    "second epoch": ({"loss.updates": 2, "loss.kl": 0.1}, lambda tokens, updates, **_: updates and tokens > 40),
    "one response": ({"lora": 2}, lambda checkpointed, learns, **_: learns and not checkpointed),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_run_that_ran_out_of_memory_ends_as_an_unbroken_one(tiny_model, tiny_data, tmp_path, monkeypatch, fault):
    settings, fails = FAULTS[fault]

    def train(name):
        out = tmp_path / name
        run = stridewise.train(
            model=tiny_model, data=tiny_data, reward=by_length, out=out, settings=SETTINGS | settings
        )
        metrics = [json.loads(line) for line in (run.folder / "metrics.jsonl").read_text().splitlines()]
        return run, metrics

    unbroken, expected = train("unbroken")
    failures = plant(monkeypatch, fails)
    broken, metrics = train("broken")

    assert failures and failures == sorted(set(failures), reverse=True), "a size that has failed is not tried again"
    assert sum("ran out of memory" in warning for warning in broken.warnings) == len(failures)
    assert expected[0]["grad_norm"] > 0.01
    for name in ("loss", "grad_norm", "trained_tokens", "logprob_gap", "entropy"):
        assert [step[name] for step in metrics] == pytest.approx([step[name] for step in expected], abs=1e-5)
    weights = tiny.stored_weights(broken.model)
    torch.testing.assert_close(weights, tiny.stored_weights(unbroken.model), atol=2e-5, rtol=0)


def test_a_response_that_never_fits_ends_the_run_with_a_fix(tiny_model, tiny_data, tmp_path, monkeypatch):
    plant(monkeypatch, lambda **_: True)
    with pytest.raises(stridewise.RunError, match=r"not enough memory to learn.*lora="):
        stridewise.train(model=tiny_model, data=tiny_data, out=tmp_path / "run", settings=SETTINGS)
