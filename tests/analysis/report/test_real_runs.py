"""The pages of trained runs, in a wide and a narrow window. Their figures are checked against the records."""

import json
import re
from collections import defaultdict

import numpy as np
import pyarrow.parquet as pq
import pytest
from analysis.report.reading import card, expect, numbers, percent, read_chart, response_card
from analysis.report.trained import PHRASES
from runs_helpers import metrics

import stridewise


@pytest.fixture(scope="module")
def idle(tiny_model, tiny_data, tmp_path_factory):
    """No forced answer of one token is right, so shape's potentials are all 0."""
    folder = tmp_path_factory.mktemp("idle")
    (folder / "data.jsonl").write_text(json.dumps({"question": "say 1 ?", "answer": "123456"}) + "\n")
    own = {"shape.probes": 1, "shape.probe_tokens": 1, "shape.segments": 2}
    data = {"data": folder / "data.jsonl", "eval_data": tiny_data, "out": folder / "run"}
    sizes = {"steps": 5, "prompts": 1, "group_size": 4, "max_new_tokens": 4}
    return stridewise.report(stridewise.train(model=tiny_model, method="shape", settings=own, **data, **sizes).folder)


def cases(folder, phase):
    """Return the stored rows of each solution in the steps of a phase."""
    steps, found = {line["step"] for line in metrics(folder) if line["phase"] == phase}, defaultdict(list)
    for row in pq.read_table(folder / "rollouts").to_pylist():
        if row["step"] in steps:
            found[row["review"]["case"]].append(row)
    return found


def test_a_reload_or_a_copied_address_shows_the_same_view(show, guided):
    page = show(guided[1], "rollouts")
    for key in "[[j":
        page.keyboard.press(key)
    page.get_by_text("Entropy", exact=True).click()
    page.get_by_label("Search").fill("say")
    # Playwright's page.url may lag behind the page's own address.
    address, shown = page.evaluate("location.href"), page.locator("main").inner_html()
    assert re.search(r"#rollouts/4-\d\?colour=entropy&search=say$", address)
    page.reload()
    expect(page.get_by_label("Entropy")).to_be_checked()
    expect(page.get_by_label("Search")).to_have_value("say")
    detail = page.locator(".detail").inner_html()
    assert page.evaluate("location.href") == address and detail in shown
    page.keyboard.press("g")
    page.goto(address)  # Only the part after the # changes, so the page is not loaded again.
    expect(page.get_by_label("Entropy")).to_be_checked()
    page.goto(address.partition("?")[0] + "?colour=nothing&ngram=length")
    expect(page.locator(".response")).not_to_have_count(0)


def test_the_unguided_use_of_each_pattern_is_that_of_the_evaluations(show, guided):
    page, wanted = show(guided[1]), defaultdict(dict)
    for step in (0, 2, 4, 6):
        lines = (guided[0] / "evals" / f"step-{step:06}.jsonl").read_text().splitlines()
        texts = [reply["text"] for line in lines for reply in json.loads(line)["responses"]]
        for name, [phrase] in PHRASES.items():
            wanted[name][step] = percent(np.mean([phrase in text for text in texts]))
    title = "Unguided responses that use each pattern"
    drawn = read_chart(page, title)
    assert {name: drawn[name] for name in PHRASES} == wanted
    expect(card(page, title)).to_contain_text("Out of 40 responses to 10 problems.")


def test_reward_functions_the_clip_fraction_and_the_best_checkpoint(show, guided, tmp_path):
    page, lines = show(guided[1]), metrics(guided[0])
    drawn = read_chart(page, "Each reward function")
    for name in ("brevity", "sevens"):
        values = [float(value.replace("\N{MINUS SIGN}", "-")) for value in drawn[name].values()]
        assert values == pytest.approx([line[f"reward/{name}"] for line in lines], rel=1e-3)
    clipped = [(line["clip_fraction"], line["trained_tokens"]) for line in lines]
    wanted = [f"{percent(share)}{round(share * total)} of {total}" for share, total in clipped]
    assert list(read_chart(page, "Clip fraction")["clipped"].values()) == wanted
    page.evaluate("location.hash = 'rollouts/1-0'")
    scores = json.loads(pq.read_table(guided[0] / "rollouts")["scores"][0].as_py())
    shown = response_card(page, 1).locator(".score")
    expect(shown).to_contain_text(list(scores))
    assert numbers(shown.all_text_contents()) == pytest.approx(list(scores.values()), rel=1e-3)
    page.evaluate("location.hash = 'overview'")
    rewards = {}
    for step in (2, 4, 6):
        lines = (guided[0] / "evals" / f"step-{step:06}.jsonl").read_text().splitlines()
        rewards[step] = np.mean([reply["reward"] for line in lines for reply in json.loads(line)["responses"]])
    expect(page.locator(".best")).to_contain_text(f"After step {max(rewards, key=rewards.get)}")
    expect(page.locator(".best")).to_contain_text("export --step best")


def test_every_warning_is_on_the_first_screen(show, idle):
    page = show(idle)
    warnings = page.locator(".diagnostics summary")
    expect(warnings).to_contain_text(["The potentials are all 0", "cut off", "no signal"])
    for warning in (page.locator(".headline"), *warnings.all()):
        expect(warning).to_be_in_viewport(ratio=1)


def test_every_rate_has_words_a_total_and_an_axis_within_100(show, guided, critiqued, idle):
    for file in (guided[1], critiqued[1], idle):
        page = show(file)
        rates = page.locator(".charts figure").filter(has=page.locator(".plot[aria-label*='%']")).all()
        assert len(rates) >= 3
        for rate in rates:
            expect(rate.locator(".plot")).to_have_attribute("data-top", re.compile(r"^(1|0\.\d+)$"))
            expect(rate.locator(".axis")).to_contain_text(re.compile(r"^Out of (\d|the policy's n-grams)"))
            assert "_" not in rate.inner_text()


def test_failures_corrected_counts_the_stored_branches(show, critiqued):
    page, by_step = show(critiqued[1]), defaultdict(list)
    for rows in cases(critiqued[0], "redirection").values():
        by_step[rows[0]["step"]].append(any(row["correct"] for row in rows))
    wanted = {step: f"{percent(np.mean(own))}{sum(own)} of {len(own)}" for step, own in by_step.items()}
    assert len(wanted) == 2 and read_chart(page, "Failures corrected") == {"with a right branch": wanted}
    solved = [one for own in by_step.values() for one in own]
    expect(page.locator(".feedback")).to_contain_text(f"corrected {sum(solved)} of the {len(solved)} failures")


def test_the_verifiers_accuracy_and_its_verdict_count_the_stored_critiques(show, critiqued):
    page, agreed = show(critiqued[1]), defaultdict(list)
    for row in (row for rows in cases(critiqued[0], "verifier").values() for row in rows):
        agreed[row["step"], row["review"]["right"]].append(row["review"]["final"] == row["review"]["right"])
    drawn = read_chart(page, "The verifier's accuracy")
    for (step, right), own in agreed.items():
        name = "right solutions accepted" if right else "wrong solutions rejected"
        assert drawn[name][step] == f"{percent(np.mean(own))}{sum(own)} of {len(own)}"
    first, last = (percent(np.mean([np.mean(agreed[step, right]) for right in (True, False)])) for step in (2, 9))
    summary = page.locator(".feedback")
    expect(summary).to_contain_text("cannot tell whether the verifier got better or worse")
    expect(summary).to_contain_text(
        f"from {first} on the 10 solutions of step 2 to {last} on the 10 solutions of step 9"
    )


def test_each_branch_shows_its_own_prompt(show, critiqued):
    rows = max(cases(critiqued[0], "redirection").values(), key=len)
    page = show(critiqued[1], f"critiques/{rows[0]['group']}")
    pieces = pq.read_table(critiqued[0] / "vocabulary" / "policy.parquet")["piece"].to_pylist()
    prompts = {row["group"]: b"".join(pieces[token] for token in row["prompt"]).decode() for row in rows}
    assert len(set(prompts.values())) == 2
    assert page.locator(".prompt .text").all_text_contents() == list(prompts.values())


def test_a_failed_solution_reads_as_wrong_and_can_be_found(show, critiqued):
    failed = [rows for rows in cases(critiqued[0], "verifier").values() if not rows[0]["review"]["right"]]
    rows = next(rows for rows in failed if all(row["correct"] for row in rows))
    page = show(critiqued[1], f"critiques/{rows[0]['group']}")
    page.get_by_label("Outcome").select_option("wrong")
    expect(page.locator(".problems [aria-current=true]")).to_contain_text("wrong solution; 2 of 2 critiques said so")
    expect(page.locator(".problems button")).to_have_count(sum(own[0]["step"] == rows[0]["step"] for own in failed))
    solution = "".join(rows[0]["review"]["steps"]).strip()
    assert solution not in rows[0]["question"] + rows[0]["text"]
    page.get_by_label("Search").fill(solution)
    assert f"/{rows[0]['group']}?" in page.evaluate("location.href")
    page.get_by_label("Search").fill("and .")
    expect(page.locator(".solution mark").first).to_have_text("and .")


def test_a_failure_says_why_it_has_no_branch_and_leads_to_one_that_has(show, critiqued):
    branched = cases(critiqued[0], "redirection")
    left = [own[0] for case, own in cases(critiqued[0], "verifier").items() if case not in branched]
    for step, why in ((2, "just before a redirection step"), (4, "no critique here both called it wrong")):
        group = next(row["group"] for row in left if row["step"] == step and not row["review"]["right"])
        page = show(critiqued[1], f"critiques/{group}")
        expect(page.locator(".unbranched")).to_contain_text(why)
    for rows in list(branched.values())[:2]:
        page.get_by_text("The next failure with a branch").click()
        expect(page.locator(".branch")).to_have_count(len({row["group"] for row in rows}))
        expect(page.locator(".stepper b")).to_contain_text("redirection")


def test_the_chosen_problem_stays_on_the_screen(show, critiqued):
    page = show(critiqued[1], "critiques/4-9")
    for _ in range(6):
        expect(page.locator(".problems [aria-current=true]")).to_be_in_viewport(ratio=0.95)
        expect(page.locator(".question")).to_be_in_viewport()
        page.keyboard.press("k")
