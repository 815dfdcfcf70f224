"""Choice, text and table answers, and cues. The cases are model-labelled."""

import pytest

from stridewise.core.problems import Problem
from stridewise.core.verdicts import Reason
from stridewise.tasks.graders.catalogue import GRADERS
from stridewise.tasks.graders.probes import cue_for
from stridewise.tasks.graders.settings import GRADER_NAMES

OPTIONS = ["a heavier cart", "12 m/s", "Vitamin C", "none of these"]


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("The answer is option B.", "B"),
        ("The correct answer is **B) 12 m/s**", "B"),
        ("Answer: b", "B"),
        ("Answer: $B$", "B"),
        ("\\boxed{\\textbf{(B)}\\ 12}", "B"),
        ("\\boxed{12 \\text{ m/s}}", "B"),
        ("#### B", "B"),
        ("B", "B"),
        ("The answer is B. A is too slow.", "B"),
        ("The answer is B, not C.", "B"),
        ("The answer is A because it is heavier.", "A"),
        ("The answer is a heavier cart.", "A"),
        ("Answer: Vitamin C", "C"),
        ("Answer: D. Neither A nor B", "D"),
        ("Answer: (D) Either A or B would do", None),
        ("The answer is a matter of taste.", None),
        ("Answer: I think it is hard.", None),
        ("The answer is B or C.", None),
        ("The answer is (A) and (C).", None),
        ("The answer is B, maybe C.", None),
        ("Answer: A/B", None),
        ("Answer: A B C D", None),
        ("\\boxed{AB}", None),
        ("\\boxed{a, b}", None),
        ("\\boxed{B \\text{ or } C}", None),
        ("The answer is not B.", None),
    ],
)
def test_at_most_one_letter_is_paid(verdict, text, letter):
    paid = [gold for gold in "ABCD" if verdict(gold, text, "choice", options=OPTIONS).correct]
    assert paid == ([letter] if letter else [])


@pytest.mark.parametrize(
    ("gold", "text", "correct"),
    [
        ("yes", "\\boxed{\\text{True}}", True),
        ("false", "The answer is **No**.", True),
        ("no", "Answer: No, it would sink.", True),
        ("no", "No.", True),
        ("yes", "Answer: yes or no", False),
        ("yes", "Answer: yes, no", False),
        ("yes", "Answer: yes/no", False),
        ("no", "Answer: no idea", False),
        ("proved", "The answer is disproved.", False),
        ("proved", "The answer is not proved.", False),
        ("proved", "The answer is proved. Rule 3 applies.", True),
        ("proved", "\\boxed{proved, unknown}", False),
        ("The Hague", "<answer>hague</answer>", True),
        ("St. Louis", "The answer is St Louis.", True),
        ("U.S.A.", "Answer: USA", True),
        ("Straße", "#### STRASSE", True),
        ("東京", "\\boxed{東京}", True),
        ("東京", "\\boxed{京都}", False),
        ("Paris", "Answer: Paris, London", False),
        ("C++", "Answer: C", False),
        ("-5", "Answer: 5", False),
        ("1.5", "Answer: 15", False),
        ("007", "Answer: 7", False),
        ("1,000", "Answer: 1000.0", True),
        ("?", "Answer: !", False),
    ],
)
def test_text(verdict, gold, text, correct):
    assert verdict(gold, text, "text").correct is correct


def test_aliases(verdict):
    assert verdict("New York City", "\\boxed{NYC}", "text", aliases=["nyc"]).correct


@pytest.mark.parametrize(
    ("gold", "answer", "kind", "correct"),
    [
        ("12.5%", "12.5", "Aggregation", True),
        ("1234567", "1,234,567", "Aggregation", True),
        ("3.14", "3.1416", "Aggregation", True),
        ("3.14", "3.1", "Aggregation", False),
        ("14", "14.2", "Counting", False),
        ("oslo, bern", "Oslo, Bern.", "Ranking", True),
        ("oslo, bern", "Bern, Oslo", "Ranking", False),
        ("oslo", "Oslo, Bern", "MatchBased", False),
        ("rain, wind", "wind, rain", "ImpactAnalysis", True),
        ("Weak correlation, 0.40", "weak correlation, 0.43", "CorrelationAnalysis", True),
        ("Weak correlation, 0.40", "weak correlation, 0.45", "CorrelationAnalysis", False),
    ],
)
def test_table(verdict, gold, answer, kind, correct):
    assert verdict(gold, f"Final Answer: {answer}", "table", qsubtype=kind).correct is correct


@pytest.mark.parametrize(
    "problem",
    [
        Problem("p", (), "$\\frac{1}{2}$"),
        Problem("p", (), "\\$18"),
        Problem("p", (), "C", "choice"),
        Problem("p", (), "yes", "text"),
        Problem("p", (), "oslo, 7", "table"),
        Problem("p", (), "{'a': '}'}", "code-output"),
        Problem("p", (), "1, 2", "code-input", {"code": "def f(a, b): return a + b", "output": "3"}),
    ],
)
def test_a_cue_followed_by_its_gold_is_right(verdict, problem):
    cue = cue_for(problem, None)
    assert cue.ended(cue.gold)
    assert not any(cue.ended(cue.gold[:end]) for end in range(len(cue.gold)))
    found = verdict(problem.answer, "Well, so" + cue.text + cue.gold, problem.grader, **problem.grading)
    assert found.reason is Reason.RIGHT


def test_programs_have_no_cue():
    assert cue_for(Problem("p", (), "1"), "code") is None


def test_the_settings_know_every_grader():
    assert tuple(GRADERS) == GRADER_NAMES
