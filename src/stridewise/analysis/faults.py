"""Faults of a set of problems that no single row shows."""

from collections.abc import Iterable

from stridewise.records import Problem


def count_duplicates(problems: Iterable[Problem]) -> int:
    prompts = [problem.messages for problem in problems]
    return len(prompts) - len(set(prompts))


def count_overlap(train: Iterable[Problem], held_out: Iterable[Problem]) -> int:
    seen = {problem.messages for problem in train}
    return sum(problem.messages in seen for problem in held_out)
