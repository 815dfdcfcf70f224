import pytest

from stridewise.core.problems import Message
from stridewise.utils.errors import InputError

USER = [{"role": "user", "content": "How many?"}]
REPLY = [{"role": "assistant", "content": "8 times 9 is \\boxed{72}."}]


@pytest.mark.parametrize(
    "record",
    [
        {"question": "How many?", "answer": "48 + 24 = <<48+24=72>>72\n#### 72"},
        {"problem": "How many?", "solution": "Not \\boxed{7}, but $\\boxed{72}$.\n#### Check\nIt is so."},
        {"problem": "How many?", "solution": "So it is $\\boxed 72$."},
        {"problem": "How many?", "solution": "72"},
        {"problem": "How many?", "solution": "We add them all.\nThe answer is 72."},
        {"problem": "How many?", "solution": "\\boxed{7}", "answer": 72.0, "question": "How many?"},
        {"prompt": USER, "reward_model": {"ground_truth": "72", "style": "rule"}},
        {"prompt": USER, "completion": REPLY},
        {"messages": USER + REPLY},
        {"conversations": [{"from": "human", "value": "How many?"}, {"from": "gpt", "value": "#### 72"}]},
        {"prompt": [{"role": "user", "content": [{"type": "text", "text": "How many?"}]}], "answer": 72},
        {"prompt": str(USER), "reward_model": "{'ground_truth': '72'}"},
        {"Question": " How many? ", "Final Answer": ["72"]},
        {"Q": "How\xa0many?", "A": "72"},
        {"input": "How many?", "target": "['72']"},
        {"instruction": "How many?", "input": "", "output": "<answer>72</answer>"},
    ],
)
def test_the_usual_layouts_need_no_flags(save, load, record):
    (problem,) = load(save("a.jsonl", [record]))
    assert (problem.messages, problem.answer, problem.grader) == ((Message("user", "How many?"),), "72", "math")
    assert problem.columns == record and problem.id.startswith("a.jsonl, line 1")


@pytest.mark.parametrize(
    ("value", "gold"),
    [
        (0, "0"),
        ([0], "0"),
        ("025", "025"),
        ([1, 3], "1, 3"),
        ([[1, 2], [3, 4]], "(1, 2), (3, 4)"),
        ("[1, 3]", "[1, 3]"),
        ("so \\boxed{\\left\\{ \\frac{1}{2} \\right.}", "\\left\\{ \\frac{1}{2} \\right."),
    ],
)
def test_golds_survive(save, pairs, value, gold):
    assert pairs(save("a.jsonl", [{"question": "?", "answer": value}])) == [("?", gold)]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "?", "answer": None}, "its answer is empty"),
        ({"question": "?", "answer": float("nan")}, "its answer is empty"),
        ({"question": "?", "answer": "Add them.\n####"}, "its answer is empty"),
        ({"question": "?", "label": 3}, "it has no 'answer'"),
        ({"question": " ", "answer": 1}, "its question is empty"),
        ({"question": "\ud83d", "answer": 1}, "surrogate"),
        ({"question": [1], "answer": 1}, "is no message"),
        ({"question": "?", "answer": "\\boxed{1"}, "never closed"),
        ({"question": "?", "answer": 1, "ground_truth": 2}, "different answers. Name one with --answer-column"),
        ({"question": "a", "problem": "b", "answer": 1}, "different questions"),
        ({"question": "?", "answer": 1, "grader": "maths"}, "Did you mean 'math'"),
        ({"question": "?", "answer": "E", "options": ["x", "y"]}, "none of its 2 options"),
    ],
)
def test_a_bad_row_stops_loading_or_is_left_out(save, load, capsys, record, message):
    source = save("a.jsonl", [{"question": "One?", "answer": 1}, record, record])
    with pytest.raises(InputError, match=f"a.jsonl, line 2: .*{message}.* 1 more"):
        load(source)
    assert [problem.answer for problem in load(source, skip_bad_rows=True)] == ["1"]
    assert "Left out 2 of 3 rows" in capsys.readouterr().err


def test_working_that_marks_no_answer_is_no_gold(save, load):
    source = save("a.jsonl", [{"problem": "?", "solution": "First we add the two, and then we see that 5 are left."}])
    with pytest.raises(InputError, match="marks no answer"):
        load(source)
    assert load(source, need_answers=False)[0].answer == ""


def test_a_reward_function_needs_no_answers(save, load):
    source = save("a.csv", "prompt\nWrite a poem; be brief\n")
    assert [(p.question, p.answer) for p in load(source, need_answers=False)] == [("Write a poem; be brief", "")]
    with pytest.raises(InputError, match="no column of answers was found among 'prompt'"):
        load(source)


def test_flags_name_columns_and_their_parts(save, pairs):
    source = save("a.jsonl", [{"question": "no", "Body": "One?", "info": {"Value": 1}}])
    assert pairs(source, question_column="body", answer_column="info.value") == [("One?", "1")]
    with pytest.raises(InputError, match=r"no column 'gold'.* 'question', 'Body', 'info'"):
        pairs(source, answer_column="gold")


@pytest.mark.parametrize(
    ("golds", "grader"),
    [
        (["1", "\\frac{1}{2}", "even"], "math"),
        (["5 apples", "2 pi", "x"], "math"),
        (["yes", "no", "3"], "text"),
        ([True, False], "text"),
        (["New York", "Côte d'Ivoire", "北京"], "text"),
        (["A", "(C)"], "choice"),
    ],
)
def test_one_grader_is_inferred_for_a_whole_file(save, load, golds, grader):
    assert {p.grader for p in load(save("a.jsonl", [{"question": "?", "answer": gold} for gold in golds]))} == {grader}


def test_a_grader_column_and_aliases(save, load):
    rows = [{"question": "?", "answer": ["UK", "Britain"], "grader": "Text"}, {"question": "?", "answer": 1}] * 2
    problems = load(save("a.jsonl", rows))[:2]
    assert [(p.answer, p.grader, p.grading) for p in problems] == [
        ("UK", "text", {"aliases": ["Britain"]}),
        ("1", "math", {}),
    ]


@pytest.mark.parametrize(
    "fields",
    [
        {"options": ["red", "blue", "green"], "answer": "B"},
        {"options": "['red', 'blue', 'green']", "answer": "(b)"},
        {"options": "A) red\nB) blue\nC) green", "answer": "B) blue"},
        {"options": "red | blue | green", "answer": "Blue"},
        {"options": {"B": "blue", "A": "red", "C": "green"}, "answer": "B"},
        {"choices": {"text": ["red", "blue", "green"], "label": ["A", "B", "C"]}, "answerKey": "B"},
        {"A": "red", "B": "blue", "C": "green", "D": "", "answer": "B"},
        {"Option 1": "red", "Option 2": "blue", "Option 3": "green", "Correct Answer": "blue"},
    ],
)
def test_options(save, load, fields):
    (problem,) = load(save("a.jsonl", [{"question": "The sky?", **fields}]))
    assert problem.question == "The sky?\n\nA. red\nB. blue\nC. green"
    assert (problem.answer, problem.grader, problem.grading) == ("B", "choice", {"options": ["red", "blue", "green"]})


def test_numbered_options_count_from_where_the_file_shows(save, load):
    def letters(*numbers):
        rows = [{"question": "?", "choices": ["2", "x", "y"], "answer": number} for number in numbers]
        return "".join(problem.answer for problem in load(save("a.jsonl", rows)))

    assert letters(0, 2, 1) == "ACB"
    assert letters(3, 2, 1) == "CBA"
    with pytest.raises(InputError, match="from 0 or from 1"):
        letters(2, 1)


def test_words_among_numbers_are_warned_of(save, load, capsys):
    load(save("a.csv", "question,answer\nOne?,1\nTwo?,about 2\nThree?,3\n"))
    assert "line 3: the answer 'about 2'" in capsys.readouterr().err


def test_operands_are_not_options(save, pairs):
    assert pairs(save("a.csv", "question,a,b,c,answer\nOdd?,2,3,4,3\n")) == [("Odd?\n\nA. 2\nB. 3\nC. 4", "B")]
    assert pairs(save("a.csv", "question,a,b,answer\n2+0?,2,0,2\n")) == [("2+0?", "2")]


@pytest.mark.parametrize(
    ("fields", "grading"),
    [
        (
            {"tests": [{"input": "1\n", "output": "2\n"}]},
            {"tests": [{"input": "1\n", "output": "2\n"}], "function": None},
        ),
        ({"test_list": ["assert f(1) == 2"]}, {"asserts": ["assert f(1) == 2"]}),
        (
            {"input_output": '{"fn_name": "f", "inputs": [[[1], "a"]], "outputs": ["b"]}'},
            {"tests": [{"input": '[1]\n"a"', "output": '"b"'}], "function": "f"},
        ),
    ],
)
def test_programs_with_tests(save, load, fields, grading):
    (problem,) = load(save("a.jsonl", [{"question": "Write it.", **fields}]))
    assert (problem.grader, problem.grading) == ("code", grading)


def test_what_the_model_will_not_see_is_said(save, load, capsys):
    load(save("a.jsonl", [{"context": "Ann is 4.", "prompt": "How old?", "answer": 4}]))
    assert "'context' is not in the prompt" in capsys.readouterr().err
