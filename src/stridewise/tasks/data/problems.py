"""Loads a set of problems from what the user names as data."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, TypeGuard

from pydantic import field_validator

from stridewise.core.problems import Problem
from stridewise.core.settings import Settings
from stridewise.tasks.data import benchmarks, latex
from stridewise.tasks.data.benchmarks import BENCHMARKS, Benchmark, benchmark_at, benchmark_named, find_benchmark
from stridewise.tasks.data.fields import LeftOut, Overrides, Unusable
from stridewise.tasks.data.images import illustrated
from stridewise.tasks.data.problem_maker import ProblemMaker
from stridewise.tasks.data.programs import MAX_TESTS
from stridewise.tasks.data.prompts import PromptTemplate
from stridewise.tasks.data.readers.arrow import fetch_files
from stridewise.tasks.data.readers.cells import MAX_RECORD, Reading, Row, RowError, find_column
from stridewise.tasks.data.readers.names import QUESTIONS, REQUESTS
from stridewise.tasks.data.readers.rows import exists, scan_file, scan_rows
from stridewise.tasks.data.requests import with_turns
from stridewise.tasks.data.subjects import with_subjects
from stridewise.tasks.synthetic import arithmetic, shapes
from stridewise.tasks.synthetic.gym import source as gym
from stridewise.utils.console import note, warn
from stridewise.utils.errors import InputError, suggest
from stridewise.utils.text import with_newlines
from stridewise.utils.user_code import ScriptObject, Spec

SAMPLE = 5000
"""A source's columns and grader are inferred from this many first rows."""
GENERATED = {"arithmetic": arithmetic.problems, "shapes": shapes.problems}


class ReadingSettings(Settings):
    split: str | None = None
    """The split of a hub data set or a folder, or the sheet of a workbook, to read. `eval_data` does not follow it.
    Unset, training takes `train`, and evaluation `test` or else `validation`."""
    decimal_mark: Literal["point", "comma"] | None = None
    """A table's decimal mark, `point` or `comma`, where that is ambiguous."""
    encoding: str | None = None
    """The encoding of text files, such as `cp1252`. Unset, it is detected."""
    columns: tuple[str, ...] | None = None
    """The columns of a table without a header, such as `question,A,B,C,D,answer`."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except LookupError:
            raise ValueError("Python knows no such text encoding; try utf-8, cp1252, cp932 or gb18030") from None
        return name

    @field_validator("columns", mode="before")
    @classmethod
    def _split_at_commas(cls, given: Any) -> Any:
        sole = given[0] if isinstance(given, list | tuple) and len(given) == 1 else given
        return [name.strip() for name in sole.split(",")] if isinstance(sole, str) else given

    def reading(self, held_out: bool | None = None) -> Reading:
        mark = {"point": ".", "comma": ",", None: None}[self.decimal_mark]
        return Reading(self.split, held_out, mark, encoding=self.encoding, columns=self.columns or ())


class DataSettings(gym.GymSettings, ReadingSettings):
    benchmark: str | None = None
    """The benchmark as which the data is read, with its prompt and grader."""
    question_column: str | None = None
    """The column of the questions, if its name is unusual."""
    answer_column: str | None = None
    """The column of the gold answers, if its name is unusual."""
    options_column: str | None = None
    """The column of the multiple-choice options, if its name is unusual."""
    tools_column: str | None = "tools"
    """The column with the JSON schemas of the tools that the model is shown."""
    prompt_template: str | None = None
    """The text from which each question is built, with `{question}` and any other `{column}` filled in."""
    skip_bad_rows: bool = False
    """Whether unusable rows are left out with a warning. A named benchmark's always are."""

    @field_validator("prompt_template")
    @classmethod
    def _has_fields(cls, text: str | None) -> str | None:
        if text is not None and not PromptTemplate(text := with_newlines(text)).fields:
            raise ValueError("it has no field such as {question}, so every prompt would be the same")
        return text

    def reading(self, held_out: bool | None = None) -> Reading:
        names = filter(None, [self.question_column, self.answer_column, self.options_column])
        return replace(super().reading(held_out), names=tuple(names))


@dataclass(frozen=True)
class ProblemSet:
    name: str
    problems: Sequence[Problem]
    digest: str
    """The digest covers what the model and the grader see, so it is the same in any file, format or encoding."""


def load_problems(
    source: Spec, settings: DataSettings, held_out: bool, need_answers: bool = True, need_questions: bool = True
) -> ProblemSet:
    """Read a file, a folder, a hub id, a benchmark's name, `NAME=PATH`, or the name of generated problems."""
    problems: list[Problem] = []
    first, bad = None, 0
    digest = hashlib.sha256()
    copies: dict[bytes, bytes] = {}
    for found in _scan_as_written(source, settings, held_out, need_answers, need_questions):
        if isinstance(found, RowError):
            first, bad = first or found, bad + 1
            continue
        if found.images:  # Many questions may be about one picture, which is then held once.
            found = replace(found, images=tuple(copies.setdefault(image, image) for image in found.images))
        problems.append(_with_latex(found))
        content = [[(m.role, m.content) for m in found.messages], found.answer, found.grader, dict(found.grading)]
        digest.update(json.dumps(content, sort_keys=True).encode())
        for image in found.images:
            digest.update(hashlib.sha256(image).digest())
    if first:
        others = f" {bad - 1:,} more cannot be used either; `stridewise check` lists them." if bad > 1 else ""
        if not problems:
            raise InputError(f"{first}{others}")
        if not skips_bad_rows(source, settings):
            raise InputError(f"{first}{others} To go on without such rows, add --set skip_bad_rows=true.")
        warn(f"Left out {bad:,} of {bad + len(problems):,} rows. The first is {first}")
    if not problems:
        raise InputError(f"{source} has no problems in it. Each record needs a question and an answer.")
    name = name_of(source, settings)
    return ProblemSet(name, problems if _is_generated(source) else with_subjects(name, problems), digest.hexdigest())


def skips_bad_rows(source: Spec, settings: DataSettings) -> bool:
    """A named benchmark leaves out its unusable rows, from the hub or from a copy, since they are not the user's."""
    return settings.skip_bad_rows or _resolve(source, settings)[0] is not None


def training_rows(source: Spec, settings: DataSettings) -> tuple[Benchmark | None, Iterator[Row | RowError]]:
    """Return the benchmark that `source` names as `NAME` or `NAME=PATH`, if any, and the rows as they are."""
    if _is_generated(source) and not exists(source):
        raise InputError(f"{source} has problems with no worked solutions to learn from. Use it with `train`.")
    reading = settings.reading(held_out=False)
    if isinstance(source, ScriptObject) or exists(source) or not find_benchmark(source.partition("=")[0]):
        return None, _with_turns(scan_rows(source, reading), settings)
    benchmark, place = _resolve(source, settings)
    return benchmark, _rows(benchmark, place, reading)


def name_of(source: Spec, settings: DataSettings) -> str:
    """Return a short name for tables: the benchmark's or the file's, with the folder if the file is just `test`."""
    benchmark, place = _resolve(source, settings)
    if isinstance(place, ScriptObject):
        return benchmark.name if benchmark else str(place)
    if benchmark and (place != source or not exists(place)):
        return benchmark.name
    path = Path(place)
    if not exists(place):
        return place
    generic = path.stem.lower() in ("train", "test", "dev", "val", "valid", "validation", "data", "task")
    return f"{path.parent.name}/{path.name}" if generic and path.parent.name else path.name or path.resolve().name


def scan_problems(
    source: Spec, settings: DataSettings, held_out: bool, need_answers: bool = True, need_questions: bool = True
) -> Iterator[Problem | RowError]:
    """Yield the problems one by one, with an error in the place of each row that makes none."""
    for found in _scan_as_written(source, settings, held_out, need_answers, need_questions):
        yield found if isinstance(found, RowError) else _with_latex(found)


def _with_latex(problem: Problem) -> Problem:
    """Restore the prompt's lost LaTeX. The digest is taken before this, so that it depends on the file alone."""
    texts = [message.content for message in problem.messages]
    if (mended := latex.restored(texts)) is texts:
        return problem
    turns = zip(problem.messages, mended, strict=True)
    return replace(problem, messages=tuple(replace(message, content=text) for message, text in turns))


def _with_turns(rows: Iterator[Row | RowError], settings: DataSettings) -> Iterator[Row | RowError]:
    """A column that the user names is read as it is."""
    if settings.question_column:
        return rows
    return (with_turns(row) if isinstance(row, Row) else row for row in rows)


def _scan_as_written(
    source: Spec, settings: DataSettings, held_out: bool, need_answers: bool, need_questions: bool
) -> Iterator[Problem | RowError]:
    template = PromptTemplate(settings.prompt_template) if settings.prompt_template else None
    if _is_generated(source):
        generate = GENERATED.get(source) or partial(gym.problems, source, settings, instructed=not template)
        try:
            yield from (template.apply(problem) if template else problem for problem in generate(held_out))
        except Unusable as error:
            raise InputError(f"{source}: {error}") from None
        return
    benchmark, place = _resolve(source, settings)
    rows = _with_turns(_rows(benchmark, place, settings.reading(held_out)), settings)
    for first in rows:
        if isinstance(first, Row):
            break
        yield first
    else:
        return
    head = [first, *islice(rows, 0 if benchmark and benchmark.build else SAMPLE - 1)]
    sound = [row for row in head if isinstance(row, Row)]
    if benchmark is None and not (settings.question_column or settings.answer_column):
        benchmark = benchmarks.benchmark_of(first)
    if need_questions or benchmark or template or settings.question_column or _has_questions(sound):
        make = _maker(source, benchmark, sound, settings, need_answers)
    else:
        make = _maker_without_questions(source, sound, settings, need_answers)
    left_out: Counter[str] = Counter()
    for row in chain(head, rows):
        if isinstance(row, RowError):
            yield row
            continue
        try:
            problem = make(row)
            if benchmark and benchmark.finish:
                problem = benchmark.finish(problem)
            problem = _with_images(template.apply(problem) if template else problem, row)
            yield benchmark.instructed(problem) if benchmark and not template else problem
        except Unusable as error:
            yield RowError(row.where, str(error))
        except RowError as error:
            yield error
        except LeftOut as kind:
            left_out[str(kind)] += 1
    if left_out:
        kinds = ", ".join(f"{count} {kind}" for kind, count in left_out.most_common())
        note(f"{name_of(source, settings)}: left out {left_out.total()} problems with no checkable answer ({kinds}).")


def _is_generated(source: Spec) -> TypeGuard[str]:
    return isinstance(source, str) and (source in GENERATED or (gym.is_gym(source) and not exists(source)))


def _with_images(problem: Problem, row: Row) -> Problem:
    if problem.images:
        return problem
    messages, images = illustrated(problem.messages, row)
    return replace(problem, messages=messages, images=images) if images else problem


def _resolve(source: Spec, settings: DataSettings) -> tuple[Benchmark | None, Spec]:
    """Return the benchmark, if any, and the path or hub id to read."""
    general = benchmark_named(settings.benchmark) if settings.benchmark and not _is_generated(source) else None
    if isinstance(source, ScriptObject) or exists(source) or _is_generated(source):
        return general, source
    name, equals, place = source.partition("=")
    if equals and (find_benchmark(name) or exists(place)):
        return benchmark_named(name), place
    if named := find_benchmark(source):
        if not named.hub:
            raise InputError(f"{named.name} has no hub copy. Download it, and give its file as {named.name}=PATH.")
        return (general if general and general.hub == named.hub else named), named.hub
    if hosted := benchmark_at(source):
        return general or hosted, source if ":" in source else hosted.hub
    if source and not Path(source).suffix and "/" not in source:
        names = [*GENERATED, gym.NAME, *(benchmark.name for benchmark in BENCHMARKS)]
        raise InputError(f"'{source}' is no file, folder or benchmark. {suggest(source, names)}")
    return general, source


def _rows(benchmark: Benchmark | None, place: Spec, reading: Reading) -> Iterator[Row | RowError]:
    limit = MAX_TESTS if benchmark and benchmark.grader == "code" else MAX_RECORD
    reading = replace(reading, max_record=limit, needs=(*reading.names, *chain(*QUESTIONS), REQUESTS[0]))
    if isinstance(place, ScriptObject):
        return scan_rows(place, reading)
    if benchmark and place == benchmark.hub and (pattern := benchmarks.HUB_FILES.get(benchmark.name)):
        files, depth = fetch_files(place, pattern), pattern.count("/") + 1
        if benchmark.split and (reading.split not in (None, benchmark.split) or not reading.held_out):
            warn(f"{benchmark.name} is read from its split '{benchmark.split}', which is meant for evaluation.")
        return chain.from_iterable(scan_file(file, "/".join(file.parts[-depth:]), reading) for file in files)
    if benchmark and reading.held_out and not Path(place).expanduser().is_file():
        reading = replace(reading, split=reading.split or benchmark.split)
    return scan_rows(place, reading)


def _maker(
    source: Spec, benchmark: Benchmark | None, head: Sequence[Row], settings: DataSettings, need_answers: bool
) -> Callable[[Row], Problem]:
    if benchmark and benchmark.build:
        return benchmark.build
    columns = [settings.question_column, settings.answer_column, settings.options_column]
    if benchmark and not settings.benchmark:  # The flags may be meant for another source of the same run.
        columns = [name if name and find_column(head[0].columns, name) else None for name in columns]
    question, answer, options = columns
    fields = PromptTemplate(settings.prompt_template).fields if settings.prompt_template else None
    overrides = Overrides(question, answer, options, benchmark.grader if benchmark else None, need_answers, fields)
    return ProblemMaker(str(source), head, overrides).problem


def _has_questions(head: Sequence[Row]) -> bool:
    return any(find_column(row.columns, *chain(*QUESTIONS)) for row in head)


def _maker_without_questions(
    source: Spec, head: Sequence[Row], settings: DataSettings, need_answers: bool
) -> Callable[[Row], Problem]:
    """An agent or an environment poses such a record itself. Its JSON stands for it in hashes and reports."""

    def posed(row: Row) -> Row:
        record = json.dumps(row.columns, default=lambda value: type(value).__name__, ensure_ascii=False)
        return replace(row, columns={**row.columns, "question": f"Record {record}"})

    make = _maker(source, None, [posed(row) for row in head], settings, need_answers)
    return lambda row: replace(make(posed(row)), columns=row.columns)
