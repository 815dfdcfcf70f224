"""Infers which columns hold a file's questions, answers and options, and makes each row's problem."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from string import ascii_uppercase
from typing import Any, TypeVar

from stridewise.core.problems import Message, Problem, with_question
from stridewise.tasks.data import choices, latex, programs, prompts
from stridewise.tasks.data import golds as gold_rules
from stridewise.tasks.data.conversations import is_conversation, question_of, read_messages, without_reply
from stridewise.tasks.data.fields import Overrides, Unusable, by_plain_name, nested, part_of
from stridewise.tasks.data.golds import golds_in, is_words
from stridewise.tasks.data.readers.cells import Row, RowError, cell_text, listed, plain_name
from stridewise.tasks.data.readers.names import (
    ANSWERS,
    CONTEXTS,
    OPTIONS,
    QUESTIONS,
    RARE_ANSWERS,
    REQUESTS,
    SYSTEMS,
    TESTS,
    WORKED,
)
from stridewise.tasks.data.suites import Suites, is_preamble
from stridewise.tasks.graders.settings import grader_name
from stridewise.utils.console import Warnings, warn
from stridewise.utils.errors import InputError, quoted

T = TypeVar("T")

_OPTION = re.compile(r"(?:option|choice|answer|op)?_?([a-j])|(?:option|choice)_?(\d\d?)")
_WRONG = re.compile(r"(?:(?:incorrect|wrong)_answers?|distractors?)_?\d*")
_WHOLE_PROMPTS = ("prompt", "messages", "conversations", "conversation")
"""Other trainers give these columns to the model as they are, so no context is put before them."""
_STEMS = ("stem", "question", "text", "statement")
_LIST_TYPE = re.compile(r"list|vector|tuple|array|sequence|matrix|(?<!un)ordered", re.IGNORECASE)
_ASKS_ORDER = re.compile(
    r"\b(?:(?:a|the|ordered) (?:list|pair|triple)|vector|tuple|array|coordinates|respectively|sort(?:ed)?"
    r"|in (?!any)(?:\w+ )?order(?! to))\b",
    re.IGNORECASE,
)


def _stem(value: Any) -> str | None:
    """Return the key of the text in a question that is an object, and not a turn of a conversation."""
    parts = by_plain_name(value) if isinstance(value := nested(value), Mapping) else {}
    return None if parts.keys() & {"role", "from"} else next((key for key in _STEMS if key in parts), None)


def _named_grader(value: Any) -> str:
    try:
        return grader_name(cell_text(value))
    except InputError as error:
        raise Unusable(str(error)) from None


class ColumnLayout:
    """The layout is inferred once, from a source's first rows, so that every row is read and graded alike."""

    def __init__(self, source: str, head: Sequence[Row], overrides: Overrides) -> None:
        self._source, self._overrides = source, overrides
        self._found = list(dict.fromkeys(key for row in head for key in row.columns))
        first = by_plain_name(head[0].columns)
        self._nested = next((name for name in QUESTIONS[0] if _stem(first.get(name))), None)
        has_other_question = any(name in first for rank in QUESTIONS for name in rank if name != "prompt")
        self._preamble = has_other_question and not overrides.question and is_preamble(first)
        self._head = [self._fields(row) for row in head]
        self._names = list(dict.fromkeys(name for fields in self._head for name in fields))
        self._questions = self._columns("question", overrides.question, QUESTIONS)
        if not self._questions and {"description", "public_tests"} <= set(self._names):  # CodeContests
            self._questions = ["description"]
        if shown := [name for name in overrides.template or () if self._is_filled(name)]:
            self._questions = [name for name in self._questions if name in shown] or self._questions[:1] or shown[:1]
        ranks = (*ANSWERS, *RARE_ANSWERS) if overrides.need_answers else ANSWERS
        self._answers = [n for n in self._columns("answer", overrides.answer, ranks) if n not in self._questions]
        if not self._answers and self._questions == ["q"] and "a" in self._names and "b" not in self._names:
            self._answers = ["a"]
        self._scored = not self._answers and "target_scores" in self._names
        self._options = self._columns("options", overrides.options, [OPTIONS])[:1]
        self._options = self._options or self._option_columns()  # It reads golds, which look at the options.
        self._wrong = [name for name in self._names if _WRONG.fullmatch(name)]
        self._suites = Suites(self._head, self._answers, overrides)
        self._tests = self._suites.columns
        if not self._questions:
            raise self._lacks("question")
        chats = any(len(messages) > 1 for messages in self._each(self._messages))
        if overrides.need_answers and not (self._answers or self._tests or self._scored or chats):
            raise self._lacks("answer")
        taken = self._questions + self._answers
        self._context = [name for name in self._names if name in (*CONTEXTS, "numbers") and name not in taken]
        if overrides.template is not None or self._questions[0] in _WHOLE_PROMPTS:
            self._context = [name for name in self._context if name == "numbers"]
        self._shown = self._questions + self._context + self._options + self._wrong
        keyed = [key for key in self._each(self._key) if key[0]]
        self._naming = choices.naming(source, [(gold, options) for gold, options in keyed if options])
        self._grader = overrides.grader or self._usual_grader([gold for gold, options in keyed if not options])
        self._warnings = Warnings()
        if not overrides.grader:
            self._survey()

    def problem(self, row: Row) -> Problem:
        fields = self._fields(row)
        grading = self._suites.grading(fields)
        self._require_intact(fields, row, has_gold=grading is None)
        messages = self._prompt(fields)
        if not [message for message in messages if message.role == "user" and message.content.strip()]:
            raise Unusable(self._empty("question", self._questions, row))
        question = question_of(messages)
        if grading is None and self._tests and not self._answers:
            grading = {"tests": [], "function": None}  # The grader reports it.
        if grading is not None:
            grading |= {"preamble": fields["preamble"]} if self._preamble and fields.get("preamble") else {}
            messages = with_question(messages, programs.with_interface(question, grading, fields))
            return Problem(row.where, messages, "", "code", grading, row.columns)
        golds = self._golds(fields)
        if not golds and self._overrides.need_answers and not self._scored:
            raise Unusable(self._empty("answer", self._answers, row))
        options, gold = self._choice(fields, question, golds)
        if options:
            messages = with_question(messages, choices.lettered(question, options))
            return Problem(row.where, messages, gold, "choice", {"options": options}, row.columns)
        grader = _named_grader(fields["grader"]) if fields.get("grader") else self._grader
        if len(gold) > 3 and not self._overrides.grader and (letter := choices.inline_letter(question, gold)):
            return Problem(row.where, messages, letter, "choice", {}, row.columns)
        if grader == "choice" and (count := choices.numbered_options(question, gold)):
            return Problem(
                row.where, messages, ascii_uppercase[int(gold) - 1], grader, {"numbered": count}, row.columns
            )
        if len(golds) > 1 and self._is_ordered(fields, question, grader, row):
            golds = [f"[{', '.join(golds)}]"]
        if grader == "text" and len(golds) > 1:
            return Problem(row.where, messages, gold, grader, {"aliases": golds[1:]}, row.columns)
        if grader == "math" and self._overrides.need_answers:
            gold_rules.require_maths(gold)
            if gold[0].isalpha() and "(" not in gold and is_words(gold):
                self._warn("words", row, f"the answer {quoted(gold)} has words in it, but the file is graded as maths.")
        return Problem(row.where, messages, ", ".join(golds), grader, {}, row.columns)

    def _fields(self, row: Row) -> Mapping[str, Any]:
        """Return the row by plain names. The parts of a question such as ARC's {stem, choices} become columns."""
        fields = by_plain_name(row.columns)
        if self._preamble:
            fields = {"preamble" if name == "prompt" else name: value for name, value in fields.items()}
        if self._nested and (stem := _stem(fields.get(self._nested))):
            parts = dict(by_plain_name(nested(fields[self._nested])))
            question = parts.pop(stem)
            return {**parts, **fields, self._nested: question}
        return fields

    def _warn(self, kind: str, row: Row, text: str) -> None:
        self._warnings.once(kind, f"{row.where}: {text}")

    def _require_intact(self, fields: Mapping[str, Any], row: Row, has_gold: bool) -> None:
        """Refuse a record whose gold would be misread, or whose LaTeX cannot be restored."""
        answers = self._answers if has_gold and self._overrides.need_answers else []
        if has_gold and self._overrides.need_answers and not self._answers:
            turns = nested(part_of(fields, self._questions[0]))
            if is_conversation(turns) and read_messages(turns)[-1].role == "assistant":
                gold_rules.require_plain(turns[-1])
        for name in self._shown + answers:
            written = part_of(fields, name)
            if isinstance(written, str) and (written.isdigit() or (name not in answers and written.isprintable())):
                continue
            value = latex.restored(written)
            latex.require_no_doubt(value)
            if value is not written:
                self._warn("latex", row, "single backslashes made control characters of its LaTeX, which is restored.")
            if name in answers:
                gold_rules.require_plain(value)
                if gold_rules.has_other_boxes(value):
                    self._warn("boxes", row, "its solution has different boxes far apart. Only the last is the gold.")

    def _prompt(self, fields: Mapping[str, Any]) -> tuple[Message, ...]:
        """Return the turns that the model is given, with their context, and with a prefill but without a reply."""
        messages = self._messages(fields)
        if messages and messages[-1].role == "assistant":
            gold_elsewhere = bool(self._answers or self._tests) or not self._overrides.need_answers
            gold = "".join(self._golds(fields)[:1]) if self._answers else ""
            in_prompt = self._questions[0] not in _WHOLE_PROMPTS[1:]
            if not (gold_elsewhere and gold_rules.is_prefill(messages[-1].content, gold, in_prompt)):
                messages = without_reply(messages)
        if self._context and (question := question_of(messages)):
            context = {name: fields.get(name) for name in self._context}
            messages = with_question(messages, prompts.with_context(question, context))
        if messages and messages[0].role != "system" and (system := self._system_prompt(fields)):
            messages = (Message("system", system), *messages)
        return messages

    def _system_prompt(self, fields: Mapping[str, Any]) -> str:
        """Return the record's system prompt, unless its column is already used in another way."""
        for name in SYSTEMS:
            if name in fields and name not in (*self._questions, *self._answers, *(self._overrides.template or ())):
                return prompts.system_turn(fields[name])
        return ""

    def _usual_grader(self, golds: Sequence[str]) -> str:
        """Choose the grader for the golds of rows without options. Among letters, a few may number their options."""
        letters = [gold for gold in golds if not gold.isdigit()]
        if self._overrides.need_answers and len(letters) < len(golds) and gold_rules.grader_for(letters) == "choice":
            numbered = sum(self._each(self._has_numbered_options))
            if numbered == len(golds) - len(letters):
                return "choice"
        return gold_rules.grader_for(golds)

    def _has_numbered_options(self, fields: Mapping[str, Any]) -> bool:
        return bool(choices.numbered_options(question_of(self._messages(fields)), "".join(self._golds(fields))))

    def _key(self, fields: Mapping[str, Any]) -> tuple[str, list[str]]:
        """Return a record's first gold and its options. A gold that names an option in the question counts as A."""
        if self._suites.in_gold(fields) is not None:
            return "", []
        gold, options = "".join(self._golds(fields)[:1]), self._read_options(fields)
        inline = not options and not gold.isdigit() and choices.inline_letter(question_of(self._messages(fields)), gold)
        return "A" if inline else gold, options

    def _choice(self, fields: Mapping[str, Any], question: str, golds: Sequence[str]) -> tuple[list[str], str]:
        """Return the options and the right one's letter, or no options and the first gold."""
        gold = golds[0] if golds else ""
        if self._scored:
            return choices.scored(fields.get("target_scores"))
        if self._wrong and gold and (wrong := self._wrong_answers(fields)):
            return choices.shuffled(question, gold, wrong)
        if (options := self._read_options(fields)) and gold:
            if len(golds) > 1:
                raise Unusable("it has several answers, and only one option can be right. Keep one.")
            gold = choices.letter_of(gold, options, self._naming)
        return options, gold

    def _is_ordered(self, fields: Mapping[str, Any], question: str, grader: str, row: Row) -> bool:
        """Return whether a list of golds is one answer whose order counts, as its type or its question says."""
        if any(_LIST_TYPE.search(cell_text(value)) for name, value in fields.items() if name.endswith("type")):
            return True
        if grader == "math" and not (ordered := bool(_ASKS_ORDER.search(question))):
            self._warn("list", row, 'a list of answers is graded in any order. If order counts, write it as "[1, 2]".')
        return grader == "math" and ordered

    def _survey(self) -> None:
        """Look for what no single row shows: unused columns, and answers that the questions give away."""
        records = []
        for fields in self._head[: prompts.SURVEYED]:
            with suppress(Unusable, RowError):
                records.append((fields, "\n".join(message.content for message in self._prompt(fields))))
        template = self._overrides.template or ()
        used = {name.split(".")[0] for name in (*self._shown, *self._answers, *template, "chat_template_kwargs")}
        used |= {*self._tests, *TESTS, "test_setup_code", "starter_code", "code", "preamble"} if self._tests else set()
        if self._questions == ["messages"]:  # The turns may have come from one of these.
            used |= {name for name in REQUESTS if isinstance(nested(self._head[0].get(name)), dict)}
        if not self._overrides.need_answers:  # A reward function gets every column.
            used |= set(self._names) - {*CONTEXTS, "table", "system", "system_prompt"}
        prompts.warn_of_unshown(self._source, records, used)
        if leaked := [name for name in template if name in self._answers]:
            warn(f"{self._source}: prompt_template shows the model the answer, in {{{leaked[0]}}}.")
        puzzle = self._answers == ["target"] or {"nums", "numbers"} & set(self._names)
        if puzzle and self._answers and self._overrides.need_answers and not self._overrides.answer and records[1:]:
            name = self._answers[0]
            if all(cell_text(fields.get(name)) in re.findall(r"\d+", prompt) for fields, prompt in records):
                raise InputError(
                    f"{self._source}: each question states its {quoted(name)}, so that is a goal to reach. "
                    f"{gold_rules.NEEDS_REWARD} If it is the answer, give --answer-column {name!r}."
                )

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
        return name.split(".")[0] in self._names and any(part_of(fields, name) is not None for fields in self._head)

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
            golds = ["".join(parts) for parts in self._golds_by_column(fields).values()]
            picks = (gold.strip("().").lower() in names or (len(names) > 2 and gold in values) for gold in golds)
            return any(picks) or is_words(values[0])

        # Columns a and b are as likely a sum's operands, unless the answers pick among them.
        return names if 2 * sum(self._each(picks_one)) > len(self._head) else []

    def _each(self, read: Callable[[Mapping[str, Any]], T]) -> Iterator[T]:
        for fields in self._head:
            with suppress(Unusable, RowError):
                yield read(fields)

    def _lacks(self, role: str) -> InputError:
        return InputError(
            f"{self._source}: no column of {role}s was found among {listed(self._found)}. "
            f"Name it with --{role}-column, or call it '{role}'. "
            "If a table has no header row, name its columns, as in --columns question,A,B,C,D,answer."
        )

    def _empty(self, role: str, names: Sequence[str], row: Row) -> str:
        if names and not {name.split(".")[0] for name in names} & self._fields(row).keys():
            return f"it has no {names[0]!r}, only {listed(row.columns)}. Add its {role} or delete the record."
        return f"its {role} is empty. Fill it in or delete the record."

    def _messages(self, fields: Mapping[str, Any]) -> tuple[Message, ...]:
        if len(self._questions) == 1:
            return read_messages(part_of(fields, self._questions[0]))
        found = {name: turns for name in self._questions if (turns := read_messages(part_of(fields, name)))}
        if len(found) < 2:
            return next(iter(found.values()), ())
        if found.keys() == {"instruction", "input"}:
            return (Message("user", "\n\n".join(turns[-1].content for turns in found.values())),)
        texts = {name: " ".join(" ".join(m.content for m in turns).split()) for name, turns in found.items()}
        fullest = max(texts, key=lambda name: len(texts[name]))
        if not all(text in texts[fullest] for text in texts.values()):
            raise Unusable(f"the columns {listed(found)} hold different questions. Name one with --question-column.")
        return found[fullest]

    def _golds_by_column(self, fields: Mapping[str, Any]) -> dict[str, list[str]]:
        try:
            if not self._answers and is_conversation(turns := nested(part_of(fields, self._questions[0]))):
                found = {self._questions[0]: golds_in(latex.restored(turns), True)}
            else:
                found = {n: golds_in(latex.restored(part_of(fields, n)), n in WORKED) for n in self._answers}
        except Unusable:
            if self._overrides.need_answers:
                raise
            return {}
        return {name: golds for name, golds in found.items() if golds}

    def _golds(self, fields: Mapping[str, Any]) -> list[str]:
        found = self._golds_by_column(fields)
        if len(found) > 1:
            # Where one column is the worked solution and another its result, the result is meant.
            found = {n: golds for n, golds in found.items() if len(golds[0].split()) < 12} or found
            if not gold_rules.agree(found.values()):
                firsts = [golds[0] for golds in found.values()]
                question = question_of(self._messages(fields))
                if letter := choices.common_letter(firsts, self._read_options(fields), question):
                    return [letter]
                raise Unusable(f"the columns {listed(found)} hold different answers. Name one with --answer-column.")
        golds = next(iter(found.values()), [])
        if self._options and len(golds) == 1 and golds[0].isdigit():
            return [choices.by_label(golds[0], part_of(fields, self._options[0]))]
        return golds

    def _read_options(self, fields: Mapping[str, Any]) -> list[str]:
        if not self._options:
            return []
        values = [latex.restored(part_of(fields, name)) for name in self._options]
        return choices.read_options(values[0] if len(values) == 1 else values)

    def _wrong_answers(self, fields: Mapping[str, Any]) -> list[str]:
        values = [latex.restored(fields.get(name)) for name in self._wrong]
        wrong = [cell_text(item) for value in values for item in (value if isinstance(value, list) else [value])]
        return list(filter(None, wrong))[:25]
