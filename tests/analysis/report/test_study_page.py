"""A study's page in headless Chromium."""

import re

import pytest
from analysis.test_views import study as study
from analysis.test_views import with_sets, with_teacher
from commands.test_study import in_this_process

import stridewise
from stridewise.jobs.study_workers import Workers

expect = pytest.importorskip("playwright.sync_api", reason="playwright comes with the dev extra").expect


def test_a_study_with_a_teacher_leads_with_equal_compute(visit, study):
    page = visit(stridewise.report(with_sets(with_teacher(study), 6)))
    expect(page.locator(".headline")).to_have_text(
        "At equal compute, no arm can be distinguished from plain in accuracy"
    )
    expect(page.locator("section > h2")).to_contain_text(
        ["Paired differences at equal compute, 4e+17 FLOPs", "On easy, at", "On hard, at", "at 4 steps"]
    )
    expect(page.locator("section", has_text="at 4 steps").locator("tbody td")).to_contain_text(["1.60×"])
    expect(page.locator(".charts figure").first).to_contain_text("FLOPs × 1e15")


@pytest.fixture(scope="module")
def trained(tiny_model, tiny_data, tmp_path_factory):
    """A study in which two arms differ from the baseline by too little to tell, and one of them has claims."""
    options = {"model": tiny_model, "data": tiny_data, "eval_data": tiny_data, "prompts": 2, "max_new_tokens": 8}
    arms = {"grpo": {}, "faster": {"lr": 3e-3}, "fastest": {"lr": 1e-2}}
    claims = {"first": {"arm": "faster", "effect": 0.01}, "second": {"arm": "faster", "measure": "tokens"}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Workers, "run", in_this_process)
        out = tmp_path_factory.mktemp("trained")
        return stridewise.study(out=out, arms=arms, seeds=2, steps=2, claims=claims, **options)


@pytest.fixture(scope="module")
def trained_page(trained):
    return stridewise.report(trained.folder)


@pytest.fixture
def page(reader, trained_page):
    return reader.open(trained_page)


def test_the_note_on_bonferroni_stands_only_with_widened_intervals(page, trained):
    sections = page.locator("main > section", has_text="Bonferroni")
    expect(sections.locator("h2")).to_have_text([re.compile("^Paired differences")] * sections.count())
    assert sections.count() == page.get_by_text("Paired differences at").count() > 0
    expect(sections.first).to_contain_text(f"all {trained.comparison.comparisons} comparisons")


def test_a_comparison_has_one_count_of_seeds(page, cli, trained):
    rows = page.locator("section", has_text="Paired differences at 2 steps").locator("tbody tr")
    expect(rows).to_contain_text(["cannot tellsee its claim", "a difference of this size needs"])
    expect(page.locator("section", has_text="Each claim is one")).to_contain_text("0.01 points need")
    lines = cli("compare", trained.folder)[1].splitlines()
    assert not any("seeds" in line for line in lines if line.startswith("faster "))
    assert all("seeds" in line for line in lines if line.startswith("fastest "))


def test_the_headline_names_both_arms_and_the_measure(page):
    expect(page.locator(".headline div")).to_have_text(
        [
            "faster cannot be distinguished from grpo in accuracy, at equal tokens",
            "faster cannot be distinguished from grpo in response length, at equal tokens",
        ]
    )
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
