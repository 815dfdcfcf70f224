"""Completes a question with the other columns that belong in it, and finds what a prompt has lost.

In a prompt template, `{question}` has the options and no context, unless `{options}` or `{choices}` places them. Any
other field is a column, or a part of one such as `{extra_info.unit}`. A template replaces the last user turn and a
benchmark's instruction. It applies to held-out data and to `sft` too, but not to environments.
"""

import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from stridewise.core.problems import Problem, with_question
from stridewise.tasks.data import choices
from stridewise.tasks.data.conversations import is_conversation, question_of, read_messages, schemas_in
from stridewise.tasks.data.fields import Unusable, by_plain_name, nested, part_of
from stridewise.tasks.data.readers.cells import cell_text, listed, plain_name
from stridewise.tasks.data.readers.names import CONTEXTS, OPTIONS, UNSHOWN
from stridewise.tasks.data.readers.padding import unpadded
from stridewise.utils.console import warn
from stridewise.utils.errors import quoted

SURVEYED = 200
"""The search for unused columns looks at this many first rows."""
_FIELD = re.compile(r"(\{\{|\}\})|\\[a-zA-Z]+(?:\{[^{}]*\})+|(?<![\^_])\{([^\W\d][\w .-]*)\}")
"""A doubled brace, a LaTeX command with its arguments, or a field. So `\boxed{answer}` is no field."""
_WORKING = ("steps", "facts", "evidence", "decomposition")
"""As lists, these columns hold the parts of a solution."""
_NUMBER_SLOT = re.compile(r"\b(?:number|num|n)_?(\d\d?)\b", re.IGNORECASE)
_PLACEHOLDER = re.compile(r"\b(?:number|num)_?\d\b|[\[<]num[\]>]", re.IGNORECASE)


class PromptTemplate:
    """Fills `{column}` fields. `{question}` is the question as it was inferred, whatever its column is called."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.fields = [plain_name(found[2]) for found in _FIELD.finditer(text) if found[2]]

    def apply(self, problem: Problem) -> Problem:
        columns = {key: unpadded(problem.columns, key) for key in problem.columns}
        values = {**by_plain_name(columns), "question": problem.question}
        options = problem.grading.get("options") or ()
        if options and set(self.fields) & set(OPTIONS):
            values |= dict.fromkeys(OPTIONS, lines := choices.lettered("", options).strip())
            values["question"] = problem.question.removesuffix(f"\n\n{lines}")

        def fill(found: re.Match[str]) -> str:
            if not found[2]:  # Doubled braces are escapes, as in str.format, only where some of them open.
                return found[0][0] if found[1] and "{{" in self._text else found[0]
            name = plain_name(found[2])
            if (value := part_of(values, name)) is None and name not in values:
                raise Unusable(
                    f"prompt_template has {found[0]}, but its columns are {listed(problem.columns)}. "
                    "Name one of those, or double the braces."
                )
            return question_of(read_messages(value)) if is_conversation(value) else _as_shown(value)

        text = _FIELD.sub(fill, self._text)
        text = choices.lettered(text, options) if options else text
        return replace(problem, messages=with_question(problem.messages, text))


def _as_shown(value: Any) -> str:
    is_lines = isinstance(value, list) and all(isinstance(item, str) for item in value)
    return "\n".join(value) if is_lines else str(value).strip() if isinstance(value, str) else cell_text(value)


def with_context(question: str, fields: Mapping[str, Any]) -> str:
    """Put a passage before the question, unless it is there, and fill slots such as `number0` from `numbers`."""
    passages = [_as_shown(value) for name, value in fields.items() if name in CONTEXTS]
    question = "\n\n".join([*(text for text in passages if not _holds(question, text)), question])
    if not fields.get("numbers") or not (slots := [int(slot) for slot in _NUMBER_SLOT.findall(question)]):
        return question
    numbers = re.split(r"[\s,;]+", _as_shown(nested(fields["numbers"])))
    first = 1 if min(slots) > 0 and max(slots) == len(numbers) else 0
    if max(slots) - first >= len(numbers):
        raise Unusable(f"its question has a slot for number {max(slots)}, which its 'numbers' lack. Add it.")
    return _NUMBER_SLOT.sub(lambda slot: numbers[int(slot[1]) - first], question)


def _holds(prompt: str, text: str) -> bool:
    return text in prompt or "".join(text.split()) in "".join(prompt.split())


def _texts(value: Any) -> Iterator[str]:
    """Yield the texts in a value, however deep, but for those under a name that is not meant for the model."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _texts([part for key, part in value.items() if not UNSHOWN.search(plain_name(str(key)))])
    elif isinstance(value, list):
        for part in value:
            yield from _texts(part)


def system_turn(value: Any) -> str:
    """Return the text of a `system` column. A single word there is a label, as `metric` is, and no system prompt."""
    if not isinstance(value, str):
        return ""
    wide = sum(unicodedata.east_asian_width(letter) == "W" for letter in value[:20])  # Chinese has no spaces.
    is_prompt = len(value.split(maxsplit=1)) > 1 or wide > 2 or len(value) > 20
    return question_of(read_messages(value)) if is_prompt else ""


def warn_of_unshown(source: str, records: Sequence[tuple[Mapping[str, Any], str]], used: Collection[str]) -> None:
    """Name the placeholders left in the prompts, and the columns of long text that nothing uses.

    A record is a row's fields with the text of its prompt.
    """
    fix = 'Put the columns that it needs in prompt_template, such as "{%s} {question}".'
    for name in dict.fromkeys(name for fields, _ in records for name in fields if name not in used):
        if UNSHOWN.search(name) or (name in _WORKING and not isinstance(records[0][0].get(name), str)):
            continue
        filled = [(list(_texts(fields[name])), prompt) for fields, prompt in records if fields.get(name)]
        if "tool" in name and any(schemas_in(fields.get(name)) for fields, _ in records):
            continue
        always = name in (*CONTEXTS, "table", "system", "system_prompt")
        lost = sum(any((always or _is_long(t)) and not _holds(prompt, t) for t in texts) for texts, prompt in filled)
        slots = sum(any(found[2] == name for found in _FIELD.finditer(prompt.lower())) for _, prompt in filled)
        if 2 * max(lost, slots) > len(filled):
            warn(f"{source}: the column {quoted(name)} is not in the prompt, and no grader gets it. {fix % name}")
    slotted = [found[0] for _, prompt in records if (found := _PLACEHOLDER.search(prompt))]
    if 2 * len(slotted) > len(records):
        warn(f"{source}: the questions hold placeholders such as {quoted(slotted[0])}. {fix % 'numbers'}")


def _is_long(text: str) -> bool:
    """Return whether the text is a sentence, or too long for a label. A path, an address or a hash is neither."""
    if not text.isascii() and " " not in text:  # Chinese and Japanese have no spaces.
        return len(text) >= 15
    return text.count(" ") >= 4 and (len(text) >= 60 or text.rstrip()[-1:] in ".?!")
