"""The page in headless Chromium. `visit` fails a test on any console message or network request."""

import json
import re
import shutil

import pytest
from analysis.report import made

import stridewise
from stridewise.analysis.overlap import OVERLAP
from stridewise.utils import files

expect = pytest.importorskip("playwright.sync_api", reason="playwright comes with the dev extra").expect

HOSTILE = '</script><!--<script><img src="x.png" onerror="console.log(1)">&amp; $content \x1b[31m\u202e'
SPELT = HOSTILE.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    return stridewise.report(made.everything(tmp_path_factory.mktemp("run")).path)


def go(page, view):
    page.locator(f"nav a[href='#{view}']").click()
    expect(page.locator("main")).to_have_attribute("data-view", view)


def drawn_charts(page):
    """How many charts there are, once each has taken its card's width and drawn something."""
    return page.evaluate(
        """async () => {
          for (let frame = 0; frame < 2; frame++) await new Promise(requestAnimationFrame);
          return [...document.querySelectorAll(".plot canvas")].filter((canvas) =>
            canvas.clientWidth === canvas.closest(".plot").clientWidth
            && canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.some(Boolean)).length;
        }"""
    )


def colours(page):
    return page.locator(".response").first.evaluate(
        "(card) => [...card.querySelectorAll('.token')].map((token) => getComputedStyle(token).backgroundColor)"
    )


def test_the_overview_gives_the_verdict_warnings_and_curves(visit, everything):
    page = visit(everything)
    expect(page.locator(".headline")).to_have_text("Held-out accuracy rose from 10.0% to 75.0%")
    expect(page.locator(".tile").first).to_contain_text("53.1% to 88.8%")
    expect(page.locator(".diagnostics")).to_contain_text("Many responses were cut off")
    assert drawn_charts(page) == 10
    page.get_by_text("See the curve").click()
    expect(page.locator(".wide figcaption b")).to_have_text("cut_off")
    page.get_by_role("img", name="Reward. ").focus()
    page.keyboard.press("ArrowRight")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#tip b")).to_have_text("step 4")  # steps 2 and 3 are not the generator's
    page.keyboard.press("Home")
    page.keyboard.press("Enter")
    expect(page.locator(".stepper b")).to_have_text("Step 1")


def test_tokens_show_their_numbers_and_switch_credit(visit, everything):
    page = visit(everything, "rollouts")
    expect(page.locator(".column h3")).to_have_text(["right1", "wrong1"])
    expect(page.locator(".problem")).to_contain_text("gold answer 5")
    expect(page.locator(".response").last).to_contain_text("answer 4")
    page.locator(".token").nth(1).hover()
    expect(page.locator("#tip dd")).to_have_text(["+0.625", "+0.707", "0.250", "0.90"])
    assert len(set(colours(page))) == 3
    page.get_by_text("Plain GRPO's", exact=True).click()
    assert len(set(colours(page))) == 1
    page.get_by_text("Entropy", exact=True).click()
    assert len(set(colours(page))) == 5


def test_search_and_the_outcome_filter(visit, everything):
    page = visit(everything, "rollouts")
    page.get_by_label("Search").fill("SEE A d")
    expect(page.locator(".question")).to_have_text("Open the door")
    expect(page.locator(".found")).to_have_text([" see", " a", " door"])
    expect(page.locator(".turn .speaker")).to_have_text(["policy", "environment", "policy"])
    expect(page.locator(".turn > div")).to_have_text(["go left", " You see a door", " open it"])
    page.get_by_label("Search").fill("(.*")
    expect(page.locator(".empty")).to_be_visible()
    page.get_by_label("Search").fill("")
    page.get_by_label("Outcome").select_option("no answer")
    expect(page.locator(".response .text")).to_have_text(["No idea"])


def test_the_keyboard_reaches_every_problem_and_token(visit, everything):
    page = visit(everything, "rollouts/1-1")
    questions = []
    while (question := page.locator(".question").inner_text()) != "Open the door" and len(questions) < 20:
        questions.append(question)
        page.keyboard.press("j")
    assert questions[:4] == ["What is 2 + 3?", "Segmented?", "Guided?", "How many pears?"]
    page.keyboard.press("j")
    assert page.locator(".images img").evaluate("async (image) => (await image.decode(), image.naturalWidth)") == 32
    expect(page.locator(".problem")).to_contain_text("Image 2 is missing")
    expect(page.locator(".problem .text")).to_have_text("[<image> × 64] What is shown?")
    for key in "jccccc]g":
        page.keyboard.press(key)
    expect(page.locator(".stepper b")).to_have_text("Step 6")
    expect(page.get_by_label("Plain GRPO's")).to_be_checked()
    page.locator(".response .text").first.focus()
    page.keyboard.press("End")
    expect(page.locator("#tip b")).to_have_text("·5")
    page.keyboard.press("t")
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    page.keyboard.press("?")
    expect(page.get_by_role("dialog")).to_be_visible()


def test_ngrams_lead_to_where_they_occur(visit, everything):
    page = visit(everything, "patterns")
    page.get_by_text("By link to the outcome").click()
    page.locator(".ngrams.up button").click()
    expect(page.locator(".occurrences a")).to_have_count(4)
    page.locator(".occurrences a").last.click()
    expect(page.locator(".stepper b")).to_have_text("Step 6")
    expect(page.locator(".found")).to_have_text([" ,", " check", " it"])
    page.locator(".chip").click()
    expect(page.locator(".response")).to_have_count(2)


def test_each_method_has_its_view(visit, everything):
    page = visit(everything, "segments")
    assert drawn_charts(page) == 1
    expect(page.locator(".response").first.locator(".progress > :first-child")).to_have_text(
        ["0.25 → 0.75", "0.75 → 1.00"]
    )
    go(page, "guide")
    expect(page.locator("tbody tr").first.locator("td")).to_contain_text(
        ["#1", "verification", "check it", "0.3679", "0.5"]
    )
    expect(page.locator(".token.up")).to_have_text(["Wait"])
    go(page, "critiques")
    failure = page.locator(".failure")
    expect(failure).to_contain_text("It should add 3.")
    expect(failure.locator(".branch .response .text").first).to_have_text("Add 3 : 5")
    expect(page.locator(".branch summary b")).to_have_text(["Continued after this step", "Rewritten from this step"])
    page.get_by_text("All critiques of this solution").click()
    expect(page.locator(".response").last).to_contain_text("no verdict that can be read")
    page.keyboard.press("]")
    page.keyboard.press("]")
    expect(page.locator(".question")).to_have_text("Tango?")


@pytest.mark.parametrize(("early", "late", "said"), [(8, 19, "got better"), (19, 8, "got worse"), (12, 14, "cannot")])
def test_a_sentence_says_how_the_verifier_changed(visit, tmp_path, early, late, said):
    """Of 20 solutions, half of them right, so many get a true verdict."""

    def step(true):
        reviews = [made.review(case=str(n), right=n % 2 == 0, final=(n % 2 == 0) == (n < true)) for n in range(20)]
        return [made.group([made.row("Hmm", r["final"] == r["right"], review=r)], model="verifier") for r in reviews]

    lines = [made.metrics(number, phase="verifier", unparsable=0.0) for number in (1, 2)]
    page = visit(stridewise.report(made.run(tmp_path, [step(early), step(late)], lines).path))
    expect(page.locator(".feedback b")).to_contain_text(said)
    expect(page.locator(".feedback")).to_contain_text(
        f"from {5 * early}.0% on the 20 solutions of step 1 to {5 * late}.0%"
    )


def test_every_view_fits_a_narrow_dark_window(visit, everything):
    page = visit(everything)
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    views = page.locator("nav a").evaluate_all("(tabs) => tabs.map((tab) => tab.hash.slice(1))")
    assert views == ["overview", "rollouts", "held-out", "patterns", "segments", "guide", "critiques", "settings"]
    for view in views:
        go(page, view)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, view


def test_tool_calls_and_results_are_turns_of_text(visit, tmp_path):
    texts = ['<tool_call>{"name": "search"}</tool_call>', f"<tool_response>{HOSTILE}</tool_response>"]
    texts += ["<tool_call>{</tool_call>", "<tool_response>Error (malformed call): <b>no</b></tool_response>", "It is 5"]
    mask = [place % 2 == 0 for place, text in enumerate(texts) for _ in text.encode()]
    logged = {"tools/used": 1, "tools/calls": 2, "tools/calls/search": 1, "tools/malformed": 1}
    logged |= {"curriculum/problems/hard": 0.5, "curriculum/draws/hard": 0.125, "subject/<i>a/b/accuracy": 0.25}
    episode = made.row("".join(texts).encode(), True, mask=mask)
    run = made.run(tmp_path, [[made.group([episode])]], [made.metrics(1, **logged)], tools=["calculator"])
    page = visit(stridewise.report(run.path), "rollouts")
    expect(page.locator(".turn .speaker")).to_have_text(["call", "result", "call", "error", "policy"])
    assert page.locator(".turn > div").all_text_contents() == [text.replace(HOSTILE, SPELT) for text in texts]
    assert page.locator(".turn > div :is(img, script, b, tool_call), .environment :is(.up, .down)").count() == 0
    go(page, "overview")
    drawn = page.locator(".plot").evaluate_all("(plots) => plots.map((plot) => plot.ariaLabel)")
    assert {
        "Accuracy by subject. <i>a/b: 25.0% to 25.0%",
        "Curriculum: problems by pass rate. hard: 50.0% to 50.0%",
        "Curriculum: draws by pass rate. hard: 12.5% to 12.5%",
        "Tool calls per episode. search: 1 to 1",
        "Tool errors per episode. malformed: 1 to 1",
    } <= set(drawn)


def test_segments_of_an_episode_with_its_own_prompt_and_rewards_beyond_1(visit, tmp_path):
    """The first episode's second row is nothing but a repeat of its own prompt. The second episode never began."""
    opening = "Find" + " the door" * 10
    prompt = [False] * len(made.ids(opening))
    second_row = len(prompt) + 1
    scored = {"reason": "scored", "correct": None, "reward": 7.0, "turn_rewards": [-1.0, 8.0]}
    segments = {"cuts": [0, second_row + len(prompt)], "potentials": [-2.0, 3.0], "last_potential": 7.0}
    rows = {"mask": [*prompt, True, *prompt, True], "row_starts": [0, second_row]}
    episode = made.row("", False, **scored, **segments, **rows)
    episode |= {"tokens": [*made.ids(f"{opening} left"), *made.ids(f"{opening} right")], "advantage": [0.5] * 44}
    episode |= {"logprobs": None, "entropy": None}
    failed = made.row("", False, reward=None, correct=None, reason="grader error", detail=HOSTILE)
    run = made.run(tmp_path, [[made.group([episode, failed])]], [made.metrics(1, accuracy=None)])
    page = visit(stridewise.report(run.path), "segments")
    expect(page.locator(".progress > :first-child")).to_have_text(["\N{MINUS SIGN}2.00 → 3.00", "3.00 → 7.00"])
    expect(page.locator(".plot")).to_have_attribute("data-top", re.compile(r"^7\.3"))
    expect(page.locator(".segment").first.locator(".row > p")).to_contain_text(["Row 1 This episode has a", "Row 2"])
    expect(page.locator(".segment .turn > div")).to_have_text(["left", "right"])
    page.locator(".repeat summary").click()
    expect(page.locator(".repeated")).to_have_text(opening)
    assert page.locator(".notice code").text_content() == SPELT
    expect(page.locator(".response").last).to_contain_text("It ended before the policy's first token.")

    shutil.rmtree(run.path / "vocabulary")
    visit(stridewise.report(run.path, out=tmp_path / "plain.html"), "rollouts")
    expect(page.locator(".turn-table button")).to_have_text(["\N{MINUS SIGN}1", "+8"])


def test_text_stays_text(visit, tmp_path):
    """A folder's name cannot hold the slash of `</script>`, but a study's run is named ARM/RUN."""
    raw = HOSTILE.encode() + "é€".encode() + b"\xe2\x82"
    review = made.review(steps=[HOSTILE], analyses=[HOSTILE], verdicts=[False], critique=HOSTILE)
    rows = [made.row(raw, True, extracted=HOSTILE, pattern=HOSTILE, review=review)]
    files.write_json(tmp_path / "study.json", {})
    folder = made.run(
        tmp_path / "<" / "run",
        [[made.group(rows, HOSTILE, prompt=made.ids(raw), answer=HOSTILE, problem=HOSTILE)]],
        [made.metrics(1, **{HOSTILE: 1.0})],
        system_prompt=HOSTILE,
    )
    files.write_lines(folder.patterns, [made.pattern(b"</script>", 1.0) | {"text": ""}])
    renamed = folder.path.rename(tmp_path / "<" / "script><b>\x1b[1m\udce2")
    page = visit(stridewise.report(renamed, out=tmp_path / "page.html"), "rollouts")
    name = "</script><b>\\x1b[1m\\udce2"
    assert (page.locator("h1").text_content(), page.title()) == (name, f"{name} · Stridewise")
    assert page.locator(".question").text_content() == SPELT
    assert page.locator(".text").all_text_contents() == [SPELT + "é€\\xe2\\x82"] * 2
    assert page.locator(".token").all_text_contents()[-3:] == ["é", "€", "\\xe2\\x82"]
    page.locator(".token").nth(-2).hover()
    expect(page.locator("#tip small")).to_have_text(f"tokens {len(raw) - 4} to {len(raw) - 2}")
    for view in ("overview", "patterns", "guide", "critiques", "settings"):
        go(page, view)
        assert SPELT[:9] in page.locator("main").text_content()
        assert page.locator("body img, main script").count() == 0


def test_a_study_compares_its_arms(visit, tmp_path):
    study = made.study(tmp_path, {"grpo": 6, "shape": 17, "het": 7})
    page = visit(stridewise.report(study))
    expect(page.locator(".headline")).to_have_text("At equal steps, shape is better than grpo in accuracy")
    expect(page.locator("section", has_text="Paired differences at 4 steps").locator("tbody tr")).to_contain_text(
        ["+55.0+25.2 to +84.8better", "cannot tell"]
    )
    page.get_by_label("het", exact=True).uncheck()
    assert drawn_charts(page) == 10
    page.get_by_role("img", name="pass@k").hover()
    expect(page.locator("#tip dd")).to_have_text(["31.7%30.0% to 35.0%", "86.7%85.0% to 90.0%"])

    manifest = json.loads((study / "study.json").read_text())
    claim = {"arm": "shape", "against": "grpo", "measure": "accuracy", "at": "steps", "effect": 5, "named_first": False}
    (study / "study.json").write_text(json.dumps(manifest | {"claims": {"gain": claim}, "fewer_seeds": {"het": 2}}))
    visit(stridewise.report(study, out=tmp_path / "claimed.html"))
    [found] = stridewise.compare(study).claims
    expect(page.locator(".headline")).to_have_text("shape is better than grpo in accuracy, at equal steps")
    expect(page.locator("section", has_text="Each claim is one comparison").locator("tbody td")).to_contain_text(
        ["named after results were seen", f"+55.0{found.interval[0]:+.1f} to {found.interval[1]:+.1f}"]
    )
    expect(page.locator("#subtitle")).to_contain_text("by up to 3 seeds")
    expect(page.locator("tr", has_text="2 of 2")).to_contain_text("het")
    (study / "study.json").write_text(json.dumps(manifest))

    for arm in ("shape", "het"):
        shutil.rmtree(study / arm)
    visit(stridewise.report(study, out=tmp_path / "begun.html"))
    expect(page.locator(".headline")).to_have_text("The arms cannot be compared yet")
    expect(page.locator("ul.note")).to_have_text("3 of the 9 runs have finished, and only those are compared.")
    assert drawn_charts(page) == 10


def test_runs_that_lack_things_have_pages(visit, tmp_path):
    page = visit(stridewise.report(made.run(tmp_path / "begun", evaluations={0: 2}, steps=9).path))
    expect(page.locator("#subtitle")).to_contain_text("unfinished: step 0 of 9")
    expect(page.locator(".headline")).to_contain_text("starts at 10.0%")

    lines = [{"step": step, "loss": 1 / step, "sampled_tokens": 0, "seconds": 1.0} for step in range(1, 41)]
    visit(stridewise.report(made.run(tmp_path / "sft", lines=lines, job="sft").path))
    expect(page.locator("nav a")).to_have_text(["Overview", "Settings"])
    assert drawn_charts(page) == 3

    old = made.everything(tmp_path / "old")
    shutil.rmtree(old.path / "vocabulary")
    visit(stridewise.report(old.path), "rollouts")
    expect(page.locator(".notice")).to_contain_text("The same train command again writes it")
    expect(page.locator(".response .text").first).to_have_text(made.RIGHT)
    for view in ("patterns", "segments", "guide", "critiques"):
        go(page, view)


def test_a_page_says_which_problems_are_also_in_training(visit, tmp_path):
    def pages(count):
        study = made.study(tmp_path / str(count), {"grpo": 8, "shape": 15}, seeds=2)
        run = study / "shape" / "seed-0"
        files.write_json(run / OVERLAP, {f"{number:016x}": "" for number in range(count)})
        return stridewise.report(run), stridewise.report(study)

    for file in pages(5):
        main = visit(file).locator("main")
        expect(main).to_contain_text("5 of the evaluated problems are also in training, and left out")
        expect(main).to_contain_text(
            re.compile(r"66\.7%|70\.0%")
        )  # Of the other 15, the two seeds get 10 and 11 right.
    for file in pages(20):
        main = visit(file).locator("main")
        expect(main).to_contain_text("it is not a held-out score")
        expect(main).not_to_contain_text("Held-out")
