"""Makes each row's problem from the parts that its layout finds: the prompt, the gold and the grader."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from string import ascii_uppercase
from typing import Any

from stridewise.core.problems import Message, Problem, with_question
from stridewise.tasks.data import choices, latex, programs, prompts
from stridewise.tasks.data import golds as gold_rules
from stridewise.tasks.data.conversations import is_conversation, question_of, read_messages, without_reply
from stridewise.tasks.data.fields import Overrides, Unusable, nested, part_of
from stridewise.tasks.data.golds import is_words
from stridewise.tasks.data.layouts import WHOLE_PROMPTS, ColumnLayout
from stridewise.tasks.data.readers.cells import Row, RowError, cell_text, listed
from stridewise.tasks.data.readers.names import CONTEXTS, REQUESTS, SYSTEMS, TESTS
from stridewise.tasks.graders.settings import grader_name
from stridewise.utils.console import Warnings, warn
from stridewise.utils.errors import InputError, quoted

_LIST_TYPE = re.compile(r"list|vector|tuple|array|sequence|matrix|(?<!un)ordered", re.IGNORECASE)
_ASKS_ORDER = re.compile(
    r"\b(?:(?:a|the|ordered) (?:list|pair|triple)|vector|tuple|array|coordinates|respectively|sort(?:ed)?"
    r"|in (?!any)(?:\w+ )?order(?! to))\b",
    re.IGNORECASE,
)


def _named_grader(value: Any) -> str:
    try:
        return grader_name(cell_text(value))
    except InputError as error:
        raise Unusable(str(error)) from None


class ProblemMaker:
    """The grader is chosen once, from a source's first rows, so that every row is graded alike."""

    def __init__(self, source: str, head: Sequence[Row], overrides: Overrides) -> None:
        self._source = source
        self._overrides = overrides
        self._layout = ColumnLayout(source, head, overrides)
        keyed = [key for key in self._layout.each(self._key) if key[0]]
        self._naming = choices.naming(source, [(gold, options) for gold, options in keyed if options])
        self._grader = overrides.grader or self._usual_grader([gold for gold, options in keyed if not options])
        self._warnings = Warnings()
        if not overrides.grader:
            self._survey()

    def problem(self, row: Row) -> Problem:
        fields = self._layout.fields(row)
        grading = self._layout.suites.grading(fields)
        self._require_intact(fields, row, has_gold=grading is None)
        messages = self._prompt(fields)
        if not [message for message in messages if message.role == "user" and message.content.strip()]:
            raise Unusable(self._empty("question", self._layout.question_columns, row))
        question = question_of(messages)
        if grading is None and self._layout.test_columns and not self._layout.answer_columns:
            grading = {"tests": [], "function": None}  # The grader reports it.
        if grading is not None:
            grading |= {"preamble": fields["preamble"]} if self._layout.has_preamble and fields.get("preamble") else {}
            messages = with_question(messages, programs.with_interface(question, grading, fields))
            return Problem(row.where, messages, "", "code", grading, row.columns)
        golds = self._layout.golds(fields)
        if not golds and self._overrides.need_answers and not self._layout.has_scored_options:
            raise Unusable(self._empty("answer", self._layout.answer_columns, row))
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

    def _warn(self, kind: str, row: Row, text: str) -> None:
        self._warnings.once(kind, f"{row.where}: {text}")

    def _require_intact(self, fields: Mapping[str, Any], row: Row, has_gold: bool) -> None:
        """Refuse a record whose gold would be misread, or whose LaTeX cannot be restored."""
        answers = self._layout.answer_columns if has_gold and self._overrides.need_answers else []
        if has_gold and self._overrides.need_answers and not self._layout.answer_columns:
            turns = nested(part_of(fields, self._layout.question_columns[0]))
            if is_conversation(turns) and read_messages(turns)[-1].role == "assistant":
                gold_rules.require_plain(turns[-1])
        for name in self._layout.shown_columns + answers:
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
        messages = self._layout.messages(fields)
        if messages and messages[-1].role == "assistant":
            has_gold_column = bool(self._layout.answer_columns or self._layout.test_columns)
            gold_elsewhere = has_gold_column or not self._overrides.need_answers
            gold = "".join(self._layout.golds(fields)[:1]) if self._layout.answer_columns else ""
            in_prompt = self._layout.question_columns[0] not in WHOLE_PROMPTS[1:]
            if not (gold_elsewhere and gold_rules.is_prefill(messages[-1].content, gold, in_prompt)):
                messages = without_reply(messages)
        if self._layout.context_columns and (question := question_of(messages)):
            context = {name: fields.get(name) for name in self._layout.context_columns}
            messages = with_question(messages, prompts.with_context(question, context))
        if messages and messages[0].role != "system" and (system := self._system_prompt(fields)):
            messages = (Message("system", system), *messages)
        return messages

    def _system_prompt(self, fields: Mapping[str, Any]) -> str:
        """Return the record's system prompt, unless its column is already used in another way."""
        used = (*self._layout.question_columns, *self._layout.answer_columns, *(self._overrides.template or ()))
        for name in SYSTEMS:
            if name in fields and name not in used:
                return prompts.system_turn(fields[name])
        return ""

    def _usual_grader(self, golds: Sequence[str]) -> str:
        """Choose the grader for the golds of rows without options. Among letters, a few may number their options."""
        letters = [gold for gold in golds if not gold.isdigit()]
        if self._overrides.need_answers and len(letters) < len(golds) and gold_rules.grader_for(letters) == "choice":
            numbered = sum(self._layout.each(self._has_numbered_options))
            if numbered == len(golds) - len(letters):
                return "choice"
        return gold_rules.grader_for(golds)

    def _has_numbered_options(self, fields: Mapping[str, Any]) -> bool:
        question = question_of(self._layout.messages(fields))
        return bool(choices.numbered_options(question, "".join(self._layout.golds(fields))))

    def _key(self, fields: Mapping[str, Any]) -> tuple[str, list[str]]:
        """Return a record's first gold and its options. A gold that names an option in the question counts as A."""
        if self._layout.suites.in_gold(fields) is not None:
            return "", []
        gold = "".join(self._layout.golds(fields)[:1])
        options = self._layout.options(fields)
        if options or gold.isdigit():
            return gold, options
        question = question_of(self._layout.messages(fields))
        return "A" if choices.inline_letter(question, gold) else gold, options

    def _choice(self, fields: Mapping[str, Any], question: str, golds: Sequence[str]) -> tuple[list[str], str]:
        """Return the options and the right one's letter, or no options and the first gold."""
        gold = golds[0] if golds else ""
        if self._layout.has_scored_options:
            return choices.scored(fields.get("target_scores"))
        if self._layout.wrong_answer_columns and gold and (wrong := self._layout.wrong_answers(fields)):
            return choices.shuffled(question, gold, wrong)
        if (options := self._layout.options(fields)) and gold:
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
        for fields in self._layout.head[: prompts.SURVEYED]:
            with suppress(Unusable, RowError):
                records.append((fields, "\n".join(message.content for message in self._prompt(fields))))
        prompts.warn_of_unshown(self._source, records, self._used_columns())
        if leaked := [name for name in self._overrides.template or () if name in self._layout.answer_columns]:
            warn(f"{self._source}: prompt_template shows the model the answer, in {{{leaked[0]}}}.")
        if self._overrides.need_answers and not self._overrides.answer and len(records) > 1:
            self._refuse_goals(records)

    def _used_columns(self) -> set[str]:
        layout = self._layout
        parts = (*layout.shown_columns, *layout.answer_columns, *(self._overrides.template or ()))
        used = {name.split(".")[0] for name in parts} | {"chat_template_kwargs"}
        if layout.test_columns:
            used |= {*layout.test_columns, *TESTS, "test_setup_code", "starter_code", "code", "preamble"}
        if layout.question_columns == ["messages"]:  # The turns may have come from one of these.
            used |= {name for name in REQUESTS if isinstance(nested(layout.head[0].get(name)), dict)}
        if not self._overrides.need_answers:  # A reward function gets every column.
            used |= set(layout.names) - {*CONTEXTS, "table", "system", "system_prompt"}
        return used

    def _refuse_goals(self, records: Sequence[tuple[Mapping[str, Any], str]]) -> None:
        """Refuse a puzzle whose every prompt states the value of its answer column."""
        answers = self._layout.answer_columns
        may_be_puzzle = answers == ["target"] or {"nums", "numbers"} & set(self._layout.names)
        if not (answers and may_be_puzzle):
            return
        name = answers[0]
        if all(cell_text(fields.get(name)) in re.findall(r"\d+", prompt) for fields, prompt in records):
            raise InputError(
                f"{self._source}: each question states its {quoted(name)}, so that is a goal to reach. "
                f"{gold_rules.NEEDS_REWARD} If it is the answer, give --answer-column {name!r}."
            )

    def _empty(self, role: str, names: Sequence[str], row: Row) -> str:
        if names and not {name.split(".")[0] for name in names} & self._layout.fields(row).keys():
            return f"it has no {names[0]!r}, only {listed(row.columns)}. Add its {role} or delete the record."
        return f"its {role} is empty. Fill it in or delete the record."
