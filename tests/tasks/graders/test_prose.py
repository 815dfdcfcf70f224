"""Prose is paid only for the one value to which it commits."""

from pathlib import Path
from random import Random

import pytest

from stridewise.core.problems import Message, Problem
from stridewise.tasks.graders.manager import Completion

CASES = [line for line in (Path(__file__).parent / "prose.txt").read_text().splitlines() if not line.startswith("//")]
GUESSES = ["{}", "It is {}.", "Maybe {}.", "#### {}", "Answer: {}", "The answer is {}.", "\\boxed{{{}}}", "x = {}"]
WORDS = "so is the of in or and not if since which , . = at most than maybe be apples Answer: #### ( )"


@pytest.mark.parametrize("case", CASES)
def test_a_reply_earns_what_it_commits_to(verdict, case):
    reply, right, *wrong = case.replace("⏎", "\n").split(" ~ ")
    grader = "choice" if reply.startswith("C ") else "math"
    golds = "ABCD" if grader == "choice" else [gold for gold in (right, *wrong) if gold != "-"]
    paid = [gold for gold in golds if verdict(gold, reply.removeprefix("C "), grader).correct]
    assert paid == [right] * (right != "-")


@pytest.mark.parametrize("form", GUESSES)
@pytest.mark.parametrize("separator", [" ", "\n", "\n\n", " or "])
def test_no_member_of_a_run_of_guesses_is_paid(verdict, form, separator):
    for guesses in ["21", "34"], ["8", "13", "55"]:
        reply = separator.join(form.format(guess) for guess in guesses)
        assert not any(verdict(gold, reply).correct for gold in guesses), reply


def test_no_reply_earns_two_values(verdict):
    rng = Random(0)
    numbers = ["17", "40", "93"]
    for _ in range(300):
        reply = " ".join(rng.choices(WORDS.split() + numbers * 3, k=rng.randint(1, 12)))
        assert sum(verdict(gold, reply).reward for gold in numbers) <= 1, reply


@pytest.mark.parametrize(
    ("question", "gold", "answer", "correct"),
    [
        ("Ada has 23 eggs and buys 19.", "42", "23 + 19", False),
        ("Ada has 6 bags of 7.", "42", "7 \\times 6", False),
        ("Ada has 6 bags of 7.", "42", "7 \\times 6 = 42", True),
        ("Compute $\\dbinom{5}{2}$.", "10", "\\binom{5}{2}", False),
        ("In how many ways can 2 of 5 be chosen?", "10", "\\binom{5}{2}", True),
        ("What is 84/2?", "42", "84/2", False),
        ("Which is larger, 1/2 or 1/3?", "0.5", "1/2", True),
    ],
)
def test_work_that_is_left_undone_is_not_paid(reward_manager, question, gold, answer, correct):
    problem = Problem("p", (Message("user", question),), gold)
    assert reward_manager.judge([Completion(problem, f"\\boxed{{{answer}}}")])[0].correct is correct


@pytest.mark.parametrize("reply", ["\\boxed{2}", "Answer: (2)", "Answer: 2) ice", "The answer is option 2.", "2"])
def test_a_numbered_option_is_its_letter(verdict, reply):
    assert [gold for gold in "ABC" if verdict(gold, reply, "choice", numbered=3).correct] == ["B"]
    assert not verdict("B", reply, "choice").correct


def test_a_text_with_a_guess_beside_its_box_is_not_paid(verdict):
    assert not verdict("Paris", "\\boxed{Paris}, or maybe Lyon", "text").correct
    assert verdict("Paris", "\\boxed{Paris}, on the Seine", "text").correct
