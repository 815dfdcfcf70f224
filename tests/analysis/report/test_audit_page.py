"""The page of a real audit, of episodes in which the second of three turns alone decides the reward."""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny
from analysis.report.reading import expect, fits_the_window, numbers, response_card

import stridewise

TEMPLATE = "{% for m in messages %}<s> {{ m.content }} </s> {% endfor %}{% if add_generation_prompt %}<s>{% endif %}"
WORLD = """
class Second:
    def problems(self, held_out):
        return [0, 1, 2]

    def reset(self, problem):
        self.actions = []
        return "say"

    def step(self, action):
        self.actions.append(action)
        done = len(self.actions) == 3
        return "now", float(done and self.actions[1] in ("0", "1", "2", "3")), done
"""
SECOND = "second <img src=x>"


def credit_for(turn, name):
    def credit(group):
        return [(r.reward - 0.4) * (np.arange(len(r.tokens)) == np.flatnonzero(r.mask)[turn]) for r in group]

    credit.__name__ = name
    return credit


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audited")
    (folder / "world.py").write_text(WORLD)
    found = stridewise.audit(
        model=tiny.save_model(folder / "model", template=TEMPLATE),
        data=f"{folder}/world.py:Second",
        methods=[credit_for(0, "first"), credit_for(1, SECOND)],
        out=folder / "audit",
        max_new_tokens=1,
        limit=3,
        group_size=4,
        continuations=4,
    )
    return folder / "audit", found, stridewise.report(folder / "audit")


def test_the_overview_ranks_the_credits_as_the_audit_did(show, audit):
    _, found, file = audit
    page = show(file)
    ranked = sorted(found.agreement, key=lambda name: -found.agreement[name].value)
    expect(page.locator("tbody a")).to_have_text(ranked)
    expect(page.locator(".headline")).to_contain_text(f"{SECOND} agrees with the truth better than grpo x entropy")
    shown = page.locator("td > b").evaluate_all("(cells) => cells.map((cell) => cell.firstChild.textContent)")
    assert numbers(shown) == pytest.approx([found.agreement[name].value for name in ranked], abs=0.006)
    expect(page.locator("tbody tr").last).to_contain_text(f"at most {found.ceiling.value:.2f}")
    assert fits_the_window(page) and page.locator("main img").count() == 0


def test_each_turn_has_the_truth_beside_the_chosen_credit(show, audit):
    folder, _, file = audit
    for turn, name in enumerate(["first", SECOND]):
        page = show(file)
        page.get_by_role("link", name=name).click()
        expect(page.get_by_label(name)).to_be_checked()
        group = page.evaluate("location.hash").split("/")[1].partition("?")[0]
        episodes = [record for record in pq.read_table(folder / "rollouts").to_pylist() if record["group"] == group]
        assert len(episodes) == 4
        for number, episode in enumerate(episodes, 1):
            measures = numbers(response_card(page, number).locator(".measure").all_text_contents())
            assert measures[::2] == pytest.approx(episode["true_advantages"], abs=0.006)
            assert measures[1::2] == pytest.approx((episode["reward"] - 0.4) * (np.arange(3) == turn), abs=0.006)
    page.get_by_text("The truth", exact=True).click()
    expect(response_card(page, 1).locator(".measure")).to_have_count(3)
    assert fits_the_window(page)


def test_an_unfinished_audit_has_a_page_and_a_damaged_one_an_error(visit, audit, tmp_path):
    folder = shutil.copytree(audit[0], tmp_path / "audit")
    file = next(folder.glob("credits/*/rollouts/*.parquet"))
    pq.write_table(pq.read_table(file).slice(1), file)
    with pytest.raises(stridewise.InputError, match="does not hold the rollouts of"):
        stridewise.report(folder)
    shutil.rmtree(folder / "credits")
    (folder / "summary.json").unlink()
    page = visit(stridewise.report(folder))
    expect(page.locator(".headline")).to_have_text("No credit has been scored yet")
    page.get_by_text("See the truth").click()
    expect(page.locator(".measure")).to_have_count(12)
