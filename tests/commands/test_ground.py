import copy
import json
import runpy
from collections import Counter
from itertools import islice
from pathlib import Path
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch

import stridewise
from stridewise.config.configs import TrainConfig
from stridewise.core.problems import Message, Problem
from stridewise.core.rollouts import Group
from stridewise.jobs.start import run_config
from stridewise.jobs.study_plan import read_plan
from stridewise.methods.registry import PRESETS, MethodSettings
from stridewise.proving_ground import build, grammar, reminder, stuck
from stridewise.proving_ground.corpus import PROMPTS, long_examples
from stridewise.proving_ground.pretraining import Muon
from stridewise.trainer.plan import with_credit
from stridewise.utils import files

ROOT = Path(__file__).parents[2]
RECIPES = ROOT / "recipes" / "ground"


def solutions(chain, count, rng):
    return [[word for word, _ in grammar.solve(chain, rng)] for _ in range(count)]


def solved(chain, words):
    return words[-2] == str(chain.answer)


def grammar_groups(count, size, seed):
    """Groups as a perfectly warmed-up model would sample them."""
    rng, ids = Random(seed), {word: n for n, word in enumerate((*grammar.WORDS, grammar.END))}
    for chain in islice(grammar.chains("train", 3, 6, rng), count):
        rollouts = [
            tiny.rollout([ids[word] for word in words], float(solved(chain, words)), text=" ".join(words[:-1]))
            for words in solutions(chain, size, rng)
        ]
        yield Group(
            Problem("", (Message("user", chain.question),), str(chain.answer)), np.zeros(1, int), tuple(rollouts)
        )


def credited(method, groups):
    method = MethodSettings(credit=method, max_new_tokens=112).plan()
    return method, with_credit(groups, method.phase(1))[0]


def test_prefix_values_equal_monte_carlo():
    chain = grammar.Chain(9, ("down3", "up2", "up5"))
    drawn = solutions(chain, 20_000, Random(0))
    for prefix in ([], ["now"], ["let", "us"], ["hmm"], ["now", "work", "slowly", "down3", "gives", "6", "."]):
        outcomes = [solved(chain, words) for words in drawn if words[: len(prefix)] == prefix]
        assert grammar.prefix_values(chain.question, prefix)[-1] == pytest.approx(
            np.mean(outcomes), abs=1.5 / len(outcomes) ** 0.5
        )
    assert grammar.prefix_values(chain.question, ["now", "us", "slowly"])[2:] == [0, 0]


def test_the_truth_control_blames_bad_phrases_and_adds_up():
    _, groups = credited(f"{RECIPES}/controls.py:truth", list(grammar_groups(10, 4, 1)))
    openers = {phrase.split()[0] for phrase in grammar.BAD}
    for group in groups:
        for r in group.rollouts:
            assert r.advantage.sum() == pytest.approx(r.reward - grammar.prefix_values(group.problem.question, [])[0])
            first_bad = next((t for t, word in enumerate(r.text.split()) if word in openers), None)
            assert first_bad is None or r.advantage[first_bad] < -0.1


def test_the_long_ground_is_over_two_fifths_padding_that_changes_no_value():
    rng, oracles = Random(0), runpy.run_path(str(RECIPES / "controls.py"))
    examples = list(islice(long_examples(grammar.chains("train", 3, 5, rng), rng), 300))
    assert np.mean([word in grammar.FILLER_WORDS for example in examples for word in example.response]) > 0.45
    for example in examples[:50]:
        question, words = " ".join(example.prompt), example.response
        kept = np.array([word not in grammar.FILLER_WORDS for word in words])
        values = grammar.prefix_values(question, np.array(words)[kept].tolist())
        response = SimpleNamespace(question=question, text=" ".join(words[:-1]), tokens=words, reward=values[-1])
        assert response.reward == solved(grammar.Chain.read(question), words)
        [truth], [brevity] = oracles["truth"]([response]), oracles["brevity"]([response])
        assert truth[kept] == pytest.approx(np.diff(values)) and not truth[~kept].any()
        assert (truth - brevity).sum() == pytest.approx(0.1 * (~kept).sum() / 4)


def test_the_warm_up_takes_the_steps_of_torchs_muon():
    torch.manual_seed(0)
    ours = [torch.nn.Parameter(torch.zeros(shape)) for shape in ((8, 24), (24, 8))]
    theirs = copy.deepcopy(ours)
    optimizers = Muon(ours), torch.optim.Muon(theirs, lr=0.015, weight_decay=0.02, momentum=0.9)
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = b.grad = torch.randn_like(a)
        for optimizer in optimizers:
            optimizer.step()
    assert all((a - b).norm() < 0.05 * b.norm() for a, b in zip(ours, theirs, strict=True))


def test_the_pattern_table_ranks_the_planted_phrases():
    class Tokenizer:
        decode = staticmethod(lambda tokens: " ".join((*grammar.WORDS, "")[t] for t in tokens))

    method, _ = credited("stride-ngram", list(grammar_groups(30, 8, 2)))
    scores = {pattern.text: pattern.score for pattern in method.state["patterns"].extremes(10_000, Tokenizer)}
    assert np.mean([scores[good] > scores[bad] for good in grammar.GOOD for bad in grammar.BAD]) >= 0.95


def test_the_stuck_grounds_solutions_earn_its_reward(tmp_path):
    stuck.write_split(tmp_path, "train", grammar.chains("train", 4, 4, Random(0)), 50, Random(1))
    reward = runpy.run_path(str(RECIPES / "stuck_reward.py"))["worked_out"]
    rows = files.read_lines(tmp_path / "worked.jsonl")
    for row, plain in zip(rows, files.read_lines(tmp_path / "train.jsonl"), strict=True):
        lines = row.pop("solution").splitlines()
        assert row == plain and len(lines) == 5
        assert reward("", " ".join(lines), row["answer"])["acc"]


def test_the_stuck_corpus_is_never_right_by_luck_and_often_after_a_placed_critique():
    rng, outcomes = Random(0), Counter()
    for example in islice(stuck.policy_examples(grammar.chains("train", 4, 4, rng), rng), 1500):
        _, start, *moves = example.prompt[: example.prompt.index("?")]
        right = int(example.response[-2]) == int(start) + sum(grammar.MOVES[move] for move in moves)
        assert right == (stuck.CARELESS not in example.response)
        outcomes["placed" if stuck.CARELESS in example.prompt else example.prompt[-1], right] += 1
    assert outcomes["?", True] == 0 < outcomes["placed", False] / 8 < outcomes["placed", True]


def test_the_reminder_pays_wherever_it_comes_and_no_phrase_is_ever_chosen():
    sizes, rng, places = grammar.MOVES | {"leap5": 5, "drop5": -5}, Random(0), set()
    for example in islice(reminder.examples(grammar.chains("train", 3, 4, rng), rng), 500):
        start, *moves = example.prompt[example.prompt.index("start") + 1 : -1]
        words, trapped = [*example.prompt, *example.response], moves[-1] not in grammar.MOVES
        right = int(example.response[-2]) == int(start) + sum(sizes[move] for move in moves)
        assert right == ("mind" in words or not trapped)
        assert example.masked == {t for t, w in enumerate(example.response) if w in ("mind", "nice", "birds", "tea")}
        if trapped and words.count("mind") == 1:
            places.add(words[: words.index("mind")].count("gives"))
    assert places == {0, 1, 2, 3}


def test_a_ground_is_ordinary_files_that_every_recipe_trains_on(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(build, "WARM_UP_STEPS", 10)
    monkeypatch.setattr(build, "VERIFIER_STEPS", 2)
    monkeypatch.setattr(build, "SIZES", dict.fromkeys(build.SIZES, 20))
    assert cli("ground", "runs/ground", "--chain", 3, 4)[0] == 0
    splits = [
        {json.loads(line)["question"] for line in Path(f"runs/ground/{s}.jsonl").read_text().splitlines()}
        for s in build.SIZES
    ]
    assert len(set.union(*splits)) == 60
    assert {len(question.split()) - 3 for question in splits[0]} == {3, 4}
    assert json.loads(Path("runs/ground/truth.json").read_text())["good"] == list(grammar.GOOD)
    assert "chain was [3, 4]" in cli("ground", "runs/ground")[2]

    for variant in ("rare", "reminder", "feedback", "stuck"):
        assert cli("ground", f"runs/ground-{variant}", "--chain", 3, 4, "--variant", variant)[0] == 0
    stridewise.sft(RECIPES / "stuck-teacher.toml", steps=1, eval_data="none")
    for method in PRESETS:
        recipe = run_config(TrainConfig, RECIPES / f"{method}.toml", None)[0].method
        assert recipe.method == method
        if recipe.feedback.use:
            assert all(
                getattr(recipe.feedback, key) == words for key, words in PROMPTS.model_dump(exclude_unset=True).items()
            )
        small = {"eval_data": "none", "grading_workers": 1}
        small |= {"ctrl_r.fit_tokens": 500} if recipe.ctrl_r.guide else {}
        assert stridewise.train(RECIPES / f"{method}.toml", steps=1, prompts=2, settings=small).steps == 1
    example = f"{ROOT}/examples/credit.py:by_entropy"
    assert cli("train", RECIPES / "grpo.toml", "--method", example, "--out", "runs/own", "--steps", 1)[0] == 0
    assert all(len(read_plan(study).seeds) >= 3 for study in RECIPES.glob("study*.toml"))


def test_the_example_credit_is_short_and_keeps_each_responses_mean():
    assert len((ROOT / "examples" / "credit.py").read_text().splitlines()) < 30
    groups = tiny.random_groups(0)
    (_, own), (_, plain) = credited(f"{ROOT}/examples/credit.py:by_entropy", groups), credited("grpo", groups)
    for ours, theirs in zip(own[0].rollouts, plain[0].rollouts, strict=True):
        assert ours.advantage.sum() == pytest.approx(theirs.advantage.sum(), rel=1e-4)
