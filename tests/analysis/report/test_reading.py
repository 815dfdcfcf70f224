"""What the reader looks at agrees with itself, can be seen, and stays where it is."""

import pyarrow.parquet as pq
import pytest
from analysis.report.reading import expect, numbers


def test_the_guides_tooltip_has_the_sign_of_its_colour(reader, guided):
    page = reader.open(guided[1], "guide")
    expect(page.locator(".key")).to_contain_text("pushed")
    tokens = page.locator(".token.up")
    sizes = tokens.evaluate_all("(tokens) => tokens.map((token) => +token.style.getPropertyValue('--size'))")
    reader.press(tokens.nth(sizes.index(max(sizes))))
    expect(page.locator("#tip")).to_be_visible()
    [push] = numbers([page.locator('#tip dt:text-is("guide\'s push") + dd').inner_text()])
    assert push == pytest.approx(numbers([page.locator(".key").inner_text()])[0], abs=0.006) and push > 0


def test_a_hit_in_a_closed_fold_opens_it(reader, critiqued):
    records = pq.read_table(critiqued[0] / "rollouts").to_pylist()
    critique = next(record for record in records if record["model"] == "verifier" and record["text"].strip())
    page = reader.open(critiqued[1], f"critiques/{critique['group']}")
    expect(page.locator(".token:visible")).to_have_count(0)
    page.get_by_label("Search").fill(critique["text"].split()[0])
    expect(page.locator(".found").first).to_be_visible()
    assert page.locator(".found:visible").count() == page.locator(".found").count()


def test_an_address_that_is_not_on_the_page_says_so(reader, agent_run):
    page = reader.open(agent_run / "report.html", "rollouts/7-0")
    expect(page.get_by_role("alert")).to_contain_text("Group 7-0 is not on this page")
    expect(page.get_by_role("alert")).to_contain_text("--step 7")
    reader.press(page.locator(".problems button").last)
    expect(page.get_by_role("alert")).to_have_count(0)
    page.evaluate("location.hash = 'guide/1-0'")
    expect(page.get_by_role("alert")).to_contain_text('no view "guide"')


def test_changing_the_colouring_keeps_the_focus_and_the_token(reader, taught_run):
    page = reader.open(taught_run / "report.html", "rollouts")
    response = page.locator(".response > .text").last
    response.focus()
    page.keyboard.press("End")
    last = response.locator(".token").count()
    for key in "cg":
        page.keyboard.press(key)
        expect(response).to_be_focused()
        expect(page.locator("#tip small")).to_have_text(f"token {last}")
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#tip small")).to_have_text(f"token {max(1, last - 1)}")
