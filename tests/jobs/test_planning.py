"""A run plans its memory before it loads, and says how it will train. The GPUs here are stand-ins."""

import ast
import json
from dataclasses import replace

import pytest
import tiny
import torch

import stridewise
from stridewise.engine import gpus
from stridewise.engine.memory.machine import GIB, Machine
from stridewise.jobs import reinforcement
from stridewise.jobs.planning import planner, stage

SHORT = {"steps": 1, "prompts": 2, "group_size": 2, "max_new_tokens": 4}


@pytest.fixture
def train(tiny_model, tiny_data, tmp_path):
    def train(**settings):
        return stridewise.train(model=tiny_model, data=tiny_data, out=tmp_path / "run", settings=SHORT | settings)

    return train


@pytest.fixture
def card(monkeypatch):
    """Let runs plan for a GPU of so many GiB, and train on the CPU. Return the configs that they build from."""
    configs = []
    build = reinforcement.build_trainer
    monkeypatch.setattr(reinforcement, "build_trainer", lambda *given: configs.append(given[0]) or build(*given))

    def card(gib):
        machine = replace(Machine.of_size(80), memory=int(gib * GIB))
        monkeypatch.setattr(stage.Machine, "of", lambda _: machine)
        return configs

    return card


@pytest.mark.parametrize("device", tiny.devices())
def test_a_run_opens_with_one_line(train, capsys, device):
    train(lora=2, device=device, dtype="float32")
    line = next(line for line in capsys.readouterr().err.splitlines() if line.startswith("Training"))
    assert line.startswith(f"Training a LoRA adapter of rank 2 on {device}")
    assert all(words in line for words in ("in float32", "the built-in sampler", "planned memory"))


def test_a_run_takes_what_check_chose_and_plans_again_on_another_card(train, card, tiny_model, capsys):
    settings = {"prompts": 8, "group_size": 8, "max_new_tokens": 64}

    def plan(gib, **more):
        return stridewise.check(model=tiny_model, gpu_memory=gib, prompt_tokens=9, settings=settings | more).memory

    roomy = plan(80)
    tight = (roomy.update_gb + plan(80, micro_batch_tokens=1).update_gb) / 2 / planner.FILLED
    chosen = plan(tight).chosen
    assert chosen["gradient_checkpointing"] or chosen["micro_batch_tokens"] < roomy.chosen["micro_batch_tokens"]

    configs = card(tight)
    run = train(**settings)
    assert "the built-in sampler, since " in capsys.readouterr().err
    assert bool(configs[0].learner.gradient_checkpointing) == chosen["gradient_checkpointing"]
    assert configs[0].model.cache_gb == chosen["cache_gb"]
    recorded = json.loads((run.folder / "run.json").read_text())["settings"]
    assert [recorded[name] for name in planner.PLANNED] == [None] * len(planner.PLANNED)

    card(80)
    assert train(**settings, steps=2).steps == 2
    assert not configs[1].learner.gradient_checkpointing and not configs[1].learner.micro_batch_tokens


def test_a_run_that_cannot_fit_stops_before_it_loads(train, card):
    configs = card(0.5)
    with pytest.raises(stridewise.InputError, match=r"needs about 1\.0 GiB, and the GPU has 0\.5"):
        train()
    assert not configs
    card(80)
    assert train(lora=2).steps == 1


def test_the_settings_that_a_refusal_names_let_the_run_try(train, card):
    card(0.5)
    with pytest.raises(stridewise.InputError) as refusal:
        train()
    settings = ast.literal_eval(str(refusal.value).rpartition("settings=")[2])
    assert settings.keys() == {"gradient_checkpointing", "micro_batch_tokens", "cache_gb", "sampler"}
    with pytest.raises(stridewise.InputError, match=r'would choose: settings=\{"sampler": "builtin"\}$'):
        train(**settings | {"sampler": None})
    run = train(**settings)
    assert run.steps == 1
    assert any("may run out of memory" in warning for warning in run.warnings)


def test_on_a_cpu_no_run_is_refused(train, monkeypatch):
    monkeypatch.setattr(stage.Machine, "of", lambda device: Machine("cpu", 2**20, present=device))
    assert train().steps == 1


def test_a_model_whose_sizes_cannot_be_read_still_trains(train, monkeypatch, capsys):
    monkeypatch.setattr("stridewise.engine.memory.shape._read_shape", lambda *_: {}["hidden_size"])
    assert train().steps == 1
    assert "cannot be planned" in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use this machine's GPU")
@pytest.mark.parametrize("sign", ["nvidia-smi", "nvidia0"])
def test_a_gpu_that_torch_cannot_use_stops_the_run(train, tmp_path, monkeypatch, sign):
    stand_ins = tmp_path / "stand-ins"
    stand_ins.mkdir()
    monkeypatch.setattr(gpus, "DEVICE_FILES", stand_ins)
    monkeypatch.setenv("PATH", str(stand_ins))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert gpus.usable_device("auto").type != "cuda"

    (stand_ins / sign).write_text("#!/bin/sh\necho 'GPU 0: Tesla T4'\n")
    (stand_ins / sign).chmod(0o755)
    with pytest.raises(stridewise.InputError, match=r"has a GPU, but torch .* set device=cpu"):
        train()
    assert gpus.usable_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpus.usable_device("auto").type != "cuda"
