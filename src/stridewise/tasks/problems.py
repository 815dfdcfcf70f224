"""From what the user names as data to a set of problems."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stridewise.records import Message, Problem
from stridewise.settings import Settings
from stridewise.tasks.readers.rows import cell_text, read_rows


class DataSettings(Settings):
    benchmark: str | None = None
    """Read the data as this benchmark, with its prompt and grader."""
    question_column: str | None = None
    """The column of questions, where its name is not a usual one."""
    answer_column: str | None = None
    """The column of gold answers, where its name is not a usual one."""
    options_column: str | None = None
    """The column of multiple-choice options, where its name is not a usual one."""
    split: str | None = None
    """The split of a hub data set or a folder."""
    skip_bad_rows: bool = False
    """Leave out rows that cannot be used, with a warning, instead of stopping."""


@dataclass(frozen=True)
class ProblemSet:
    name: str
    problems: Sequence[Problem]
    digest: str


def load_problems(source: str, settings: DataSettings, held_out: bool, need_answers: bool = True) -> ProblemSet:
    if source == "arithmetic":
        from stridewise.tasks import arithmetic

        problems = arithmetic.problems(held_out)
    else:
        problems = [
            Problem(
                row.where,
                (Message("user", row.columns["question"]),),
                cell_text(row.columns["answer"]).rpartition("####")[2].strip(),
                columns=row.columns,
            )
            for row in read_rows(source)
        ]
    digest = hashlib.sha256(repr([(p.messages, p.answer) for p in problems]).encode()).hexdigest()
    return ProblemSet(Path(source).name, problems, digest)
