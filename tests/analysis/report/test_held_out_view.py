"""Held-out responses, before and after training."""

import numpy as np
from analysis.report import made
from analysis.report.reading import card, expect, fits_the_window, stored_answers
from analysis.report.trained import STEPS

import stridewise
from stridewise.analysis.overlap import OVERLAP
from stridewise.analysis.report import held_out_responses
from stridewise.utils import files


def gains(run, last, measure):
    def scores(step):
        replies = (line["responses"] for line in stored_answers(run, step))
        return np.array([np.mean([reply[measure] for reply in responses]) for responses in replies])

    return scores(last) - scores(0)


def assert_shows_the_stored_responses(page, run, step):
    number = int(page.evaluate("location.hash").split("/")[1].partition("?")[0])
    for column, evaluated in zip(page.locator(".column").all(), (0, step), strict=True):
        stored = stored_answers(run, evaluated)[number - 1]
        assert column.locator(".text").all_text_contents() == [reply["text"] for reply in stored["responses"]]
    assert page.locator(".question").text_content() == stored["question"]
    return number


def test_the_verdict_leads_to_the_problems_that_became_right_or_wrong(reader, taught_run):
    changes = gains(taught_run, STEPS, "correct")
    assert changes.any()
    page = reader.open(taught_run / "report.html")
    reader.press(page.get_by_role("link", name=f"Right more often: {(changes > 0).sum()} problem"))
    for name, changed in {"Right more often": changes > 0, "Right less often": changes < 0}.items():
        reader.press(page.get_by_text(f"{name} ({changed.sum()})"))
        expect(page.locator(".problems button")).to_have_count(int(changed.sum()))
        listed = []
        for button in page.locator(".problems button").all()[:3]:
            reader.press(button)
            listed.append(assert_shows_the_stored_responses(page, taught_run, STEPS))
        assert listed == (np.flatnonzero(changed) + 1).tolist()[:3]
    assert fits_the_window(page)


def test_a_held_out_curve_leads_to_that_sets_responses(reader, taught_run):
    page = reader.open(taught_run / "report.html")
    reader.press_last_step(card(page, "zeros"))
    if reader.touch:
        reader.press(page.get_by_text(f"Read step {STEPS}"))
    expect(page.locator(".problems button")).to_have_count(8)
    expect(page.locator(".subject")).to_have_text("zeros")
    assert_shows_the_stored_responses(page, taught_run, STEPS)
    page.get_by_label("Evaluation").select_option("2")
    assert_shows_the_stored_responses(page, taught_run, 2)
    expect(page.locator(".changes")).to_contain_text(f"right more often {(gains(taught_run, 2, 'correct') > 0).sum()}")


def test_episodes_are_shown_and_the_lists_are_named_by_what_was_measured(visit, agent_run, tool_run):
    for run, step, name in ((agent_run, 2, "Scored higher"), (tool_run, 3, "Became right")):
        page = visit(run / "report.html", "held-out")
        expect(page.locator(".kinds")).to_contain_text(name)
        assert_shows_the_stored_responses(page, run, step)


def test_problems_that_changed_come_first_when_not_all_fit_and_the_counts_stay_whole(visit, tmp_path, monkeypatch):
    """Of 20 problems, the first 10 are right at the start and the first 16 at the end. One of the 6 is in training."""
    run = made.run(tmp_path, lines=[made.metrics(step) for step in (1, 2, 3)], evaluations={0: 10, 1: 3, 3: 16})
    files.write_json(run.path / OVERLAP, {f"{15:016x}": ""})
    monkeypatch.setattr(held_out_responses, "MAX_BYTES", 3000)
    file = stridewise.report(run.path)
    shown = made.content(file)["held_out_responses"]
    assert [problem["number"] for problem in shown["problems"]] == [11, 12, 13, 14]
    assert shown["evaluations"][-1]["changes"] == {"same": 14, "better": 5, "not compared": 1}
    page = visit(file, "held-out/2?step=1")
    expect(page.locator(".missing")).to_contain_text(["problem 2 is not on this page", "step 1 are not on this page"])
    expect(page.locator(".sample")).to_contain_text("4 of the 20 held-out problems, in 2 of the 3 evaluations")


def test_the_graders_accuracy_stands_beside_a_reward_that_rose(visit, tmp_path):
    run = made.run(tmp_path, lines=[made.metrics(1, accuracy=None)], eval_data="held-out")
    for step, right in enumerate([18, 2]):
        lines = list(made.evaluation(right))
        for number, reply in enumerate(reply for line in lines for reply in line["responses"]):
            reward = 9.0 * step + number % 3
            metrics = {"grader/accuracy": reply["reward"], "reward/<b>waits": reward / 2}
            reply.update(reason="scored", correct=None, reward=reward, metrics=metrics)
        files.write_lines(run.evaluation(step), lines)
    page = visit(stridewise.report(run.path))
    expect(page.locator(".headline")).to_contain_text("mean reward rose")
    expect(page.locator(".by-grader")).to_contain_text("accuracy fell from 90.0% to 10.0%")
    page.get_by_text("Right less often: 16 problems").click()
    expect(page.locator(".score").first).to_have_text("<b>waits 0.5")
