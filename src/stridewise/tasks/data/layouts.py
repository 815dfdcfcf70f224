"""Infers which columns hold a file's questions, answers and options, and reads those parts of a row."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from stridewise.core.problems import Message
from stridewise.tasks.data import choices, latex
from stridewise.tasks.data import golds as gold_rules
from stridewise.tasks.data.conversations import is_conversation, question_of, read_messages
from stridewise.tasks.data.fields import Overrides, Unusable, by_plain_name, nested, part_of
from stridewise.tasks.data.golds import golds_in, is_words
from stridewise.tasks.data.readers.cells import Row, RowError, cell_text, listed, plain_name
from stridewise.tasks.data.readers.names import ANSWERS, CONTEXTS, OPTIONS, QUESTIONS, RARE_ANSWERS, WORKED
from stridewise.tasks.data.suites import Suites, is_preamble
from stridewise.utils.errors import InputError, quoted

T = TypeVar("T")

_OPTION = re.compile(r"(?:option|choice|answer|op)?_?([a-j])|(?:option|choice)_?(\d\d?)")
_WRONG = re.compile(r"(?:(?:incorrect|wrong)_answers?|distractors?)_?\d*")
WHOLE_PROMPTS = ("prompt", "messages", "conversations", "conversation")
"""Other trainers give these columns to the model as they are, so no context is put before them."""
_STEMS = ("stem", "question", "text", "statement")


def _stem(value: Any) -> str | None:
    """Return the key of the text in a question that is an object, and not a turn of a conversation."""
    parts = by_plain_name(value) if isinstance(value := nested(value), Mapping) else {}
    return None if parts.keys() & {"role", "from"} else next((key for key in _STEMS if key in parts), None)


class ColumnLayout:
    """The layout is inferred once, from a source's first rows, so that every row is read alike."""

    def __init__(self, source: str, head: Sequence[Row], overrides: Overrides) -> None:
        self._source = source
        self._overrides = overrides
        self._found = list(dict.fromkeys(key for row in head for key in row.columns))
        first = by_plain_name(head[0].columns)
        self._nested = next((name for name in QUESTIONS[0] if _stem(first.get(name))), None)
        has_other_question = any(name in first for rank in QUESTIONS for name in rank if name != "prompt")
        self.has_preamble = has_other_question and not overrides.question and is_preamble(first)
        self.head = [self.fields(row) for row in head]
        self.names = list(dict.fromkeys(name for fields in self.head for name in fields))
        self.question_columns = self._find_questions()
        self.answer_columns = self._find_answers()
        self.has_scored_options = not self.answer_columns and "target_scores" in self.names
        self._option_columns = self._columns("options", overrides.options, [OPTIONS])[:1]
        if not self._option_columns:  # This search reads golds, which need the attribute to be set.
            self._option_columns = self._lettered_columns()
        self.wrong_answer_columns = [name for name in self.names if _WRONG.fullmatch(name)]
        self.suites = Suites(self.head, self.answer_columns, overrides)
        self.test_columns = self.suites.columns
        if not self.question_columns:
            raise self._lacks("question")
        has_chats = any(len(messages) > 1 for messages in self.each(self.messages))
        has_golds = self.answer_columns or self.test_columns or self.has_scored_options or has_chats
        if overrides.need_answers and not has_golds:
            raise self._lacks("answer")
        taken = self.question_columns + self.answer_columns
        self.context_columns = [name for name in self.names if name in (*CONTEXTS, "numbers") and name not in taken]
        if overrides.template is not None or self.question_columns[0] in WHOLE_PROMPTS:
            self.context_columns = [name for name in self.context_columns if name == "numbers"]
        self.shown_columns = (
            self.question_columns + self.context_columns + self._option_columns + self.wrong_answer_columns
        )

    def fields(self, row: Row) -> Mapping[str, Any]:
        """Return the row by plain names. The parts of a question such as ARC's {stem, choices} become columns."""
        fields = by_plain_name(row.columns)
        if self.has_preamble:
            fields = {"preamble" if name == "prompt" else name: value for name, value in fields.items()}
        if self._nested and (stem := _stem(fields.get(self._nested))):
            parts = dict(by_plain_name(nested(fields[self._nested])))
            question = parts.pop(stem)
            return {**parts, **fields, self._nested: question}
        return fields

    def each(self, read: Callable[[Mapping[str, Any]], T]) -> Iterator[T]:
        """Yield what `read` makes of each of the first rows, but for those that are unusable."""
        for fields in self.head:
            with suppress(Unusable, RowError):
                yield read(fields)

    def messages(self, fields: Mapping[str, Any]) -> tuple[Message, ...]:
        if len(self.question_columns) == 1:
            return read_messages(part_of(fields, self.question_columns[0]))
        found = {name: turns for name in self.question_columns if (turns := read_messages(part_of(fields, name)))}
        if len(found) < 2:
            return next(iter(found.values()), ())
        if found.keys() == {"instruction", "input"}:
            return (Message("user", "\n\n".join(turns[-1].content for turns in found.values())),)
        texts = {name: " ".join(" ".join(m.content for m in turns).split()) for name, turns in found.items()}
        fullest = max(texts, key=lambda name: len(texts[name]))
        if not all(text in texts[fullest] for text in texts.values()):
            raise Unusable(f"the columns {listed(found)} hold different questions. Name one with --question-column.")
        return found[fullest]

    def golds(self, fields: Mapping[str, Any]) -> list[str]:
        found = self._golds_by_column(fields)
        if len(found) > 1:
            # Where one column is the worked solution and another its result, the result is meant.
            found = {n: golds for n, golds in found.items() if len(golds[0].split()) < 12} or found
            if not gold_rules.agree(found.values()):
                firsts = [golds[0] for golds in found.values()]
                question = question_of(self.messages(fields))
                if letter := choices.common_letter(firsts, self.options(fields), question):
                    return [letter]
                raise Unusable(f"the columns {listed(found)} hold different answers. Name one with --answer-column.")
        golds = next(iter(found.values()), [])
        if self._option_columns and len(golds) == 1 and golds[0].isdigit():
            return [choices.by_label(golds[0], part_of(fields, self._option_columns[0]))]
        return golds

    def options(self, fields: Mapping[str, Any]) -> list[str]:
        if not self._option_columns:
            return []
        values = [latex.restored(part_of(fields, name)) for name in self._option_columns]
        return choices.read_options(values[0] if len(values) == 1 else values)

    def wrong_answers(self, fields: Mapping[str, Any]) -> list[str]:
        values = [latex.restored(fields.get(name)) for name in self.wrong_answer_columns]
        wrong = [cell_text(item) for value in values for item in (value if isinstance(value, list) else [value])]
        return list(filter(None, wrong))[:25]

    def _find_questions(self) -> list[str]:
        columns = self._columns("question", self._overrides.question, QUESTIONS)
        if not columns and {"description", "public_tests"} <= set(self.names):  # CodeContests
            columns = ["description"]
        if in_template := [name for name in self._overrides.template or () if self._is_filled(name)]:
            return [name for name in columns if name in in_template] or columns[:1] or in_template[:1]
        return columns

    def _find_answers(self) -> list[str]:
        ranks = (*ANSWERS, *RARE_ANSWERS) if self._overrides.need_answers else ANSWERS
        candidates = self._columns("answer", self._overrides.answer, ranks)
        columns = [name for name in candidates if name not in self.question_columns]
        if not columns and self.question_columns == ["q"] and "a" in self.names and "b" not in self.names:
            return ["a"]
        return columns

    def _columns(self, role: str, named: str | None, ranks: Sequence[Sequence[str]]) -> list[str]:
        if named is None:
            filled = [[name for name in rank if self._is_filled(name)] for rank in ranks]
            return next(filter(None, filled), [])
        name = plain_name(named)
        if name not in self.names and not self._is_filled(name):
            raise InputError(
                f"{self._source} has no column {quoted(named)}. Set {role}_column to one of: {listed(self._found)}."
            )
        return [name]

    def _is_filled(self, name: str) -> bool:
        """Return whether the column has a value that is not null. Empty text is no reason to take another column."""
        return name.split(".")[0] in self.names and any(part_of(fields, name) is not None for fields in self.head)

    def _lettered_columns(self) -> list[str]:
        """Find columns such as A to D, or option_1 to option_4."""
        found = {m[1] or m[2].zfill(2): name for name in self.names if (m := _OPTION.fullmatch(name))}
        names = [found[key] for key in sorted(found) if found[key] not in self.question_columns + self.answer_columns]
        if not ({"a", "b"} <= found.keys() or {"01", "02"} <= found.keys()):
            return []
        if not all(len(name) == 1 for name in names):
            return names

        def picks_one(fields: Mapping[str, Any]) -> bool:
            values = [cell_text(fields.get(name)) for name in names]
            golds = ["".join(parts) for parts in self._golds_by_column(fields).values()]
            picks = (gold.strip("().").lower() in names or (len(names) > 2 and gold in values) for gold in golds)
            return any(picks) or is_words(values[0])

        # Columns a and b are as likely a sum's operands, unless the answers pick among them.
        return names if 2 * sum(self.each(picks_one)) > len(self.head) else []

    def _lacks(self, role: str) -> InputError:
        return InputError(
            f"{self._source}: no column of {role}s was found among {listed(self._found)}. "
            f"Name it with --{role}-column, or call it '{role}'. "
            "If a table has no header row, name its columns, as in --columns question,A,B,C,D,answer."
        )

    def _golds_by_column(self, fields: Mapping[str, Any]) -> dict[str, list[str]]:
        try:
            if not self.answer_columns and is_conversation(turns := nested(part_of(fields, self.question_columns[0]))):
                found = {self.question_columns[0]: golds_in(latex.restored(turns), True)}
            else:
                found = {n: golds_in(latex.restored(part_of(fields, n)), n in WORKED) for n in self.answer_columns}
        except Unusable:
            if self._overrides.need_answers:
                raise
            return {}
        return {name: golds for name, golds in found.items() if golds}
