"""Layouts of published RL sets. The records are our own, in those sets' columns."""

import json

import pytest

from stridewise.core.problems import Message
from stridewise.tasks.data.conversations import prompt_extras
from stridewise.tasks.graders.manager import Completion, RewardManager
from stridewise.tasks.graders.settings import GradingSettings
from stridewise.utils.errors import InputError


def user(text):
    return [{"role": "user", "content": text}]


def verl(question, gold):
    return {"data_source": "ours", "prompt": user(question), "reward_model": {"style": "rule", "ground_truth": gold}}


@pytest.fixture
def read(save, load):
    return lambda *records, **settings: load(save("a.jsonl", list(records)), **settings)


@pytest.fixture(scope="module")
def rewards():
    with RewardManager(GradingSettings()) as manager:
        yield lambda problem, *replies: [v.reward for v in manager.judge([Completion(problem, r) for r in replies])]


ASKED = "Write `double`, which doubles a number."
STREAMS = {"inputs": ["2\n", "5\n"], "outputs": ["4\n", "10\n"]}
PAIRS = [{"type": "stdin_stdout", "input": "2\n", "output": "4\n"}]
CHECK = "def check(candidate):\n    assert candidate(2) == 4\n"
UNITTEST = (
    "import unittest\nclass Cases(unittest.TestCase):\n    def test_it(self):\n        self.assertEqual(double(2), 4)"
)
SCRIPT = "print({} * int(input()))"
FUNCTION = "def double(n): return {} * n"
METHOD = "class Solution:\n    def double(self, n, name): return name + str({} * n)"
KEYWORDS = {
    "problem_description": ASKED,
    "starter_code": "class Solution:\n    def double(self, n: int, name: str) -> str:\n        ",
    "prompt": "import math\n",
    "entry_point": "Solution().double",
    "input_output": [
        {"input": 'name = "1", n = 2', "output": "14"},
        {"input": 'n = 3, name = "a, b"', "output": "a, b6"},
    ],
}


@pytest.mark.parametrize(
    ("record", "program"),
    [
        (verl(ASKED, STREAMS), SCRIPT),
        (verl(ASKED, json.dumps(json.dumps(STREAMS))), SCRIPT),
        (verl(ASKED, json.dumps(PAIRS)), SCRIPT),
        (verl(ASKED, json.dumps({"fn_name": "double", "inputs": [[2]], "outputs": [4]})), FUNCTION),
        (verl(ASKED, json.dumps({"fn_name": "double", "inputs": [[2]], "outputs": [[4]]})), FUNCTION),
        (verl(ASKED, json.dumps([{"fn_name": "double", "input": [2], "output": [4]}])), FUNCTION),
        (verl(ASKED, json.dumps([{"input": "2", "output": "4", "metadata": {"func_name": "double"}}])), FUNCTION),
        (verl(ASKED, json.dumps({"functional": f"{CHECK}\ncheck(double)"})), FUNCTION),
        (
            verl(ASKED, json.dumps({"pytest": "from solution import double\ndef test_it(): assert double(2) == 4"})),
            FUNCTION,
        ),
        (verl(ASKED, json.dumps({"assert_case": ["assert double(2) == 4"]})), FUNCTION),
        (
            verl(ASKED, json.dumps({"import_prefix": "import os", "test_code": CHECK, "entry_point": "double"})),
            FUNCTION,
        ),
        ({"messages": user(ASKED), "ground_truth": ['["assert double(2) == 4"]']}, FUNCTION),
        ({"messages": user(ASKED), "ground_truth": ["assert double(2) == 4"]}, FUNCTION),
        ({"prompt": user(ASKED), "reward_spec": {"ground_truth": json.dumps(PAIRS)}}, SCRIPT),
        ({"problem": ASKED, "verification_info": str({"language": "python", "test_cases": PAIRS})}, SCRIPT),
        ({"responses_create_params": {"input": user(ASKED)}, "verifier_metadata": {"unit_tests": STREAMS}}, SCRIPT),
        ({"prompt": ASKED, "assertion": "\nassert double(2) == 4\n", "contract": "assert type(n) is int"}, FUNCTION),
        ({"prompt": ASKED, "assertions": ["assert double(2) == 4"], "solution": FUNCTION.format(2)}, FUNCTION),
        ({"instruct_prompt": ASKED, "test": UNITTEST}, FUNCTION),
        (
            {
                "description": ASKED,
                "public_tests": {"input": ["0"], "output": ["0"]},
                "private_tests": {"input": [], "output": []},
                "generated_tests": {"input": ["2"], "output": ["4"]},
            },
            SCRIPT,
        ),
        (KEYWORDS, METHOD),
        (KEYWORDS | {"test": "def check(candidate):\n    assert candidate(n = 2, name = 'a') == 'a4'\n"}, METHOD),
    ],
)
def test_a_right_program_is_paid_and_a_wrong_one_is_not(read, rewards, capsys, record, program):
    [problem] = read(record)
    assert problem.question.startswith(ASKED)
    assert (problem.grader, problem.answer) == ("code", "")
    assert rewards(problem, *(f"```python\n{program.format(factor)}\n```" for factor in (2, 3))) == [1, 0]
    assert "not in the prompt" not in capsys.readouterr().err


def test_a_solution_with_its_own_asserts_is_no_test(read):
    assert read(verl(ASKED, f"{FUNCTION.format(2)}\nassert double(2) == 4"))[0].grader != "code"


def test_the_preamble_runs_before_the_program(read, rewards):
    [problem] = read(KEYWORDS | {"prompt": "import math\nclass Node: pass\n"})
    assert rewards(problem, f"```python\nKIND = Node\n{METHOD.format(2)}\n```") == [1]


def test_a_function_may_really_return_a_list_of_one(read, rewards):
    [problem] = read(verl(ASKED, {"fn_name": "double", "inputs": [[2]], "outputs": [[4]]}))
    assert rewards(problem, "```python\ndef double(n): return [2 * n]\n```") == [1]


def test_a_reply_that_is_a_call_is_no_gold(read):
    with pytest.raises(InputError, match="--reward"):
        read({"messages": [*user("When?"), {"role": "assistant", "content": "<tool_call>{}</tool_call>"}]})


def test_maths_and_code_may_share_a_file(read):
    problems = read(verl(ASKED, json.dumps(STREAMS)), verl(ASKED, json.dumps(PAIRS)), verl("2 + 2?", "4"))
    assert [problem.grader for problem in problems] == ["code", "code", "math"]


def test_a_reward_function_gets_the_gold_as_it_is(read):
    [problem] = read(verl(ASKED, json.dumps(STREAMS)), need_answers=False)
    assert (problem.answer, problem.grading) == (json.dumps(STREAMS), {})


def test_a_function_to_complete_is_no_preamble(read):
    stub = 'import math\ndef double(n):\n    """Double it."""\n'
    [problem] = read({"prompt": stub, "text": "Double it.", "entry_point": "double", "test": CHECK})
    assert problem.question == stub


CALL = {"name": "tides", "arguments": {"harbour": "Oban"}}


@pytest.mark.parametrize(
    "gold",
    [
        f"<think> A tool. </think>\n<tool_call>\n{json.dumps(CALL)}\n</tool_call>",
        "<think> No tool. </think>\n<response> Which harbour? </response>",
        CALL,
        [CALL],
        json.dumps(CALL),
        json.dumps([CALL]),
        json.dumps([{"type": "function", "function": CALL}]),
        [{"tides": {"harbour": ["Oban"]}}],
        '[{"tides": {"harbour": ["Oban"]}}]',
        '[tides(harbour="Oban")]',
        ['get_tides(harbour="Oban")'],
        [{"role": "assistant", "content": None, "tool_calls": [CALL]}],
        '{"func_name": "validate_lowercase", "N": null}',
        "[{'instruction_id': ['change_case:capital'], 'kwargs': [None]}]",
    ],
)
def test_a_call_or_a_rule_as_gold_needs_a_reward_function(read, gold):
    with pytest.raises(InputError, match="--reward"):
        read(verl("When is high tide?", gold))
    assert len(read(verl("When is high tide?", gold), need_answers=False)) == 1


@pytest.mark.parametrize("gold", ["P(X=2)", "Binomial(n=4, p=0.5)", '{"name": "Ada"}', "assert", "to assert (a claim)"])
def test_an_answer_that_only_resembles_one_is_kept(read, gold):
    assert read(verl("Which?", gold))[0].answer == gold


@pytest.mark.parametrize(
    "listing", ["\n1) iron\n2) ice\n3) lead", " (1) iron (2) ice (3) lead", "\n1. 2.5 kg\n2. 1 kg"]
)
def test_numbered_options_among_lettered_ones(read, rewards, listing):
    numbered, lettered = read(verl(f"Which floats?{listing}", "2"), verl("Which sinks?\nA) lead\nB) cork", "A"))
    assert (numbered.question, numbered.answer, lettered.grader) == (f"Which floats?{listing}", "B", "choice")
    assert rewards(numbered, r"\boxed{2}", r"\boxed{B}", r"\boxed{1}") == [1, 1, 0]


def test_a_sum_among_letters_names_no_option(read):
    assert read(verl("1 + 1?", "2"), verl("Which sinks?\nA) lead\nB) cork", "A"))[0].answer == "2"


PLANETS = ["Mars", "Venus", "Mercury"]


@pytest.mark.parametrize(
    ("fields", "gold"),
    [
        ({"options": PLANETS, "answer": "Mercury", "ground_truth": "C"}, "C"),
        ({"options": PLANETS, "answer": 2, "correct_answer": "Mercury"}, "C"),
        ({"options": PLANETS, "answer": "(C)", "gold": 3}, "C"),
        ({"options": [{"A": "Mars", "B": None}, {"A": None, "B": "Venus"}], "answer": "B", "gold": "Venus"}, "B"),
        ({"A": "1", "B": "5", "C": "7", "answer": "C", "correct_answer": "7"}, "C"),
        ({"question": "Which?\nA. Mars\nB. Venus", "answer": "Venus", "correct_answer": "B"}, "B"),
        ({"answer": "0.5", "ground_truth": r"$\dfrac{1}{2}$"}, "0.5"),
        ({"answer": "72", "reward_model": {"ground_truth": "72.0"}}, "72"),
        ({"answer": "Paris", "gold": "paris."}, "Paris"),
    ],
)
def test_two_columns_may_spell_one_gold_in_two_ways(read, fields, gold):
    assert read({"question": "Which?", **fields})[0].answer == gold


@pytest.mark.parametrize(
    "fields",
    [
        {"options": PLANETS, "answer": "A", "gold": "Venus"},
        {"answer": "0.33", "gold": "1/3"},
        {"answer": "x", "gold": "X"},
    ],
)
def test_two_different_golds_are_refused(read, fields):
    with pytest.raises(InputError, match="different answers"):
        read({"question": "Which?", **fields})


RULE = "Answer in one word."


@pytest.mark.parametrize(
    "fields",
    [
        {"responses_create_params": {"instructions": RULE, "input": "2 + 2?"}},
        {"responses_create_params": {"instructions": RULE, "input": user([{"type": "input_text", "text": "2 + 2?"}])}},
        {"body": {"model": "m", "messages": [{"role": "system", "content": RULE}, *user("2 + 2?")]}},
        {"request": json.dumps({"system": RULE, "messages": user("2 + 2?")})},
        {"system": RULE, "conversations": [{"from": "human", "value": "2 + 2?"}]},
        {"system_prompt": RULE, "question": "2 + 2?"},
    ],
)
def test_the_turns_of_a_request_and_a_system_column_are_the_prompt(read, capsys, fields):
    [problem] = read({**fields, "expected_answer": "4"})
    assert problem.messages == (Message("system", RULE), Message("user", "2 + 2?"))
    assert not capsys.readouterr().err


def test_a_request_keeps_its_tools_and_calls(read):
    call = {"type": "function_call", "call_id": "1", "name": "tides", "arguments": '{"harbour": "Oban"}'}
    result = {"type": "function_call_output", "call_id": "1", "output": "6"}
    request = {"input": [*user("When?"), call, result], "tools": [{"type": "function", "name": "tides"}]}
    [problem] = read({"responses_create_params": request, "expected_answer": "6"})
    extras = prompt_extras(problem, "tools")
    assert [message.role for message in problem.messages] == ["user", "assistant", "tool"]
    assert extras.turns[1]["tool_calls"][0]["function"] == CALL
    assert len(extras.tools) == 1


def test_a_copy_of_a_benchmark_leaves_out_its_unusable_rows(save, load, capsys):
    path = save(
        "a.jsonl", [{"problem": "1?", "solution": r"So \boxed{}."}, {"problem": "2?", "solution": r"\boxed{2}"}]
    )
    assert len(load(f"math={path}")) == len(load(path, benchmark="math")) == 1
    assert "Left out 1 of 2" in capsys.readouterr().err
    with pytest.raises(InputError, match="skip_bad_rows"):
        load(path)


def test_subjects_are_read_unless_there_are_too_many(read):
    def subjects(names):
        return [problem.subject for problem in read(*({"question": "1?", "answer": 1, "Subject": n} for n in names))]

    assert subjects(["Music", "music.", None, 3]) == ["Music", "Music", None, "3"]
    assert set(subjects(range(101))) == {None}
