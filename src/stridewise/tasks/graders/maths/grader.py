"""Compare plain numbers in the calling process, and leave other mathematical answers to a worker.

Equality is exact unless a benchmark states a tolerance. An unsimplified answer is right, unless it leaves the
question's work undone. A unit may be left out, but the gold is never converted to another.
"""

import re
from collections.abc import Mapping
from dataclasses import replace

from stridewise.core.problems import Problem
from stridewise.tasks.data.readers.cells import cell_text
from stridewise.tasks.graders.markers import LONGEST_ANSWER, closing_brace
from stridewise.tasks.graders.maths.notation import spelling, tidy
from stridewise.tasks.graders.maths.quantities import (
    Quantity,
    Tolerance,
    read_amount,
    read_quantity,
    read_unit,
    restates,
    same_quantity,
)
from stridewise.tasks.graders.work import MathJob

_EXACT = Tolerance()
_PLAIN = re.compile(r"-?[0-9]{1,100}(?:\.[0-9]{1,100})?")
_ARITHMETIC = re.compile(r"(?:[-+*/()\d. ]|\\cdot|\\div)+")
_TRUTHS = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}
_PLACEHOLDERS = ("nan", "null", "n/a", "#n/a", "#value!", "#ref!", "#div/0!", "#name?", "#num!", "todo", "tbd")


def compare_maths(problem: Problem, answer: str) -> bool | MathJob:
    if answer == problem.answer:
        return True
    if max(len(answer), len(problem.answer)) > LONGEST_ANSWER:
        return False
    tolerance = Tolerance.of(problem.grading) if problem.grading else _EXACT
    gold, answer = tidy(problem.answer), tidy(answer)
    if answer.startswith("[") and _was_a_list(problem.columns, problem.answer):
        gold = gold.translate(str.maketrans("()", "[]")) if answer.startswith("[[") else gold
        gold, answer = f"[{gold}]", re.sub("[\"']", "", answer)
    if _is_left_undone(problem, gold, answer):
        return False
    wanted = read_quantity(gold)
    if wanted and (given := read_quantity(re.sub(r"^[A-Za-z] ?= ?", "", answer), letters_are_units=True)):
        if tolerance.unit and not wanted.unit and (unit := read_unit(tidy(tolerance.unit))) in ("%", "°"):
            wanted = replace(wanted, unit=unit or "")
        return same_quantity(wanted, given, tolerance)
    if wanted and "," not in gold and (verdict := _compare_several(wanted, answer, tolerance)) is not None:
        return verdict
    if ":" in gold:
        answer = answer.replace(" to ", ":")
    if truth := _TRUTHS.get(spelling(gold).lower()):
        verdict_word, _, reason = answer.lower().partition(", ")
        return truth == _TRUTHS.get(spelling(verdict_word)) and not re.search(r"\b(?:yes|no|true|false|or)\b", reason)
    if not answer or spelling(gold) == spelling(answer):
        return bool(answer)
    return MathJob(gold, answer, str(tolerance.absolute), str(tolerance.relative))


def _is_left_undone(problem: Problem, gold: str, answer: str) -> bool:
    """Say whether the answer to a plain number is a sum or product still to be done, or the question's own formula."""
    if not _PLAIN.fullmatch(gold) or not re.search(r"[\d)] ?[-+*/^!]|\\(?!text)", answer) or "=" in answer:
        return False
    if _ARITHMETIC.fullmatch(answer) and not read_quantity(answer):
        return True
    question = spelling(tidy(problem.question[:LONGEST_ANSWER])) if "." not in gold else ""
    return spelling(answer) in question


def _compare_several(wanted: Quantity, answer: str, tolerance: Tolerance) -> bool | None:
    """Judge several plain numbers against one. They are guesses, unless they give one amount in several units."""
    texts = re.split(r",? (?:or|to) |(?<=\d),? and |, ", answer)
    offered = [quantity for text in texts if (quantity := read_amount(text))]
    if len(offered) < max(len(texts), 2) or (re.search("/|frac", texts[0]) and "." in texts[-1]):
        return None  # The worker knows whether a decimal is the fraction rounded.
    is_one_amount = all(restates(offered[0], other) for other in offered)
    return is_one_amount and any(same_quantity(wanted, quantity, tolerance) for quantity in offered)


def _was_a_list(value: object, gold: str) -> bool:
    """Say whether the record gave the gold as a list, whose items the reader has joined with commas."""
    if isinstance(value, Mapping):
        return any(_was_a_list(part, gold) for part in value.values())
    return isinstance(value, list) and cell_text(value) == gold


def maths_fault(problem: Problem) -> str | None:
    gold = problem.answer
    if _PLAIN.fullmatch(gold):
        return None
    if len(gold) > LONGEST_ANSWER or len(re.findall(r"(?<![\\\w])[A-Za-z]{2,} ", gold)) > 20:
        return "it is a text, not a final answer"
    if closing_brace(gold + " }", 0) != len(gold) + 1:
        return "its braces do not match"
    bare = tidy(gold)
    if bare.lower() in _PLACEHOLDERS or not re.search(r"\w", bare):
        return "it holds no value"
    if re.search(r"(?:[=^_/]|\\frac(?:\{[^{}]*\})?|\\sqrt|\d ?[-+*])$|\\(?:frac|sqrt) ?\{ ?\}", bare):
        return "it is an unfinished formula"
    if re.search(r"/ ?0$|\\frac\{[^{}]*\}\{0\}", bare):
        return "it divides by zero"
    return None
