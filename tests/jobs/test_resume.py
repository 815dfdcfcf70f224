"""Nothing is lost: however a run is broken off, the same command ends where an unbroken one does."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time

import pyarrow.parquet as pq
import pytest
import tiny
from runs_helpers import metrics

import stridewise
from stridewise.runs.folder import RunFolder
from stridewise.runs.locking import claim


@pytest.fixture
def options(tiny_model, tiny_data):
    """Ten problems, five a step: even steps end an epoch. Refills and the pattern table are both on."""
    settings = {"dapo.refills": 2, "warmup_steps": 5, "eval_every": 3, "loss.kl": 0.01}
    return {
        "model": tiny_model, "data": tiny_data, "eval_data": tiny_data, "method": "stride-ngram", "prompts": 5,
        "group_size": 4, "max_new_tokens": 12, "lr": 1e-2, "save_every": 2, "settings": settings,
    }  # fmt: skip


def command(options, out, steps):
    flags = [
        part for key, value in options.items() if key != "settings" for part in (f"--{key.replace('_', '-')}", value)
    ]
    flags += [part for key, value in options["settings"].items() for part in ("--set", f"{key}={value}")]
    return [sys.executable, "-m", "stridewise", "train", *map(str, flags), "--out", str(out), "--steps", str(steps)]


def assert_same(run, unbroken):
    assert metrics(run) == metrics(unbroken)
    for name in ("model/model.safetensors", "patterns.jsonl", "evals/step-000003.jsonl"):
        assert (run / name).read_bytes() == (unbroken / name).read_bytes()
    assert pq.read_table(run / "rollouts").equals(pq.read_table(unbroken / "rollouts"))
    assert not list(run.rglob("*.partial"))


def wait_for_step(process, run, step):
    while not ((run / "metrics.jsonl").exists() and (run / "metrics.jsonl").read_text().count("\n") >= step):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)


@pytest.mark.parametrize("lora", [0, 2])
@pytest.mark.parametrize("pause", [3, 4])
def test_a_larger_steps_goes_on(options, tmp_path, pause, lora):
    stridewise.train(**options, lora=lora, out=tmp_path / "whole", steps=6)
    stridewise.train(**options, lora=lora, out=tmp_path / "parts", steps=pause)
    stridewise.train(**options, lora=lora, out=tmp_path / "parts", steps=6)
    assert_same(tmp_path / "parts", tmp_path / "whole")
    assert any(line["refilled_groups"] for line in metrics(tmp_path / "whole"))
    assert RunFolder(tmp_path / "whole").steps("checkpoints") == [4, 6]


def test_kill_and_signals(options, tmp_path):
    run, steps = tmp_path / "run", 30
    options["settings"] |= {"loss.mini_batches": 3}
    for number, step, code in ((signal.SIGKILL, 4, -9), (signal.SIGINT, 9, 130), (signal.SIGTERM, 15, 143)):
        with subprocess.Popen(command(options, run, steps), stderr=subprocess.PIPE, text=True) as process:
            wait_for_step(process, run, step)
            process.send_signal(number)
            said = process.communicate()[1]
        assert process.returncode == code
        assert "Traceback" not in said
        if number != signal.SIGKILL:
            assert step <= RunFolder(run).saved_step == len(metrics(run)) < steps
    stridewise.train(**options, out=run, steps=steps)
    stridewise.train(**options, out=tmp_path / "whole", steps=steps)
    assert_same(run, tmp_path / "whole")


def test_a_crash_at_any_write_loses_nothing(options, tmp_path, monkeypatch):
    """The folder is copied before each flush to disk, as a kill at that moment would leave it."""
    whole, states, fsync = tmp_path / "whole", [], os.fsync

    def copy_then_flush(descriptor):
        states.append(shutil.copytree(whole, tmp_path / f"state-{len(states)}"))
        fsync(descriptor)

    options["settings"] |= {"keep_checkpoints": 1}
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", copy_then_flush)
        stridewise.train(**options, out=whole, steps=3)
    assert len(states) > 30
    for state in states[::2]:
        if (state / "metrics.jsonl").exists() and not (state / "checkpoints" / "step-000003").exists():
            with (state / "metrics.jsonl").open("a") as torn:
                torn.write('{"step": 4, "rew')
        stridewise.train(**options, out=state, steps=3)
        assert_same(state, whole)


def test_a_full_disk_leaves_the_last_checkpoint(options, tmp_path, monkeypatch, capsys):
    run, fsync = tmp_path / "run", os.fsync

    def full(descriptor):
        if (run / "checkpoints" / ".step-000004.stridewise.partial").exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    options["settings"] |= {"keep_checkpoints": 1}
    with monkeypatch.context() as patch, pytest.raises(stridewise.RunError, match=r"No space.*step 2 is whole"):
        patch.setattr(os, "fsync", full)
        stridewise.train(**options, out=run, steps=6)
    assert [entry.name for entry in (run / "checkpoints").iterdir()] == ["step-000002"]
    stridewise.train(**options, out=run, steps=6)
    assert "from the checkpoint of step 2" in capsys.readouterr().err
    stridewise.train(**options, out=tmp_path / "whole", steps=6)
    assert_same(run, tmp_path / "whole")


def test_a_nan_leaves_the_last_checkpoint(options, tmp_path):
    from safetensors.torch import load_file

    options |= {"lr": 1e4, "save_every": 1, "settings": {"weight_decay": 1e3}}
    with pytest.raises(stridewise.RunError, match=r"finite.*lr=.*is whole"):
        stridewise.train(**options, out=tmp_path, steps=50)
    folder = RunFolder(tmp_path)
    weights = load_file(folder.checkpoint(folder.saved_step) / "policy" / "weights.safetensors")
    assert all(weight.isfinite().all() for weight in weights.values())


def test_other_changes_are_refused_by_name(options, tmp_path):
    run = tmp_path / "run"
    stridewise.train(**options, out=run, steps=2)
    before = metrics(run)
    for change, named in (
        ({"lr": 0.5}, "lr was 0.01 and is now 0.5"),
        ({"settings": options["settings"] | {"ngram.n": 2}}, "ngram.n was 3"),
        ({"data": tiny.save_problems(tmp_path / "other.jsonl", 9)}, "other data"),
        ({"eval_data": None}, "eval_data was .* and is now None"),
        ({"model": tiny.save_model(tmp_path / "other", initializer_range=0.2)}, "other model"),
        ({"steps": 1}, "past steps=1"),
    ):
        with pytest.raises(stridewise.InputError, match=named):
            stridewise.train(**{**options, "out": run, "steps": 3, **change})
    with claim(run, "run.json"), pytest.raises(stridewise.InputError, match="Another process"):
        stridewise.train(**options, out=run, steps=3)
    assert metrics(run) == before
    moved = shutil.copy(options["data"], tmp_path / "moved.jsonl")
    assert stridewise.train(**options | {"data": moved}, out=run, steps=3).steps == 3


def test_evaluating_does_not_alter_training(options, tmp_path):
    stridewise.train(**options, out=tmp_path / "with", steps=4)
    stridewise.train(**options | {"eval_data": None}, out=tmp_path / "without", steps=4)
    assert metrics(tmp_path / "with") == metrics(tmp_path / "without")


def test_a_later_format_and_a_foreign_folder_are_refused(options, tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(stridewise.InputError, match="already holds something else"):
        stridewise.train(**options, out=tmp_path)
    (tmp_path / "run.json").write_text('{"format": 99}')
    with pytest.raises(stridewise.InputError, match="later Stridewise"):
        stridewise.train(**options, out=tmp_path)
