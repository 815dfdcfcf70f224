"""Infers which columns hold a file's questions, answers and options, and makes each row's problem."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

from stridewise.core.types import Message, Problem
from stridewise.tasks.data import choices, programs
from stridewise.tasks.data.conversations import (
    final_reply,
    is_conversation,
    read_messages,
    with_question,
    without_reply,
)
from stridewise.tasks.data.fields import Unusable, nested
from stridewise.tasks.data.golds import golds_in, grader_for, is_words, require_maths
from stridewise.tasks.data.readers.cells import Row, RowError, cell_text, listed, plain_name
from stridewise.tasks.data.readers.names import ANSWERS, OPTIONS, QUESTIONS, TESTS, WORKED
from stridewise.tasks.graders.settings import grader_name
from stridewise.utils.console import warn
from stridewise.utils.errors import InputError, quoted

T = TypeVar("T")

_OPTION = re.compile(r"(?:option|choice|answer|op)?_?([a-j])|(?:option|choice)_?(\d\d?)")
_WRONG = re.compile(r"(?:(?:incorrect|wrong)_answers?|distractors?)_?\d*")
_UNSHOWN = re.compile(r"context|passage|table|system|system_prompt")


@dataclass(frozen=True)
class Overrides:
    """Holds what the user or a benchmark has specified. The rest is inferred."""

    question: str | None = None
    answer: str | None = None
    options: str | None = None
    grader: str | None = None
    need_answers: bool = True


@lru_cache(maxsize=256)
def _plain_names(keys: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(plain_name, keys))


def _fields(row: Row) -> dict[str, Any]:
    """Key the row by plain names. If it has both `answer` and `Answer`, keep the one that is filled in."""
    names = _plain_names(tuple(row.columns))
    fields = dict(zip(names, row.columns.values(), strict=True))
    if len(fields) < len(names):
        for name, value in zip(names, row.columns.values(), strict=True):
            if fields[name] in (None, ""):
                fields[name] = value
    return fields


def _get(fields: Mapping[str, Any], name: str) -> Any:
    """Return a column, or a part of one such as `extra_info.answer`."""
    if name in fields or "." not in name:
        return fields.get(name)
    outer, inner = name.split(".", 1)
    value = nested(fields.get(outer))
    return _get({plain_name(str(key)): part for key, part in value.items()}, inner) if isinstance(value, dict) else None


def _named_grader(value: Any) -> str:
    try:
        return grader_name(cell_text(value))
    except InputError as error:
        raise Unusable(str(error)) from None


class ColumnLayout:
    """The layout is inferred once, from a source's first rows, so that every row is read and graded alike."""

    def __init__(self, source: str, head: Sequence[Row], overrides: Overrides) -> None:
        self._source, self._overrides = source, overrides
        self._head = [_fields(row) for row in head]
        self._found = list(dict.fromkeys(key for row in head for key in row.columns))
        self._names = list(dict.fromkeys(map(plain_name, self._found)))
        self._questions = self._columns("question", overrides.question, QUESTIONS)
        self._answers = [n for n in self._columns("answer", overrides.answer, ANSWERS) if n not in self._questions]
        if not self._answers and self._questions == ["q"] and "a" in self._names and "b" not in self._names:
            self._answers = ["a"]
        self._options = self._columns("options", overrides.options, [OPTIONS])[:1] or self._option_columns()
        self._wrong = [name for name in self._names if _WRONG.fullmatch(name)]
        self._tests = next((name for name in TESTS if name in self._names and not overrides.answer), None)
        if overrides.grader or not any(map(self._has_tests, self._head[:20])):
            self._tests = None
        if not self._questions:
            raise self._lacks("question")
        chats = any(len(messages) > 1 for messages in self._each(self._messages))
        if overrides.need_answers and not (self._answers or self._tests or chats):
            raise self._lacks("answer")
        keyed = list(self._each(lambda fields: (self._golds(fields)[:1], self._read_options(fields))))
        self._naming = choices.naming(source, [(gold[0], options) for gold, options in keyed if gold and options])
        self._grader = overrides.grader or grader_for(gold[0] for gold, options in keyed if gold and not options)
        self._warned_of_words = False
        self._warn_of_unshown()

    def problem(self, row: Row) -> Problem:
        fields = _fields(row)
        messages = without_reply(self._messages(fields))
        if not any(message.role == "user" and message.content.strip() for message in messages):
            raise Unusable(self._empty("question", self._questions, row))
        if self._tests and (self._has_tests(fields) or not self._answers):
            return Problem(row.where, messages, "", "code", self._grading(fields), row.columns)
        golds = self._golds(fields)
        if not golds and self._overrides.need_answers:
            raise Unusable(self._empty("answer", self._answers, row))
        gold = golds[0] if golds else ""
        if self._wrong and gold and (wrong := self._wrong_answers(fields)):
            options, gold = choices.shuffled(messages[-1].content, gold, wrong)
        elif (options := self._read_options(fields)) and gold:
            if len(golds) > 1:
                raise Unusable("it has several answers, and only one option can be right. Keep one.")
            gold = choices.letter_of(gold, options, self._naming)
        if options:
            messages = with_question(messages, choices.lettered(messages[-1].content, options))
            return Problem(row.where, messages, gold, "choice", {"options": options}, row.columns)
        grader = _named_grader(fields["grader"]) if fields.get("grader") else self._grader
        if grader == "text" and len(golds) > 1:
            return Problem(row.where, messages, gold, grader, {"aliases": golds[1:]}, row.columns)
        if grader == "math" and self._overrides.need_answers:
            require_maths(gold)
            if not self._warned_of_words and gold[0].isalpha() and "(" not in gold and is_words(gold):
                self._warned_of_words = True
                warn(f"{row.where}: the answer {quoted(gold)} has words in it, but this file is graded as maths.")
        return Problem(row.where, messages, ", ".join(golds), grader, {}, row.columns)

    def _columns(self, role: str, named: str | None, ranks: Sequence[Sequence[str]]) -> list[str]:
        if named is None:
            filled = [[name for name in rank if self._is_filled(name)] for rank in ranks]
            return next(filter(None, filled), [])
        name = plain_name(named)
        if name not in self._names and not self._is_filled(name):
            raise InputError(
                f"{self._source} has no column {quoted(named)}. Set {role}_column to one of: {listed(self._found)}."
            )
        return [name]

    def _is_filled(self, name: str) -> bool:
        """Return whether the column has a value that is not null. Empty text is no reason to take another column."""
        return name.split(".")[0] in self._names and any(_get(fields, name) is not None for fields in self._head)

    def _option_columns(self) -> list[str]:
        """Find columns such as A to D, or option_1 to option_4."""
        found = {m[1] or m[2].zfill(2): name for name in self._names if (m := _OPTION.fullmatch(name))}
        names = [found[key] for key in sorted(found) if found[key] not in self._questions + self._answers]
        if not ({"a", "b"} <= found.keys() or {"01", "02"} <= found.keys()):
            return []
        if not all(len(name) == 1 for name in names):
            return names

        def picks_one(fields: Mapping[str, Any]) -> bool:
            values = [cell_text(fields.get(name)) for name in names]
            gold = "".join(self._golds(fields))
            return gold.strip("().").lower() in names or (len(names) > 2 and gold in values) or is_words(values[0])

        # Columns a and b are as likely a sum's operands, unless the answers pick among them.
        return names if 2 * sum(self._each(picks_one)) > len(self._head) else []

    def _each(self, read: Callable[[dict[str, Any]], T]) -> Iterator[T]:
        for fields in self._head:
            with suppress(Unusable, RowError):
                yield read(fields)

    def _lacks(self, role: str) -> InputError:
        return InputError(
            f"{self._source}: no column of {role}s was found among {listed(self._found)}. "
            f"Name it with --{role}-column, or call it '{role}'. A table needs a header row."
        )

    def _empty(self, role: str, names: Sequence[str], row: Row) -> str:
        if names and not {name.split(".")[0] for name in names} & _fields(row).keys():
            return f"it has no {names[0]!r}, only {listed(row.columns)}. Add its {role} or delete the record."
        return f"its {role} is empty. Fill it in or delete the record."

    def _messages(self, fields: Mapping[str, Any]) -> tuple[Message, ...]:
        found = {name: turns for name in self._questions if (turns := read_messages(_get(fields, name)))}
        if len(found) < 2:
            return next(iter(found.values()), ())
        if found.keys() == {"instruction", "input"}:
            return (Message("user", "\n\n".join(turns[-1].content for turns in found.values())),)
        texts = {name: " ".join(" ".join(m.content for m in turns).split()) for name, turns in found.items()}
        fullest = max(texts, key=lambda name: len(texts[name]))
        if not all(text in texts[fullest] for text in texts.values()):
            raise Unusable(f"the columns {listed(found)} hold different questions. Name one with --question-column.")
        return found[fullest]

    def _golds(self, fields: Mapping[str, Any]) -> list[str]:
        try:
            found = {n: golds for n in self._answers if (golds := golds_in(_get(fields, n), n in WORKED))}
            if not self._answers and is_conversation(turns := nested(_get(fields, self._questions[0]))):
                return golds_in(final_reply(turns), True)
        except Unusable:
            if self._overrides.need_answers:
                raise
            return []
        if len(found) > 1:
            # Where one column is the worked solution and another its result, the result is meant.
            found = {n: golds for n, golds in found.items() if len(golds[0].split()) < 12} or found
            if len({"".join("".join(golds).split()).replace(",", "") for golds in found.values()}) > 1:
                raise Unusable(f"the columns {listed(found)} hold different answers. Name one with --answer-column.")
        return next(iter(found.values()), [])

    def _read_options(self, fields: Mapping[str, Any]) -> list[str]:
        if not self._options:
            return []
        values = [_get(fields, name) for name in self._options]
        return choices.read_options(values[0] if len(values) == 1 else values)

    def _wrong_answers(self, fields: Mapping[str, Any]) -> list[str]:
        values = [fields.get(name) for name in self._wrong]
        wrong = [cell_text(item) for value in values for item in (value if isinstance(value, list) else [value])]
        return list(filter(None, wrong))[:25]

    def _grading(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return programs.grading_of(fields.get(self._tests or ""), fields)

    def _has_tests(self, fields: Mapping[str, Any]) -> bool:
        try:
            return any(self._grading(fields).values())
        except Unusable:
            return False

    def _warn_of_unshown(self) -> None:
        unshown = [
            name
            for name in self._names
            if _UNSHOWN.fullmatch(name)
            and name not in self._questions + self._answers
            and any(fields.get(name) for fields in self._head)
        ]
        if unshown and not self._overrides.grader:
            warn(f"{self._source}: the model sees only the question, and not {listed(unshown)}.")
