"""Compare plain numbers in the calling process, and leave other mathematical answers to a worker."""

import re
from dataclasses import replace

from stridewise.core.types import Problem
from stridewise.tasks.graders.markers import LONGEST_ANSWER, closing_brace
from stridewise.tasks.graders.maths.notation import spelling, tidy
from stridewise.tasks.graders.maths.quantities import Tolerance, read_quantity, read_unit, same_quantity
from stridewise.tasks.graders.work import MathJob

_EXACT = Tolerance()
_PLAIN = re.compile(r"-?[0-9]{1,100}(?:\.[0-9]{1,100})?")
_PLACEHOLDERS = ("nan", "null", "n/a", "#n/a", "#value!", "#ref!", "#div/0!", "#name?", "#num!", "todo", "tbd")


def compare_maths(problem: Problem, answer: str) -> bool | MathJob:
    if answer == problem.answer:
        return True
    if max(len(answer), len(problem.answer)) > LONGEST_ANSWER:
        return False
    tolerance = Tolerance.of(problem.grading) if problem.grading else _EXACT
    gold, answer = tidy(problem.answer), tidy(answer)
    wanted = read_quantity(gold)
    if wanted and (given := read_quantity(re.sub(r"^[A-Za-z] ?= ?", "", answer), letters_are_units=True)):
        if tolerance.unit and not wanted.unit and (unit := read_unit(tidy(tolerance.unit))) in ("%", "°"):
            wanted = replace(wanted, unit=unit or "")
        return same_quantity(wanted, given, tolerance)
    if not answer or spelling(gold) == spelling(answer):
        return bool(answer)
    return MathJob(gold, answer, str(tolerance.absolute), str(tolerance.relative))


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
