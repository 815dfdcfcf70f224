"""Equal compute and named sets, on folders whose scores and costs are made up."""

import shutil

import numpy as np
import pytest
from analysis.report import made
from released import record

import stridewise
from stridewise.analysis.differences import difference
from stridewise.utils import files

FLOPS = {"plain": 10**17, "taught": 16 * 10**16}
"""The compute of a step of each arm."""


def edit(file, **changes):
    files.write_json(file, files.read_json(file) | changes)


@pytest.fixture
def study(tmp_path):
    """Both arms have 2 and 3 of 20 problems right at steps 0 and 2. At step 4 they have 6 and 17, or one more."""
    folder = made.study(tmp_path, {"plain": 6, "taught": 17})
    for arm, flops in FLOPS.items():
        for file in folder.glob(f"{arm}/*/metrics.jsonl"):
            files.write_lines(file, [line | {"flops": flops} for line in files.read_lines(file)])
    return folder


def with_teacher(study):
    for file in study.glob("taught/*/run.json"):
        edit(file, unsampled=["distill.teacher"])
    return study


def with_sets(study, size_of_first):
    for file in study.glob("*/*/run.json"):
        edit(file, settings=files.read_json(file)["settings"] | {"eval_data": {"easy": "e.jsonl", "hard": "h.jsonl"}})
    for file in study.glob("*/*/evals/*.jsonl"):
        lines = enumerate(files.read_lines(file))
        files.write_lines(file, [line | {"subject": "easy" if n < size_of_first else "hard"} for n, line in lines])
    return study


def test_a_costlier_arm_is_read_earlier(study):
    comparison = stridewise.compare(study)
    assert comparison.default_view == "steps"
    assert comparison.flops == 4 * FLOPS["plain"]  # That is two and a half steps of the other arm.
    assert comparison.equal_compute[1].accuracy == pytest.approx((0.75 * 3 + 0.25 * (17 + 1 / 3)) / 20)
    assert comparison.equal_steps[1].accuracy_difference.verdict == "better"
    assert comparison.equal_compute[1].accuracy_difference.verdict == "cannot tell"
    assert stridewise.compare(with_teacher(study)).default_view == "compute"


def test_a_missing_view_of_compute_is_explained(study):
    for file in with_teacher(study).glob("taught/*/evals/step-000002.jsonl"):
        file.unlink()
    comparison = stridewise.compare(study)
    assert (comparison.default_view, comparison.flops, comparison.equal_compute) == ("steps", None, [])
    assert any("Set max_flops or eval_every" in note for note in comparison.notes)


@pytest.mark.parametrize("stored_format", [1, 2])
def test_a_released_study_says_that_it_has_no_flops(stored_format, tmp_path):
    comparison = stridewise.compare(shutil.copytree(record.HERE / f"format-{stored_format}" / "study", tmp_path / "s"))
    assert comparison.equal_steps[0].flops is None and not comparison.equal_compute
    assert any("did not count flops" in note for note in comparison.notes)


def test_each_named_set_has_a_verdict_and_widens_the_intervals(study, cli):
    claim = {"arm": "taught", "against": "plain", "at": "steps", "subject": "hard", "named_first": True}
    edit(with_sets(study, 6) / "study.json", claims={"hard": claim})
    comparison = stridewise.compare(study)

    plain, taught = (np.array([np.arange(6, 20) < right + seed % 2 for seed in range(3)], float) for right in (6, 17))
    easy, hard = comparison.subjects.values()
    assert (easy.problems, hard.problems) == (6, 14)
    assert easy.standings[1].accuracy_difference.mean == 0
    assert hard.standings[1].accuracy_difference == difference(plain, taught, comparisons=3 + 2)
    assert comparison.claims[0].interval == pytest.approx(100 * np.array(difference(plain, taught).interval))
    printed = cli("compare", study)[1]
    assert "on the 14 problems of hard:" in printed and "at equal steps, on hard" in printed


def test_a_set_of_one_problem_gets_a_note(study):
    claim = {"arm": "taught", "against": "plain", "subject": "easy", "named_first": True}
    edit(with_sets(study, 1) / "study.json", claims={"easy": claim})
    comparison = stridewise.compare(study)
    assert (list(comparison.subjects), comparison.claims) == (["hard"], [])
    assert sum("'easy'" in note for note in comparison.notes) == 2


def test_tables_have_phrases_only_if_patterns_were_named(study, cli):
    for file in study.glob("*/*/evals/*.jsonl"):
        lines = files.read_lines(file)
        for reply in (reply for line in lines for reply in line["responses"]):
            reply["phrase_tokens"] = {"verification": 1}
        files.write_lines(file, lines)
    assert "verification" not in cli("compare", study)[1]
    manifest = study / "taught" / "seed-0" / "run.json"
    edit(manifest, settings=files.read_json(manifest)["settings"] | {"patterns": ["verification"]})
    assert "verification %" in cli("compare", study, "--markdown")[1]
