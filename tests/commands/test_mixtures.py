import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from runs_helpers import metrics

import stridewise
from stridewise.core.problems import Problem
from stridewise.trainer.curriculum import Curriculum
from stridewise.trainer.mixture_order import MixtureOrder
from stridewise.utils import files
from stridewise.utils.errors import InputError

WORLD = f"{Path(__file__).parents[2]}/examples/world.py:Guess"
SMALL = {"device": "cpu", "dtype": "float32", "lr": 1e-2, "prompts": 4, "group_size": 3, "max_new_tokens": 6}
LENGTH = "def length(completion_ids, **_):\n    return [10.0 + len(ids) for ids in completion_ids]\n"
RECIPE = """
data.Sums = "sums.jsonl"
data.talk = { data = "talk.jsonl", question_column = "opening", reward = "rewards.py:length" }
data_weights = { Sums = 3, talk = 1 }
eval_data = { Sums = "more-sums.jsonl", talk = "more-talk.jsonl" }
eval_limit = 3
"""


def problems_of(sizes):
    return [Problem(f"{name} {n}", (), "", subject=name) for name, size in sizes.items() for n in range(size)]


@pytest.mark.parametrize("seed", range(20))
def test_each_set_has_its_share_of_any_stretch_and_goes_through_whole_epochs(seed):
    rng = random.Random(seed)
    sizes = {name: rng.randint(1, 30) for name in "abc"[: rng.randint(2, 3)]}
    weights = {name: rng.uniform(0.1, 5) for name in sizes}
    problems = problems_of(sizes)
    order = MixtureOrder(problems, 7, seed, 0, weights)
    drawn = [problem for step in range(1, 41) for problem in order.batch(step)]
    for name, size in sizes.items():
        expected = np.arange(1, len(drawn) + 1) * weights[name] / sum(weights.values())
        assert np.abs(np.cumsum([problem.subject == name for problem in drawn]) - expected).max() < 1
        ids = [problem.id for problem in drawn if problem.subject == name]
        assert all(len(set(ids[at : at + size])) == len(ids[at : at + size]) for at in range(0, len(ids), size))
    assert MixtureOrder(problems, 7, seed, 3, weights).batch(30) == drawn[206:213]


def test_refills_and_a_curriculum_keep_the_shares():
    problems = problems_of({"few": 20, "many": 2000})
    weights = {"few": 3, "many": 1}
    for order in (MixtureOrder(problems, 1, 0, 0, weights), Curriculum(problems, 1, 0, 0, weights)):
        drawn = Counter(order.extra_draws(1, step, "refill")[0].subject for step in range(600))
        assert drawn["few"] / 600 == pytest.approx(0.75, abs=0.06)


@pytest.fixture
def recipe(tiny_model, tmp_path):
    """The files lie beside the recipe, and not in the working directory."""
    for name, word in {"": "now", "more-": "so"}.items():
        sums = [{"question": f"say {n % 4} {word} {n // 4} ?", "answer": n % 4} for n in range(8)]
        files.write_lines(tmp_path / f"{name}sums.jsonl", sums)
        files.write_lines(tmp_path / f"{name}talk.jsonl", [{"opening": f"{word} and {n}"} for n in range(4)])
    (tmp_path / "rewards.py").write_text(LENGTH)
    settings = "".join(f"{key} = {json.dumps(value)}\n" for key, value in (SMALL | {"model": tiny_model}).items())
    (tmp_path / "recipe.toml").write_text(settings + RECIPE)
    return tmp_path / "recipe.toml"


def test_each_set_is_read_graded_drawn_and_evaluated_in_its_own_way(recipe, tmp_path):
    run = stridewise.train(recipe, steps=2, out=tmp_path / "run")
    rows = pq.read_table(run.folder / "rollouts").to_pylist()
    assert Counter(row["subject"] for row in rows) == {"Sums": 18, "talk": 6}
    for row in rows:
        assert row["reward"] == (10 + len(row["tokens"]) if row["subject"] == "talk" else float(row["correct"]))
    for line in metrics(run.folder):
        assert line["subject/talk/reward"] > 10 and line["subject/talk/accuracy"] is None
        assert line["subject/Sums/accuracy"] == line["subject/Sums/reward"] <= 1
    talk, sums = run.after.subjects["talk"], run.after.subjects["Sums"]
    assert (talk.problems, talk.accuracy, sums.problems) == (3, None, 3) and talk.reward > 10 and sums.accuracy <= 1

    stridewise.train(recipe, steps=1, out=tmp_path / "resumed")
    stridewise.train(recipe, steps=2, out=tmp_path / "resumed")
    assert pq.read_table(tmp_path / "resumed" / "rollouts").to_pylist() == rows
    assert "talk" in stridewise.report(run.folder).read_text()
    assert len(list(stridewise.credit(run.folder))) == len(rows)
    stridewise.train(from_checkpoint=run.folder / "checkpoints" / "step-000002", steps=3, out=tmp_path / "fork")
    assert "subject/talk/reward" in metrics(tmp_path / "fork")[2]

    for changes, message in [
        ({"data_weights.talk": 2}, "data_weights"),
        ({"data.Sums.grader": "text"}, "other data"),
        ({"eval_data.third": tmp_path / "sums.jsonl"}, "other eval_data"),
    ]:
        with pytest.raises(InputError, match=message):
            stridewise.train(recipe, steps=3, out=run.folder, settings=changes)
    (tmp_path / "rewards.py").write_text(LENGTH.replace("10.0", "20.0"))
    with pytest.raises(InputError, match=r"reward .*length has changed"):
        stridewise.train(recipe, steps=3, out=run.folder)


def test_a_script_mixes_records_with_an_environment(tiny_model, tmp_path):
    def constant(completions, **_):
        return [7.0] * len(completions)

    words = {
        "data": [{"question": "say now ?", "answer": "now"}],
        "grader": "text",
        "reward": ["grader", (constant, 2)],
    }
    data = {"words": words, "game": {"data": WORLD, "reward": constant}}
    settings = SMALL | {"max_turns": 2, "data_weights": {"words": 1, "game": 1}}
    run = stridewise.train(model=tiny_model, data=data, steps=1, out=tmp_path / "run", settings=settings)
    rows = pq.read_table(run.folder / "rollouts").to_pylist()
    assert {row["reward"] for row in rows if row["subject"] == "words"} <= {14, 15}
    assert {row["reward"] for row in rows if row["subject"] == "game"} <= {7, 8}
    assert Counter((row["subject"], bool(row["turn_rewards"])) for row in rows) == {("words", 0): 6, ("game", 1): 6}


def test_check_and_eval_take_named_sets(cli, recipe, tiny_model, tmp_path):
    report = stridewise.check(recipe, settings={"data.Sums.grader": "text"})
    assert report.ok and (report.problems, report.eval_problems, report.graders["text"]) == (12, 6, 8)

    sets = ["--set", f"data.A={tmp_path / 'sums.jsonl'}", "--set", f"data.B={tmp_path / 'more-sums.jsonl'}"]
    for _ in range(2):
        code, out, _ = cli(
            "eval", "--model", tiny_model, *sets, "--max-new-tokens", 4, "--out", tmp_path / "e", "--json"
        )
        assert code == 0 and {name: s["problems"] for name, s in json.loads(out)["subjects"].items()} == {
            "A": 8,
            "B": 8,
        }


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": "arithmetic", "data_weights.a": 1}, "needs a mixture"),
        ({"data": {"a": "arithmetic", "b": "shapes"}, "data_weights.a": 1}, "Give each set a weight"),
        ({"data": {"a": "arithmetic"}, "data_weights.a": 0}, "greater than 0"),
        ({"data": {"a/b": "arithmetic"}}, "cannot be called"),
        ({"data": {"a": {"grader": "math"}}}, "has no source"),
        ({"data": {"a": {"data": "arithmetic", "rewards": []}}}, "own 'rewards'.*reward"),
        ({"data": {"a": {"data": "arithmetic", "grader": "maths"}}}, "no grader 'maths'"),
        ({"data": {"question": ["1 + 1?"], "answer": [2]}}, "is a dict.*list of dicts"),
    ],
)
def test_a_faulty_mixture_is_refused_with_its_cause(settings, message):
    with pytest.raises(InputError, match=message):
        stridewise.check(settings=settings)
