"""Extracts the gold answer from a record's value, and chooses the grader for a file's golds.

The gold is what follows a closing `####`, else the last box, else the last `<answer>`, else what follows "answer is" or
"Answer:" on the last line, else the whole value.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from stridewise.tasks.data.conversations import final_reply
from stridewise.tasks.data.fields import Unusable, nested
from stridewise.tasks.data.readers.cells import cell_text, find_column
from stridewise.tasks.graders.markers import closing_brace
from stridewise.utils.errors import quoted

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_SPACING = re.compile(r"\\(?:text\w*|q?quad|[][(),; ])|[\s${}]")
_JOINING = re.compile(r"(?:[,;]|[,;]?(?:and|or))(?:\\?\w{1,6}=)?")
_UNFINISHED = re.compile(r"(?:<\w+>|:|\\boxed\{|```[a-z]+|\banswer is)\s*$")
_TAG = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_LAST_WORDS = re.compile(r"(?:\banswer is:?|\banswer:|^A:)\s*", re.IGNORECASE)
_SHEET_ERROR = re.compile(r"#(?:N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|CALC!|ERROR!|#+)")
_NOT_A_NUMBER = re.compile(r"nan|n/a|na|<na>|null|tbd|todo|[-–—?]+", re.IGNORECASE)
_EXCEL_DATE = re.compile(r"(?i)\d\d?-(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)")
_WORD = re.compile(r"[^\W\d_]{2}|[\u3040-\ud7ff]")
_MATHS = re.compile(r"[\\^=+*{}$<>|]|^[-−(\[.]*\d|\b(?:pi|sqrt|sin|cos|tan|log|ln|exp|inf)\b")
_GOLD_KEYS = ("ground_truth", "answer", "target", "value", "text", "content")
_CALL_TAG = re.compile(r"<(?:tool_call>|function[= ]|function_?calls?>|\|python_tag\|>|/response>\s*$)|\[TOOL_CALLS\]")
"""A gold that matches is a tool call, or the whole reply that ToolRL expects where no call is due."""
_PYTHON_CALL = re.compile(r"(?:\[[A-Za-z][\w. ]{2,60}|[a-z]{2,30}[_.][\w.]{2,60})\([A-Za-z_]\w* ?=(?s:.*)\)\]?\s*$")
_TASK_KEYS = (
    {"inputs", "outputs"},
    {"name", "arguments"},
    {"name", "parameters"},
    {"name", "args"},
    {"function", "type"},
    {"tool_calls"},
    {"func_name"},
    {"instruction_id"},
    {"instruction_id_list"},
)
"""An object with one of these sets of keys holds tests, a tool call, or the constraints that a reply must meet."""
NEEDS_REWARD = "No built-in grader can do that: give a --reward function."


def golds_in(value: Any, worked: bool) -> list[str]:
    """Return a value's answers: none, one, or those of a list. A `worked` value must mark its answer, or be one."""
    if isinstance(value, str) and value[:2] in ("['", '["', "{'", '{"'):
        parsed = nested(value)
        if isinstance(parsed, list) or (isinstance(parsed, dict) and "ground_truth" in parsed):
            value = parsed
    if isinstance(value, dict):
        filled = [name for name, part in value.items() if part is not None]
        key = find_column(filled, *_GOLD_KEYS) or find_column(value, *_GOLD_KEYS)
        if key is None:
            shown = quoted(cell_text(value))
            raise Unusable(f"its answer is an object, {shown}. Give the answer as text, or a --reward function.")
        return golds_in(value[key], worked) + golds_in(value.get("aliases"), False)
    if isinstance(value, list):
        if value and isinstance(value[0], Mapping):
            if not _are_turns(value[-1:]):
                shown = quoted(cell_text(value))
                raise Unusable(f"its answer is a list of objects, {shown}. Give it as text, or a --reward function.")
            stated = value[-1].get("ground_truth") if isinstance(value[-1], Mapping) else None
            return golds_in(final_reply(value), True) if stated is None else golds_in(stated, False)
        parts = [[cell_text([item])] if isinstance(item, list) else golds_in(item, worked) for item in value]
        golds = [gold for part in parts for gold in part]
        return golds[:1] if worked else golds
    text = cell_text(value)
    if _SHEET_ERROR.fullmatch(text):
        raise Unusable(f"its answer is the spreadsheet error {text}. Fix the cell.")
    gold = _marked(text) if len(text) > 3 and not text.isdigit() else None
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
    if boxes := _boxes(text):
        return ", ".join(dict.fromkeys(boxes[-1]))
    if "</answer>" in text and (tags := _TAG.findall(text)):
        return tags[-1]
    *working, last = _LAST_WORDS.split(text.rpartition("\n")[2])
    return last.rstrip().removesuffix(".") if working and last else None


def _boxes(text: str) -> list[list[str]]:
    """Return the boxes' contents in groups. Boxes that only "and", "or" or a comma joins are parts of one answer."""
    groups: list[list[str]] = []
    end = 0
    for box in list(_BOX.finditer(text))[-20:]:
        between = _SPACING.sub("", text[end : box.start()])
        if text[box.end() : box.end() + 1] != "{":
            content = re.split(r"[$\s]", text[box.end() :], maxsplit=1)[0].rstrip(".,")
            end = box.end() + len(content)
        elif (closing := closing_brace(text, box.end() + 1)) is not None:
            content, end = text[box.end() + 1 : closing], closing + 1
        elif _BOX.search(text, box.end()):
            content = ""
        else:
            raise Unusable("its last \\boxed{ is never closed. Close it.")
        # A bare "or" may also give one number in two forms, as in 1/2 or 0.5.
        respelt = groups and between.endswith("or") and re.search(r"frac|sqrt|[./%^]", groups[-1][-1] + content)
        if respelt or not (groups and _JOINING.fullmatch(between)):
            groups.append([])
        groups[-1].append(content.strip())
    return groups


def has_other_boxes(value: Any) -> bool:
    """Return whether a solution boxes something that its gold leaves out."""
    groups = _boxes(value) if isinstance(value, str) and value.count("\\boxed") > 1 and "####" not in value else []
    return any(content and content not in groups[-1] for group in groups for content in group)


def is_prefill(text: str, gold: str, in_prompt: bool) -> bool:
    """Return whether a final assistant turn is the start of the response, and not a whole reply."""
    if _UNFINISHED.search(text[-40:]) or text.count("<think>") > text.count("</think>"):
        return True
    gives_gold = bool(gold and re.search(rf"(?<!\w){re.escape(gold)}(?!\w)", text))
    return in_prompt and bool(text.strip()) and not gives_gold and _marked(text) is None


def require_plain(value: Any) -> None:
    """Refuse a gold that is no answer to compare: a puzzle such as Countdown's, a tool call, or a list of rules."""
    value = nested(value)
    if _is_task(value):
        raise Unusable(f"its answer, {quoted(cell_text(value))}, is a call or a task to check. {NEEDS_REWARD}")
    if isinstance(value, dict):
        require_plain(value.get("ground_truth"))
    elif isinstance(value, list):
        for item in value[-1:] if _are_turns(value) else value:
            require_plain(item)


def _is_task(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_CALL_TAG.search(value) or _PYTHON_CALL.match(value)) and _marked(value) is None
    if isinstance(value, list):  # BFCL writes each call as {name: {argument: [values]}}.
        return bool(value) and all(
            isinstance(item, dict) and list(map(type, item.values())) == [dict] for item in value
        )
    if not isinstance(value, dict):
        return False
    keys = {key for key, part in value.items() if part is not None and part != []} - {"style", "aliases"}
    is_puzzle = "target" in keys and len(keys) > 1 and "ground_truth" not in keys
    return is_puzzle or any(task_keys <= keys for task_keys in _TASK_KEYS) or _is_task(value.get("content"))


def _are_turns(items: list[Any]) -> bool:
    return all(isinstance(item, Mapping) and find_column(item, "role", "from", "ground_truth") for item in items)


def agree(golds: Iterable[Sequence[str]]) -> bool:
    """Return whether several columns spell one answer, as `0.5` and `$\\frac{1}{2}$` do."""
    return len({_normal_form("".join(parts)) for parts in golds}) == 1


def _normal_form(gold: str) -> str | Fraction:
    text = re.sub(r"[\s,$]|\\left|\\right|(?<=\\)[dt](?=frac)", "", gold).removesuffix(".")
    number = re.sub(r"\\frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text) if re.match(r"-?\\frac", text) else text
    if re.fullmatch(r"-?\d{1,50}(?:\.\d{1,50}|/[1-9]\d{0,50})?", number):
        return Fraction(number)
    return text.casefold() if is_words(text) else text


def is_words(gold: str) -> bool:
    return bool(_WORD.search(gold)) and not _MATHS.search(gold)


def grader_for(golds: Iterable[str]) -> str:
    """Return `choice` if all answers are letters, `text` if most are words or punctuation, and else `math`."""
    known = [gold for gold in golds if not _NOT_A_NUMBER.fullmatch(gold)]
    if known and all(re.fullmatch(r"\(?[A-J]\)?|\([K-Z]\)", gold) for gold in known):
        return "choice"
    texts = sum(is_words(gold) or not re.search(r"[\w\\∞∅]", gold) for gold in known)
    return "text" if 2 * texts > len(known) else "math"


def require_maths(gold: str) -> None:
    if _NOT_A_NUMBER.fullmatch(gold):
        raise Unusable(f"its answer, {quoted(gold)}, stands for a missing value. Fill it in or delete the record.")
    if _EXCEL_DATE.fullmatch(gold):
        raise Unusable(f"its answer, {quoted(gold)}, is a date, which Excel makes of entries such as 1/2. Retype it.")
