"""Layouts and slips that would give a wrong prompt or a wrong gold. Each is read rightly, or named."""

import hashlib
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stridewise
from stridewise.core.problems import Message
from stridewise.tasks.data.problems import DataSettings, load_problems
from stridewise.tasks.data.readers import cells
from stridewise.tasks.graders.manager import Completion, RewardManager
from stridewise.tasks.graders.settings import GradingSettings
from stridewise.utils.errors import InputError

STORY = "The ferry left at noon with nine cars, and two of them got off at the first island."


def turn(role, text):
    return {"role": role, "content": text}


@pytest.fixture
def one(save, load):
    return lambda record, **settings: load(save("a.jsonl", [record, record]), **settings)[0]


@pytest.mark.parametrize("kind", ["files", "published"])
def test_the_shared_cases(shared, capsys, kind):
    folder = shared / "cases" / kind
    for name, due in json.loads((folder / "expected.json").read_text()).items():
        try:
            problems = load_problems(str(folder / name), DataSettings(), False).problems
        except InputError as error:
            assert any(word in str(error) for word in due["or_message_names"]), name
            continue
        prompt = "\n".join(message.content for message in problems[0].messages)
        assert [problem.answer for problem in problems] == due["golds"], name
        assert all(text in prompt for text in due.get("must_contain", ())), name
        assert all(prompt.count(text) == 1 for text in due.get("must_contain_once", ())), name
        assert problems[0].grader == due.get("grader", problems[0].grader), name
        assert [line for line in capsys.readouterr().err.splitlines() if "restored" not in line] == [], name


@pytest.mark.parametrize(
    ("record", "question", "gold"),
    [
        ({"Story": STORY, "Question": "How many?", "Answer": 7}, f"{STORY}\n\nHow many?", "7"),
        ({"question": "Who?", "context": ["Al ran.", "Bo sat."], "answer": "Al"}, "Al ran.\nBo sat.\n\nWho?", "Al"),
        ({"passage": "Al ran.", "question": "Al  ran. Who?", "answer": "Al"}, "Al  ran. Who?", "Al"),
        ({"passage": None, "question": "Who?", "answer": "Al"}, "Who?", "Al"),
        ({"question": "number1 less than number0?", "numbers": [9, 2.5], "answer": 6.5}, "2.5 less than 9?", "6.5"),
        ({"question": "Add num1 and num2.", "Numbers": "4, 5", "answer": 9}, "Add 4 and 5.", "9"),
        (
            {"question": {"para": "It is cold.", "stem": "Wear?", "choices": ["wool", "silk"]}, "answerKey": "A"},
            "It is cold.\n\nWear?\n\nA. wool\nB. silk",
            "A",
        ),
        (
            {"question": "Odd?", "choices": {"text": ["2", "1"], "label": ["1", "2"]}, "answerKey": "2"},
            "Odd?\n\nA. 2\nB. 1",
            "B",
        ),
        ({"problem": {"text": "Two and two?", "answer": 4}}, "Two and two?", "4"),
        ({"question": "Odd? (A) 2 (B) $3$", "options": ["2", "3"], "answer": "B"}, "Odd? (A) 2 (B) $3$", "B"),
        ({"question": "Is 2 or 3 odd?", "options": ["2", "3"], "answer": "B"}, "Is 2 or 3 odd?\n\nA. 2\nB. 3", "B"),
        ({"question": "Odd?\n(a) 2\n(b) 3", "answer": "(b) 3"}, "Odd?\n(a) 2\n(b) 3", "B"),
        ({"input": "Odd?", "target_scores": {"2": 0.0, "3": 1.0, "5": None}}, "Odd?\n\nA. 2\nB. 3", "B"),
        ({"question": "Sort 3, 1.", "answer": [1, 3]}, "Sort 3, 1.", "[1, 3]"),
        ({"question": "Ranks?", "answer": [3, 1, 2], "type": "vector"}, "Ranks?", "[3, 1, 2]"),
        ({"question": "The roots, in any order?", "answer": [3, 1]}, "The roots, in any order?", "3, 1"),
        ({"problem": "x?", "solution": "$x=\\boxed{1}$, $x=\\boxed{2}$, or $x = \\boxed{0.5}$"}, "x?", "1, 2, 0.5"),
        ({"problem": "x?", "solution": "\\[\\boxed{1} \\quad\\text{or}\\quad \\boxed{-1}\\]"}, "x?", "1, -1"),
        ({"problem": "x?", "solution": "It is $\\boxed{\\frac12}$ or $\\boxed{0.5}$."}, "x?", "0.5"),
        ({"problem": "x?", "solution": "So \\boxed{4} and \\boxed{4}."}, "x?", "4"),
        ([turn("system", "Be brief."), turn("user", "x?"), turn("assistant", "\\boxed{4}")], "x?", "4"),
        ([{"from": "human", "value": "x?"}, {"from": "gpt", "value": "", "ground_truth": 4}], "x?", "4"),
        ({"question": "u = 1\nu = 2\n\ttext = u?", "answer": 2}, "u = 1\nu = 2\n\ttext = u?", "2"),
    ],
)
def test_the_whole_question_and_the_whole_gold_are_read(one, record, question, gold):
    problem = one(record)
    assert (problem.question, problem.answer) == (question, gold)


def test_late_letters_and_punctuation_get_a_grader_that_can_compare_them(one):
    options = " ".join(f"{letter}. {n}" for n, letter in enumerate("ABCDEFGHIJKLM"))
    assert one({"question": f"Twelve? {options}", "answer": "M"}).grader == "choice"
    assert one({"question": "What is the unit of force?", "answer": "N"}).grader == "math"
    assert one({"question": "Close: { <", "answer": "> }"}).grader == "text"


@pytest.mark.parametrize(
    ("column", "said", "kept"),
    [
        ("prompt", "Let me add them.", True),
        ("prompt", "<think>\nFirst, 6 + 7 is", True),
        ("messages", "Step by step:", True),
        ("prompt", "They make 13.", False),
        ("prompt", "<think>Easy.</think>\\boxed{12}", False),
        ("messages", "They make thirteen.", False),
    ],
)
def test_a_prefill_is_kept_and_a_reply_is_not(one, column, said, kept):
    problem = one({column: [turn("user", "6 + 7?"), turn("assistant", said)], "answer": 13}, benchmark="gsm8k")
    assert problem.question.startswith("6 + 7?\n\nWork it out")
    assert problem.prefill == (said if kept else "")


@pytest.mark.parametrize(
    "fields",
    [
        {"reward_model": {"ground_truth": {"target": 24, "cards": [4, 6]}}},
        {"ground_truth": '{"numbers": [4, 6], "target": 24}'},
        {"target": 24},
        {"nums": [4, 6], "answer": 24},
    ],
)
def test_a_puzzle_needs_a_reward_function(one, fields):
    record = {"prompt": "Make 24 of 4 and 6.", **fields}
    with pytest.raises(InputError, match="--reward"):
        one(record)
    assert one(record, need_answers=False).columns == record


NODE = "class Node:\n    def __init__(self, v): self.v = v\n"


@pytest.mark.parametrize(
    ("fields", "named", "right", "wrong"),
    [
        (
            {"test_setup_code": "root = Node(3)", "test_list": ["assert top(root) == 3", "assert top(Node(1)) == 1"]},
            "`Node`, `top`",
            NODE + "def top(node): return node.v",
            NODE + "def top(node): return 3",
        ),
        (
            {"test_imports": ["import cmath"], "test_list": ["assert cmath.isclose(half(1), 0.5)"]},
            "`half`",
            "def half(x): return x / 2",
            "def half(x): return x",
        ),
        (
            {"entry_point": "half", "test": "META = {}\ndef check(f):\n    assert f(4) == 2\n"},
            "`half`",
            "def half(x): return x / 2",
            "def half(x): return x",
        ),
        (
            {"test": "from solution import half\ndef test_even():\n    assert half(4) == 2\n"},
            "`half`",
            "def half(x): return x / 2",
            "def half(x): return x",
        ),
    ],
)
def test_tests_run_with_their_setup_and_the_prompt_names_their_function(one, fields, named, right, wrong):
    problem = one({"text": "Give half of it, or its top.", **fields})
    assert named in problem.question
    with RewardManager(GradingSettings()) as manager:
        replies = [Completion(problem, f"```python\n{program}\n```", False, False) for program in (right, wrong)]
        assert [verdict.reward for verdict in manager.judge(replies)] == [1, 0]


def test_a_function_that_the_prompt_names_is_not_named_again(one):
    assert one({"text": "Write `half`.", "tests": ["assert abs(half(2)) == 1"]}).question == "Write `half`."


@pytest.mark.parametrize(
    "fields",
    [
        r'"question": "x?", "answer": "\frac12"',
        r'"question": "x?", "answer": "\text{even}"',
        r'"question": "x?", "solution": "So \boxed{4}"',
        r'"question": "If $x \neq 0$?", "answer": 1',
        r'"question": "Find $\nu$ of $\rho$.", "answer": 1',
        r'"question": "Which?", "options": ["\beta", "1"], "answer": "A"',
        r'"prompt": [{"role": "user", "content": "\frac{p}{q} \times \tan x?"}], "answer": 1',
    ],
)
def test_latex_with_single_backslashes_is_restored(save, load, capsys, fields):
    [meant] = load(save("a.jsonl", "{" + fields.replace("\\", "\\\\") + "}"))
    [read] = load(save("a.jsonl", "{" + fields + "}"))
    assert (read.messages, read.answer, read.grading) == (meant.messages, meant.answer, meant.grading)
    assert "backslash" in capsys.readouterr().err


def test_a_tab_that_may_be_latex_is_refused(save, load):
    with pytest.raises(InputError, match=r"line 1.*backslash"):
        load(save("a.jsonl", r'{"question": "As x \to 0?", "answer": 1}'))


def test_real_tabs_and_line_ends_stay(one):
    question = "def f(triangle):\n\tfrac = 1\n\ttriangle.pop()\n\ttext = 2\nWhat is $\\pi$ if\nu is 3?"
    assert one({"question": question, "answer": 1}).question == question


def test_restoring_latex_leaves_the_digest_as_stored_runs_have_it(save):
    found = load_problems(save("a.jsonl", [{"question": "\\sqrt{4} \times 3?", "answer": 6}]), DataSettings(), False)
    assert found.problems[0].question == r"\sqrt{4} \times 3?"
    as_written = json.dumps([[["user", "\\sqrt{4} \times 3?"]], "6", "math", {}])
    assert found.digest == hashlib.sha256(as_written.encode()).hexdigest()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("question,answer,level,source\nOne?,1,easy,me\nMany?,$12,500.50,hard\n", "line 3: the comma in 12,500"),
        ("question,answer,notes\nOne?,1\nHalf of 1,000 is?,500\nTwo?,2\n", "line 3: the comma in 1,000"),
        ("question,answer,notes\nOne?,1,\nMany?,1,236,\nTwo?,2,\n", "line 3: the comma in 1,236"),
        ("question,answer,level\nOne?,1,2\nTwo?,2\nMany?,12,000\n", "line 4: the comma in 12,000"),
        ("question,answer,solution\nOne?,1,Count.\nMany?,12,500\n", "line 3: the comma in 12,500"),
        ("question,answer,Notes\nMany?,1,236\n", "line 2: the comma in 1,236"),
        ('question;answer\nOne?;1\n"Up is a film?;yes\nIs a foot 12";yes\n', "line 3: a quote joins"),
        ('id,question,answer\n1,One?,1\n2,"A foot is?,12\n3,Two?,2\n4,Half of 14",7\n', "line 3: a quote joins"),
    ],
)
def test_a_slip_that_leaves_a_table_well_formed_is_refused(save, load, text, message):
    with pytest.raises(InputError, match=message):
        load(save("a.csv", text))


@pytest.mark.parametrize(
    "text",
    [
        "question,answer,tokens\nOne?,1,236\nTwo?,2,512\n",
        "question,answer,tokens\nOne?,1,236\nTwo?,2,96\nThree?,3\n",
        "question,answer,notes\nWhat is 100 + 23,123,easy\nThe capital?,0,\n",
        'question,answer\n"Let a,b be reals.\nFind their sum.",3\n"Take f(x,y) = 1.\nFind f(1,2).",1\n',
    ],
)
def test_sound_tables_are_not_taken_for_slips(save, load, capsys, text):
    assert len(load(save("a.csv", text))) >= 2
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "fields",
    [
        {"background": STORY},
        {"setting": "Nine cars are on the ferry."},
        {"documents": [{"title": "Ferry", "text": STORY}]},
        {"facts": STORY},
        {"材料": "渡轮中午出发，船上有九辆汽车，其中两辆在第一个岛下船。"},
        {"question": "How many of {cars} are left?", "cars": 9},
    ],
)
def test_a_column_that_nothing_uses_is_named_in_the_json_too(save, cli, fields):
    source = save("a.jsonl", [{"question": "How many?", "answer": 7, **fields}])
    code, out, err = cli("check", "--data", source, "--json")
    [warning] = json.loads(out)["warnings"]
    assert code == 0 and f"'{list(fields)[-1]}' is not in the prompt" in warning and err.count(warning) == 1


def test_solutions_and_metadata_are_not_warned_of(one, capsys):
    one({"question": "How many?", "answer": 7, "solution": STORY, "rationale": STORY, "file": "a/b" * 40, "level": "2"})
    one({"question": "How many?", "rubric": STORY}, need_answers=False)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("template", "question"),
    [
        (
            "{Setting}\\n{question} Use \\boxed{answer}, x^{n} \\neq {}.",
            "Sea.\nHow? Use \\boxed{answer}, x^{n} \\neq {}.",
        ),
        ("{problem} \\boxed{{}} {{problem}}", "How? \\boxed{} {problem}"),
        ("{info.unit}: {question} \\frac{1}{\\sqrt{2}}", "km: How? \\frac{1}{\\sqrt{2}}"),
    ],
)
def test_a_prompt_template_fills_columns_and_keeps_latex(one, template, question):
    record = {"problem": "How?", "setting": "Sea.", "info": {"unit": "km"}, "answer": 7}
    assert one(record, prompt_template=template).question == question


def test_a_prompt_template_in_other_layouts(one, capsys):
    choice = {"question": "Odd?", "choices": ["2", "3"], "answer": "B"}
    assert one(choice, prompt_template="{choices}\n{question}").question == "A. 2\nB. 3\nOdd?"
    assert one(choice, prompt_template="{question}\nLetter:").question == "Odd?\n\nA. 2\nB. 3\nLetter:"
    assert one({"x": 2, "y": 3, "answer": 5}, prompt_template="{x} + {y}?").question == "2 + 3?"
    chat = {"prompt": [turn("system", "Hi."), turn("user", "Odd?")], "answer": 1}
    assert one(chat, prompt_template="Q: {prompt}").messages == (Message("system", "Hi."), Message("user", "Q: Odd?"))
    assert not capsys.readouterr().err
    with pytest.raises(InputError, match=r"prompt_template has \{pasage\}"):
        one(choice, prompt_template="{pasage} {question}")
    with pytest.raises(InputError, match="no field"):
        stridewise.check(data="arithmetic", prompt_template="Solve it.")
    assert stridewise.check(data="arithmetic", prompt_template="Q: {question}").prompt.startswith("Q: ")


@pytest.mark.parametrize("separator", ",\t")
def test_columns_name_a_table_with_no_header(save, separator):
    data = save("a.csv", "Odd?,2,3,B\nWhich is read?,input,output,A\n".replace(",", separator))
    report = stridewise.check(
        data=data, eval_data=save("b.csv", "answer,question\n1,One?"), columns="question,A,B,answer"
    )
    assert (report.problems, report.eval_problems, report.prompt, report.answer) == (2, 1, "Odd?\n\nA. 2\nB. 3", "B")


def test_columns_on_the_command_line(save, cli):
    code, out, _ = cli("check", "--data", save("a.csv", "One?,1\nTwo?,2\n"), "--columns", "question, answer", "--json")
    assert (code, json.loads(out)["problems"]) == (0, 2)


def test_a_given_encoding_is_used(save, cli):
    data = save("a.csv", "question,answer\nGröße?,1\n".encode("cp850"))
    report = stridewise.check(data=data, encoding="cp850")
    assert (report.prompt, report.warnings) == ("Größe?", ())
    assert "is not UTF-8" in stridewise.check(data=data).warnings[0]
    assert stridewise.check(data=save("b.csv", "q,answer\nGröße?,1"), encoding="cp850").prompt == "Größe?"
    code, _, err = cli("check", "--data", data, "--encoding", "base64")
    assert code == 2 and "no such text encoding" in err


def test_a_small_file_cannot_unpack_without_limit(tmp_path, monkeypatch, load):
    monkeypatch.setattr(cells, "MAX_UNPACKED", 2**20)
    for name, questions in ("one", ["a" * 2**23]), ("repeated", ["a" * 2**16] * 128):
        table = pa.table({"question": questions, "answer": [1] * len(questions)})
        pq.write_table(table, tmp_path / f"{name}.parquet", compression="zstd")
    for name, column, text in ("wide", 16_000, "x"), ("repeated", 3, "x" * 30_000):
        book = openpyxl.Workbook()
        book.active.append(["question", "answer"])
        for row in range(2, 100):
            book.active.cell(row, column, text)
        book.save(tmp_path / f"{name}.xlsx")
    for file in tmp_path.iterdir():
        with pytest.raises(InputError, match=f"^{file.name} unpacks to more than the limit"):
            load(file)
