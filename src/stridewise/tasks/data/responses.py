"""Read a file of stored responses, each of which comes with the gold answer or the tests of its problem."""

from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

from stridewise.core.problems import Message, Problem
from stridewise.tasks.data import choices, programs
from stridewise.tasks.data.conversations import final_reply, is_conversation, read_messages, without_reply
from stridewise.tasks.data.fields import Unusable, optional
from stridewise.tasks.data.golds import golds_in, grader_for
from stridewise.tasks.data.problems import ReadingSettings
from stridewise.tasks.data.readers.cells import Row, RowError, cell_text, find_column, listed
from stridewise.tasks.data.readers.names import ANSWERS, OPTIONS, QUESTIONS, TESTS, WORKED
from stridewise.tasks.data.readers.rows import read_rows
from stridewise.tasks.graders.manager import Completion
from stridewise.tasks.graders.settings import grader_name
from stridewise.utils.errors import InputError

_RESPONSES = ("response", "completion", "prediction", "generation", "model_output")
_GOLDS = tuple(name for rank in ANSWERS for name in rank if name not in _RESPONSES)


def read_responses(file: str, settings: ReadingSettings, override: str | None, needs_gold: bool) -> list[Completion]:
    """Return the responses in the file's order. `override` names a grader for all of them."""
    rows = list(read_rows(file, replace(settings.reading(), names=_RESPONSES)))
    if not rows:
        raise InputError(f"{file} has no records. Each needs an 'answer' and a 'response'.")
    usual = override or _usual_grader(rows)
    return [_response(row, override, usual, needs_gold) for row in rows]


def _usual_grader(rows: list[Row]) -> str:
    """Infer the grader of the records that name none."""
    golds: list[str] = []
    for row in rows:
        with suppress(Unusable, RowError):
            golds += [] if optional(row.columns, "grader") else _golds(row)[:1]
    return grader_for(golds)


def _golds(row: Row, required: bool = True) -> list[str]:
    with nullcontext() if required else suppress(Unusable):
        for name in _GOLDS:
            if golds := golds_in(optional(row.columns, name), name in WORKED):
                return golds
    return []


def _response(row: Row, override: str | None, usual: str, needs_gold: bool) -> Completion:
    try:
        problem = _problem(row, override, usual, needs_gold)
        column = find_column(row.columns, *_RESPONSES)
        if column is None:
            raise Unusable(f"it has no 'response', only {listed(row.columns)}. Put the model's text in that column.")
        text = _text(row.columns[column])
    except RowError:
        raise
    except (Unusable, InputError) as error:
        raise RowError(row.where, str(error)) from None
    cut_off = cell_text(optional(row.columns, "cut_off")).lower() in ("true", "1")
    prompt = optional(row.columns, "prompt")
    return Completion(problem, text, cut_off, thinking=isinstance(prompt, str) and prompt.rstrip().endswith("<think>"))


def _text(value: Any) -> str:
    if isinstance(value, list) and is_conversation(value):
        return final_reply(value)
    if isinstance(value, list | dict):
        raise Unusable("its response is not a text. Give each response a record of its own.")
    return str(value) if isinstance(value, str) else cell_text(value)


def _problem(row: Row, override: str | None, usual: str, needs_gold: bool) -> Problem:
    columns = row.columns
    own = cell_text(optional(columns, "grader"))
    tests = optional(columns, *TESTS)
    name = override or (grader_name(own) if own else "code" if tests and not _golds(row) else usual)
    grading: dict[str, Any] = {}
    if name == "code":
        gold, grading = "", programs.grading_of(tests, columns)
    elif name in ("code-output", "code-input"):
        grading = {key: _source(optional(columns, key)) for key in ("code", "input", "output") if key in columns}
        gold = _source(optional(columns, "answer", name.removeprefix("code-")))
    else:
        golds = _golds(row, needs_gold)
        gold = golds[0] if golds and name == "text" else ", ".join(golds)
        grading = _grading(row, name, golds)
    if needs_gold and not gold and name not in ("code", "code-input"):
        raise Unusable(f"it has no 'answer' among {listed(columns)}, or that is empty. Put the gold answer there.")
    return Problem(row.where, _messages(row), gold, name, grading, columns)


def _source(value: Any) -> str:
    return str(value) if isinstance(value, str) else "" if value is None else repr(value)


def _grading(row: Row, grader: str, golds: list[str]) -> dict[str, Any]:
    if grader == "choice":
        return {"options": choices.read_options(optional(row.columns, *OPTIONS))}
    if grader == "text":
        return {"aliases": golds[1:]}
    if grader == "table":
        return {"qsubtype": cell_text(optional(row.columns, "qsubtype"))}
    return {}


def _messages(row: Row) -> tuple[Message, ...]:
    """Only reward functions see the question, so one that cannot be read is not an error."""
    with suppress(Unusable):
        return without_reply(read_messages(optional(row.columns, *(name for rank in QUESTIONS for name in rank))))
    return ()
