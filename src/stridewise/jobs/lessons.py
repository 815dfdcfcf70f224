"""Read what `sft` imitates, and tokenize it into examples."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from stridewise.config.configs import SftConfig
from stridewise.core.problems import Message, Problem
from stridewise.core.protocols import Tokenizer
from stridewise.core.rollouts import Group
from stridewise.core.seeds import derive
from stridewise.core.tool_format import Schema
from stridewise.jobs.data import environment_problems, without
from stridewise.methods.spec import Lesson, Teaching
from stridewise.runs.folder import RunFolder
from stridewise.tasks.data.demonstrations import Demonstration, from_records, from_rollouts
from stridewise.tasks.data.problems import ProblemSet, skips_bad_rows
from stridewise.tasks.data.readers.cells import Reading, RowError
from stridewise.tasks.data.readers.rows import read_rows
from stridewise.tasks.envs.sources import is_environment
from stridewise.utils import console
from stridewise.utils.errors import InputError


def read_lessons(config: SftConfig) -> ProblemSet | RunFolder | list[Demonstration]:
    """Return an environment's problems, an earlier run, or a file's records, before a tokenizer loads."""
    data = config.source
    if is_environment(data):
        return environment_problems(data, config.task, held_out=False, needs_expert=True)
    if isinstance(data, str) and (earlier := RunFolder(Path(data).expanduser())).begun:
        return earlier
    records = list(from_records(data, config.task.reading))
    faults = [(record, record.where, record.reason) for record in records if isinstance(record, RowError)]
    records = without(records, faults, skips_bad_rows(data, config.task.reading))
    return [record for record in records if isinstance(record, Demonstration)]


def examples_of(
    data: RunFolder | Sequence[Demonstration], config: SftConfig, tokenizer: Tokenizer, tools: Sequence[Schema]
) -> list[Group]:
    """Tokenize a run's right rollouts or a file's records."""
    name = str(config.source)
    if isinstance(data, RunFolder):
        stored = [str(data.rollouts(step)) for step in data.steps("rollouts")]
        rows = (row for file in stored for row in read_rows(file, Reading(exact_floats=True)))
        examples = list(from_rollouts(rows, tokenizer))
    else:
        skips = skips_bad_rows(config.source, config.task.reading)
        records = _taught(data, config.teaching, name, skips, config.seed) if config.teaching.on else data
        examples = _tokenized(records, name, skips, tokenizer, config.task.system_prompt, tools)
    return _fitting(examples, name, config.task.reading.skip_bad_rows, tokenizer.context)


def asked_in(records: Iterable[Demonstration]) -> Iterator[Problem]:
    """Yield each record's prompt, and what it asks before each earlier reply, such as a question before a tool call."""
    for record in records:
        conversation = Problem(record.where, record.messages, "", images=record.images)
        yield conversation
        for place, message in enumerate(record.messages):
            if place and message.role not in ("system", "user") and record.messages[place - 1].role == "user":
                yield replace(conversation, messages=record.messages[:place])


def _tokenized(
    records: Sequence[Demonstration],
    data: str,
    skips: bool,
    tokenizer: Tokenizer,
    system_prompt: str | None,
    tools: Sequence[Schema],
) -> list[Group]:
    examples: list[Group] = []
    faults = []
    untaught = 0
    for record in records:
        try:
            made = record.examples(tokenizer, system_prompt, tools)
        except InputError as error:
            faults.append((record, record.where, str(error)))
        else:
            examples += made
            untaught += not made
    without(records, faults, skips)
    if untaught:
        console.warn(f"{untaught:,} records of {data} are left out, since each of their replies has weight 0.")
    return examples


def _fitting(examples: Sequence[Group], data: str, skips: bool, context: int) -> list[Group]:
    if not examples:
        raise InputError(f"{data} holds nothing to imitate. Give prompts with responses, or a run with right rollouts.")
    faults = []
    for example in examples:
        length = max(len(row.prompt) + len(row.tokens) for row in example.rollouts[0].rows(example.prompt))
        if length > context:
            fault = f"it has {length:,} tokens, and the model's context is {context:,}"
            faults.append((example, example.problem.id, fault))
    return without(examples, faults, skips)


def digest_of(examples: Sequence[Group]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        for array in (example.prompt, example.rollouts[0].tokens, example.rollouts[0].mask):
            digest.update(len(array).to_bytes(8) + array.tobytes())
    return digest.hexdigest()


def _taught(
    records: Sequence[Demonstration], teaching: Teaching, data: str, skips: bool, seed: int
) -> list[Demonstration]:
    """Return what a method makes of the records: their new responses, and then the further exchanges."""
    learnt = [record for record in records if not record.marks or record.marks[-1] is not False]
    lessons: list[Lesson] = []
    faults = []
    for record in learnt:
        try:
            lessons.append(_lesson(record, teaching, seed, number=len(lessons)))
        except InputError as error:
            faults.append((record, record.where, str(error)))
    usable = without(learnt, faults, skips)
    teaching.check(lessons, data)

    rewritten = []
    further = []
    for record, lesson in zip(usable, lessons, strict=True):
        if lesson.response is not None:
            rewritten.append(_with_response(record, lesson.response))
        for prompt, response in lesson.exchanges:
            further.append(Demonstration(record.where, (Message("user", prompt),), response, images=record.images))
    return rewritten + further


def _lesson(record: Demonstration, teaching: Teaching, seed: int, number: int) -> Lesson:
    if record.no_loss:
        raise InputError(
            "--teach rewrites its response, so the spans of no_loss would not fit. Leave one of the two out"
        )
    return teaching.lesson(record.messages[-1].content, record.response, lambda purpose: derive(seed, purpose, number))


def _with_response(record: Demonstration, response: str) -> Demonstration:
    """The response takes the place of the reply and its reasoning. The prompt stays as it is."""
    turns = {place: fields for place, fields in record.extras.turns.items() if place < len(record.messages)}
    return replace(record, response=response, extras=replace(record.extras, turns=turns))
