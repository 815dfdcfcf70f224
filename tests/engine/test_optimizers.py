"""AdamW in 8 bits, and float16 with loss scaling, against AdamW in float32."""

import json

import pytest
import tiny
import torch
from safetensors.torch import load_file

from stridewise.core.ranks import ALONE
from stridewise.engine.bitsandbytes_extra import bitsandbytes
from stridewise.engine.learner import loss_scale
from stridewise.engine.learner.learner import TorchLearner
from stridewise.engine.learner.optimizer import Optimizer
from stridewise.engine.model.model import auto_dtype
from stridewise.engine.settings import LearnerSettings
from stridewise.utils.errors import RunError


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """bitsandbytes keeps the moments of a weight with fewer than 4,096 values in float32."""
    return tiny.save_model(tmp_path_factory.mktemp("base"), intermediate_size=128, vocab_size=128)


def learner_of(base, dtype="float32", device="cpu", **settings):
    model = tiny.network(base, dtype, device, **settings)
    return model, TorchLearner(model, LearnerSettings(lr=1e-3, **settings), 1.0, lambda: None)


def update(learner, step, size=1.0):
    groups = [
        group.with_rollouts(tiny.rollout(r.tokens, advantage=size * (r.entropy - 1)) for r in group.rollouts)
        for group in tiny.random_groups(step, 2, 2)
    ]
    return learner.update(groups, tiny.loss(), step)


def flat(model):
    return torch.cat([weight.detach().cpu().flatten() for weight in model.trainable().values()])


def first_gradient(base, folder, dtype, size, **settings):
    """After one step, Adam's first moment is a tenth of the gradient."""
    _, learner = learner_of(base, dtype, max_grad_norm=0, **settings)
    metrics = update(learner, 1, size)
    folder.mkdir()
    learner.save(folder)
    state = load_file(folder / "optimizer.safetensors")
    assert {int(value) for key, value in state.items() if key.endswith("/step")} == {1}
    return 10 * torch.cat([state[key].flatten() for key in sorted(state) if key.endswith("/exp_avg")]), metrics


@pytest.mark.parametrize("device", tiny.devices())
@pytest.mark.parametrize("lora", [0, 2])
@pytest.mark.parametrize("size", [1e-6, 1.0, 1e4], ids=["would underflow", "usual", "overflows"])
def test_the_gradient_in_float16_is_that_in_float32(base, tmp_path, size, lora, device):
    exact, exact_metrics = first_gradient(base, tmp_path / "32", "float32", size, lora=lora)
    half, metrics = first_gradient(base, tmp_path / "16", "float16", size, lora=lora, device=device)
    assert 0 < (half - exact).norm() / exact.norm() < 0.01
    assert metrics["grad_norm"] == pytest.approx(exact_metrics["grad_norm"], rel=0.01)
    scale = json.loads((tmp_path / "16" / loss_scale.FILE).read_text())["value"]
    assert scale < 2**8 if size > 1 else scale > 2**12


def test_the_scale_grows_and_a_gradient_that_is_never_finite_stops_the_run():
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = Optimizer({"w": weight}, LearnerSettings(), ALONE, torch.float16)
    for _ in range(loss_scale.GROWTH_INTERVAL):
        assert optimizer.apply(1) == 0
    assert optimizer.loss_scale == 2**17
    with pytest.raises(RunError, match="not finite"):
        for _ in range(30):
            weight.grad = torch.full((2,), torch.nan)
            assert optimizer.apply(1) is None
    assert weight.tolist() == [1, 1]


def test_auto_takes_float16_only_without_bfloat16():
    from transformers import Gemma3TextConfig, Qwen3Config

    assert auto_dtype(Qwen3Config(), has_bfloat16=True, has_float16=True) == torch.bfloat16
    assert auto_dtype(Qwen3Config(), has_bfloat16=False, has_float16=True) == torch.float16
    assert auto_dtype(Qwen3Config(), has_bfloat16=False, has_float16=False) == torch.float32
    assert auto_dtype(Gemma3TextConfig(), has_bfloat16=False, has_float16=True) == torch.float32


@pytest.mark.parametrize(("dtype", "optimizer"), [("float32", "adamw-8bit"), ("float16", "adamw")])
def test_a_resumed_learner_goes_on_exactly(base, tmp_path, dtype, optimizer):
    if optimizer == "adamw-8bit":
        pytest.importorskip("bitsandbytes")
    model, learner = learner_of(base, dtype, optimizer=optimizer)
    update(learner, 1, size=100)
    learner.save(tmp_path)
    resumed, second = learner_of(base, dtype, optimizer=optimizer)
    second.load(tmp_path)
    for step in (2, 3):
        assert update(learner, step) == update(second, step)
    assert torch.equal(flat(model), flat(resumed))


@pytest.mark.parametrize("device", tiny.devices())
def test_8_bit_moments_follow_adamw_and_another_optimizer_starts_afresh(base, tmp_path, capsys, device):
    pytest.importorskip("bitsandbytes")
    exact, exact_learner = learner_of(base)
    model, learner = learner_of(base, device=device, optimizer="adamw-8bit")
    start = flat(model)
    for step in (1, 2, 3):
        update(exact_learner, step)
        update(learner, step)
    assert 0 < (flat(model) - flat(exact)).norm() / (flat(exact) - start).norm() < 0.05

    learner.save(tmp_path)
    state = load_file(tmp_path / "optimizer.safetensors")
    assert state["model.layers.0.mlp.up_proj.weight/state2"].dtype == torch.uint8
    assert state["model.embed_tokens.weight/state2"].dtype == torch.float32
    forked, fork = learner_of(base)
    fork.load(tmp_path)
    assert "start afresh" in capsys.readouterr().err
    assert torch.equal(flat(forked), flat(model))


@pytest.mark.parametrize("device", tiny.devices())
@pytest.mark.parametrize(("kernel", "fault"), [("8bit_blockwise", "idle"), ("32bit", "idle"), ("32bit", "missing")])
def test_a_faulty_8_bit_optimizer_gives_way_to_adamw(base, monkeypatch, capsys, kernel, fault, device):
    def faulty(*arguments, **named):
        if fault == "missing":
            raise RuntimeError("no kernel image is available")

    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr(bitsandbytes().functional, f"optimizer_update_{kernel}", faulty)
    exact, exact_learner = learner_of(base, device=device)
    model, learner = learner_of(base, device=device, optimizer="adamw-8bit")
    update(exact_learner, 1)
    update(learner, 1)
    torch.testing.assert_close(flat(model), flat(exact), atol=1e-4, rtol=0)
    [line] = [line for line in capsys.readouterr().err.splitlines() if "falls back to AdamW" in line]
    assert ("other steps" if fault == "idle" else "no kernel image") in line
