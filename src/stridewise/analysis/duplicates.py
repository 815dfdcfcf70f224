"""Find problems that are repeated within a set, or shared with another set."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable

from stridewise.core.problems import Problem
from stridewise.core.seeds import derive
from stridewise.tasks.data.benchmarks import BENCHMARKS

_INSTRUCTIONS = frozenset(benchmark.instruction for benchmark in BENCHMARKS)
_STEP_BY_STEP = re.compile(r" (?:let's think|please reason) step by step\b.{0,80}$")


def fingerprint(problem: Problem) -> int:
    """Hash the images and the question, ignoring its case, spacing, system message and closing instruction.

    Runs store these hashes, so a change here hides the overlap with the runs that are already stored.
    """
    text = "\n".join([message.content for message in problem.messages if message.role != "system"])
    question, _, last = text.rpartition("\n\n")
    text = question if last in _INSTRUCTIONS else text
    text = " ".join(unicodedata.normalize("NFC", text).casefold().split())
    if "step by step" in text:
        text = _STEP_BY_STEP.sub("", text)
    return derive(text, *(hashlib.sha256(image).hexdigest() for image in problem.images))


class ProblemIndex:
    """An index of problems that keeps two hashes of each, so that a large set need not be held in memory."""

    def __init__(self, problems: Iterable[Problem] = ()) -> None:
        self._answers: dict[int, int] = {}
        self.duplicates = 0
        self.conflicts = 0
        """The number of duplicates whose answer differs from the first one's."""
        self.first_conflict: str | None = None
        for problem in problems:
            self.add(problem)

    def add(self, problem: Problem) -> None:
        key, answer = fingerprint(problem), hash(problem.answer)
        if key not in self._answers:
            self._answers[key] = answer
            return
        self.duplicates += 1
        if self._answers[key] != answer:
            self.conflicts += 1
            self.first_conflict = self.first_conflict or problem.id

    def __contains__(self, problem: Problem) -> bool:
        return fingerprint(problem) in self._answers


def count_duplicates(problems: Iterable[Problem]) -> int:
    """Count the problems that repeat an earlier one's question."""
    return ProblemIndex(problems).duplicates


def count_overlap(train: Iterable[Problem], held_out: Iterable[Problem]) -> int:
    """Count the held-out problems that are in the training set too."""
    seen = ProblemIndex(train)
    return sum(problem in seen for problem in held_out)
