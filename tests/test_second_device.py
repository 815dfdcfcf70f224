"""Every method trains on a device that is not the host."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import simulated_gpu
import tiny
import torch
from released import golden_runs
from second_device import DEVICE, counting, forked
from torch.nn import functional

import stridewise
from stridewise.methods.registry import PRESETS

SMALL = {"prompts": 2, "max_new_tokens": 5, "keep_uniform": True, "dtype": "bfloat16", "device": DEVICE}


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    golden_runs.copy_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)
    tiny.network("model", lora=2)  # Each child would otherwise import the model's modules again.


def metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


@forked
def test_every_method_trains_in_bfloat16():
    runs = {name: golden_runs.RUNS.get(name, {"method": name}) for name in PRESETS}
    runs["ctrl-r"] = runs["ctrl-r"] | {"ctrl_r": {"states": 2, "fit_tokens": 10}}
    runs["distill"] = {"method": "distill", "teacher": "self", "distill": {"hint": "answer"}}
    runs["environment"] = {"data": f"{Path(__file__).parent}/tasks/envs/worlds.py:Say", "max_turns": 2}
    for name, method in runs.items():
        # The second step trains the verifier, which has no gradient if all its critiques are cut off.
        length = {"steps": 2, "max_new_tokens": 12} if "feedback" in method else {"steps": 1}
        with counting() as counts:
            stridewise.train(out=name, settings=golden_runs.BASE | method | SMALL | length)
        assert counts.calls["kernels", "aten.index_add_.default"], name  # the embeddings' gradient
        assert all(0.01 < step["grad_norm"] < np.inf for step in metrics(name)), (name, metrics(name))
    assert len({step["phase"] for step in metrics("tango")}) == 2


@forked
def test_a_run_from_a_cpu_resumes_there_as_it_would_have_on_the_cpu():
    for name in ("grpo-lora", "ctrl-r", "ctrl-r-learned"):
        shutil.copytree(golden_runs.FOLDER / name, name)
        golden = json.loads((golden_runs.FOLDER / f"{name}.json").read_text())
        found = golden_runs.summary(golden_runs.train(name, 3, {"device": DEVICE}))
        assert found["tokens"] == golden["tokens"], name
        assert found["weights"]["model"] == pytest.approx(golden["weights"]["model"], abs=1e-3), name
    golden_runs.train("grpo-lora", 4, {"device": DEVICE})  # This checkpoint was written from the device.
    assert [step["step"] for step in metrics("grpo-lora")] == [1, 2, 3, 4]


@simulated_gpu.simulated
def test_a_guide_that_reads_hidden_states_steers_alike_under_graphs(monkeypatch):
    recorded = []
    record = simulated_gpu.ReplayingRecorder.record
    monkeypatch.setattr(simulated_gpu.ReplayingRecorder, "record", lambda *args: recorded.append(1) or record(*args))
    name = "ctrl-r-learned"
    shutil.copytree(golden_runs.FOLDER / name, name)
    golden = json.loads((golden_runs.FOLDER / f"{name}.json").read_text())
    assert golden_runs.summary(golden_runs.train(name, 3, {"device": DEVICE}))["tokens"] == golden["tokens"]
    assert recorded


def test_a_tensor_left_on_the_host_passes_on_a_cpu_and_is_caught_there():
    Path("faulty.py").write_text(
        "import torch\n\ndef loss(logprobs, advantages):\n    return -logprobs * torch.ones(logprobs.shape)\n"
    )
    settings = golden_runs.BASE | SMALL | {"loss.kind": "faulty.py:loss"}
    stridewise.train(out="cpu", steps=1, settings=settings | {"device": "cpu"})
    with pytest.raises(AssertionError, match="Expected all tensors to be on the same device"):
        forked(stridewise.train)(out="second", steps=1, settings=settings)
    assert str(DEVICE) == "privateuseone:0", "the device leaked into this process"


@forked
def test_the_device_counts_as_cuda_would():
    x = torch.randn(4, 4).to(DEVICE).requires_grad_()
    cases = [
        (lambda: x.T.reshape(2, 2, 4)[0], (0, 0, 0)),
        (lambda: (x @ x).relu() * torch.tensor(2.0), (3, 0, 0)),
        (lambda: functional.layer_norm(functional.rms_norm(x, (4,)), (4,)), (2, 0, 0)),
        (lambda: functional.scaled_dot_product_attention(*[x[None, None]] * 3), (1, 0, 0)),
        (lambda: torch.tensor([1, 2], device=DEVICE), (0, 1, 0)),
        (lambda: x[torch.tensor([0, 1])], (1, 1, 0)),
        (lambda: x[[0, 1]].tolist(), (1, 1, 1)),
        (lambda: x[x > 0], (2, 0, 1)),
        (lambda: bool(x.any()), (1, 0, 1)),
    ]
    for mode in (torch.enable_grad, torch.inference_mode):
        for work, expected in cases:
            with mode(), counting() as counts:
                work()
            assert (counts.kernels, counts.uploads, counts.downloads) == expected, counts.calls
    for fault in (lambda: x + torch.ones(4), lambda: torch.ones(4)[x.argmax(0)], x.double, x.detach().numpy):
        with pytest.raises((RuntimeError, TypeError)):
            fault()
