import json

import pytest
import tiny

import stridewise
from stridewise.analysis import evaluator
from stridewise.analysis.answers import Reply, majority_vote
from stridewise.analysis.retrial import RetrialRunner
from stridewise.tasks.graders.manager import RewardManager
from stridewise.tasks.graders.settings import GradingSettings


@pytest.fixture
def options(tiny_model, tiny_data):
    return {"model": tiny_model, "data": tiny_data, "samples": 4, "max_new_tokens": 12}


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_the_figures_are_those_of_the_kept_responses(options, tmp_path):
    [result] = stridewise.evaluate(**options, out=tmp_path)
    problems = [line["responses"] for line in lines(tmp_path / "responses-1.jsonl")]
    replies = [reply for responses in problems for reply in responses]
    assert (result.problems, len(replies)) == (10, 40)
    assert 0 < result.accuracy == pytest.approx(sum(r["correct"] for r in replies) / 40)
    assert result.pass_at_k[4] == sum(any(r["correct"] for r in responses) for responses in problems) / 10
    assert result.tokens == sum(r["tokens"] for r in replies) / 40
    assert 0 < result.cut_off == sum(r["cut_off"] for r in replies) / 40
    assert stridewise.evaluate(**options) == [result] != stridewise.evaluate(**options, seed=1)


def test_a_broken_evaluation_resumes(options, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluator, "RESPONSES_AT_ONCE", 12)
    whole = stridewise.evaluate(**options, out=tmp_path)
    kept = (file := tmp_path / "responses-1.jsonl").read_text()
    file.write_text(kept[: len(kept) // 2])
    assert stridewise.evaluate(**options, out=tmp_path) == whole
    assert file.read_text() == kept
    with pytest.raises(stridewise.InputError, match="seed was 0 and is now 1"):
        stridewise.evaluate(**options, out=tmp_path, seed=1)
    with pytest.raises(stridewise.InputError, match="data_hashes"):
        stridewise.evaluate(**options | {"data": tiny.save_problems(tmp_path / "other.jsonl", 4)}, out=tmp_path)


def test_several_sets_in_one_table(cli, tiny_model, tiny_data):
    command = (
        "eval",
        "--model",
        tiny_model,
        "--data",
        tiny_data,
        "--data",
        "arithmetic",
        "--limit",
        3,
        "--max-new-tokens",
        5,
    )
    code, out, _ = cli(*command, "--samples", 2)
    assert code == 0
    assert [line.split()[0] for line in out.splitlines()[:3]] == ["data", "problems.jsonl", "arithmetic"]
    assert "pass@2" in out and "temperature 1, at most 5 tokens, seed 0" in out
    greedy = [json.loads(line) for line in cli(*command, "--temperature", 0, "--json")[1].splitlines()]
    assert [(line["problems"], line["temperature"]) for line in greedy] == [(3, 0), (3, 0)]
    assert cli(*command, "--temperature", 0, "--samples", 2)[0] == 2


def test_failed_rewards_are_left_out_and_scores_give_no_accuracy(options, tmp_path):
    (tmp_path / "r.py").write_text(
        "def half(completions, **_): return [None if n % 2 else 1 for n, _ in enumerate(completions)]\n"
        "def score(completions, **_): return [0.5] * len(completions)\n"
    )
    [result] = stridewise.evaluate(**options, reward=f"{tmp_path}/r.py:half", settings={"reward_threshold": 1})
    assert (result.accuracy, result.unjudged, list(result.pass_at_k)) == (1, 20, [1, 2])
    [result] = stridewise.evaluate(**options, reward=f"{tmp_path}/r.py:score")
    assert (result.accuracy, result.reward) == (None, 0.5)


@pytest.mark.parametrize(
    ("answers", "expected"),
    [(["1", "1/2", "0.5"], 0), (["1", "1.0", "2", None, None, None], 1), (["1", "2"], 0.5), ([None], 0)],
)
def test_majority_vote(answers, expected):
    reasons = ["no answer" if a is None else "right" if a in ("1", "1.0") else "wrong" for a in answers]
    replies = [Reply("", 1, False, a, reason, reason == "right", 0) for a, reason in zip(answers, reasons, strict=True)]
    with RewardManager(GradingSettings()) as reward_manager:
        assert majority_vote(tiny.PROBLEM, replies, reward_manager.same_answer) == expected


SCALED = """
import pathlib
def scaled(completions, **_):
    return [float(pathlib.Path(__file__).with_name("scale").read_text())] * len(completions)
"""


def test_a_failure_keeps_the_finished_set_and_a_changed_reward_is_refused(options, tmp_path, monkeypatch):
    (tmp_path / "r.py").write_text(SCALED)
    (tmp_path / "scale").write_text("0.5")
    options |= {"data": [options["data"]] * 2, "reward": f"{tmp_path}/r.py:scaled", "out": tmp_path / "out"}
    calls = iter([evaluator.Evaluator.answer])
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(evaluator.Evaluator, "answer", lambda *arguments: next(calls)(*arguments))
        stridewise.evaluate(**options)
    assert len(lines(tmp_path / "out/responses-1.jsonl")) == 10

    (tmp_path / "scale").write_text("0.75")
    with pytest.raises(stridewise.InputError, match=r"the reward was 0\.5 and is 0\.75"):
        stridewise.evaluate(**options)
    (tmp_path / "scale").write_text("0.5")
    assert [result.reward for result in stridewise.evaluate(**options)] == [0.5, 0.5]


def test_an_evaluation_keeps_its_date_and_no_secret(options, tmp_path):
    def evaluate(password):
        settings = {"system_prompt": f"See https://me:{password}@example.invalid/"}
        stridewise.evaluate(**options, out=tmp_path, settings=settings)
        return json.loads((tmp_path / "eval.json").read_text())

    manifest = evaluate("hunter2")
    manifest["settings"]["template_date"] = "2020-02-02"
    (tmp_path / "eval.json").write_text(json.dumps(manifest))
    assert evaluate("rotated3")["settings"]["template_date"] == "2020-02-02"
    assert "hunter2" not in json.dumps(manifest)
    assert not any("rotated3" in file.read_text() for file in tmp_path.glob("*.json*"))


def test_an_unfinished_evaluation_of_a_release_is_not_mixed_with_todays_grading(options, tmp_path):
    whole = stridewise.evaluate(**options, out=tmp_path)
    manifest = json.loads((tmp_path / "eval.json").read_text())
    (tmp_path / "eval.json").write_text(json.dumps(manifest | {"format": 2}))
    first = lines(tmp_path / "responses-1.jsonl")[0]
    first["responses"][0]["correct"] ^= True
    (tmp_path / "responses-1.jsonl").write_text(json.dumps(first) + "\n")
    [result] = stridewise.evaluate(**options, out=tmp_path)
    assert [result] == whole and "answered again" in result.warnings[-1]


def test_a_finished_retrial_is_kept(options, tmp_path, monkeypatch):
    options |= {"samples": 1, "limit": 2, "verifier": options["model"], "out": tmp_path}
    [first] = stridewise.evaluate(**options)
    monkeypatch.delattr(RetrialRunner, "compare")
    assert first.retrial and stridewise.evaluate(**options) == [first]
