"""What a release offered and stored goes on working. released/record.py says how it was recorded."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny
from released import record
from runs_helpers import metrics

import stridewise
from stridewise.runs.manifest import FORMAT


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(record.HERE / f"format-{request.param}", tmp_path / "stored"))


def test_no_public_name_is_lost_or_added_by_accident():
    promised, offered = set((record.HERE / "interface.txt").read_text().splitlines()), set(record.interface())
    assert promised - offered == set()
    assert offered - promised == set(), "if you mean to promise these, run released/record.py"


@pytest.mark.parametrize("name", record.RECIPES)
def test_a_stored_run_replays_exports_and_resumes(stored, name):
    run = Path(name)
    for row, replayed in zip(pq.read_table(run / "rollouts").to_pylist(), stridewise.credit(run), strict=True):
        assert replayed.advantage == pytest.approx(row["advantage"], abs=1e-4)
    assert "say 1 ?" in stridewise.report(run).read_text()

    written, before = tiny.stored_weights(run / "model"), metrics(run)
    shutil.rmtree(run / "model")
    for key, weight in tiny.stored_weights(stridewise.export(run, "exported")).items():
        np.testing.assert_allclose(weight, written[key], atol=1e-6)

    assert stridewise.train(f"{name}.toml", steps=3).after.problems == 3
    assert metrics(run)[:2] == before
    assert name != "feedback" or metrics(run)[2]["failures"] > 0  # those that the checkpoint held


def test_other_stored_folders_open(stored):
    assert stridewise.sft(model="model", data="problems.jsonl", steps=2, lora=1, out="sft").steps == 2
    responses = Path("eval/responses-1.jsonl").read_bytes()
    [result] = stridewise.evaluate(model="model", data="problems.jsonl", limit=3, max_new_tokens=12, out="eval")
    assert (result.problems, Path("eval/responses-1.jsonl").read_bytes()) == (3, responses)
    assert [standing.arm for standing in stridewise.compare("study").equal_steps] == ["grpo", "het"]
    assert stridewise.compare("eval", "learned").problems == 3
    assert "het" in stridewise.report("study").read_text()
