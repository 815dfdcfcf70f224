"""Conditions that an answer must meet before it goes to a scorer of reasoning-gym that would pay a wrong one.

In version 0.1.25, `game_of_life_halting` pays any answer, `coin_flip` pays 0 for any probability below 1, `puzzle24`
any four numbers that make about 24, `gsm_symbolic` the first of several guesses, and `number_sorting` numbers that are
off by 1. The other scorers that are listed here run the answer as code.
"""

import ast
import json
import re
import warnings
from collections.abc import Callable
from fractions import Fraction

from stridewise.core.problems import Problem
from stridewise.tasks.tools.calculator import calculator

_LONGEST_ANSWER = 100_000
_ELEMENTARY = re.compile(r"[A-Za-z]|e\d+|pi|exp|ln|log|sqrt|cbrt|[Aa]bs|Rational|a?(?:sin|cos|tan|cot|sec|csc)h?")


def may_be_scored(problem: Problem, answer: str) -> bool:
    check = _CHECKS.get(problem.grading["task"])
    if check is None or answer == problem.answer:
        return True
    try:
        return len(answer) <= _LONGEST_ANSWER and check(problem, answer)
    except (ValueError, TypeError, ArithmeticError, SyntaxError, RecursionError, MemoryError):
        return False


def _names_no_variable(_: Problem, answer: str) -> bool:
    """The scorer passes the answer to `eval`, where it could name the gold. Right answers have no small letters."""
    if answer.isascii() and answer == answer.upper():
        return True
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(answer.strip(), mode="eval")
    except SyntaxError:
        return True
    return False


def _is_formula(_: Problem, answer: str) -> bool:
    """The scorer passes the answer to SymPy, which would run `integrate(...)`, or any Python in a string."""
    words = re.findall(r"[^\W\d]\w*", answer)
    return answer.isascii() and not re.search("['\"]", answer) and all(map(_ELEMENTARY.fullmatch, words))


def _is_gold(problem: Problem, answer: str) -> bool:
    return answer.strip().lower() == problem.answer.lower()


def _is_near_gold(problem: Problem, answer: str) -> bool:
    numerator, _, denominator = answer.replace(",", "").partition("/")
    return abs(float(numerator) / float(denominator or 1) - Fraction(problem.answer)) <= 1e-4


def _makes_24(problem: Problem, answer: str) -> bool:
    if not re.fullmatch(r"[-+*/()\d\s]+", answer) or "**" in answer or "//" in answer:
        return False
    numbers = sorted(map(int, re.findall(r"\d+", answer)))
    return numbers == sorted(problem.columns["metadata"]["numbers"]) and calculator(answer) == "24"


def _has_one_number(_: Problem, answer: str) -> bool:
    return len(set(re.findall(r"\d(?:[\d,.]*\d)?", answer))) == 1


def _has_gold_numbers(problem: Problem, answer: str) -> bool:
    answered, gold = (list(map(float, json.loads(text.replace("'", '"')))) for text in (answer, problem.answer))
    return answered == gold


_CHECKS: dict[str, Callable[[Problem, str], bool]] = {
    "binary_matrix": _names_no_variable,
    "n_queens": _names_no_variable,
    "spiral_matrix": _names_no_variable,
    "string_insertion": _names_no_variable,
    "countdown": _is_formula,
    "intermediate_integration": _is_formula,
    "polynomial_multiplication": _is_formula,
    "simple_integration": _is_formula,
    "coin_flip": _is_near_gold,
    "game_of_life_halting": _is_gold,
    "gsm_symbolic": _has_one_number,
    "number_sorting": _has_gold_numbers,
    "puzzle24": _makes_24,
}
