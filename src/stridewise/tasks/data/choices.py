"""Reads a multiple-choice record's options, and finds which of them its answer names.

The gold may be a letter, an option's text, both, or its number if the file shows whether it counts from 0 or 1.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from string import ascii_uppercase as LETTERS
from typing import Any

from stridewise.tasks.data.fields import Unusable, nested
from stridewise.tasks.data.readers.cells import cell_text
from stridewise.utils.console import warn
from stridewise.utils.errors import InputError, quoted

_LABEL = re.compile(r"\(?([A-Za-z])[.):]\s*")
_LETTER = re.compile(r"(?i)(?:option |choice )?\(?([a-z])[.):]?")
_LABELLED_B = re.compile(r"[Bb][.):\]]")
_NUMBER_LABEL = re.compile(r"(?<!\S)[(\[]?([1-9])(?:[)\]]|[.:](?!\d))")
_SPACING = re.compile(r"[\s${}]")


def read_options(value: Any) -> list[str]:
    """Read options from a list, an object by letter, or a cell with line ends, bars or semicolons between them."""
    value = nested(value)
    if isinstance(value, dict):
        value = value["text"] if "text" in value else [value[key] for key in sorted(value, key=str)]
    if isinstance(value, str) and value.strip():
        mark = next((mark for mark in ("\n", "|", ";") if mark in value.strip()), None)
        value = value.split(mark) if mark else re.split(r"(?<!\s),?\s++(?=\(?[B-Zb-z]\)|[B-Z]\. )", value)
        value = [part for part in value if part.strip()]
    if not isinstance(value, list):
        return []
    options = [_option_text(item) for item in value]
    while options and not options[-1]:
        options.pop()
    if options and not (2 <= len(options) <= len(LETTERS) and all(options)):
        raise Unusable(f"its options, {quoted(str(options))}, are not 2 to 26 texts. Give a list, or one to a line.")
    labels = [found for option in options if (found := _LABEL.match(option))]
    if "".join(label[1] for label in labels).upper() == LETTERS[: len(options)]:
        return [option[label.end() :] or option for option, label in zip(options, labels, strict=True)]
    return options


def _option_text(item: Any) -> str:
    """Read an option, which may be an object such as {"label": "A", "text": "ice"} or {"A": "ice"}."""
    if not isinstance(item, dict):
        return cell_text(item)
    filled = [part for part in item.values() if part is not None]
    by_letter = len(filled) <= 1 and all(len(str(key)) == 1 for key in item)
    return cell_text(filled if by_letter else item.get("text", item))


def by_label(gold: str, options: Any) -> str:
    """Return the letter of the option that labels itself with this number, as some of ARC's do, or else the gold."""
    value = nested(options)
    items = [item.get("label") for item in value if isinstance(item, dict)] if isinstance(value, list) else []
    labels = [cell_text(label) for label in (value.get("label") or () if isinstance(value, dict) else items)][:26]
    return LETTERS[labels.index(gold)] if gold in labels else gold


def shuffled(question: str, right: str, wrong: Sequence[str]) -> tuple[list[str], str]:
    """Return the options in an order that depends on the question alone, and the right one's letter."""
    options = [right, *wrong]
    order = sorted(range(len(options)), key=lambda i: hashlib.sha256(f"{i} {question}".encode()).digest())
    return [options[index] for index in order], LETTERS[order.index(0)]


def _lists(question: str, letter: str, option: str = "") -> bool:
    """Return whether the question shows this letter as a label, followed by this option."""
    labels = re.finditer(rf"[{letter.upper()}{letter.lower()}](?<![A-Za-z\d].)[.):\]]", question)
    following = (question[label.end() : label.end() + 2 * len(option) + 20] for label in labels)
    return any(_SPACING.sub("", text).startswith(_SPACING.sub("", option)) for text in following)


def inline_letter(question: str, gold: str) -> str | None:
    """Return the letter of a gold such as `(L)` or `B. -3`, if it names an option that the question itself lists."""
    found = _LABEL.match(gold) or _LETTER.fullmatch(gold)
    if found and _lists(question, "A") and _lists(question, "B") and _lists(question, found[1], gold[found.end() :]):
        return found[1].upper()
    return None


def numbered_options(question: str, gold: str) -> int:
    """Return how many options the question lists as 1), 2) and so on, if the gold is one of those numbers, or 0."""
    if not re.fullmatch("[1-9]", gold):
        return 0
    count = 0
    for number in map(int, _NUMBER_LABEL.findall(question)):
        if number in (1, count + 1):
            count = number
    return count if count >= max(2, int(gold)) else 0


def common_letter(golds: Sequence[str], options: Sequence[str], question: str) -> str | None:
    """Return the letter of the one option that all the golds name, whether by its letter, text or number."""
    if options:
        named = [set(_readings(gold, options).values()) for gold in golds]
        common = set.intersection(*named)
        return LETTERS[common.pop()] if len(common) == 1 else None
    letters = {inline_letter(question, gold) for gold in golds} - {None}
    letter = letters.pop() if len(letters) == 1 else None
    texts = [gold for gold in golds if not inline_letter(question, gold)]
    return letter if letter and all(_lists(question, letter, text) for text in texts) else None


def scored(scores: Any) -> tuple[list[str], str]:
    """Return the options and the right letter from an object that scores each option, as in BIG-bench."""
    scores = nested(scores)
    if isinstance(scores, dict):  # Parquet gives each record the keys of all, with nulls.
        scores = {option: score for option, score in scores.items() if isinstance(score, int | float)}
        best = [place for place, score in enumerate(scores.values()) if score == max(scores.values())]
        if len(best) == 1:
            return read_options(list(scores)), LETTERS[best[0]]
    raise Unusable("its target_scores do not give one option the highest score. Fix them or delete the record.")


def lettered(question: str, options: Sequence[str]) -> str:
    """Append the options to the question, unless it already lists them."""
    if _LABELLED_B.search(question) and all(
        _lists(question, letter, option) for letter, option in zip(LETTERS, options, strict=False)
    ):
        return question
    return f"{question}\n\n" + "\n".join(f"{LETTERS[index]}. {option}" for index, option in enumerate(options))


def _readings(gold: str, options: Sequence[str]) -> dict[str, int]:
    """Return the index of the option that an answer names, under each way of naming that fits."""
    found = {}
    folded = [option.casefold() for option in options]
    if letter := _LETTER.fullmatch(gold):
        found["letter"] = LETTERS.index(letter[1].upper())
    elif (label := _LABEL.match(gold)) and gold[label.end() :].casefold() in folded:
        found["letter"] = LETTERS.index(label[1].upper())
    if gold.casefold() in folded:
        found["text"] = options.index(gold) if gold in options else folded.index(gold.casefold())
    if number := re.fullmatch(r"(\d\d?)(?:\.0)?", gold):
        found |= {"number from 0": int(number[1]), "number from 1": int(number[1]) - 1}
    return {way: index for way, index in found.items() if 0 <= index < len(options)}


def naming(source: str, records: Iterable[tuple[str, Sequence[str]]]) -> str:
    """Return how a file's answers name their options, which is the way that fits most records."""
    fits = Counter(way for gold, options in records for way in _readings(gold, options))
    most = max(fits.values(), default=0)
    best = [way for way in ("letter", "text", "number from 0", "number from 1") if fits[way] == most]
    if best == ["number from 0", "number from 1"]:
        raise InputError(
            f"{source}: the answers are the numbers of options, but none shows whether they count from 0 or from 1. "
            "Write them as letters."
        )
    if best[0] == "text" and len(best) > 1:
        warn(f"{source}: the answers are read as the options' texts, though they could be their numbers.")
    return best[0]


def letter_of(gold: str, options: Sequence[str], way: str) -> str:
    if way == "letter" and len(gold) == 1 and gold in LETTERS[: len(options)]:
        return gold
    found = _readings(gold, options)
    for tried in way, "letter", "text":
        if tried in found:
            return LETTERS[found[tried]]
    raise Unusable(f"its answer, {quoted(gold)}, is none of its {len(options)} options. Give the right one's letter.")
