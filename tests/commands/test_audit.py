import json
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import quick_grading
import tiny

import stridewise
from stridewise.jobs.audit import sampling
from stridewise.methods.values import step_cuts

WORDS = [*tiny.WORDS[:-1], "."]
CREDITS = """
import numpy as np
def decisive(group): return [1.0 * (r.tokens == 9) - (r.tokens == 10) for r in group]  # so, and
def backwards(group): return [-advantage for advantage in decisive(group)]
def reads_all(group):
    return [
        r.logprobs * r.entropy * len(r.prompt) * r.step + r.columns["level"] * np.array([len(p) for p in r.pieces])
        + r.cut_off * r.grpo * np.arange(len(r.tokens)) + np.isin(np.arange(len(r.tokens)), r.cuts) * r.potentials.sum()
        for r in group
    ]
"""


@pytest.mark.parametrize(
    ("pieces", "cuts"),
    [
        (["It", " is", " 3", ".", "5", ".", " So", " yes", "."], [0, 6]),
        (["1", ".", " Add", "\n", "\n", "2", ".", " Stop", ".", ""], [0, 4]),
        (["go", "6", ".", "on", "7", ".", "8", "!"], [0, 3]),
        (["yes"], [0]),
    ],
)
def test_steps_are_lines_and_sentences(pieces, cuts):
    assert step_cuts(pieces, 16).tolist() == cuts


@pytest.fixture(scope="module")
def coin(tmp_path_factory):
    """An audit of a model that tosses a coin in its second sentence: after `so` it is right, after `and` wrong."""
    home = tmp_path_factory.mktemp("coin")
    model = tiny.save_model(home / "model")
    tiny.tokenizer(words=WORDS).save_pretrained(model)
    lessons = [
        {"prompt": "say", "response": f"now . {word} . now . say {answer}"} for word, answer in (("so", 1), ("and", 0))
    ]
    run = stridewise.sft(model=model, data=lessons, out=home / "sft", steps=120, prompts=2, lr=5e-3)
    (home / "problems.jsonl").write_text('{"question": "say", "answer": "1", "level": 2}\n' * 20)
    (home / "c.py").write_text(CREDITS)
    task = {"model": run.model, "data": home / "problems.jsonl", "max_new_tokens": 12, "limit": 10, "prompts": 5}
    task |= {"continuations": 4, "settings": {"shape.segments": 2}}
    names = {name: f"{home}/c.py:{name}" for name in ("decisive", "backwards", "reads_all")}
    names["forks"] = f"{Path(__file__).parents[2]}/examples/monte_carlo.py:at_forks,credit_args.count=8"
    with quick_grading.in_this_process():
        result = stridewise.audit(**task, methods=[*names.values(), "shape", "stride-ngram"], out=home / "audit")
    return SimpleNamespace(home=home, task=task, result=result, **names)


@pytest.fixture
def saved(coin, tmp_path):
    return shutil.copytree(coin.home / "audit", tmp_path / "audit")


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("[!.]*") if file.is_file()}


def test_the_audit_finds_the_step_that_decides(coin):
    result = coin.result
    agreement = {name: found.value for name, found in result.agreement.items()}
    assert agreement["grpo"] == 0 and agreement[coin.decisive] > 0.75 and agreement[coin.forks] > 0.3
    assert agreement[coin.backwards] == -agreement[coin.decisive]
    assert abs(agreement["shuffled"]) < 0.2
    assert 0 < result.reliability.value < max(agreement.values()) <= result.ceiling.value < 1
    assert result.steps == pytest.approx(4 * result.responses, rel=0.1)
    assert 0 < result.entropy.token_overlap <= 1


def test_the_forecast_tells_a_credit_from_its_opposite(coin):
    result = coin.result
    assert result.forecast.keys() == result.agreement.keys()
    assert result.forecast[coin.decisive].interval[0] > 0 > result.forecast[coin.backwards].interval[1]
    lead = result.forecast[coin.backwards].value - result.forecast["grpo"].value
    assert result.forecast_over_grpo[coin.backwards].value == pytest.approx(lead)


def test_the_truth_lies_beside_each_credit(coin):
    rows = pq.read_table(coin.home / "audit/credits/001/rollouts/step-000001.parquet").to_pylist()
    rows = [row for row in rows if row["text"] in ("now . so . now . say 1", "now . and . now . say 0")]
    assert all(row["true_starts"] == [0, 2, 4, 6] for row in rows)
    signed = np.mean([np.multiply(row["true_advantages"], row["advantage"][2]) for row in rows], axis=0)
    assert signed == pytest.approx([0, 0.5, 0, 0], abs=0.12)


def test_a_saved_audit_scores_new_credits_as_a_new_one_does_and_without_torch(coin, saved):
    """The function reads every stored field, and the potentials that shape has probed."""
    before = contents(saved)
    again = {f"{name},shape.segments=2": name for name in (coin.reads_all, "shape", "stride-ngram")}
    arguments = ["audit", "--out", str(saved), "--model", str(coin.task["model"]), "--data", str(coin.task["data"])]
    arguments += ["--json", *(f"--method={method}" for method in again)]
    program = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules, file=sys.stderr))\n"
    program += f"from stridewise.cli.main import main; main({arguments})"
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)

    result = json.loads(ended.stdout)
    assert ended.stderr.endswith("False\n") and result["sampled_tokens"] == 0
    for new, old in again.items():
        assert result["agreement"][new]["value"] == pytest.approx(coin.result.agreement[old].value, abs=1e-6)
    assert contents(saved).items() > before.items()


def test_the_same_call_again_changes_nothing(coin, saved, cli):
    before = contents(saved)
    again = stridewise.audit(**coin.task, methods=[coin.decisive, "shape"], out=saved)
    assert asdict(again) == asdict(coin.result) | {"sampled_tokens": 0}
    code, table, _ = cli("audit", saved)
    assert code == 0 and all(word in table for word in ("shuffled", "at most", "forecast", "stride-ngram"))
    assert contents(saved) == before


def test_an_edited_credit_is_added_beside_the_old_one(coin, saved):
    def mine(group):
        return [sign * (r.tokens == 9) for r in group]

    sign = 1.0
    first = stridewise.audit(saved, method=mine)
    before = contents(saved)
    sign = -1.0
    second = stridewise.audit(saved, method=mine, forecast=True)
    assert second.agreement["mine"].value == -first.agreement["mine"].value != 0
    assert "mine" not in first.forecast and second.forecast["mine"].value < 0 and second.sampled_tokens == 0
    assert second.forecast["grpo"] == coin.result.forecast["grpo"], "the weights are put back after each credit"
    assert contents(saved).items() > before.items()


def test_a_saved_audit_samples_only_the_probes_that_it_lacks(coin, saved):
    result = stridewise.audit(saved, method="shape,shape.segments=3")
    assert 0 < result.sampled_tokens < coin.result.sampled_tokens / 2
    assert result.agreement["shape,shape.segments=3"] != result.agreement["shape"] == coin.result.agreement["shape"]


def test_an_interrupted_audit_goes_on(coin, tmp_path, monkeypatch):
    def interrupted(folder, step, groups, write=sampling.write_batch):
        if step == 2:
            raise KeyboardInterrupt
        write(folder, step, groups)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sampling, "write_batch", interrupted)
        stridewise.audit(**coin.task, method=coin.decisive, out=tmp_path)
    with pytest.raises(stridewise.InputError, match="other bonuses"):
        stridewise.audit(tmp_path, method="dapo")
    result = stridewise.audit(tmp_path, method=coin.decisive, forecast=False)
    assert result.agreement[coin.decisive] == coin.result.agreement[coin.decisive]
    assert result.ceiling == coin.result.ceiling and not result.forecast


def test_other_inputs_are_refused_and_moved_ones_are_not(coin, saved, tmp_path):
    before = contents(saved)
    moved = Path(shutil.copy(coin.task["data"], tmp_path))
    assert stridewise.audit(saved, data=moved).agreement == coin.result.agreement
    moved.write_text(moved.read_text().replace('"1"', '"0"'))
    for change, message in [
        ({"data": moved}, "The data is not the one"),
        ({"model": coin.home / "model"}, "The model is not the one"),
        ({"temperature": 0.5}, "temperature was 1.0 and is now 0.5"),
        ({"out": tmp_path / "other"}, "Leave out=... out"),
    ]:
        with pytest.raises(stridewise.InputError, match=message):
            stridewise.audit(saved, method="raft", **change)
    assert contents(saved) == before


def test_a_teacher_and_an_adapter_are_audited_on_a_scripts_records(coin, tmp_path):
    task = coin.task | {"data": [{"question": "say", "answer": "1"}] * 4, "continuations": 1, "lora": 2}
    distill = f"distill,distill.teacher={coin.home / 'model'}"
    result = stridewise.audit(**task, method=distill, out=tmp_path)
    assert result.agreement[distill].value and result.forecast[distill].value and result.forecast["grpo"].value > 0
    assert json.loads((tmp_path / "credits/001/credit.json").read_text())["forecast_lora"] == 2
    assert "raft" in stridewise.audit(tmp_path, method="raft").agreement
    with pytest.raises(stridewise.InputError, match="data came from a script"):
        stridewise.audit(tmp_path, method="shape")


def test_a_folder_of_something_else_is_left_alone(coin):
    with pytest.raises(stridewise.InputError, match="already holds something else"):
        stridewise.audit(**coin.task, out=coin.home / "sft")
    with pytest.raises(stridewise.InputError, match="is no saved audit"):
        stridewise.audit(coin.home / "sft")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("rollouts/step-000002.parquet", None, "rollouts of 5 problems, and it audited 10"),
        ("rollouts/step-000001.parquet", "PAR1", "cannot be read"),
        ("credits/002/credit.json", "{}", "missing or damaged"),
        ("audit.json", '{"format": 99}', "from a later Stridewise"),
    ],
)
def test_damage_is_named(saved, file, content, message):
    (saved / file).unlink()
    if content:
        (saved / file).write_text(content)
    with pytest.raises(stridewise.InputError, match=message):
        stridewise.audit(saved, method="raft")


def test_an_audit_that_format_3_saved_still_opens(tmp_path):
    """The folder is never written again. It holds shape's potentials, and its model is gone."""
    folder = shutil.copytree(Path(__file__).with_name("audit-format-3"), tmp_path / "audit")
    result = stridewise.audit(folder, methods=["shape,shape.segments=2,loss.clip_high=0.3", "mrt,shape.segments=2"])
    stored = result.agreement["shape,shape.segments=2"].value
    assert result.agreement["shape,shape.segments=2,loss.clip_high=0.3"].value == pytest.approx(stored, abs=1e-6)
    assert stored and "mrt,shape.segments=2" in result.agreement and result.forecast["grpo"].value > 0


@pytest.mark.parametrize(("name", "value"), [("temperature", None), ("template_date", "30/12/2026")])
def test_an_invalid_value_in_a_saved_audit_is_named(tmp_path, name, value):
    folder = shutil.copytree(Path(__file__).with_name("audit-format-3"), tmp_path / "audit")
    manifest = json.loads((folder / "audit.json").read_text())
    manifest["settings"][name] = value
    (folder / "audit.json").write_text(json.dumps(manifest))
    with pytest.raises(stridewise.InputError, match=rf"(?s)manifest is damaged.*{name}"):
        stridewise.audit(folder)
