"""Charts are saved, printed and touched, and their percent axes fit the data."""

import csv
import io
from xml.etree import ElementTree

import numpy as np
import pytest
from analysis.report import made
from analysis.report.reading import card, expect, numbers, percent, stored_answers
from runs_helpers import metrics

import stridewise


def saved(press, figure, kind):
    with figure.page.expect_download() as download:
        press(figure.get_by_role("button", name=f"Save as {kind}"))
    assert download.value.suggested_filename.endswith(f".{kind.lower()}")
    return download.value.path().read_text(encoding="utf-8")


def columns(text):
    headings, *records = csv.reader(io.StringIO(text))
    return {name: [float(record[place]) for record in records] for place, name in enumerate(headings)}


def read_off(svg):
    """Read each line's points off the picture, by the places of the axes' labels."""

    def axis(name):
        labels = svg.findall(f"{{*}}text[@class='{name}']")
        return np.polyfit([float(label.get(name)) for label in labels], numbers(label.text for label in labels), 1)

    lines = svg.findall("{*}polyline[@class='values']")
    points = [np.array([pair.split(",") for pair in line.get("points").split()], float) for line in lines]
    return [(np.polyval(axis("x"), xy[:, 0]), np.polyval(axis("y"), xy[:, 1])) for xy in points]


def test_a_saved_chart_has_the_runs_own_numbers(reader, taught_run, agent_run, tool_run):
    for run, title, label, key in (
        (taught_run, "KL from the teacher, nats per token", "kl", "distill/kl"),
        (agent_run, "Reward", "reward", "reward"),
        (tool_run, "Episodes that use a tool", "with a call", "tools/used"),
    ):
        figure, lines = card(reader.open(run / "report.html"), title), metrics(run)
        steps, values = [line["step"] for line in lines], [line[key] for line in lines]
        assert any(values) and columns(saved(reader.press, figure, "CSV")) == {"step": steps, label: values}
        svg = ElementTree.fromstring(saved(reader.press, figure, "SVG"))
        assert {title, label, "step"} <= {text.text for text in svg.findall("{*}text")}
        [(x, y)] = read_off(svg)
        assert x == pytest.approx(steps, abs=0.01)
        assert y / (100 if key == "tools/used" else 1) == pytest.approx(values, abs=1e-3)


def test_a_band_is_saved_and_printing_crops_no_step(show, taught_run):
    page = show(taught_run / "report.html")
    figure = card(page, "Held-out accuracy")
    table = columns(saved(lambda button: button.click(), figure, "CSV"))
    assert list(table) == ["step", "right", "right (low)", "right (high)"]
    for step, accuracy in zip(table["step"], table["right"], strict=True):
        replies = [reply for line in stored_answers(taught_run, int(step)) for reply in line["responses"]]
        assert accuracy == pytest.approx(np.mean([reply["correct"] for reply in replies]), abs=1e-12)

    page.keyboard.press("t")
    assert page.pdf(format="A5", page_ranges="1").startswith(b"%PDF")
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 500, "height": 700})
    expect(page.locator(".plot:visible")).to_have_count(0)
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    read = "(cards) => cards.map((c) => [c, c.querySelector('.values')].map((n) => n.getBoundingClientRect().right))"
    assert all(0 < line < frame <= 500 for frame, line in page.locator("figure").evaluate_all(read))


def test_a_studys_chart_is_saved_with_its_arms_as_text_and_an_axis_that_parts_them(visit, tmp_path):
    arms = {'=1+1,"a"': 8, "<b>&": 9}
    figure = card(visit(stridewise.report(made.study(tmp_path, arms, seeds=1))), "Held-out accuracy")
    table = columns(saved(lambda button: button.click(), figure, "CSV"))
    assert table == {"step": [0, 2, 4], '\'=1+1,"a"': [0.1, 0.15, 0.4], "<b>&": [0.1, 0.15, 0.45]}
    svg = ElementTree.fromstring(saved(lambda button: button.click(), figure, "SVG"))
    assert set(arms) <= {text.text for text in svg.findall("{*}text")}
    bottom, top = (float(figure.locator(".plot").get_attribute(f"data-{end}")) for end in ("bottom", "top"))
    assert 0.05 < bottom < 0.1 and 0.45 < top < 0.5


def test_a_tap_shows_the_value_and_a_click_opens_the_step(reader, tool_run):
    page = reader.open(tool_run / "report.html")
    used = [line["tools/used"] for line in metrics(tool_run)]
    figure = card(page, "Episodes that use a tool")
    expect(figure.locator(".plot")).not_to_have_attribute("data-bottom", "")
    bottom, top = (float(figure.locator(".plot").get_attribute(f"data-{end}")) for end in ("bottom", "top"))
    assert 0 <= bottom <= min(used) and max(used) <= top <= 1 and top - bottom <= max(0.051, 1.21 * np.ptp(used))
    if reader.touch:
        reader.press_last_step(card(page, "Entropy, nats per token"))
    reader.press_last_step(figure)
    if reader.touch:
        expect(page.locator("#tip")).to_be_visible()
        expect(page.locator("#tip dd")).to_contain_text(percent(used[-1]))
        reader.press(figure.get_by_text("Read step 3"))
    expect(page.locator(".stepper b")).to_have_text("Step 3")
