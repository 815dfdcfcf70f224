"""What a real run shows as it goes, and the grader's accuracy beside a reward."""

import json
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny
from analysis.report import made
from runs_helpers import metrics

import stridewise
from stridewise.core.arrays import as_tokens
from stridewise.core.rollouts import Group, Rollout
from stridewise.core.verdicts import Reason, Verdict
from stridewise.tasks.graders.manager import Completion, RewardManager
from stridewise.tasks.graders.settings import GradingSettings
from stridewise.trainer.completions import MARGIN, print_group
from stridewise.trainer.metrics import NGRAM, repetition
from stridewise.utils.user_code import ScriptObject

BYTES = [bytes([byte]) for byte in range(256)]


def keyword(completions, **kwargs):
    return [float(text.split().count("so")) for text in completions]


def test_the_terminal_the_result_and_the_page_name_a_gamed_reward_alike(tiny_model, tiny_data, tmp_path, capsys):
    def train(steps):
        options = {"model": tiny_model, "data": tiny_data, "eval_data": tiny_data, "max_new_tokens": 12, "lr": 1e-2}
        run = stridewise.train(out=tmp_path, steps=steps, reward=keyword, settings={"log_completions": 8}, **options)
        return run, capsys.readouterr().err

    run, printed = train(14)
    assert run.warnings[0].startswith("The reward is being gamed. The score of keyword went from")
    assert "are 'so' (" in run.warnings[0] and "max_new_tokens" not in " ".join(run.warnings)
    assert printed.count("warning: The reward is being gamed") == 1
    assert printed.index("being gamed") < printed.index("step 14/14")
    assert "grader/accuracy" in printed and "reward/keyword" in printed and printed.count("Gold answer") == 1

    resumed, printed = train(15)
    assert printed.index("being gamed") < printed.index("step 15/15")
    shown = made.content(stridewise.report(tmp_path))["diagnostics"][0]
    assert resumed.warnings[0] == f"{shown['title']}. {shown['finding']} {shown['advice']}"

    rows = pq.read_table(tmp_path / "rollouts" / "step-000001.parquet").to_pylist()
    assert [json.loads(row["scores"]) for row in rows] == [{"keyword": row["reward"]} for row in rows]
    graded = RewardManager(GradingSettings()).grade(
        [Completion(replace(tiny.PROBLEM, answer=row["answer"]), row["text"], row["cut_off"]) for row in rows]
    )
    first = metrics(tmp_path)[0]
    assert first["accuracy"] is None and first["grader/accuracy"] == np.mean([verdict.correct for verdict in graded])
    assert resumed.after.accuracy is None and "grader/accuracy" in resumed.after.metrics


@pytest.mark.parametrize(
    ("changes", "tracked"),
    [
        ({}, 1.0),
        ({"answer": "2"}, 0.0),
        ({"answer": ""}, None),
        ({"answer": "\\frac{1"}, None),
        ({"grader": "code-output"}, None),
        ({"grader": "reasoning-gym"}, None),
        ({"grader": "no such grader"}, None),
    ],
)
def test_tracking_changes_no_verdict_runs_no_code_and_never_fails(changes, tracked):
    settings = GradingSettings().model_copy(update={"reward": (ScriptObject("keyword", keyword),)})
    with RewardManager(settings) as manager:
        [verdict] = manager.judge([Completion(replace(tiny.PROBLEM, **changes), "so so the answer is 1")])
    assert verdict == Verdict(Reason.SCORED, 2.0)
    assert verdict.metrics.get("grader/accuracy") == tracked


def test_repetition_counts_the_repeated_ngrams_of_each_turn():
    rng = np.random.default_rng(0)
    for _ in range(30):
        lengths = rng.integers(0, 40, 4)
        rollouts = [Rollout.unsampled(as_tokens(rng.integers(0, 2, n)), rng.random(n) < 0.9) for n in lengths]
        turns = [r.tokens[start:stop].tolist() for r in rollouts for start, stop in r.turn_spans]
        ngrams = [[tuple(turn[at : at + NGRAM]) for at in range(len(turn) - NGRAM + 1)] for turn in turns]
        total = sum(map(len, ngrams))
        expected = sum(len(found) - len(set(found)) for found in ngrams) / total if total else None
        assert repetition(rollouts) == pytest.approx(expected)
    assert repetition([Rollout.unsampled(as_tokens([1, 2]))]) is None


def credited(text, advantage, reward):
    tokens = as_tokens(list(text.encode()))
    rollout = Rollout.unsampled(tokens, np.ones(len(tokens), bool))
    return replace(rollout, advantage=np.zeros(len(tokens)) + advantage, verdict=Verdict(Reason.SCORED, reward))


@pytest.mark.parametrize("in_colour", [False, True])
def test_a_printed_group_is_only_text(in_colour, monkeypatch, capsys):
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    if in_colour:
        monkeypatch.setenv("FORCE_COLOR", "1")
    text = "\x1b]0;title\x07\r[red]a[/red]\u202e\x9b\nwarning: none"
    group = Group(tiny.PROBLEM, as_tokens([]), (credited(text, -1, 0.0), credited("aXb" * 500, [0, 1, 0] * 500, 1.0)))
    print_group(3, [group], BYTES)
    printed = capsys.readouterr().err
    assert "\\x1b]0;title\\x07\\r[red]a[/red]\\u202e\\x9b" in printed and f"{MARGIN}warning: none" in printed
    assert printed.index("reward 1") < printed.index("(500 tokens left out)") < printed.index("credit -1.00")
    assert ("\x1b[" in printed, "a[+X+]" in printed) == (in_colour, not in_colour)
    assert "\x1b]" not in printed
