"""A study's page at equal compute, in headless Chromium."""

import pytest
from analysis.test_views import study as study
from analysis.test_views import with_sets, with_teacher

import stridewise

expect = pytest.importorskip("playwright.sync_api", reason="playwright comes with the dev extra").expect


def test_a_study_with_a_teacher_leads_with_equal_compute(visit, study):
    page = visit(stridewise.report(with_sets(with_teacher(study), 6)))
    expect(page.locator(".headline")).to_have_text("At equal compute, no arm can be distinguished from plain")
    expect(page.locator("section > h2")).to_contain_text(
        ["Paired differences at equal compute, 4e+17 FLOPs", "On easy, at", "On hard, at", "at 4 steps"]
    )
    expect(page.locator("section", has_text="at 4 steps").locator("tbody td")).to_contain_text(["1.60×"])
    expect(page.locator(".charts figure").first).to_contain_text("FLOPs × 1e15")
