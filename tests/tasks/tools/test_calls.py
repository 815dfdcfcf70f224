"""What a call returns, what is counted, and what is graded."""

import asyncio
import copy
import random
import threading
from concurrent.futures import Future
from dataclasses import replace
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
import tooling
from tooling import PROBLEM, call, play, tool_env

import stridewise
from stridewise.core.env import Attempt, Episode
from stridewise.core.rollouts import Rollout
from stridewise.core.tool_format import ToolCall
from stridewise.core.verdicts import Reason
from stridewise.tasks.data.conversations import read_messages
from stridewise.tasks.tools.calculator import calculator
from stridewise.tasks.tools.results import Contents

SUM = call("calculator", expression="6 * 7")


def act(how: str):
    """Behave in some way.

    Args:
        how: The way.
    """
    while how == "hang":
        threading.Event().wait(0.01)
    return {"long": "a" * 5000 + "z", "dict": {"é": [1]}, "none": None, "box": "\\boxed{42}", "half": "\ud83d"}[how]


async def later(number: int):
    """Add one.

    Args:
        number: A number.
    """
    await asyncio.sleep(0 if number else 60)
    return number + 1


def episode(*turns, problem=PROBLEM, max_new_tokens=2000, **settings):
    """Return the results that a reward function is given, and the verdict."""
    seen = []

    def watch(completions, completion_messages):
        seen[:] = [message["content"] for message in completion_messages[0] if message["role"] == "tool"]
        return [0.0]

    settings = {"tools": ["calculator", act, later], "reward": ["grader", watch], "grader": "text"} | settings
    with tool_env(tooling.tokenizer("qwen2_5"), **settings) as env:
        [rollout] = play(env, turns, problem, max_new_tokens).rollouts
    return seen, rollout.verdict


def counted(verdict):
    return {name.removeprefix("tools/"): n for name, n in verdict.metrics.items() if name.startswith("tools/") and n}


def test_each_fault_is_a_short_result_and_is_counted(capsys):
    calls = [SUM, "<tool_call>oops</tool_call>", call("act"), call("nothing"), call("act", how="raise")]
    results, verdict = episode("".join(calls), "\\boxed{42}")
    assert results == [
        "42",
        'Error (malformed call): write a call as <tool_call>\n{"name": "NAME", "arguments": {"ARGUMENT": VALUE}}\n'
        "</tool_call>",
        "Error (malformed call): act: missing a required argument: 'how'.",
        "Error (unknown tool): you can call calculator, act, later.",
        "Error (exception): KeyError: 'raise'",
    ]
    by_tool = {"used": 1, "calls": 5, "calls/calculator": 1, "calls/act": 2}
    assert counted(verdict) == by_tool | {"malformed": 2, "unknown": 1, "exceptions": 1}
    assert verdict.correct
    assert "The tool act raised KeyError" in capsys.readouterr().err
    results, verdict = episode(call("act", how="hang") + call("later", number=0), "?", tool_seconds=0.1)
    assert (results, counted(verdict)["time_outs"]) == (["Error (time-out): it took over 0.1 s."] * 2, 2)


def test_values_become_text_of_a_limited_length():
    calls = [*(call("act", how=how) for how in ("long", "dict", "none", "half")), call("later", number="1")]
    (long, *others), _ = episode("".join(calls), "?", tool_result_chars=100)
    assert (len(long), long[0], long[-1], "[cut from 5001 characters]" in long) == (100, "a", "z", True)
    assert others == ['{"é": [1]}', "(no output)", "\ufffd", "2"]


def test_calls_are_limited():
    results, verdict = episode(SUM, SUM * 2, "\\boxed{42}", max_tool_calls=2)
    assert results == ["42", "42", "Error (call limit): no calls are left. Give your answer."]
    assert (verdict.correct, counted(verdict)["over_limit"]) == (True, 1)
    _, verdict = episode(SUM, SUM, "\\boxed{42}" + SUM, max_tool_calls=1)
    assert (verdict.reason, counted(verdict)["over_limit"]) == (Reason.NO_ANSWER, 2)


def test_only_the_last_turn_is_graded_and_a_cut_off_call_is_not_run():
    assert not episode("\\boxed{42}" + call("act", how="box"), "I do not know.")[1].correct
    results, verdict = episode(SUM + "and more", max_new_tokens=len(SUM) - 19)
    assert (results, verdict.reason, counted(verdict)) == ([], Reason.CUT_OFF, {})


def test_rewards_get_the_episode_as_in_trl_and_verl():
    seen = {}

    def trl(completions):
        seen["trl"] = completions[0]
        return [0.0]

    def verl(solution_str):
        seen["verl"] = solution_str
        return 0.0

    episode(f"So:\n{SUM}", "Done", reward=[trl, verl], problem=replace(PROBLEM, columns={"prompt": []}))
    function = {"name": "calculator", "arguments": {"expression": "6 * 7"}}
    assert seen["trl"] == [
        {"role": "assistant", "content": "So:", "tool_calls": [{"type": "function", "function": function}]},
        {"role": "tool", "name": "calculator", "content": "42"},
        {"role": "assistant", "content": "Done"},
    ]
    assert seen["verl"].startswith(f"So:\n{SUM}") and "\n42\n" in seen["verl"] and seen["verl"].endswith("Done")
    episode(SUM, "Done", reward=trl)
    assert seen["trl"] == "Done"


def test_completions_have_each_result_as_trl_gives_it():
    values = [[("hit", 3)], [], list(range(200)), {"a": None}, (1,), 2.5, None, "[1]", ""]
    seen = []

    def fetch(place: int):
        """Fetch a value.

        Args:
            place: Its place.
        """
        return values[place]

    def reward(completions):
        seen.extend(message["content"] for message in completions[0] if message["role"] == "tool")
        return [0.0]

    calls = "".join(call("fetch", place=place) for place in range(len(values) + 1)) + call("absent")
    settings = {"tools": [fetch], "reward": reward, "max_tool_calls": 20, "tool_result_chars": 100}
    episode(calls, "Done", problem=replace(PROBLEM, columns={"prompt": []}), **settings)
    errors = [str({"error": message}) for message in ("list index out of range", "Tool absent not found.")]
    assert seen == [value if isinstance(value, list) else str(value) for value in values] + errors


def test_a_result_from_another_rank_is_read_back_from_its_text():
    texts = ['[["hit", 3]]', '{"a": null}', "[1,2]", "Error (time-out): late"]
    contents = [Contents().of(ToolCall("fetch"), text) for text in texts]
    assert contents == [[["hit", 3]], "{'a': None}", "[1,2]", "{'error': 'late'}"]


def test_prompts_keep_every_field_of_their_turns():
    function = {"name": "calculator", "arguments": {"expression": "1"}}
    turns = [
        {"role": "user", "content": "How many?", "name": "Ada"},
        {"role": "assistant", "content": "", "tool_calls": [{"id": "c", "type": "function", "function": function}]},
        {"role": "tool", "content": "1", "tool_call_id": "c"},
    ]
    seen = []

    def reward(prompts, completions):
        seen.append(copy.deepcopy(prompts[0]))
        prompts[0][1]["tool_calls"].clear()
        return [0.0]

    episode("Done", reward=reward, problem=replace(PROBLEM, messages=read_messages(turns), columns={"prompt": turns}))
    assert seen == [turns]


def test_a_slow_call_holds_up_no_other():
    released = threading.Event()

    def wait(slow: bool):
        """Wait.

        Args:
            slow: Whether to.
        """
        return slow and released.wait()

    with tool_env(tooling.tokenizer("qwen2_5"), tools=[wait, "calculator"]) as env:
        turns = [env.tokenizer.complete(text)[0] for text in (call("wait", slow=True), call("wait", slow=False), SUM)]
        rollouts = [Rollout(turn, np.ones(len(turn), bool), turn * 0.0, turn * 0.0) for turn in turns]
        slow, quick, at_once = env.respond([Attempt(Episode(PROBLEM, 0), env.prompt(PROBLEM), r) for r in rollouts])
        assert "False" in env.tokenizer.decode(quick.result(60).tokens) and not isinstance(at_once, Future)
        assert not slow.done()
        released.set()
        assert "True" in env.tokenizer.decode(slow.result(60).tokens)


def test_python_runs_in_the_sandbox(tmp_path):
    programs = ["x = 6\nprint('é')\nx * 7", "print('so')\nx", f"import os; os.listdir({str(tmp_path)!r})"]
    results, _ = episode("".join(call("python", code=code) for code in programs), "?", tools="python")
    assert results[:2] == ["é\n42", "Error (exception): so\nNameError: name 'x' is not defined"]
    assert results[2].startswith(("Error (exception): FileNotFoundError", "Error (exception): PermissionError"))
    results, _ = episode(call("python", code="import time; time.sleep(60)"), "?", tools="python", tool_seconds=0.1)
    assert results == ["Error (time-out): it took over 0.1 s."]


@pytest.mark.parametrize(
    ("tools", "said"),
    [
        ("calculater", "Did you mean 'calculator'"),
        (["calculator", calculator], "Two tools have the name"),
        (lambda x: x, "no docstring"),
        (partial(act, "long"), "not a function"),
    ],
)
def test_a_bad_tool_is_refused_with_no_model(tiny_data, tools, said):
    with pytest.raises(stridewise.InputError, match=said):
        stridewise.check(data=tiny_data, tools=tools)


def test_the_calculator_agrees_with_python():
    draw = random.Random(0)

    def expression(depth):
        if not depth:
            return draw.choice(["#'{}'#", "-#'{}'#", "#'{}.25'#", "#'{}'#**2"]).format(draw.randint(1, 999))
        return f"({expression(depth - 1)} {draw.choice(['+', '-', '*', '/', '//', '%'])} {expression(0)})"

    for _ in range(200):
        text = expression(draw.randint(1, 5))
        exact = eval(text.replace("#'", "Fraction('").replace("'#", "')"), {"Fraction": Fraction})
        result = Fraction(calculator(text.replace("#", "").replace("'", "").replace("**", "^")))
        assert result == (exact if exact.denominator == 1 else pytest.approx(exact, rel=1e-14))
    texts = ["0.1 + 0.2", "2^100", "sqrt(16) + comb(5, 2)", "round(2 / 3, 2)", "1.05^10000 // 1e211", "-2^2"]
    assert list(map(calculator, texts)) == ["0.3", str(2**100), "14", "0.67", "7", "-4"]


@pytest.mark.parametrize(
    "text",
    ["9^9^9^9", "1e999999999", "factorial(10^9)", "1,000", "print(1)", "(1).real", "'a' * 3", "(-8)^0.5", "1/0", "1 +"],
)
def test_the_calculator_refuses_all_else(text):
    with pytest.raises((ValueError, ArithmeticError, SyntaxError)):
        calculator(text)
