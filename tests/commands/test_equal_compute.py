"""A study with a budget in compute, in which one arm begins with a stage of sft."""

import shutil

import numpy as np
import pytest
from commands.test_study import in_this_process
from runs_helpers import metrics

import stridewise
from stridewise.jobs.loop import Loop
from stridewise.jobs.study_workers import Workers
from stridewise.utils import files

SEEDS = (0, 1)


@pytest.fixture(autouse=True, scope="module")
def no_workers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Workers, "run", in_this_process)
        yield


@pytest.fixture(scope="module")
def options(tiny_model, tiny_data):
    return {"model": tiny_model, "data": tiny_data, "eval_data": tiny_data, "prompts": 2, "max_new_tokens": 8}


@pytest.fixture(scope="module")
def budget(options, tmp_path_factory):
    run = stridewise.train(**options, out=tmp_path_factory.mktemp("step") / "run", steps=1)
    return 10 * metrics(run.folder)[0]["flops"]


@pytest.fixture(scope="module")
def study(options, budget):
    def run(out, stage=None, settings=None, **more):
        arms = {"grpo": {}, "warm": {"sft": {"steps": 6, "lr": 1e-2} if stage is None else stage}}
        settings = {"max_flops": budget, "eval_samples": 4, **(settings or {})}
        given = {"arms": arms, "seeds": SEEDS, "claims": {"warm": {}}, "settings": settings}
        return stridewise.study(out=out, **given | options | more)

    return run


@pytest.fixture(scope="module")
def finished(study, tmp_path_factory):
    return study(tmp_path_factory.mktemp("compute") / "study")


@pytest.fixture
def copied(finished, tmp_path):
    return shutil.copytree(finished.folder, tmp_path / "copy")


def spent(run):
    """Return the compute at step 0 and after each step, with that of the stage."""
    stage = run.parent / "sft" / run.name
    before = sum(line["flops"] for line in metrics(stage)) if stage.exists() else 0
    return before + np.cumsum([0, *(line["flops"] for line in metrics(run))])


def accuracy(run, step):
    lines = files.read_lines(run / "evals" / f"step-{step:06}.jsonl")
    return np.mean([reply["correct"] for line in lines for reply in line["responses"]])


def evaluated(run):
    return sorted(int(file.stem.removeprefix("step-")) for file in (run / "evals").glob("step-*.jsonl"))


@pytest.mark.parametrize(("steps_of_budget", "expected"), [(3.25, [0, 3, 4]), (0.5, [0, 1])])
def test_a_run_is_evaluated_on_both_sides_of_its_budget(options, tmp_path, steps_of_budget, expected):
    """Every step samples 8 tokens. A line from step 0 would read a score that has levelled off too low."""
    sizes = {"max_new_tokens": 1, "group_size": 4, "settings": {"max_sampled_tokens": int(8 * steps_of_budget)}}
    run = stridewise.train(**options | sizes, out=tmp_path / "run")
    assert evaluated(run.folder) == expected


def test_a_stage_counts_toward_the_budget_and_the_comparison(finished, budget):
    runs = {arm: [finished.folder / arm / f"seed-{seed}" for seed in SEEDS] for arm in ("grpo", "warm")}
    ends = [spent(run)[-2:] for seeds in runs.values() for run in seeds]
    assert all(before < budget <= after for before, after in ends)
    assert all(spent(run)[0] > 0 for run in runs["warm"])

    comparison = finished.comparison
    assert comparison.default_view == "compute"
    assert comparison.flops == min(after for _, after in ends)
    for standing, seeds in zip(comparison.equal_compute, runs.values(), strict=True):
        curves = [(spent(run)[evaluated(run)], [accuracy(run, step) for step in evaluated(run)]) for run in seeds]
        assert standing.accuracy == pytest.approx(np.mean([np.interp(comparison.flops, *curve) for curve in curves]))
        assert standing.flops == pytest.approx(comparison.flops)
    [claim] = comparison.claims
    assert claim.at == "compute"
    assert claim.gain == pytest.approx(100 * comparison.equal_compute[1].accuracy_difference.mean)


def test_a_stage_is_what_sft_and_then_train_would_give(finished, options, budget, tmp_path):
    stage = stridewise.sft(**options | {"eval_data": None}, out=tmp_path / "sft", steps=6, lr=1e-2, seed=1)
    left = budget - sum(line["flops"] for line in metrics(stage.folder))
    settings = {"max_flops": left, "eval_samples": 4}
    run = stridewise.train(**options | {"model": stage.model}, out=tmp_path / "rl", seed=1, settings=settings)
    assert [line["reward"] for line in metrics(run.folder)] == [
        line["reward"] for line in metrics(finished.folder / "warm" / "seed-1")
    ]

    against_cold = stridewise.compare(finished.folder / "grpo" / "seed-1", run.folder)
    assert against_cold.equal_compute[1].flops >= budget
    with_the_same_start = stridewise.compare(run.folder, shutil.copytree(run.folder, tmp_path / "again"))
    assert with_the_same_start.flops == sum(line["flops"] for line in metrics(run.folder))


def test_a_study_that_is_stopped_in_a_stage_resumes_exactly(study, finished, tmp_path, monkeypatch):
    step = Loop._step

    def stopping(loop):
        if loop._folder.path.parent.name == "sft" and loop._done == 3:
            raise KeyboardInterrupt
        return step(loop)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Loop, "_step", stopping)
        study(tmp_path, seeds=1)
    study(tmp_path, seeds=1)
    weights = "warm/seed-0/model/model.safetensors"
    assert (tmp_path / weights).read_bytes() == (finished.folder / weights).read_bytes()


def test_a_moved_study_counts_a_deleted_stage(study, finished, copied):
    for weights in [*copied.glob("warm/sft/*/model"), *copied.glob("warm/sft/*/checkpoints")]:
        shutil.rmtree(weights)
    assert study(copied).comparison.equal_compute == finished.comparison.equal_compute

    shutil.rmtree(copied / "warm" / "sft")
    with pytest.raises(stridewise.InputError, match="holds no stage of sft"):
        study(copied)
    assert stridewise.compare(copied).equal_compute == finished.comparison.equal_compute
    by_folder = stridewise.compare(copied / "grpo", copied / "warm")
    assert by_folder.equal_compute[1].accuracy == finished.comparison.equal_compute[1].accuracy


@pytest.mark.parametrize(
    ("stage", "said"),
    [({"steps": 7, "lr": 1e-2}, "sft.steps was 6 and is now 7"), ({"steps": 6, "lr": 1e-3}, "lr was 0.01")],
)
def test_a_stage_is_pinned(study, copied, stage, said):
    with pytest.raises(stridewise.InputError, match=said):
        study(copied, stage, seeds=3)
    assert not (copied / "grpo" / "seed-2").exists()


def test_a_stage_that_takes_the_whole_budget_is_named(study, budget, tmp_path):
    with pytest.raises(stridewise.InputError, match="leaves nothing of max_flops"):
        study(tmp_path, {"max_flops": budget}, seeds=1)


def test_a_stage_is_tuned_with_the_rate_of_its_rl(study, tmp_path):
    validation = tmp_path / "validation.jsonl"
    files.write_lines(validation, [{"question": f"so so say {n} ?", "answer": str(n)} for n in range(4)])
    tuning = {"learning_rates": [1e-3], "sft_learning_rates": [1e-9, 1e-2], "tuning_seeds": 1}
    result = study(tmp_path / "out", {"steps": 6}, tuning | {"validation_data": validation}, seeds=1)
    tries = {rate: result.folder / f"tuning/warm/sft.lr-{rate}/lr-0.001/try-0" for rate in (1e-9, 1e-2)}
    best = max(tries, key=lambda rate: accuracy(tries[rate], len(metrics(tries[rate]))))
    assert (result.sft_learning_rates, result.learning_rates) == ({"warm": best}, {"grpo": 1e-3, "warm": 1e-3})
    assert files.read_json(result.folder / "warm/sft/seed-0/run.json")["settings"]["lr"] == best


def test_a_stored_claim_keeps_its_view(study, copied):
    record = files.read_json(copied / "study.json")
    record["claims"]["warm"]["at"] = "tokens"
    files.write_json(copied / "study.json", record)
    study(copied)
    assert files.read_json(copied / "study.json")["claims"]["warm"]["at"] == "tokens"
    with pytest.raises(stridewise.InputError, match="must stay as it was named"):
        study(copied, claims={"warm": {"at": "compute"}})


def test_the_default_view_is_printed_first(cli, finished):
    titles = [line for line in cli("compare", finished.folder)[1].splitlines() if line.endswith(":")]
    assert titles[0] == "Claims:" and titles[1].startswith("At equal compute")


def test_an_adapter_goes_on_from_its_stage(study, tmp_path):
    result = study(tmp_path, seeds=1, lora=2, settings={"max_flops": "none"}, steps=2)
    assert result.comparison.equal_steps[1].flops == spent(tmp_path / "warm" / "seed-0")[-1]


def test_named_sets_get_their_verdicts_after_a_mixture(study, tiny_data, tmp_path):
    sets = {name: tmp_path / f"{name}.jsonl" for name in ("Short", "long")}
    for words, file in enumerate(sets.values(), 1):
        files.write_lines(file, [{"question": f"{'so ' * words}say {n} ?", "answer": str(n)} for n in range(2 + words)])
    mixture = {"data": {"one": tiny_data, "other": tiny_data}, "eval_data": sets}
    claims = {"warm": {"subject": "Short", "at": "steps"}}
    stage = {"data": tiny_data, "steps": 1}
    result = study(tmp_path / "out", stage, {"max_flops": "none"}, steps=1, claims=claims, **mixture).comparison
    assert {name: subject.problems for name, subject in result.subjects.items()} == {"Short": 3, "long": 4}
    assert [found.subject for found in result.claims] == ["Short"]
