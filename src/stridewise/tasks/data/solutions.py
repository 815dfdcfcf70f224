"""Read a column of worked solutions, and find the part of each that may be revealed without giving its answer away."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stridewise.core.problems import Problem
from stridewise.tasks.data.readers.cells import find_column
from stridewise.utils.errors import InputError, suggest
from stridewise.utils.text import with_newlines

_MARKS_ANSWER = re.compile(r"boxed|\\fbox|<answer>|(?<!#)####(?!#)|答案|\bfinal answer\b|\banswer\W*(?:is\b|:|=)", re.I)
_CALCULATOR_NOTE = re.compile(r"<<[^<>\n=]*=[^<>\n]*>>")
"""GSM8K's notes for a calculator, which are no part of what a model should write."""
_THOUSANDS_MARK = re.compile(r"(?<=\d)(?:,|\{,\}|\\,)(?=\d{3}\b)")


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
    gold = _gold_pattern(problem.answer)

    def has_gold(text: str) -> bool:
        return bool(gold and gold.search(_THOUSANDS_MARK.sub("", text)))

    def ends_in_gold(line: str) -> bool:
        return bool(gold and re.search(gold.pattern + r"[\D0]*$", _THOUSANDS_MARK.sub("", line), gold.flags))

    is_telling = len(problem.answer.strip()) > 1 and not has_gold(problem.question)
    telling = (n for n, line in enumerate(lines) if _MARKS_ANSWER.search(line) or (is_telling and has_gold(line)))
    end = next(telling, max(len(lines) - 1, 0))
    while end and (ends_in_gold(lines[end - 1]) or not any(map(str.isalnum, lines[end - 1]))):
        end -= 1
    return "".join(lines[:end])


def _gold_pattern(answer: str) -> re.Pattern[str] | None:
    """Match the answer as a whole number or word, however it is spaced."""
    parts = re.findall(r"\w+|\S", _THOUSANDS_MARK.sub("", answer.strip().strip("$")))
    if not parts:
        return None
    spelt = r"\s*".join(map(re.escape, parts))
    before = r"(?<![\d.])" if parts[0][0].isdigit() else r"(?<![A-Za-z])"
    after = r"(?!\d|\.\d*[1-9])" if parts[-1][-1].isdigit() else r"(?![A-Za-z])"
    return re.compile(before + spelt + after, 0 if len(answer.strip()) == 1 else re.I)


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
