"""Users' reward functions."""

import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import stridewise
from stridewise.core.arrays import as_tokens
from stridewise.core.problems import Message, Problem
from stridewise.core.verdicts import Reason
from stridewise.tasks.graders.manager import Completion, RewardManager
from stridewise.tasks.graders.settings import GradingSettings
from stridewise.utils.errors import InputError
from stridewise.utils.user_code import load_function

FUNCTIONS = """
import asyncio
seen = {}
def spy(**kwargs):
    seen.update(kwargs)
    return [1.0] * len(kwargs["completions"])
def value(completions, **kwargs):
    return [None if text == "none" else float(text) for text in completions]
def half(completions):
    return [0.5] * len(completions)
def short(completions):
    return [1.0]
async def later(completions, answer, **kwargs):
    await asyncio.sleep(0)
    return [float(text) == float(gold) for text, gold in zip(completions, answer)]
async def loyal(completions):
    return [seen.setdefault("loop", asyncio.get_running_loop()) is asyncio.get_running_loop()]
def verl(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": float(solution_str == ground_truth) + extra_info["bonus"], "source": data_source}
def sleeps(completions):
    __import__("time").sleep(999 * ("slow" in completions))
    return [0.5] * len(completions)
async def waits(completions):
    await asyncio.sleep(999 * ("slow" in completions))
    return [0.5] * len(completions)
async def blocks(completions):
    return sleeps(completions)
async def exits_in_a_task(completions):
    async def leave():
        raise SystemExit(3)
    await asyncio.gather(leave())
def logs(completions, log_metric, log_extra):
    import numpy
    log_metric("size", numpy.float32(len(completions)))
    log_metric("size", 4)
    log_metric("word", "many")
    log_extra("number", numpy.array([float(text) for text in completions]))
    log_extra("short", [])
    return [0.5] * len(completions)
def spoils(data_source, solution_str, ground_truth, extra_info):
    return ground_truth["tests"].pop() + extra_info["reward_model"]["ground_truth"]["tests"].pop()
def odd(text, gold):
    return 1
"""
PROBLEM = Problem("p", (Message("user", "Q"),), "1", columns={"level": 3, "extra_info": {"bonus": 0}})


@pytest.fixture
def file(tmp_path):
    (tmp_path / "rewards.py").write_text(FUNCTIONS)
    return tmp_path / "rewards.py"


@pytest.fixture
def judged(file):
    def judged(names, *texts, problem=PROBLEM):
        specs = [name if name.startswith("grader") else f"{file}:{name}" for name in names.split()]
        with RewardManager(GradingSettings(reward=specs)) as reward_manager:
            verdicts = reward_manager.judge([Completion(problem, text, tokens=as_tokens([4, 5])) for text in texts])
        return [(verdict.reason, verdict.reward) for verdict in verdicts]

    return judged


def verdicts(rewards, *texts, problem=PROBLEM, **settings):
    with RewardManager(GradingSettings(reward=rewards, **settings)) as reward_manager:
        return reward_manager.judge([Completion(problem, text) for text in texts])


def test_only_a_lone_one_or_zero_is_inferred(file):
    assert [v.inferred for v in verdicts([f"{file}:value"], "1", "0", "0.5")] == [True, True, False]
    assert not verdicts(["grader", f"{file}:value"], "1")[0].inferred


def test_the_threshold_is_on_the_sum_and_outranks_the_grader(file):
    rewards = [f"{file}:value={weight}" for weight in (0.7, 0.2, 0.1)]
    assert [v.stated_reason for v in verdicts(rewards, "1", "0.9", reward_threshold=1)] == ["right", "wrong"]
    found = verdicts(["grader", f"{file}:half"], "1", "?", reward_threshold=2)
    assert [v.reason for v in found] == ["wrong", "no answer"]


def test_each_function_has_a_metric_of_its_own(file):
    other = file.with_name("other.py")
    other.write_text(FUNCTIONS)
    [verdict] = verdicts(["grader=2", f"{file}:value=3", *[f"{file}:half"] * 2, f"{other}:half"], "1")
    halves = {f"reward/{name}": 0.5 for name in ("rewards.half", "rewards.half.2", "other.half")}
    assert verdict.metrics == {"reward/grader": 1, "reward/value": 1, **halves}


def test_logs_that_cannot_be_used_are_named_and_cost_no_reward(file, capsys):
    first, second = verdicts([f"{file}:logs"], "1", "nan")
    assert (first.reward, first.scores) == (0.5, {"logs": 0.5})
    assert {name: value for name, value in first.metrics.items() if "logged" in name} == {"logged/size": 3}
    assert (first.logged, second.logged) == ({"number": 1}, {"number": None})
    said = capsys.readouterr().err
    assert "'word'" in said and "'short'" in said


def test_a_verl_function_cannot_change_the_record(file):
    problem = Problem("p", (), "", columns={"reward_model": {"ground_truth": {"tests": [1, 2]}}})
    assert [v.reward for v in verdicts([f"{file}:spoils"], "a", "b", problem=problem)] == [4, 4]


@pytest.mark.parametrize(("name", "in_a_thread"), [("sleeps", False), ("sleeps", True), ("waits", False)])
def test_a_slow_response_does_not_cost_the_others_their_rewards(file, name, in_a_thread):
    def rewards():
        return [v.reward for v in verdicts([f"{file}:{name}"], "slow", "quick", reward_seconds=0.3)]

    with ThreadPoolExecutor() as pool:
        assert (pool.submit(rewards).result() if in_a_thread else rewards()) == [None, 0.5]


def test_a_blocked_or_exited_event_loop_does_not_stop_later_calls(file):
    assert verdicts([f"{file}:blocks"], "slow", reward_seconds=0.1)[0].reason is Reason.TIME_OUT
    with pytest.raises(InputError, match=r"sys.exit\(3\)"):
        verdicts([f"{file}:exits_in_a_task"], "a")
    assert verdicts([f"{file}:waits"], "quick")[0].reward == 0.5


def test_one_function(judged):
    assert judged("value=2", "1", "0", "0.25") == [(Reason.RIGHT, 2), (Reason.WRONG, 0), (Reason.SCORED, 0.5)]


def test_a_missing_reward_is_never_zero_and_each_kind_is_shown_once(judged, capsys):
    found = judged("value", "none", "nan", "inf", "oops", "again", "none", "1")
    assert found == [(Reason.GRADER_ERROR, None)] * 6 + [(Reason.RIGHT, 1)]
    shown = capsys.readouterr().err
    assert [shown.count(kind) for kind in ("returned None", "returned NaN", "raised ValueError at line 8")] == [1, 1, 1]


def test_several_functions(judged):
    expected = [(Reason.SCORED, 4), (Reason.SCORED, 1), (Reason.GRADER_ERROR, None)]
    assert judged("value=3 half=2", "1", "none", "oops") == expected


def test_the_graders_reason_stands_in_a_mix(judged):
    assert judged("grader=2 half", "1", "2", "?") == [(Reason.RIGHT, 2.5), (Reason.WRONG, 0.5), (Reason.NO_ANSWER, 0.5)]
    assert judged("grader=2", "1") == [(Reason.RIGHT, 2)]


def test_async_and_verl_functions(judged):
    for name in ("later", "verl"):
        assert judged(name, "1", "2") == [(Reason.RIGHT, 1), (Reason.WRONG, 0)]
    assert judged("later", "1", "oops") == [(Reason.RIGHT, 1), (Reason.GRADER_ERROR, None)]


def test_an_async_function_keeps_its_event_loop_from_job_to_job(judged):
    assert judged("loyal", "1") + judged("loyal", "1") == [(Reason.RIGHT, 1)] * 2


def test_too_few_values(judged):
    assert judged("short", "1", "2") == [(Reason.GRADER_ERROR, None)] * 2


def test_what_a_trl_function_is_given(judged, file):
    seen = load_function(f"{file}:spy").__globals__["seen"]
    judged("spy", "A")
    given = [seen[key] for key in ("prompts", "completions", "completion_ids", "level", "answer")]
    assert given == [["Q"], ["A"], [[4, 5]], [3], ["1"]]
    chat = [{"role": "user", "content": "Q"}]
    judged("spy", "A", problem=Problem("p", PROBLEM.messages, "1", columns={"prompt": chat, "answer": "#### 1"}))
    assert (seen["prompts"], seen["answer"]) == ([chat], ["#### 1"])
    assert seen["completions"] == [[{"role": "assistant", "content": "A"}]]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("{file}:valeu", "Did you mean 'value'"),
        ("{file}", "file.py:function"),
        ("{file}x:value", "no such file"),
        ("{file}:value=much", "not a number"),
        ("{file}:odd", "signature"),
    ],
)
def test_bad_specs(file, spec, message):
    with pytest.raises(InputError, match=message):
        RewardManager(GradingSettings(reward=spec.format(file=file)))


def test_sibling_imports_and_dataclasses(tmp_path):
    (tmp_path / "beside_the_reward.py").write_text("SEVEN = 7")
    source = """
        from __future__ import annotations
        import dataclasses
        from beside_the_reward import SEVEN
        @dataclasses.dataclass
        class Box:
            size: int = SEVEN
    """
    (tmp_path / "mine.py").write_text(textwrap.dedent(source))
    assert load_function(f"{tmp_path}/mine.py:Box")().size == 7


def test_a_file_that_fails_to_load(tmp_path):
    (tmp_path / "mine.py").write_text("def (")
    with pytest.raises(InputError, match="SyntaxError"):
        load_function(f"{tmp_path}/mine.py:f")


def test_user_rewards_need_no_gold(file):
    with RewardManager(GradingSettings(reward=f"{file}:half")) as reward_manager:
        assert reward_manager.gold_faults([Problem("p", (), "")]) == [None]


def test_the_example():
    example = Path(__file__).parents[3] / "examples" / "reward.py"
    with RewardManager(
        GradingSettings(reward=[f"{example}:brevity=0.1", f"{example}:compute_score"])
    ) as reward_manager:
        assert reward_manager.judge([Completion(PROBLEM, "It is 1.")])[0].reward == pytest.approx(1.0985)


@pytest.mark.parametrize("name", ["max_chars=500", "judge:v=2", "plain"])
@pytest.mark.parametrize("weight", [None, 2, np.float32(0.5), np.int64(3)])
def test_a_rewards_name_is_never_its_weight(name, weight, tmp_path):
    def reward(completions, **_):
        return [1.0] * len(completions)

    reward.__name__ = name
    file = tmp_path / "responses.jsonl"
    file.write_text('{"response": "1", "answer": "1"}\n')
    [verdict] = stridewise.grade(file, reward=[reward if weight is None else (reward, weight)])
    assert verdict.reward == (weight or 1)
    assert verdict.scores == {name: 1.0}
