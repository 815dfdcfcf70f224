"""Reads the subjects by which problems are scored apart."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace

from stridewise.core.problems import Problem
from stridewise.tasks.data.fields import by_plain_name
from stridewise.tasks.data.readers.cells import cell_text, plain_name
from stridewise.utils.console import note

MAX_SUBJECTS = 100


def with_subjects(source: str, problems: Sequence[Problem]) -> list[Problem]:
    """Give each problem its record's subject, unless the column has too many values to be a list of categories."""
    subjects = [problem.subject or _subject_column(problem) for problem in problems]
    if not any(subjects):
        return list(problems)
    spellings: dict[str, str] = {}
    for subject in filter(None, subjects):
        spellings.setdefault(_key(subject), subject)
    if len(spellings) > MAX_SUBJECTS:
        note(f"{source} has {len(spellings):,} subjects. At most {MAX_SUBJECTS} are scored apart, so none is.")
        spellings = {}
    named = [spellings.get(_key(subject)) if subject else None for subject in subjects]
    return [
        problem if problem.subject == subject else replace(problem, subject=subject)
        for problem, subject in zip(problems, named, strict=True)
    ]


def _key(subject: str) -> str:
    """Return what the spellings of one subject share, so that `music.` is scored with `Music`."""
    return plain_name(unicodedata.normalize("NFKC", subject)).removesuffix(".")


def _subject_column(problem: Problem) -> str:
    value = by_plain_name(problem.columns).get("subject")
    return " ".join((value if isinstance(value, str) else cell_text(value)).split())
