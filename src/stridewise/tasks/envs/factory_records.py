"""Read the records with which the instances of an `environment_factory` are reset."""

import copy
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stridewise.core.problems import Message, Problem
from stridewise.tasks.data.conversations import read_messages
from stridewise.tasks.data.fields import Unusable
from stridewise.tasks.data.images import illustrated
from stridewise.tasks.data.problems import DataSettings, ProblemSet, load_problems, name_of
from stridewise.tasks.data.readers.cells import Row, RowError, find_column
from stridewise.tasks.data.readers.names import QUESTIONS
from stridewise.tasks.data.readers.rows import scan_rows
from stridewise.tasks.envs.settings import NO_RECORDS, SOLE_FACTORY
from stridewise.utils import console
from stridewise.utils.errors import InputError, suggest
from stridewise.utils.user_code import Spec

TRAINING_NUMBERS = range(1000)
HELD_OUT_NUMBERS = range(1000, 1100)
"""With no data, these number the problems. They differ only in the seeds that they are played with."""
_EMPTY_PROMPT = {"prompt": [{"role": "user", "content": ""}]}


@dataclass(frozen=True, eq=False)
class FactoryRecord:
    factory: str
    """The name of the factory that serves it."""
    problem: Problem
    """The record as it was read."""

    def arguments(self) -> dict[str, Any]:
        """Return the arguments of `reset`, without the column that chose among several factories."""
        columns = copy.deepcopy(dict(self.problem.columns))
        if self.factory != SOLE_FACTORY:
            del columns["environment"]
        return columns

    def posed(self, observation: str) -> Problem:
        """Append what `reset` returned to the last message. A record with no text is taken for a conversation."""
        problem = self.problem
        *earlier, last = problem.messages
        columns = problem.columns if last.content else {**_EMPTY_PROMPT, **problem.columns}
        return replace(problem, messages=(*earlier, replace(last, content=last.content + observation)), columns=columns)


def record_of(problem: Problem) -> FactoryRecord:
    return problem.grading["world"]


def factory_problems(
    source: Spec, factories: Mapping[str, Spec], settings: DataSettings, held_out: bool, need_answers: bool
) -> ProblemSet:
    if source == NO_RECORDS:
        return _numbered(factories, held_out, need_answers)
    if need_answers or not _is_in_trl_layout(source, settings, held_out):
        found = load_problems(source, settings, held_out, need_answers, need_questions=False)
        name = found.name
        read = found.problems
    else:
        name = name_of(source, settings)
        read = _usable(source, list(_read_as_trl(source, settings, held_out)), settings.skip_bad_rows)
    return _problem_set(name, [_with_record(problem, factories, _identity(problem)) for problem in read])


def _numbered(factories: Mapping[str, Spec], held_out: bool, need_answers: bool) -> ProblemSet:
    if need_answers or SOLE_FACTORY not in factories:
        column = "gold answers for the grader" if need_answers else "a column `environment` that names one for each"
        raise InputError(f"The environment_factory needs records here. Give --data with {column}.")
    names = [f"episode {number}" for number in (HELD_OUT_NUMBERS if held_out else TRAINING_NUMBERS)]
    blanks = [Problem(name, (Message("user", ""),), "", columns=_EMPTY_PROMPT) for name in names]
    return _problem_set(NO_RECORDS, [_with_record(blank, factories, blank.id) for blank in blanks])


def _is_in_trl_layout(source: Spec, settings: DataSettings, held_out: bool) -> bool:
    """TRL's records have a `prompt`, which may be empty, or no question at all."""
    if settings.question_column or settings.prompt_template or settings.benchmark:
        return False
    if isinstance(source, str) and not (Path(source).expanduser().is_file() or Path(source).expanduser().is_dir()):
        return False
    rows = (row for row in scan_rows(source, settings.reading(held_out)) if isinstance(row, Row))
    first = next(rows, None)
    return first is not None and ("prompt" in first.columns or not find_column(first.columns, *QUESTIONS[0]))


def _read_as_trl(source: Spec, settings: DataSettings, held_out: bool) -> Iterator[Problem | RowError]:
    for row in scan_rows(source, settings.reading(held_out)):
        if isinstance(row, RowError):
            yield row
            continue
        try:
            messages, images = illustrated(_messages(row.columns.get("prompt")), row)
            yield Problem(row.where, messages, str(row.columns.get("answer", "")), columns=row.columns, images=images)
        except Unusable as error:
            yield RowError(row.where, str(error))


def _messages(prompt: Any) -> tuple[Message, ...]:
    """The last message keeps the spaces at its end, since an observation follows them."""
    *earlier, last = (prompt and read_messages(prompt)) or (Message("user", ""),)
    written = prompt[-1].get("content") if isinstance(prompt, list) and prompt else prompt
    spaces = written[len(written.rstrip()) :] if isinstance(written, str) else ""
    return *earlier, replace(last, content=last.content.rstrip() + spaces)


def _usable(source: Spec, read: Sequence[Problem | RowError], skip: bool) -> list[Problem]:
    problems = [found for found in read if isinstance(found, Problem)]
    if faults := [found for found in read if isinstance(found, RowError)]:
        if not (skip and problems):
            raise InputError(f"{faults[0]} To go on without such rows of {source}, add --set skip_bad_rows=true.")
        console.warn(f"Left out {len(faults):,} of {len(read):,} rows. The first is {faults[0]}")
    return problems


def _identity(problem: Problem) -> str:
    """Any column may reach the model through `reset`, so two records are one problem only if all are equal.

    Evaluations store this text, so the columns, which may be large or private, count by their hash.
    """
    others = {name: value for name, value in problem.columns.items() if name != "prompt"}
    if not others:
        return problem.question
    digest = hashlib.sha256(json.dumps(others, skipkeys=True, default=_spelt).encode()).hexdigest()
    return f"{problem.question}\n(record {digest[:16]})".lstrip()


def _spelt(value: object) -> str:
    return hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else type(value).__name__


def _with_record(problem: Problem, factories: Mapping[str, Spec], identity: str) -> Problem:
    name = SOLE_FACTORY if SOLE_FACTORY in factories else problem.columns.get("environment")
    if not isinstance(name, str) or name not in factories:
        raise InputError(
            f"{problem.id}: its column `environment` is {name!r}, which names no environment_factory. "
            + suggest(str(name), factories)
        )
    return replace(
        problem,
        messages=(*problem.messages[:-1], Message("user", identity or "(nothing)")),
        grader="world",
        grading={"world": FactoryRecord(name, problem)},
        subject=problem.subject or name or None,
    )


def _problem_set(name: str, problems: Sequence[Problem]) -> ProblemSet:
    digest = hashlib.sha256()
    for problem in problems:
        digest.update(json.dumps([(message.role, message.content) for message in problem.messages]).encode())
        for image in problem.images:
            digest.update(hashlib.sha256(image).digest())
    return ProblemSet(name, problems, digest.hexdigest())
