"""Ways to read a page in the browser."""

import json
import re
from collections import defaultdict

import numpy as np
import pytest

expect = pytest.importorskip("playwright.sync_api", reason="playwright comes with the dev extra").expect


def card(page, title):
    return page.locator("figure").filter(has=page.get_by_text(title, exact=True))


def read_chart(page, title):
    """Walk over a chart with the keyboard, and return each line's tooltip by step."""
    plot, lines = card(page, title).locator(".plot"), defaultdict(dict)
    expect(plot).to_have_attribute("data-top", re.compile(r"\d"))
    plot.focus()
    seen = None
    while True:
        page.keyboard.press("ArrowRight")
        step, names, values = page.evaluate(
            "['b', 'dt', 'dd'].map((tag) => [...tip.querySelectorAll(tag)].map((node) => node.textContent))"
        )
        if step == seen:
            return lines
        seen = step
        for name, value in zip(names, values, strict=True):
            lines[name][int(step[0].split()[1])] = value


def percent(share):
    return f"{np.floor(1000 * share + 0.5) / 10:.1f}%"


def stored_answers(run, step):
    return [json.loads(line) for line in (run / "evals" / f"step-{step:06}.jsonl").read_text().splitlines()]


def numbers(texts):
    """Return the last number of each text."""
    return [float(re.findall(r"-?[\d.]+", text.replace("\N{MINUS SIGN}", "-"))[-1]) for text in texts]


def fits_the_window(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def response_card(page, number):
    return page.locator(".response").filter(has=page.get_by_text(f"#{number}", exact=True))
