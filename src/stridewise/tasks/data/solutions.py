"""Read a column of worked solutions, and find the part of each that may be revealed without giving its answer away."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from stridewise.core.problems import Problem
from stridewise.tasks.data.readers.cells import find_column
from stridewise.utils.errors import InputError, suggest
from stridewise.utils.text import with_newlines

_MARKS_ANSWER = re.compile(r"boxed|\\fbox|<answer>|(?<!#)####(?!#)|答案|\bfinal answer\b|\banswer\W*(?:is\b|:|=)", re.I)
_CALCULATOR_NOTE = re.compile(r"<<[^<>\n=]*=[^<>\n]*>>")
"""GSM8K's notes for a calculator, which are no part of what a model should write."""
_THOUSANDS_MARK = re.compile(r"(?<=\d)(?:,|\{,\}|\\,)(?=\d{3}\b)")
_NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?")


@dataclass(frozen=True)
class Solution:
    text: str
    revealable: str
    """The lines before the first that holds the answer."""


def solutions_in(problems: Sequence[Problem], column: str) -> list[Solution]:
    """Return each problem's worked solution. An empty cell gives an empty one."""
    names = [find_column(problem.columns, column) for problem in problems]
    if not any(names):
        known = [name for name in problems[0].columns if isinstance(name, str)]
        raise InputError(f"The training data has no column '{column}' to take prefixes from. {suggest(column, known)}")
    solutions = []
    for problem, name in zip(problems, names, strict=True):
        text = _text_of(problem.columns[name], f"{problem.id}: the column '{name}'") if name else ""
        text = _CALCULATOR_NOTE.sub("", with_newlines(text)).strip()
        solutions.append(Solution(text, before_answer(text, problem)))
    return solutions


def before_answer(solution: str, problem: Problem) -> str:
    """Return the lines before the first that marks an answer or states the gold one. The last line is never among them.

    A gold answer of one character, or one that the question has too, also turns up by chance. It then counts only as
    the last number of the lines that lead straight up to the answer's.
    """
    lines = solution.splitlines(keepends=True)
    written = _THOUSANDS_MARK.sub("", problem.answer.strip().strip("$"))
    shortest = _in_plain_digits(written)
    gold = _gold_pattern([written, shortest])

    def has_gold(text: str) -> bool:
        return bool(gold and gold.search(_THOUSANDS_MARK.sub("", text)))

    def ends_in_gold(line: str) -> bool:
        return bool(gold and re.search(gold.pattern + r"[\D0]*$", _THOUSANDS_MARK.sub("", line), gold.flags))

    is_telling = len(shortest) > 1 and not has_gold(problem.question)
    telling = (n for n, line in enumerate(lines) if _MARKS_ANSWER.search(line) or (is_telling and has_gold(line)))
    end = next(telling, max(len(lines) - 1, 0))
    while end and (ends_in_gold(lines[end - 1]) or not any(map(str.isalnum, lines[end - 1]))):
        end -= 1
    return "".join(lines[:end])


def _in_plain_digits(answer: str) -> str:
    """Spell a number as a solution would, where a spreadsheet has made `42.0` or `4.2E+01` of it."""
    if not _NUMBER.fullmatch(answer):
        return answer
    digits = format(Decimal(answer), "f")
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def _gold_pattern(spellings: Sequence[str]) -> re.Pattern[str] | None:
    """Match any spelling of the answer. The case of a single letter counts."""
    patterns = [_spelling_pattern(spelling) for spelling in dict.fromkeys(spellings) if spelling.strip()]
    if not patterns:
        return None
    return re.compile(f"(?:{'|'.join(patterns)})", 0 if len(spellings[0]) == 1 else re.I)


def _spelling_pattern(spelling: str) -> str:
    """Match a whole number or word, however it is spaced, and with any zeros after its decimals."""
    parts = re.findall(r"\w+|\S", spelling)
    spaced = r"\s*".join(map(re.escape, parts))
    zeros = "0*" if re.search(r"\.\d+$", spelling) else ""
    before = r"(?<![\d.])" if parts[0][0].isdigit() else r"(?<![A-Za-z])"
    after = r"(?!\d|\.\d*[1-9])" if parts[-1][-1].isdigit() else r"(?![A-Za-z])"
    return before + spaced + zeros + after


def _text_of(cell: Any, where: str) -> str:
    """A solution is a text, a list of its steps, or a conversation whose last turn it is."""
    if cell is None or isinstance(cell, str | int | float):
        return "" if cell is None else str(cell)
    if isinstance(cell, list | tuple):
        if all(isinstance(step, str) for step in cell):
            return "\n".join(cell)
        if isinstance(cell[-1], dict) and isinstance(cell[-1].get("content"), str):
            return cell[-1]["content"]
    raise InputError(f"{where} holds no worked solution. Give a text, a list of steps, or a conversation.")
