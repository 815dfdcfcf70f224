"""What the page holds, read from its JSON."""

import json
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
from analysis.report import made

import stridewise
from stridewise.analysis.report import groups, sample
from stridewise.analysis.report.curves import metric_curves
from stridewise.core.token_text import decode_prompt, decode_tokens


def shown(folder, **options):
    return made.content(stridewise.report(folder.path, **options))


def test_a_character_goes_whole_to_the_token_that_completes_it():
    vocabulary = [b"a\xe2", b"\x82", b"\xacb", b"!"]
    assert decode_tokens([0, 1, 2], vocabulary) == ["a", "", "€b"]
    assert decode_tokens([0, 3], vocabulary) == ["a", "\\xe2!"]
    assert decode_tokens([3, 0, 1], vocabulary) == ["!", "a", "\\xe2\\x82"]
    assert decode_tokens([9], vocabulary) == ["[token 9]"]


def test_a_prompt_collapses_only_long_runs():
    assert decode_prompt([0] * 64 + [1] * 3, [b"<image>", b"0"]) == "[<image> × 64]000"


def test_the_verdict_is_that_of_compare(tmp_path):
    study = made.study(tmp_path, {"grpo": 6, "shape": 17})
    page, comparison = made.content(stridewise.report(study)), stridewise.compare(study)
    found = page["comparison"]["equal_steps"][1]["accuracy_difference"]
    assert found["interval"] == pytest.approx(comparison.equal_steps[1].accuracy_difference.interval)
    band = page["arms"][1]["score_by_sampled_tokens"]
    assert (band["x"], band["low"][-1], band["high"][-1]) == ([0, 200, 400], 0.85, 0.9)


def test_plain_grpo_leaves_out_the_bonus_and_the_unjudged(tmp_path):
    rows = [
        made.row("a", True, reward=0.25, bonus=-0.75),
        made.row("b", True),
        made.row("c", False),
        made.row("d", False, reward=None, correct=None),
    ]
    responses = shown(made.run(tmp_path, [[made.group(rows)]]))["sample"]["groups"][0]["responses"]
    assert [r["grpo"] for r in responses] == pytest.approx([0.577, 0.577, -1.154, 0], abs=1e-3)


def test_curves_keep_phases_apart_and_average_long_runs():
    lines = [{"step": 1, "reward": 0.0}, {"step": 2, "reward": 1.0}, {"step": 3, "reward": 1.8, "phase": "verifier"}]
    curves = metric_curves([[*lines, {"step": 4, "reward": float("nan")}]], width=2)["reward"]
    assert {phase: (c.x, c.y) for phase, c in curves.items()} == {"generator": ([2], [0.5]), "verifier": ([4], [1.8])}


def test_a_sample_spreads_over_the_run_and_says_so(tmp_path, monkeypatch):
    lines = [made.metrics(step, phase="verifier" if step == 7 else None) for step in range(1, 42)]
    folder = made.run(tmp_path, [made.plain_step()] * 41, lines)
    assert shown(folder)["sample_note"] == "This page holds all 164 training responses of the run."
    monkeypatch.setattr(sample, "MAX_BYTES", 8000)
    page = shown(folder)
    assert [group["id"] for group in page["sample"]["groups"]] == ["1-1", "7-1", "11-1", "21-1", "31-1", "41-1"]
    assert "12 training responses, from 6 of the run's 41 steps" in page["sample_note"]
    assert "whose rewards differ come first" in page["sample_note"]


def test_the_redirections_of_a_solution_are_sampled_together(tmp_path, monkeypatch):
    def anchor(case, number):
        return made.group([made.row("a", True), made.row("b", False)], review=made.review(case=case, anchor=number))

    folder = made.run(tmp_path, [[anchor("x", 1), anchor("y", 1), anchor("x", 2), anchor("y", 2)]])
    monkeypatch.setattr(sample, "MAX_BYTES", 4000)
    assert [group["id"] for group in shown(folder)["sample"]["groups"]] == ["1-0", "1-2"]


def test_a_huge_group_keeps_both_sides(tmp_path, monkeypatch):
    monkeypatch.setattr(groups, "MAX_TOKENS", 4)
    rows = [made.row("a b", right) for right in (False, False, False, True)]
    page = shown(made.run(tmp_path, [[made.group(rows)]]))
    assert [(r["number"], r["grpo"]) for r in page["sample"]["groups"][0]["responses"]] == [
        (1, pytest.approx(-0.5, abs=1e-3)),
        (4, pytest.approx(1.5, abs=1e-3)),
    ]
    assert not page["sample"]["whole"]


def test_flags_pick_steps_and_problems(tmp_path, cli):
    folder = made.run(tmp_path / "run", [made.plain_step()] * 11)

    def picked(*flags):
        code, out, _ = cli("report", folder.path, "--out", tmp_path / "page.html", "--json", *flags)
        assert (code, json.loads(out)) == (0, {"report": str(tmp_path / "page.html")})
        return sorted(group["id"] for group in made.content(tmp_path / "page.html")["sample"]["groups"])

    assert picked("--step", "2-3", "--step", "5", "--problem", "PEARS") == ["2-0", "3-0", "5-0"]
    assert picked("--problem", "line 11") == ["1-1"]  # and not line 110 or 111
    assert not (folder.path / "report.html").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--step", "1-999999999"], "no rollouts of step 3. Choose from 1 to 2"),
        (["--step", "last"], "Write it as --step 40"),
        (["--step", "2-1"], "names no step"),
        (["--problem", "plums"], "matches 'plums'"),
        (["--problem", ""], "is empty"),
        (["--out", "run.json"], "ends in .html"),
        (["--out", "run.json/page.html"], "cannot be written"),
    ],
)
def test_bad_flags_are_refused(tmp_path, cli, monkeypatch, flags, message):
    made.run(tmp_path, [made.plain_step()] * 2)
    monkeypatch.chdir(tmp_path)
    code, _, error = cli("report", ".", *flags)
    assert code == 2 and message in error


def test_bad_folders_are_refused(tmp_path):
    with pytest.raises(stridewise.InputError, match="not a run or a study"):
        stridewise.report(tmp_path / "nothing")
    with pytest.raises(stridewise.InputError, match="Name a run"):
        stridewise.report(made.study(tmp_path / "study", {"a": 1, "b": 2}, seeds=1), steps=[1])
    folder = made.run(tmp_path / "run", [made.plain_step()])
    folder.rollouts(1).write_bytes(b"torn")
    with pytest.raises(stridewise.InputError, match=r"step-000001\.parquet cannot be read"):
        stridewise.report(folder.path)


def test_only_images_of_the_run_are_embedded(tmp_path):
    folder = made.run(tmp_path, [[made.group([made.row("a", True)], images=["a.png", "b.png", "../c.png"])]])
    folder.images.mkdir()
    for file, content in (("a.png", made.png()), ("b.png", b"<svg/>"), ("../c.png", made.png())):
        (folder.images / file).write_bytes(content)
    assert list(shown(folder)["sample"]["images"]) == ["a.png"]


def test_a_run_from_before_the_newer_columns_has_a_page(tmp_path):
    folder = made.run(tmp_path, [made.plain_step()])
    newer = ["model", "images", "pattern", "guide_logratio", "phrases", "review"]
    pq.write_table(pq.read_table(folder.rollouts(1)).drop_columns(newer), folder.rollouts(1))
    assert "".join(shown(folder)["sample"]["groups"][0]["responses"][0]["tokens"]) == made.RIGHT


def test_the_command_names_its_page_and_loads_no_model_library(tmp_path):
    made.everything(tmp_path)
    command = [sys.executable, "-X", "importtime", "-m", "stridewise", "report", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == f"The report is in {tmp_path / 'report.html'}\n"
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pyarrow" in modules and not modules & {"torch", "transformers"}


def test_a_report_replaces_only_a_report(tmp_path):
    run = made.run(tmp_path / "run", evaluations={0: 1})
    page = stridewise.report(run.path)
    assert stridewise.report(run.path) == page
    page.write_text("<!doctype html><title>Notes · Stridewise</title>")
    with pytest.raises(stridewise.InputError, match="is not a report"):
        stridewise.report(run.path)
    assert page.read_text() == "<!doctype html><title>Notes · Stridewise</title>"


def test_a_report_leaves_out_the_secrets_of_its_folder(tmp_path):
    secrets = {"sampler": "http://me:hunter2@localhost:1", "credit_args": {"api_key": "plainsecret"}}
    run = made.run(tmp_path, evaluations={0: 1}, **secrets)
    text = stridewise.report(run.path).read_text()
    assert "localhost:1" in text and "hunter2" not in text and "plainsecret" not in text
