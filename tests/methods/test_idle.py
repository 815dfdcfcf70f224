"""A method that does nothing says so, and one that works says nothing."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
from analysis.report import made
from released import golden_runs

import stridewise
from stridewise.commands.study import train_arm
from stridewise.config.resolve import resolve
from stridewise.core.arrays import as_tokens
from stridewise.core.guidance import Guidance
from stridewise.core.samples import Sample
from stridewise.jobs.study_workers import Workers
from stridewise.methods.feedback.client import Solution, VerifierClient
from stridewise.methods.feedback.critiques import Review
from stridewise.methods.feedback.settings import FeedbackPrompts
from stridewise.methods.registry import PRESETS, MethodSettings, idle_parts
from stridewise.trainer.metrics import describe
from stridewise.trainer.plan import with_credit

ZERO = "The potentials are all 0"


def said(steps, **settings):
    """Return the titles for a run whose steps have these metrics."""
    lines = [{"step": step, **line} for step, line in enumerate(steps, 1)]
    return [found.title for found in idle_parts(resolve(MethodSettings, settings).model_dump(), lines)]


def said_of_credit(rollouts, **settings):
    groups = [tiny.group(rollouts)]
    _, credited = with_credit(groups, resolve(MethodSettings, settings).plan().phase(1))
    return said([describe(groups) | credited] * 5, **settings)


@pytest.fixture
def small(tiny_model, tiny_data):
    return {"model": tiny_model, "data": tiny_data, "prompts": 2, "group_size": 4, "max_new_tokens": 6}


@pytest.fixture
def no_workers(monkeypatch):
    monkeypatch.setattr(Workers, "run", lambda _, runs: ((r, train_arm(str(r.out), r.settings)) for r in runs))


def test_a_run_warns_once_across_a_resume_and_its_report_agrees(small, tmp_path):
    """The random model cannot close the cue's box, so no forced answer is right."""

    def warnings(steps):
        own = {"shape": {"segments": 2, "probes": 1, "probe_tokens": 1}}
        run = stridewise.train(method="shape", out=tmp_path, steps=steps, settings=own, **small)
        return [warning for warning in run.warnings if ZERO in warning]

    assert warnings(3) == []
    [warning] = warnings(7)
    assert "From step 1 to step 7," in warning and "shape.probe_tokens" in warning
    [shown] = [found for found in made.content(stridewise.report(tmp_path))["diagnostics"] if found["title"] == ZERO]
    assert "From step 1 to step 7," in shown["finding"] and warning.endswith(shown["advice"])


def test_a_study_names_the_arm_that_did_nothing(small, tmp_path, no_workers):
    arms = {"shared": {"ngram.n": 1, "ngram.entropy_gate": False}, "lone": {"ngram.min_support": 41}}
    options = small | {"method": "stride-ngram", "eval_data": small["data"], "steps": 5, "group_size": 40}
    study = stridewise.study(out=tmp_path, arms=arms, seeds=2, **options)
    [note] = [note for note in study.comparison.notes if "No salient" in note]
    assert note.startswith(str(tmp_path / "lone")) and "2 of the arm's 2 runs" in note
    page = made.content(stridewise.report(tmp_path))
    assert "Seen in runs of lone (2 of 2)." in str(page["diagnostics"])
    assert "No salient" not in str(page["notes"])


def test_seeds_added_to_a_stored_study_keep_its_values(tmp_path, monkeypatch, no_workers):
    monkeypatch.chdir(shutil.copytree(golden_runs.HERE / "format-2", tmp_path / "stored"))
    stridewise.study("study.toml", seeds=2)
    first, added = (json.loads(Path(f"study/het/seed-{n}/run.json").read_text())["settings"] for n in (0, 1))
    assert first["dapo"] == added["dapo"] and first["dapo"]["refills"] != PRESETS["het"]["dapo.refills"]


def test_a_sign_must_last_for_five_steps_and_a_tenth_of_the_run():
    zero, some, unjudged = ({"segments": n, "potential": p} for n, p in ((2, 0.0), (2, 0.02), (None, None)))
    assert said([zero] * 4 + [some] + [zero] * 4 + [unjudged] * 9, method="mrt") == []
    assert said([zero] * 4 + [unjudged, zero] + [some] * 200, method="mrt") == [ZERO]
    assert said([some] * 200 + [zero] * 20, method="mrt") == []
    assert said([some] * 200 + [zero] * 22, method="gone.py:credit") == [ZERO]


@pytest.mark.parametrize(
    ("second", "rewards", "settings", "idle"),
    [
        ([7, 8, 9, 10], (1, 0), {}, True),
        ([3, 4, 5, 10], (1, 0), {}, False),
        ([3, 4, 5, 10], (1, 0), {"ngram.min_support": 3}, True),
        ([7, 8, 9, 10], (1, 1), {}, False),
        ([7, 8, 9, 10], (1, 0), {"ngram.frequency": False}, False),
    ],
)
def test_patterns_that_no_two_responses_share(second, rewards, settings, idle):
    pairs = zip(([3, 4, 5, 6], second), rewards, strict=True)
    rollouts = [tiny.rollout(tokens, reward, entropy=[2, 2, 2, 0]) for tokens, reward in pairs]
    found = said_of_credit(rollouts, method="stride-ngram", **{"ngram.percentile": 0} | settings)
    assert found == ["No salient n-gram is shared by two responses"] * idle


@pytest.mark.parametrize(
    ("log_weights", "beta", "words"),
    [
        (np.linspace(-12, -2, 16), 0.2, None),
        (np.linspace(-12, -2, 16), 1.0, "have collapsed"),
        ([0] + [-30] * 15, 0.2, "have collapsed"),
        (np.linspace(-50, -25, 16), 0.2, "at the clamp"),
        (np.linspace(-50, -25, 16), 0.0, None),
        (np.linspace(-0.002, 0.001, 16), 0.2, "changes nothing"),
    ],
)
def test_a_guides_weights(log_weights, beta, words):
    rollouts = [
        replace(tiny.rollout([3], n % 2), guidance=Guidance(("p",), np.array([w]))) for n, w in enumerate(log_weights)
    ]
    found = said_of_credit(rollouts, method="ctrl-r", **{"ctrl_r.beta": beta, "ctrl_r.cap": "none"})
    assert [words in title for title in found] == [True] * bool(words)


class Characters:
    context, stop_ids = 10_000, frozenset()

    def render(self, messages, images):
        return as_tokens([0])

    def decode(self, tokens):
        return bytes(tokens.tolist()).decode()


ACCEPTS, REJECTS = (f"Step 1: [{word}] Final: [{word}]" for word in ("correct", "incorrect"))


@pytest.mark.parametrize(
    ("outcomes", "critiques", "words"),
    [
        ([True, False], [ACCEPTS, REJECTS], None),
        ([True, True, False, False], [ACCEPTS, ACCEPTS, ACCEPTS, "Hmm."], 'says "right"'),
        ([True, False], [REJECTS, REJECTS], 'says "wrong"'),
        ([False, False], [REJECTS, REJECTS], None),
        ([True, True], [ACCEPTS, ACCEPTS], None),
        ([True, False], ["Hmm.", "Hmm."], "cannot be parsed"),
        ([True, False], ["Final: [correct]", "Final: [incorrect]"], "cannot be parsed"),
        ([], [], "no solutions"),
    ],
)
def test_a_verifiers_critiques(outcomes, critiques, words):
    solutions = [Solution(tiny.PROBLEM, Review("", ("So 1.",), (1,), right)) for right in outcomes]
    written = [[Sample(as_tokens(list(c.encode())), np.zeros(len(c)), np.zeros(len(c)), False)] for c in critiques]
    client = VerifierClient(FeedbackPrompts(), Characters(), 99)
    _, metrics = client.critique(solutions, 1, lambda _: written, 1.0, range(len(solutions)))
    found = said([metrics, {"phase": "generator"}] * 5, method="stride-feedback")
    assert [words in title for title in found] == [True] * bool(words)


@pytest.mark.parametrize("method", PRESETS)
def test_only_a_clip_that_the_user_chose_is_said_to_be_idle(method):
    assert resolve(MethodSettings, {"method": method}).warnings() == []
    chosen = {"method": method, "loss.clip_high": 0.5}
    assert said([], **chosen, **{"loss.mini_batches": 1}) == ["The clip cannot act"]
    assert said([], **chosen, **{"loss.mini_batches": 2}) == []
