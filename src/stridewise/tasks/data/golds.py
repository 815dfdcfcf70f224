"""Extracts the gold answer from a record's value, and chooses the grader for a file's golds."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from stridewise.tasks.data.conversations import final_reply
from stridewise.tasks.data.fields import Unusable, nested
from stridewise.tasks.data.readers.cells import cell_text, find_column
from stridewise.tasks.graders.markers import closing_brace
from stridewise.utils.errors import quoted

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_TAG = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_LAST_WORDS = re.compile(r"(?:\banswer is:?|\banswer:|^A:)\s*", re.IGNORECASE)
_SHEET_ERROR = re.compile(r"#(?:N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|CALC!|ERROR!|#+)")
_NOT_A_NUMBER = re.compile(r"nan|n/a|na|<na>|null|tbd|todo|[-–—?]+", re.IGNORECASE)
_EXCEL_DATE = re.compile(r"(?i)\d\d?-(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)")
_WORD = re.compile(r"[^\W\d_]{2}|[\u3040-\ud7ff]")
_MATHS = re.compile(r"[\\^=+*{}$<>|]|^[-−(\[.]*\d|\b(?:pi|sqrt|sin|cos|tan|log|ln|exp|inf)\b")


def golds_in(value: Any, worked: bool) -> list[str]:
    """Return a value's answers: none, one, or those of a list. A `worked` value must mark its answer, or be one."""
    if isinstance(value, str) and value[:2] in ("['", '["', "{'", '{"'):
        parsed = nested(value)
        if isinstance(parsed, list) or (isinstance(parsed, dict) and "ground_truth" in parsed):
            value = parsed
    if isinstance(value, Mapping):
        key = find_column(value, "ground_truth", "answer", "target", "value", "text", "content")
        if key is None:
            raise Unusable(f"its answer is an object, {quoted(cell_text(value))}. Give the answer as text.")
        return golds_in(value[key], worked) + golds_in(value.get("aliases"), False)
    if isinstance(value, list):
        if value and isinstance(value[0], Mapping):
            return golds_in(final_reply(value), True)
        parts = [[cell_text([item])] if isinstance(item, list) else golds_in(item, worked) for item in value]
        golds = [gold for part in parts for gold in part]
        return golds[:1] if worked else golds
    text = cell_text(value)
    if _SHEET_ERROR.fullmatch(text):
        raise Unusable(f"its answer is the spreadsheet error {text}. Fix the cell.")
    gold = _marked(text) if len(text) > 3 else None
    if gold is None and worked and _is_working(text):
        raise Unusable(
            "its solution marks no answer. Put the answer in \\boxed{}, after ####, or in a column called 'answer'."
        )
    gold = text if gold is None else cell_text(gold)
    return [gold] if gold else []


def _is_working(text: str) -> bool:
    words = re.findall(r"(?<![\\\w{])[^\W\d_]{2,}", text[:2000])
    return len(text) > 300 or len(words) > 6 or (bool(words) and "\n" in text)


def _marked(text: str) -> str | None:
    before, hashes, after = text.rpartition("####")
    if hashes and "\n" not in after.strip() and "\\boxed" not in after and (after or before):
        return after
    if boxes := list(_BOX.finditer(text)):
        return _boxed(text, boxes[-1].end())
    if "</answer>" in text and (tags := _TAG.findall(text)):
        return tags[-1]
    *working, last = _LAST_WORDS.split(text.rpartition("\n")[2])
    return last.rstrip().removesuffix(".") if working and last else None


def _boxed(text: str, start: int) -> str:
    if text[start : start + 1] != "{":
        return re.split(r"[$\s]", text[start:], maxsplit=1)[0].rstrip(".,")
    if (end := closing_brace(text, start + 1)) is None:
        raise Unusable("its last \\boxed{ is never closed. Close it.")
    return text[start + 1 : end]


def is_words(gold: str) -> bool:
    return bool(_WORD.search(gold)) and not _MATHS.search(gold)


def grader_for(golds: Iterable[str]) -> str:
    """Return `choice` if all answers are letters such as B, `text` if most are words, and else `math`."""
    known = [gold for gold in golds if not _NOT_A_NUMBER.fullmatch(gold)]
    if known and all(re.fullmatch(r"\(?[A-J]\)?", gold) for gold in known):
        return "choice"
    return "text" if 2 * sum(map(is_words, known)) > len(known) else "math"


def require_maths(gold: str) -> None:
    if _NOT_A_NUMBER.fullmatch(gold):
        raise Unusable(f"its answer, {quoted(gold)}, stands for a missing value. Fill it in or delete the record.")
    if _EXCEL_DATE.fullmatch(gold):
        raise Unusable(f"its answer, {quoted(gold)}, is a date, which Excel makes of entries such as 1/2. Retype it.")
