"""The page of one real run with a teacher, prefixes, replay and two named held-out sets."""

import re

import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny
from analysis.report import made
from analysis.report.reading import (
    card,
    expect,
    fits_the_window,
    numbers,
    percent,
    read_chart,
    response_card,
    stored_answers,
)
from analysis.report.trained import SETS, STEPS
from runs_helpers import metrics
from scipy import stats

import stridewise
from stridewise.core.arrays import as_tokens
from stridewise.utils import files


@pytest.fixture
def run(taught_run):
    return taught_run


def records(run):
    return pq.read_table(run / "rollouts").to_pylist()


def test_the_revealed_part_is_set_apart_and_the_rest_has_the_teachers_opinion(show, run, tiny_model):
    group = next(record["group"] for record in records(run) if (record["revealed"] or 0) > 1)
    record = next(record for record in records(run) if record["group"] == group)
    assert record["step"] == 1  # So the starting model sampled it.
    page = show(run / "report.html", f"rollouts/{group}")
    page.get_by_text("Teacher's opinion").click()
    shown, revealed = response_card(page, 1), record["revealed"]
    words = [tiny.WORDS[token] for token in record["tokens"]]
    expect(shown.locator(".revealed .token")).to_have_text(words[:revealed])
    expect(shown.locator(".revealed :is(.up, .down)")).to_have_count(0)

    def logprobs(model):
        table = tiny.plain_logprobs(tiny.plain_model(model), as_tokens(record["prompt"]), as_tokens(record["tokens"]))
        return table[range(len(words)), record["tokens"]].detach().numpy()[revealed:]

    teacher = logprobs(run.parent / "teacher")
    gaps = teacher - logprobs(tiny_model)
    read = "(tokens) => tokens.map((t) => t.style.getPropertyValue('--size') * (t.matches('.up') ? 1 : -1))"
    tints = np.array(shown.locator(".token").evaluate_all(read)[revealed:])
    [reach] = numbers([page.locator(".key").inner_text()])
    assert np.sign(tints) * np.abs(tints) ** (4 / 3) * reach == pytest.approx(gaps, abs=0.02)
    shown.locator(".token").last.hover()
    said = page.locator("#tip dt:text-is('teacher\\'s probability') + dd").inner_text()
    assert float(said) == pytest.approx(np.exp(teacher[-1]), rel=0.06)
    assert fits_the_window(page)


def test_the_revealed_share_and_the_teachers_kl_have_charts(show, run):
    page, lines = show(run / "report.html"), metrics(run)
    shares = {line["step"]: percent(line["prefix/share"]) for line in lines}
    assert read_chart(page, "Share of the worked solution revealed") == {"revealed": shares}
    drawn = numbers(read_chart(page, "KL from the teacher, nats per token")["kl"].values())
    assert drawn == pytest.approx([line["distill/kl"] for line in lines], rel=1e-3)


def test_a_replayed_group_has_its_age_and_is_counted_once(show, run):
    fresh = [record for record in records(run) if not record["replayed"]]
    replayed = [record for record in records(run) if record["replayed"]]
    page, wanted = show(run / "report.html"), {}
    for step in range(1, STEPS + 1):
        verdicts = [record["correct"] for record in fresh if record["step"] == step]
        wanted[step] = f"{percent(np.mean(verdicts))}{sum(verdicts)} of {len(verdicts)}"
    assert read_chart(page, "Accuracy in training") == {"right": wanted}
    expect(page.locator("main")).to_contain_text(f"{len(fresh)} training responses of the run. Another {len(replayed)}")

    again = replayed[-1]
    [first] = [record for record in fresh if record["logprobs"] == again["logprobs"]]
    page = show(run / "report.html", f"rollouts/{again['group']}")
    expect(page.locator(".problem .replayed")).to_contain_text(f"replayed, {again['step'] - first['step']} step")
    expect(page.locator(".problems .replayed")).to_have_count(2)


def shares_right(run, step, name):
    lines = stored_answers(run, step)
    return [np.mean([reply["correct"] for reply in line["responses"]]) for line in lines if line["subject"] == name]


def test_each_held_out_set_has_its_curve_and_its_paired_gain(show, run):
    page = show(run / "report.html")
    for name in SETS:
        drawn = read_chart(page, name)["accuracy"]
        assert list(drawn) == [0, 2, 4, STEPS]
        assert all(text.startswith(percent(np.mean(shares_right(run, step, name)))) for step, text in drawn.items())
        paired = stats.ttest_rel(shares_right(run, STEPS, name), shares_right(run, 0, name))
        low, high = paired.confidence_interval(1 - 0.05 / len(SETS))
        gain = re.search(r": (\S+) points \((\S+) to (\S+)\)", card(page, name).locator(".set-verdict").inner_text())
        assert numbers(gain.groups()) == pytest.approx(100 * np.array([(low + high) / 2, low, high]), abs=0.06)
    assert fits_the_window(page)


def three_subjects(path, eval_data):
    """One subject gains, one loses, and one has rewards but no accuracy."""
    folder = made.run(path, lines=[made.metrics(1)], eval_data=eval_data)
    for step, rights in enumerate([{"add": 2, "divide": 18, "style": 9}, {"add": 18, "divide": 2, "style": 10}]):
        lines = []
        for name, right in rights.items():
            scored = {"reason": "scored", "correct": None} if name == "style" else {}
            for line in made.evaluation(right):
                replies = [reply | scored for reply in line["responses"]]
                lines.append(line | {"key": name + line["key"], "subject": name, "responses": replies})
        files.write_lines(folder.evaluation(step), lines)
    return stridewise.report(folder.path)


def test_sets_have_their_own_verdicts_and_their_own_measures(visit, tmp_path):
    page = visit(three_subjects(tmp_path, {"add": "a", "divide": "b", "style": "c"}))
    expect(page.locator(".sets .badge")).to_have_text(["better", "worse", "cannot tell"])
    expect(page.locator(".set-verdict")).to_contain_text(
        ["Accuracy rose from 10.0% to 90.0%", "Accuracy fell from 90.0% to 10.0%", "Mean reward went from 0.45 to 0.5"]
    )


def test_the_subjects_of_one_set_share_a_chart_for_each_measure(visit, tmp_path):
    page = visit(three_subjects(tmp_path, "one set"))
    assert list(read_chart(page, "Held-out accuracy by subject")) == ["add (20)", "divide (20)"]
    assert read_chart(page, "Held-out mean reward by subject") == {"style (20)": {0: "0.45", 1: "0.5"}}
    expect(page.locator(".sets")).to_have_count(0)
