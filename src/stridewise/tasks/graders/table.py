"""The grader of TableBench's answers: a list of names and numbers."""

import re
from fractions import Fraction

from stridewise.core.types import Problem
from stridewise.tasks.graders.markers import LONGEST_ANSWER
from stridewise.tasks.graders.maths.notation import tidy
from stridewise.tasks.graders.maths.quantities import read_quantity
from stridewise.tasks.graders.words import normal, plain, text_fault

_ESTIMATES = ("CorrelationAnalysis", "TrendForecasting", "StatisticalAnalysis")
_UNCHECKABLE = ("CausalAnalysis", "DescriptiveAnalysis", "AnomalyDetection", "ChartGeneration")
_ESTIMATE_TOLERANCE = Fraction(1, 10)


def compare_table(problem: Problem, answer: str) -> bool:
    if len(answer) > LONGEST_ANSWER:
        return False
    kind = problem.grading.get("qsubtype")
    relative = _ESTIMATE_TOLERANCE if kind in _ESTIMATES else Fraction(0)
    golds, answers = _items(problem.answer), _items(answer)
    if kind == "ImpactAnalysis":
        golds, answers = sorted(golds, key=normal), sorted(answers, key=normal)
    return len(golds) == len(answers) and all(_same_item(*pair, relative) for pair in zip(golds, answers, strict=True))


def _items(text: str) -> list[str]:
    return [item.strip() for item in re.split(r"(?<!\d),|,(?!\d{3}(?!\d))", plain(text).removesuffix("."))]


def _same_item(gold: str, answer: str, relative: Fraction) -> bool:
    wanted, given = read_quantity(tidy(gold)), read_quantity(tidy(answer), letters_are_units=True)
    if not wanted or not given or (wanted.unit and given.unit and wanted.unit != given.unit):
        return normal(gold) == normal(answer)
    allowed = relative * abs(wanted.value)
    if decimals := re.search(r"\.(\d+)", gold):  # the gold was rounded, so an answer may give more places
        allowed = max(allowed, Fraction(1, 2 * 10 ** len(decimals[1])))
    return abs(wanted.value - given.value) <= allowed


def table_fault(problem: Problem) -> str | None:
    if problem.grading.get("qsubtype") in _UNCHECKABLE or problem.answer.startswith("y_references"):
        return "it is a chart or a free text, which cannot be checked"
    return text_fault(problem)
