"""The page of a real agent's run. The agent trims its context, rewards each turn, and sometimes raises."""

import re
from itertools import groupby, pairwise

import numpy as np
import pyarrow.parquet as pq
import pytest
from analysis.report.reading import card, expect, fits_the_window, numbers, read_chart, response_card
from analysis.report.trained import FAILURE
from runs_helpers import metrics


@pytest.fixture
def run(agent_run):
    return agent_run


def records(run):
    return pq.read_table(run / "rollouts").to_pylist()


def group_with_a_failure(run):
    name = next(record["group"] for record in records(run) if record["reward"] is None)
    return name, [record for record in records(run) if record["group"] == name]


def test_each_row_shows_exactly_what_the_policy_saw(show, run):
    name, episodes = group_with_a_failure(run)
    page = show(run / "report.html", f"rollouts/{name}")
    pieces = pq.read_table(run / "vocabulary" / "policy.parquet")["piece"].to_pylist()
    number, episode = next((n, e) for n, e in enumerate(episodes, 1) if e["reward"] is not None)
    shown = response_card(page, number)
    assert len(episode["row_starts"]) == 2
    assert "now so and" not in shown.inner_text()
    expect(shown.locator(".repeat summary")).to_contain_text(["from the prompt"] * 2)
    for fold in shown.locator(".repeat").all():
        fold.locator("summary").click()
        expect(fold).to_contain_text("now so and")

    wanted = []
    for start in episode["row_starts"]:
        context = episode["tokens"][start : episode["mask"].index(True, start)]
        wanted.append(b"".join(pieces[token] for token in context).decode())
    read = "(context) => [...context.querySelectorAll('.token, .repeated')].map((part) => part.textContent).join('')"
    assert [context.evaluate(read) for context in shown.locator(".context").all()] == wanted
    shown.locator(".token").last.hover()
    expect(page.locator("#tip small")).to_have_text(f"token {len(episode['tokens'])}")
    assert fits_the_window(page)


def test_each_turn_has_its_credit_and_its_reward(show, run):
    name, episodes = group_with_a_failure(run)
    page = show(run / "report.html", f"rollouts/{name}")
    judged = {number: e for number, e in enumerate(episodes, 1) if e["reward"] is not None}
    for number, episode in judged.items():
        runs = groupby(zip(episode["mask"], episode["advantage"], strict=True), key=lambda pair: pair[0])
        credits = [np.mean([advantage for _, advantage in turn]) for chosen, turn in runs if chosen]
        shown = response_card(page, number)
        assert numbers(shown.locator(".credit").all_text_contents()) == pytest.approx(credits, abs=0.006)
        assert numbers(shown.locator(".earned, .unearned").all_text_contents()) == episode["turn_rewards"]
        cells = page.get_by_label(f"Episode {number}, turn").all_text_contents()
        assert numbers(cell or "0" for cell in cells) == episode["turn_rewards"]
    assert any(any(episode["turn_rewards"]) for episode in judged.values())
    totals = numbers(page.locator(".turn-table .badge").all_text_contents()[: len(judged)])
    assert all(first >= second for first, second in pairwise(totals))
    page.get_by_label(f"Episode {max(judged)}, turn 4").click()
    expect(response_card(page, max(judged)).locator(".turn").last).to_be_in_viewport()


def test_failed_episodes_are_counted_as_unjudged_and_nothing_is_right_or_wrong(show, run):
    name, episodes = group_with_a_failure(run)
    failed = sum(episode["reward"] is None for episode in episodes)
    page = show(run / "report.html", f"rollouts/{name}")
    mean = np.mean([episode["reward"] for episode in episodes if episode["reward"] is not None])
    tally, unjudged = page.locator(".problems [aria-current=true] small").inner_text().split(", ")
    assert numbers([tally]) == pytest.approx([mean], abs=0.006) and unjudged == f"{failed} not judged"
    page.get_by_label("Outcome").select_option("not judged")
    expect(page.locator(".response .notice")).to_contain_text([FAILURE] * failed)
    assert page.locator("main img, .badge.right, .badge.wrong").count() == 0

    page = show(run / "report.html")
    by_step = {line["step"]: str(line["missing_rewards"]) for line in metrics(run)}
    assert read_chart(page, "Responses that could not be judged") == {"not judged": by_step}
    in_all = sum(record["reward"] is None for record in records(run))
    expect(page.locator(".diagnostics")).to_contain_text(re.compile(rf"{in_all} responses? could not be judged"))
    expect(page.locator(".headline")).to_contain_text("mean reward")
    expect(card(page, "Accuracy in training")).to_have_count(0)
