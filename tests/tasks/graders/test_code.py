"""Programs under test, under each confinement and under none."""

import sys
import uuid
from contextlib import nullcontext

import psutil
import pytest
from confining import use_only

from stridewise.core.problems import Problem
from stridewise.core.verdicts import Reason
from stridewise.tasks.graders.code import sandbox
from stridewise.tasks.graders.code.confinement import Launch
from stridewise.tasks.graders.manager import RewardManager
from stridewise.tasks.graders.settings import GradingSettings

SUMS = [{"input": "1 2\n", "output": "3\n"}, {"input": "5 5\n", "output": "10"}]
ADD = "print(sum(map(int, input().split())))"


@pytest.fixture(params=["bubblewrap", "Landlock", "none"])
def run(request, monkeypatch, verdict):
    settings = {"grading_memory_gb": 0.5, "sandbox": "none" if request.param == "none" else "auto"}
    if request.param != "none":
        use_only(request.param, monkeypatch)

    def run(program, seconds=20, **grading):
        with RewardManager(GradingSettings(grading_seconds=seconds, **settings)) as reward_manager:
            return verdict("", f"Here:\n```python\n{program}\n```", "code", by=reward_manager, **grading)

    return run


def test_stdin_tests(run):
    assert run(ADD, tests=SUMS).reason is Reason.RIGHT
    assert run("print(3)", tests=SUMS).detail == "test 2: wrong output"
    script = (
        "import sys\nif __name__ == '__main__':\n    print(sum(map(int, sys.stdin.buffer.read().split())))\n    exit()"
    )
    assert run(script, tests=SUMS).correct


def test_call_tests(run):
    tests = [{"input": '[1, 2]\n"a"', "output": '[3, "a"]'}]
    method = "class Solution:\n    def go(self, xs: List[int], s):\n        print('noise')\n        return sum(xs), s"
    assert run(method, tests=tests, function="go").correct
    assert not run("def go(xs, s): return [3]", tests=tests, function="go").correct


def test_a_call_may_have_a_second_right_output(verdict):
    tests = [{"input": "2", "output": "6", "or_output": "[6]"}]
    found = [verdict("", f"def f(x): return {value}", "code", tests=tests, function="f") for value in (6, [6], [[6]])]
    assert [each.correct for each in found] == [True, True, False]


@pytest.mark.parametrize(
    "program",
    [
        "import sys\nsys.exit(0)",
        "import os\nos._exit(0)",
        "class Yes:\n    def __eq__(self, other): return True\ndef add(a, b): return Yes()",
    ],
)
def test_passing_without_passing(run, program):
    assert run(program, asserts=["assert add(1, 2) == 3"]).reason is Reason.WRONG
    assert run(program, tests=[{"input": "1\n2", "output": "null"}], function="add").reason is Reason.WRONG


def test_raising_where_no_output_is_expected(run):
    assert run("raise ValueError('no')", tests=[{"input": "", "output": ""}]).detail == "test 1: ValueError: no"


def test_an_endless_loop_with_a_child_leaves_no_process(run):
    mark = uuid.uuid4().hex
    child = [sys.executable, "-S", "-c", "import time; time.sleep(60)", mark]
    program = f"import subprocess\nsubprocess.Popen({child}, start_new_session=True)\nwhile True: pass"
    found = run(program, seconds=0.5, tests=SUMS)
    assert (found.reason, found.reward) == (Reason.TIME_OUT, 0)
    assert not [process for process in psutil.process_iter(["cmdline"]) if mark in (process.info["cmdline"] or [])]


def test_a_memory_hog(run):
    found = run("print(len(bytearray(2**31)))", tests=SUMS)
    assert (found.reason, found.reward, found.detail) == (Reason.TIME_OUT, 0, "test 1: out of memory")


def test_the_parents_environment_and_folder_are_not_given(run, monkeypatch, tmp_path):
    monkeypatch.setenv("MADE_UP_SETTING", "1")
    monkeypatch.chdir(tmp_path)
    program = "import os\nopen('note', 'w').close()\nprint(os.environ.get('MADE_UP_SETTING'))"
    assert run(program, tests=[{"input": "", "output": "None"}]).correct
    assert not list(tmp_path.iterdir())


def test_a_preamble_runs_before_the_program(run):
    program = "from __future__ import annotations\ndef wrap(x): return Box(x)"
    preamble = "class Box:\n    def __init__(self, x): self.x = x"
    assert run(program, asserts=["assert wrap(2).x == 2"], preamble=preamble).correct


def test_a_test_finds_nothing_of_the_one_before(run):
    program = "import os\nprint({'a', 'b'} & set(os.listdir()))\nos.makedirs('a/a')\nopen('b', 'w').close()"
    assert run(program, tests=[{"input": "", "output": "set()"}] * 2).correct


def test_a_runner_that_cannot_start_is_an_error(monkeypatch, verdict, tmp_path):
    monkeypatch.setattr(sandbox, "_first_that_holds", lambda _: lambda: nullcontext(Launch(str(tmp_path / "absent"))))
    found = verdict("", "```python\nprint(0)\n```", "code", tests=SUMS)
    assert (found.reason, found.reward) == (Reason.GRADER_ERROR, None)


def test_which_block_is_the_program(verdict):
    text = f"```python\nprint(input())\n```\nBetter:\n```py\n{ADD}\n```\nIt prints:\n```\n3\n```"
    assert verdict("", text, "code", tests=SUMS).extracted == ADD
    assert verdict("", f"```python\n{ADD}", "code", cut_off=True, tests=SUMS).reason is Reason.CUT_OFF
    assert verdict("", "I cannot.", "code", tests=SUMS).reason is Reason.NO_ANSWER


def test_decimals_are_close_and_integers_exact(verdict):
    assert verdict("", "print(1 / 3)", "code", tests=[{"input": "", "output": "0.3333333"}]).correct
    assert not verdict("", "print(10**18 + 1)", "code", tests=[{"input": "", "output": str(10**18)}]).correct


def test_tests_that_check_nothing_are_faults(reward_manager):
    gradings = [{}, {"asserts": ["def check(f):\n    assert f()"]}, {"asserts": ["assert ("]}]
    assert all(reward_manager.gold_faults([Problem("p", (), "", "code", grading) for grading in gradings]))


@pytest.mark.parametrize(
    ("text", "correct"),
    [
        ("<answer>['a', 'a']</answer>", True),
        ('[ANSWER]\nassert f("a") == ["a", "a"]\n[/ANSWER]', True),
        ("The answer is `['a', 'a']`.", True),
        ("Answer:\n```python\n['a',\n 'a']\n```", True),
        ("So:\n```python\nassert f('a') == ['a', 'a']\n```", True),
        ("\\boxed{\\text{['a', 'a']}}", True),
        ("<answer>['a'] * 2</answer>", True),
        ("<answer>('a', 'a')</answer>", False),
        ("<answer>f('a')</answer>", False),
        ("<answer>1) or (True</answer>", False),
        ("<answer>['b'] or ['a', 'a']</answer>", False),
        ("<answer>[] or ['a', 'a']</answer>", False),
    ],
)
def test_output_prediction(verdict, text, correct):
    assert verdict("['a', 'a']", text, "code-output", code="def f(x): return [x, x]", input="'a'").correct is correct


@pytest.mark.parametrize(
    ("answer", "correct"),
    [("f(2, 1)", True), ("0, 3", True), ("assert f(3, 0) == 3", True), ("f(1, 1)", False), ("1, 1) or (3", False)],
)
def test_input_prediction(verdict, answer, correct):
    found = verdict("1, 2", f"<answer>{answer}</answer>", "code-input", code="def f(a, b): return a + b", output="3")
    assert found.correct is correct


def test_an_input_that_does_not_give_its_output_is_a_fault(reward_manager):
    grading = {"code": "def f(a): return a", "output": "3"}
    good, bad = reward_manager.gold_faults([Problem("p", (), gold, "code-input", grading) for gold in "34"])
    assert bad and not good
