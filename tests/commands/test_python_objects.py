"""A researcher's own script: data and functions as Python objects, and `on_step`."""

import difflib
import functools
import itertools
import json
import runpy
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from released import golden_runs
from runs_helpers import assert_same_run, metrics

import stridewise
from stridewise.config.configs import TrainConfig
from stridewise.config.resolve import resolve
from stridewise.runs.folder import RunFolder
from stridewise.tasks.data.problems import DataSettings, load_problems

EXAMPLES = Path(__file__).parents[2] / "examples"
ROWS = [{"question": "now " * (n // 2) + f"say {n % 2} ?", "answer": str(n % 2), "pay": n} for n in range(10)]


@pytest.fixture
def small(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return {"model": tiny_model, "max_new_tokens": 6, "prompts": 3, "group_size": 4, "lr": 1e-2}


def length(completions, **kwargs):
    return [len(text) / 10 for text in completions]


def containers(rows):
    datasets, pandas = pytest.importorskip("datasets"), pytest.importorskip("pandas")
    table, dataset = pa.Table.from_pylist(rows), datasets.Dataset.from_list(rows)
    reordered = datasets.Dataset.from_list(rows[::-1]).select(range(len(rows) - 1, -1, -1))
    return [
        rows,
        tuple(rows),
        dataset,
        dataset.with_format("numpy"),
        reordered,
        pandas.DataFrame(rows),
        table,
        table.to_pandas(),
    ]


def test_every_container_reads_as_the_file_does(tmp_path):
    rows = [
        {"prompt": [{"role": "user", "content": "Halve 1."}], "answer": 0.5, "tags": ["a"], "note": None},
        {"prompt": [{"role": "user", "content": "Is 2 even?"}], "answer": 1.25, "tags": ["b", "c"], "note": "x"},
    ]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    expected = load_problems(str(tmp_path / "rows.jsonl"), DataSettings(), False)
    for container in containers(rows):
        found = load_problems(
            resolve(TrainConfig, {"model": "m", "data": container}).batches.data, DataSettings(), False
        )
        assert found.digest == expected.digest
        assert [dict(problem.columns) for problem in found.problems] == rows


def test_objects_train_as_files_do(small):
    Path("own.py").write_text(
        "def paid(completions, pay, **kwargs): return [len(c) * p for c, p in zip(completions, pay)]\n"
        "def credit(responses): return [3 * r.grpo for r in responses]\n"
    )
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    named = {"data": "rows.jsonl", "reward": ["grader", "own:paid=0.5"], "method": "own.py:credit"}
    stridewise.train(**small, **named, steps=2, out="files")

    def paid(completions, pay, **kwargs):
        return [len(text) * own for text, own in zip(completions, pay, strict=True)]

    credit = functools.partial(lambda responses, scale: [scale * r.grpo for r in responses], scale=3)
    for out, given in {"method": {"method": credit}, "credit": {"settings": {"credit": credit}}}.items():
        run = stridewise.train(**small, data=ROWS, reward=["grader", (paid, 0.5)], steps=2, out=out, **given)
        assert metrics(run.folder) == metrics(Path("files"))
        assert (run.model / "model.safetensors").read_bytes() == Path("files/model/model.safetensors").read_bytes()
    with pytest.raises(stridewise.InputError, match="was an object in a script"):
        stridewise.credit("method")
    assert len(list(stridewise.credit("method", method=credit))) == 24


SCRIPT = """
import os, signal, sys
import stridewise

print("top level")
rows = [{"prompt": "now " * n + "say ?", "wanted": str(n % 3)} for n in range(7)]
SCALE = 2
def die(metrics):
    if metrics["step"] == 3 and os.environ.get("DIE"):
        os.kill(os.getpid(), signal.SIGKILL)
stridewise.train(
    model=sys.argv[1], out=sys.argv[2], data=rows, eval_data=rows[:2], steps=4, save_every=2, prompts=3, lr=1e-2,
    max_new_tokens=6, on_step=die,
    reward=lambda completions, wanted, **_: [SCALE * text.count(word) for text, word in zip(completions, wanted)],
)
"""


def test_a_killed_script_resumes_exactly_and_an_edited_one_is_refused(small, monkeypatch):
    def run(text, out):
        Path("script.py").write_text(text)
        monkeypatch.setattr(sys, "argv", ["script.py", small["model"], out])
        runpy.run_path("script.py", run_name="__main__")

    run(SCRIPT, "whole")
    with monkeypatch.context() as patch:
        patch.setenv("DIE", "1")
        killed = subprocess.run([sys.executable, "script.py", small["model"], "run"], capture_output=True, text=True)
    assert (killed.returncode, RunFolder(Path("run")).saved_step) == (-signal.SIGKILL, 2), killed.stderr
    assert "say ?" in stridewise.report("run").read_text()
    assert (stridewise.export("run", "exported") / "model.safetensors").is_file()
    for old, new, reason in [
        ("n % 3", "n % 4", "other data"),  # a column that only the reward reads
        ('"say ?"', '"so ?"', "other data"),
        ("rows[:2]", "rows[1:3]", "other eval_data"),
        ("SCALE = 2", "SCALE = 3", "reward .*lambda has changed.* in SCALE"),
        ("text.count", "text.find", "reward .*lambda has changed.* in its code"),
    ]:
        with pytest.raises(stridewise.InputError, match=reason):
            run(SCRIPT.replace(old, new), "run")
    run(f"# A comment is no change.\n{SCRIPT}", "run")
    assert_same_run(Path("run"), Path("whole"))


def test_on_step_sees_each_step_and_can_stop_a_run_that_then_goes_on(small):
    small |= {"data": ROWS, "eval_data": ROWS[:3], "steps": 4, "settings": {"eval_every": 3}}
    seen = []
    stridewise.train(**small, out="whole", on_step=seen.append)
    stored = [json.loads(line) for line in Path("whole/metrics.jsonl").read_text().splitlines()]
    assert [{key: v for key, v in line.items() if not key.startswith("held_out/")} for line in seen] == stored
    assert ["held_out/accuracy" in line for line in seen] == [False, False, True, True]

    with pytest.raises(ZeroDivisionError):
        stridewise.train(**small, out="parts", on_step=lambda _: 1 / 0)
    assert RunFolder(Path("parts")).saved_step == 1
    run = stridewise.train(**small, out="parts", on_step=lambda metrics: np.float64(metrics["step"]) >= 2)
    assert (run.steps, run.after.problems, RunFolder(run.folder).model_step) == (2, 3, 2)
    assert stridewise.train(**small, out="parts", on_step=lambda _: "a true value that is not True").steps == 4
    assert_same_run(Path("parts"), Path("whole"))


def test_evaluate_check_and_sft_take_objects(small):
    model = {"model": small["model"], "max_new_tokens": 6}
    first, second = stridewise.evaluate(**model, data=[ROWS, ROWS[:4]], reward=length, out="eval")
    assert (first.problems, second.problems) == (10, 4)
    assert first.reward > 0
    with pytest.raises(stridewise.InputError, match="columns_hashes"):
        stridewise.evaluate(**model, data=[ROWS, [row | {"pay": 0} for row in ROWS[:4]]], reward=length, out="eval")
    report = stridewise.check(**small, data=ROWS, eval_data=ROWS[:2], reward=length, out="unused", on_step=print)
    assert (report.ok, report.problems, report.overlap, report.groups) == (True, 10, 2, 3)
    assert stridewise.sft(**model, data=ROWS, steps=3, out="sft", on_step=lambda m: m["loss"] > 0).steps == 1


def test_an_audit_takes_objects_and_one_method(tmp_path):
    def flat(responses):
        return [r.reward for r in responses]

    golden_runs.copy_inputs(tmp_path)
    sizes = {"limit": 4, "continuations": 2, "max_new_tokens": 12}
    result = stridewise.audit(
        model=tmp_path / "model", data=ROWS, reward=["grader", (length, 0.1)], method=flat, **sizes
    )
    assert (result.problems, list(result.over_control)) == (4, ["flat"])


STUDY = """
import sys
import stridewise

with open("top-level.log", "a") as log:
    log.write("ran ")
rows = [{"question": "now " * n + "say 1 ?", "answer": "1"} for n in range(8)]
SCALE = 0

def silent(responses):
    return [SCALE * r.grpo for r in responses]

result = stridewise.study(
    arms=["grpo", silent], seeds=1, model=sys.argv[1], data=rows[:5], eval_data=rows[5:], steps=1, max_new_tokens=6,
    reward=["grader", lambda completions, **_: [len(text) for text in completions]], out="study", workers=1,
)
"""


def test_a_study_takes_objects_from_a_script_whose_top_level_runs_once(small, monkeypatch):
    Path("script.py").write_text(STUDY)
    monkeypatch.setattr(sys, "argv", ["script.py", small["model"]])
    result = runpy.run_path("script.py", run_name="__main__")["result"]
    assert (result.failures, Path("top-level.log").read_text()) == ({}, "ran ")
    assert [metrics(Path(f"study/{arm}/seed-0"))[0]["grad_norm"] > 0 for arm in ("grpo", "silent")] == [True, False]
    Path("script.py").write_text(STUDY.replace("SCALE = 0", "SCALE = 1"))
    with pytest.raises(stridewise.InputError, match=r"silent has changed.* in SCALE"):
        runpy.run_path("script.py", run_name="__main__")


def test_what_cannot_reach_a_worker_is_refused_before_any_run(small):
    lock = threading.Lock()
    with pytest.raises(stridewise.InputError, match="cannot be sent"):
        stridewise.study(arms=["grpo", lambda _: lock], **small, data=ROWS, eval_data=ROWS, out="study")


@pytest.mark.parametrize(
    ("given", "said"),
    [
        (lambda d: {"data": d.Dataset.from_list(ROWS).filter(lambda _: False)}, "data is an empty Dataset"),
        (lambda d: {"eval_data": []}, "eval_data is an empty list"),
        (lambda d: {"data": itertools.cycle(ROWS)}, "data is a cycle.*may be endless"),
        (lambda d: {"data": d.Dataset.from_list(ROWS).to_iterable_dataset()}, "data is a.*may be endless"),
        (lambda d: {"data": d.DatasetDict(train=d.Dataset.from_list(ROWS))}, r"data=dataset\['train'\]"),
        (lambda d: {"data": [1, 2]}, "data, row 1 is a int"),
        (lambda d: {"reward": lambda text: 1.0}, "lambda takes .text."),
        (lambda d: {"reward": lambda completions, **_: [1.0]}, "reward .*lambda returned 1 values"),
        (lambda d: {"reward": "no.such.module:f"}, "no.such.module cannot be imported"),
        (lambda d: {"on_step": [print]}, "on_step is a list"),
    ],
)
def test_a_bad_object_is_named_before_the_model_loads(tmp_path, given, said):
    arguments = {"model": tmp_path / "absent", "data": ROWS, "out": tmp_path / "run"}
    with pytest.raises(stridewise.InputError, match=said):
        stridewise.train(**arguments | given(pytest.importorskip("datasets")))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("learning_rate", "lr"),
        ("num_train_epochs", "epochs"),
        ("mask_truncated_completions", "loss.mask_cut_off"),
        ("scale_rewards", "grpo.divide_by_std"),
        ("actor_rollout_ref.rollout.n", "group_size"),
        ("actor_rollout_ref.actor.optim.lr", "lr"),
        ("trainer.save_freq", "save_every"),
        ("output_dir", "out"),
        ("temprature", "temperature"),
    ],
)
def test_an_unknown_setting_gets_our_name(theirs, ours):
    with pytest.raises(stridewise.InputError, match=f"Did you mean '{ours}'"):
        resolve(TrainConfig, {theirs: 1})


def test_a_setting_like_no_other_gets_one_short_line():
    with pytest.raises(
        stridewise.InputError, match=r"^There is no setting 'zzz'. `stridewise settings` lists them all.$"
    ):
        resolve(TrainConfig, {"zzz": 1})


def test_a_trl_script_and_its_port_differ_in_ten_lines_and_both_run(small, monkeypatch):
    pytest.importorskip("trl")
    scripts = [EXAMPLES / "grpo_trl.py", EXAMPLES / "grpo_ported.py"]
    changed = difflib.ndiff(*(script.read_text().splitlines() for script in scripts))
    changed = [line[0] + line[2:] for line in changed if line[0] in "+-"]
    assert len(changed) <= 10
    assert set(changed) - {"+"} <= set((EXAMPLES.parent / "docs" / "start.md").read_text().splitlines())
    for script in scripts:
        monkeypatch.setattr(sys, "argv", [str(script), small["model"], script.stem])
        runpy.run_path(str(script), run_name="__main__")
    theirs = json.loads(Path("grpo_trl/checkpoint-4/adapter_config.json").read_text())
    ours = json.loads((stridewise.export("grpo_ported", "adapter", adapter=True) / "adapter_config.json").read_text())
    assert [ours["r"], ours["lora_alpha"], sorted(ours["target_modules"])] == [8, 32, sorted(theirs["target_modules"])]
    assert all(line["grad_norm"] > 0 for line in metrics(Path("grpo_ported")))
