import json
import random
import re
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny

import stridewise
from stridewise.core.arrays import as_tokens
from stridewise.core.problems import Message, Problem
from stridewise.core.rollouts import Group
from stridewise.tasks.data.problems import DataSettings, load_problems
from stridewise.tasks.data.solutions import before_answer, solutions_in
from stridewise.trainer.prefixes import AdaptivePrefixes
from stridewise.utils.errors import InputError

WORKING = "now so\nand now\nso and\n"
WORKING_IDS = [tiny.WORDS.index(word) for word in WORKING.split()]


def problem(answer, question="How many?", **fields):
    return Problem("a test", (Message("user", question),), answer, **fields)


@pytest.mark.parametrize(
    ("answer", "shown", "hidden"),
    [
        ("72", "Half is 24.\n", "48 + 24 = 72 clips.\n#### 72"),
        ("72", "Half is 24.\n", "That makes 72.\nWe check it once more.\nSo it holds."),
        ("72", "It is not 172, 720 or 72.5.\n", "It is 72.00"),
        ("1200", "Two boxes.\n", "They cost $1,200.\nDone."),
        ("4", "3 + 1 = 4\n4 * 2 = 8\n", "8 / 2 = 4\nthe answer is 4"),
        ("\\frac{1}{2}", "Cancel.\n", "We get $\\frac {1} {2}$.\nThat is all."),
        ("x+1", "Expand.\n", "$$\n\\boxed{1 + x}\n$$"),
        ("B", "A is too small.\n", "**Answer:** the second\nGood."),
        ("Paris", "Think of France.\n", "Its capital is paris.\nYes."),
        ("", "def add(a, b):\n", "    return a + b"),
        ("5", "", "Two and three make five, so it is 5."),
    ],
)
def test_what_may_be_revealed_stops_before_the_answer(answer, shown, hidden):
    assert before_answer(shown + hidden, problem(answer)) == shown


def test_an_answer_that_the_question_states_may_be_quoted_on_the_way():
    solution = "She has 12.\nShe gains 3 and loses 3.\nShe has 12 again.\n#### 12"
    assert before_answer(solution, problem("12", "Ann has 12.")) == "She has 12.\nShe gains 3 and loses 3.\n"


def test_no_prefix_of_gsm8k_holds_its_last_line_or_a_telling_answer(shared):
    problems = load_problems(str(shared / "data/gsm8k/train.jsonl"), DataSettings(), held_out=False).problems
    solutions = solutions_in(problems, "answer")
    assert sum(bool(solution.revealable) for solution in solutions) > 0.85 * len(problems)
    for found, solution in zip(problems, solutions, strict=True):
        assert solution.text.startswith(solution.revealable) and not re.search("####|<<", solution.revealable)
        numbers = re.findall(r"\d*\.?\d+", solution.revealable.replace(",", ""))
        assert len(found.answer) == 1 or found.answer in found.question.replace(",", "") or found.answer not in numbers


def test_the_share_finds_what_each_problem_needs_and_falls_as_the_policy_learns():
    """The policy is a rule: it solves a problem exactly if at least its needed share is revealed."""
    problems = [problem(str(number), revealable="x" * 100) for number in range(2)]
    prefixes = AdaptivePrefixes(problems, lambda text: as_tokens([5] * len(text)))
    seeds = random.Random(0)

    def shares(needs, steps):
        drawn = []
        for _ in range(steps):
            parts = [prefixes.draw(one, seeds.getrandbits(60)) for one in problems]
            drawn.append([part.share if part else np.nan for part in parts])
            assert all(len(part.tokens) == round(100 * part.share) for part in parts if part)
            solved = [float(share >= need) for share, need in zip(drawn[-1], needs, strict=True)]
            groups = zip(problems, solved, parts, strict=True)
            prefixes.observe([Group(one, None, (tiny.rollout([5], r),), 0, part) for one, r, part in groups])
        return np.array(drawn)

    drawn = shares([0.7, 0.3], 400)
    assert np.nanmax(drawn[200:], axis=0) == pytest.approx([0.7, 0.3], abs=0.03)
    assert np.isnan(drawn).mean() == pytest.approx(0.1, abs=0.03)
    assert np.nanmax(shares([0, 0], 30)[-5:]) < 0.01


@pytest.fixture(scope="module")
def settings(tiny_model, tmp_path_factory):
    data = tmp_path_factory.mktemp("worked") / "problems.jsonl"
    records = [
        {"question": f"say {n % 4} {'now ' * (n // 4)}?", "answer": n % 4, "worked": f"{WORKING}so {n % 4}"}
        for n in range(8)
    ]
    data.write_text("".join(json.dumps(record) + "\n" for record in records))
    small = {"model": tiny_model, "data": data, "device": "cpu", "dtype": "float32", "lr": 1e-2, "prompts": 4}
    return small | {"group_size": 4, "max_new_tokens": 10, "prefix_column": "worked"}


def test_a_prefix_opens_the_response_with_no_loss_and_reaches_no_evaluation(settings, tmp_path):
    run = stridewise.train(out=tmp_path / "run", settings=settings | {"steps": 1, "eval_data": settings["data"]})
    rows = pq.read_table(run.folder / "rollouts").to_pylist()
    model = tiny.plain_model(settings["model"])
    assert any(row["revealed"] for row in rows)
    for row in rows:
        count = row["revealed"] or 0
        tokens = as_tokens(row["tokens"])
        assert row["tokens"][:count] == WORKING_IDS[:count] and len(tokens) <= 10
        assert row["mask"] == [place >= count for place in range(len(tokens))]
        assert not any(row["advantage"][:count])
        expected = tiny.plain_logprobs(model, as_tokens(row["prompt"]), tokens)[range(len(tokens)), tokens]
        np.testing.assert_allclose(row["logprobs"][count:], expected.detach()[count:], atol=1e-5)

    plain = settings | {"steps": 1, "eval_data": settings["data"], "prefix_column": None}
    unaided = stridewise.train(out=tmp_path / "unaided", settings=plain)
    start = "evals/step-000000.jsonl"
    assert (run.folder / start).read_text() == (unaided.folder / start).read_text()


@pytest.mark.parametrize("method", ["dapo", "shape", "vineppo", "stride-ngram", "ctrl-r-learned", "stride-feedback"])
def test_every_kind_of_method_takes_prefixes_and_replay(settings, method, tmp_path):
    changes = {"steps": 2, "method": method, "replay.size": 4}
    if method == "ctrl-r-learned":
        phrases = tmp_path / "phrases.toml"
        phrases.write_text('again = ["now"]')
        changes["patterns"] = phrases
    rows = pq.read_table(stridewise.train(out=tmp_path / "run", settings=settings | changes).folder / "rollouts")
    revealing = [row for row in rows.to_pylist() if row["revealed"]]
    assert revealing and not any(any(row["advantage"][: row["revealed"]]) for row in revealing)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prefix_column": "work"}, "no column 'work'.*worked"),
        ({"prefix_column": "answer"}, "8 have no line before"),
        ({"max_new_tokens": 5}, "8 solutions do not fit max_new_tokens=5"),
    ],
)
def test_a_column_that_gives_no_prefix_is_refused_before_anything_is_written(settings, changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        stridewise.train(out=tmp_path / "run", settings=settings | changes)
    assert not (tmp_path / "run" / "run.json").exists()


def test_a_run_with_prefixes_and_replay_resumes_exactly_after_a_kill(settings, tmp_path):
    def parity(completion_ids, **_):
        return [float(sum(ids) % 2) for ids in completion_ids]

    both = settings | {"steps": 5, "save_every": 2, "keep_checkpoints": 3, "replay.size": 3, "reward": [parity]}
    run = stridewise.train(out=tmp_path / "run", settings=both).folder
    rows = pq.read_table(run / "rollouts").to_pylist()
    weights = tiny.stored_weights(run / "model")
    assert any(row["replayed"] and row["revealed"] and row["weights_step"] < 2 < row["step"] for row in rows)

    for later in (run / "model", *sorted((run / "checkpoints").iterdir())[1:]):
        shutil.rmtree(later)  # A kill leaves records that are newer than the last checkpoint.
    stridewise.train(out=run, settings=both)
    assert pq.read_table(run / "rollouts").to_pylist() == rows
    assert all(weights[name].equal(weight) for name, weight in tiny.stored_weights(run / "model").items())
