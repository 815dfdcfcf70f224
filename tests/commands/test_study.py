import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny
from runs_helpers import assert_same_run, metrics

import stridewise
from stridewise.analysis.evaluator import Evaluator
from stridewise.analysis.report.study import study_page
from stridewise.commands.study import train_arm
from stridewise.config.configs import TrainConfig
from stridewise.config.places import values_of
from stridewise.config.resolve import resolve
from stridewise.jobs.study_plan import StudySettings, read_plan
from stridewise.jobs.study_workers import Workers

STUDY = """
model = '{model}'
data = '{data}'
eval_data = '{data}'
validation_data = "validation.jsonl"
learning_rates = [1e-9, 3e-3]
seeds = 2
tuning_seeds = 1
steps = 16
prompts = 4
max_new_tokens = 12
eval_every = 4
eval_samples = 8
grading_workers = 1

[arms.grpo]
[arms.dapo]
lr = 3e-3
temperature = 1.2
[arms.flipped]
method = "credits.py:flipped"
lr = 3e-3
[arms.flaky]
method = "credits.py:flaky"
lr = 3e-3
"""
CREDITS = """
import os, pathlib
def flipped(group): return [-r.grpo for r in group]
def flaky(group):
    if (flag := pathlib.Path(__file__).with_name("die")).exists():
        flag.unlink()
        os._exit(9)
    return [r.grpo for r in group]
"""


def in_this_process(_, runs):
    return ((run, train_arm(str(run.out), run.settings)) for run in runs)


@pytest.mark.slow
def test_a_study_tunes_survives_a_death_and_resumes(cli, tiny_model, tiny_data, tmp_path):
    file, out = tmp_path / "study.toml", tmp_path / "out"
    file.write_text(STUDY.format(model=tiny_model, data=tiny_data))
    (tmp_path / "credits.py").write_text(CREDITS)
    (tmp_path / "validation.jsonl").write_text(
        "".join(f'{{"question": "{"so " * n}say {n % 2} ?", "answer": "{n % 2}"}}\n' for n in range(1, 9))
    )
    (tmp_path / "die").touch()

    first = stridewise.study(file, out=out)
    assert first.learning_rates == {"grpo": 3e-3}
    assert len(list(out.glob("tuning/grpo/*/*/run.json"))) == 2
    assert list(first.failures.values()) == ["its process died with status 9"]
    assert [s.seeds for s in first.comparison.equal_steps] == [2, 2, 2, 1]

    untouched = (out / "grpo" / "seed-0" / "metrics.jsonl").read_bytes()
    code, printed, _ = cli("study", file, "--out", out, "--json")
    assert code == 0
    assert (out / "grpo" / "seed-0" / "metrics.jsonl").read_bytes() == untouched
    comparison = json.loads(printed)["comparison"]
    grpo, dapo, flipped, flaky = comparison["equal_steps"]
    assert flipped["accuracy"] < 0.1 < 0.3 < grpo["accuracy"]  # training learns, and only with the right sign
    assert flipped["accuracy_difference"]["mean"] == pytest.approx(flipped["accuracy"] - grpo["accuracy"])
    assert (flaky["accuracy"], flaky["accuracy_difference"]["verdict"]) == (grpo["accuracy"], "cannot tell")
    assert dapo["sampled_tokens"] != grpo["sampled_tokens"]
    assert [s["sampled_tokens"] for s in comparison["equal_tokens"]] == pytest.approx(
        [comparison["sampled_tokens"]] * 4
    )

    def order(arm, seed):
        return pq.read_table(out / arm / f"seed-{seed}" / "rollouts")["problem"].to_pylist()

    assert order("grpo", 0) == order("flipped", 0) != order("grpo", 1)
    assert "| flipped | 2 |" in cli("compare", out, "--markdown")[1]
    assert stridewise.compare(out / "grpo", out / "flipped").equal_steps[1].accuracy == flipped["accuracy"]
    assert "prompts was 4 and is now 3" in cli("study", file, "--out", out, "--set", "prompts=3")[2]


def test_claims_are_named_first_and_judged_at_equal_tokens(cli, tiny_model, tiny_data, tmp_path, monkeypatch):
    monkeypatch.setattr(Workers, "run", in_this_process)
    evaluations = []
    answer = Evaluator.answer
    monkeypatch.setattr(Evaluator, "answer", lambda self, *more: evaluations.append(self) or answer(self, *more))
    (tmp_path / "validation.jsonl").write_text('{"question": "so so say 1 ?", "answer": "1"}\n' * 2)
    settings = {"max_sampled_tokens": 900, "lr": 1e-3, "validation_data": tmp_path / "validation.jsonl"}
    settings |= {"target_kls": [1e-6, 0.1], "tuning_seeds": 1, "eval_samples": 4}
    options = {"model": tiny_model, "data": tiny_data, "eval_data": tiny_data, "prompts": 2, "max_new_tokens": 12}
    arms, claims = {"raft": {}, "large": {"group_size": 24, "target_kl": 1e-6}}, {"large": {"effect": 3}}

    def study(**more):
        given = {"arms": arms, "seeds": 2, "claims": claims, "settings": settings} | options | more
        return stridewise.study(out=tmp_path / "out", **given)

    def evaluated_starts():
        stored = (tmp_path / "out").glob("**/evals/step-*.jsonl")
        return len(evaluations) - sum(file.name != "step-000000.jsonl" for file in stored)

    first = study()
    chosen = json.loads((tmp_path / "out/raft/seed-1/run.json").read_text())["settings"]["target_kl"]
    assert (first.target_kls, first.learning_rates, first.comparison.equal_steps) == ({"raft": chosen}, {}, [])
    assert {path.name for path in (tmp_path / "out/tuning/raft").iterdir()} == {"target_kl-1e-06", "target_kl-0.1"}
    assert evaluated_starts() == 2  # The runs share one for each held-out set.
    for run in (tmp_path / "out").glob("*/seed-?"):
        spent = np.cumsum([line["sampled_tokens"] for line in metrics(run)])
        assert spent[-2] < 900 <= spent[-1]
    [claim], [raft, large] = first.comparison.claims, first.comparison.equal_tokens
    assert (claim.against, claim.named_first) == ("raft", True)
    assert claim.gain == pytest.approx(100 * (large.accuracy - raft.accuracy))

    with pytest.raises(stridewise.InputError, match=r"must stay as it was named.*effect = 3"):
        study(claims={"large": {"measure": "tokens"}})
    more = study(seeds=3, claims=claims | {"late": {"arm": "large", "measure": "tokens"}}).comparison
    assert evaluated_starts() == 2
    assert [(c.seeds, c.named_first) for c in more.claims] == [(3, True), (3, False)]
    printed = cli("compare", tmp_path / "out")[1]
    assert "late (named afterwards)" in printed and "1 of the seeds were added after" in printed
    assert stridewise.report(tmp_path / "out").is_file()


def test_an_arm_can_run_fewer_seeds(tiny_model, tiny_data, tmp_path, monkeypatch):
    monkeypatch.setattr(Workers, "run", in_this_process)
    options = {"model": tiny_model, "data": tiny_data, "eval_data": tiny_data, "steps": 1, "max_new_tokens": 4}

    def study(seeds):
        arms = {"grpo": {"seeds": seeds}, "raft": {}}
        return stridewise.study(out=tmp_path, arms=arms, seeds=[7, 3, 5], **options).comparison

    first = study(2)
    assert {path.name for path in (tmp_path / "grpo").glob("seed-?")} == {"seed-7", "seed-3"}
    assert [arm.seeds for arm in first.equal_steps] == [2, 3] == [arm.seeds for arm in study_page(tmp_path).arms]
    assert not any("finished" in note or "added" in note for note in [*first.notes, *study_page(tmp_path).notes])
    more = study(3)
    assert [arm.seeds for arm in more.equal_steps] == [3, 3] and "1 of the seeds were added" in more.notes[0]


def test_a_list_on_the_command_line_needs_no_brackets():
    plan = resolve(StudySettings, {"out": "x", "seeds": "4,7", "target_kls": "1e-3, 3e-3", "learning_rates": "0.1"})
    assert (plan.seeds, plan.target_kls, plan.learning_rates) == ((4, 7), (1e-3, 3e-3), (0.1,))


def test_a_token_budget_can_be_raised(tiny_model, tiny_data, tmp_path):
    def train(out, budget):
        options = {"model": tiny_model, "data": tiny_data, "eval_data": tiny_data, "prompts": 2, "max_new_tokens": 8}
        return stridewise.train(out=tmp_path / out, lr=1e-2, settings={"max_sampled_tokens": budget}, **options)

    short = train("a", 150)
    assert train("a", 150) == short and 1 < short.steps < train("a", 350).steps < 10
    assert_same_run(tmp_path / "a", train("b", 350).folder)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('arms = ["grpo"]', "two arms or more"),
        ('arms = ["grpo", "shap"]', "Did you mean 'shape'?"),
        ('arms = ["grpo", "dapo"]\nsedes = 3', "Did you mean 'seeds'?"),
        ('arms = ["grpo", "dapo"]\nstepz = 3', "Did you mean 'steps'?"),
        ('arms = ["grpo", "dapo"]\nlearning_rates = [0.1]', "needs validation_data"),
        ('arms = ["grpo", "dapo"]\nlearning_rates = [0.1]\nvalidation_data = "{data}"', "in eval_data too"),
        ('arms = ["grpo", "dapo"]\n[claims.dpo]', "no arm 'dpo'. Did you mean 'dapo'?"),
        ('arms = ["grpo", "dapo"]\n[claims.grpo]', "with itself"),
        ('arms = ["grpo", "dapo"]\n[claims.dapo]\nefect = 2', "Did you mean 'effect'?"),
        ('arms = ["grpo", "dapo"]\n[claims.dapo]\nsubject = "hard"', "no set or subject of eval_data"),
        ("[arms.grpo]\n[arms.warm]\nsft.stepz = 2", "In the stage of sft: There is no setting 'stepz'"),
        ("[arms.grpo]\n[arms.warm]\nsft = true", "is a table of settings"),
        ("[arms.grpo]\n[arms.warm]\nsft.seed = 2", "sets 'seed'"),
        ('[arms.grpo]\n[arms.warm]\nsft.data = "absent.jsonl"', "absent.jsonl"),
        ('arms = ["grpo", "dapo"]\nclaims = ["dapo"]', "each claim is a table"),
        ('arms = ["grpo", "dapo"]\nseeds = "many"', "Setting seeds = 'many': should be a valid integer"),
        ("[arms.grpo]\n[arms.dapo]\nseeds = 4", "a number from 1 to 3"),
        ("[arms.grpo]\n[arms.dapo]\nseeds = [1]", "a number from 1 to 3"),
        ("[arms.grpo]\n[arms.other]\nseeds = 2", "changes nothing"),
        ('[arms.grpo]\n[arms."../up"]\nlr = 1', "cannot name"),
        ("[arms.grpo]\n[arms.more]\neval_samples = 3", "another samples"),
    ],
)
def test_a_bad_study_is_refused_before_it_runs(cli, tiny_model, tiny_data, tmp_path, text, said):
    head = f"model = '{tiny_model}'\ndata = '{tiny_data}'\neval_data = '{tiny_data}'\n"
    (tmp_path / "s.toml").write_text(head + text.format(data=tiny_data))
    code, _, err = cli("study", tmp_path / "s.toml", "--out", tmp_path / "out")
    assert code == 2
    assert said in err
    assert not (tmp_path / "out").exists()


def test_two_models_are_compared_as_models_and_only_if_evaluated_alike(cli, tiny_model, tiny_data, tmp_path):
    options = {"data": tiny_data, "max_new_tokens": 12}
    run = stridewise.sft(model=tiny_model, out=tmp_path / "sft", steps=60, lr=1e-2, **options)

    def evaluated(name, **changes):
        stridewise.evaluate(**{"model": run.model, "samples": 4, **options, **changes}, out=tmp_path / name)
        return tmp_path / name

    base = evaluated("base", model=tiny_model)
    code, out, _ = cli("compare", base, evaluated("taught"))
    assert code == 0
    assert "better" in out and "these two models and not of the methods" in out
    assert "temperature is 1.0 against 0.5" in cli("compare", base, evaluated("cool", temperature=0.5))[2]
    fewer = evaluated("fewer", data=tiny.save_problems(tmp_path / "few.jsonl", 6))
    assert "different problems: 10 and 6, of which 6" in cli("compare", base, fewer)[2]
    assert "has no evaluation" in cli("compare", base, run.folder)[2]


def test_equal_tokens_reads_the_costlier_run_earlier(tiny_model, tiny_data, tmp_path):
    options = {
        "model": tiny_model,
        "data": tiny_data,
        "eval_data": tiny_data,
        "max_new_tokens": 12,
        "lr": 1e-2,
        "steps": 8,
    }
    run = stridewise.train(**options, out=tmp_path / "a", settings={"eval_every": 1, "eval_samples": 4})
    costly = shutil.copytree(run.folder, tmp_path / "b")
    lines = [json.loads(line) for line in (costly / "metrics.jsonl").read_text().splitlines()]
    for folder, tokens in ((run.folder, 110), (costly, 160)):
        (folder / "metrics.jsonl").write_text("".join(json.dumps(m | {"sampled_tokens": tokens}) + "\n" for m in lines))

    def accuracy(step):
        rows = (costly / "evals" / f"step-{step:06}.jsonl").read_text().splitlines()
        return np.mean([reply["correct"] for row in rows for reply in json.loads(row)["responses"]])

    comparison = stridewise.compare(run.folder, costly)
    assert comparison.equal_steps[1].accuracy_difference.mean == 0
    assert comparison.sampled_tokens == 880  # five and a half of the costlier steps
    assert comparison.equal_tokens[1].accuracy == pytest.approx((accuracy(5) + accuracy(6)) / 2)


def test_a_study_file_names_models_at_its_top_and_in_an_arm(tmp_path):
    for name in ("teacher", "other"):
        (tmp_path / name).mkdir()
    (tmp_path / "credit.py").write_text("def credit(group):\n    return [response.reward for response in group]\n")
    (tmp_path / "study.toml").write_text(
        'out = "out"\nmodel = "m"\ndata = "arithmetic"\neval_data = "arithmetic"\nmethod = "credit.py:credit"\n'
        'models.Teacher = "teacher"\n'
        "[arms.first]\n"
        '[arms.second]\nmodels.Teacher = "other"\n'
    )
    plan = read_plan(tmp_path / "study.toml")
    models = [values_of(resolve(TrainConfig, settings))["models"] for settings in plan.arms.values()]
    assert models == [{"Teacher": str(tmp_path / "teacher")}, {"Teacher": str(tmp_path / "other")}]
