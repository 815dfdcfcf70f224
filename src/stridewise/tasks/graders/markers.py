"""Find where a response marks its answer. Every search here takes time linear in the text."""

import re
from dataclasses import dataclass

LONGEST_ANSWER = 4000
"""No answer of more characters than this is parsed as mathematics."""

_BOX = re.compile(r"(?:\\|\x08(?=oxed)|(?<![A-Za-z])(?=boxed\{))(?:b?oxed|fbox|framebox)(?![A-Za-z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BARE_BOX = re.compile(r"[^$\n]{1,80}?(?=\$|\\[)\]]|\n)")
_BOX_OR = re.compile(r"\{(.*)\}[$)\]\\, ]{0,6}(?:or|\\text\{ ?or ?\})[$(\[\\ ]{0,6}(?:[a-z] ?= ?)?")
_TAG = re.compile(r"<(/?)answer>", re.IGNORECASE)
_HASHES = re.compile(r"(?<!#)####(?!#)")
_PHRASE = re.compile(
    r"(?<![a-z])answer(?:[*_]{0,3}(?: to (?:the|this|your) (?:question|problem))?\s{1,3}is\b(?!n['’]t)[*_]{0,3} ?[:：]?"
    r"|[*_}]{0,3} ?[:：])",
    re.IGNORECASE,
)
_TITLE = re.compile(
    r"(?:step|part|case|section|method|approach|example|solution|explanation|conclusion|summary|analysis|reasoning"
    r"|verification|check|final|answer|result|calculations?|problem|question|note)\b"
    r"|\d{1,2}[.):]\**\s+\**[a-z]{2}[^.]{0,80}$",
    re.IGNORECASE,
)
_LEAD = re.compile(r"(?:\n[-•] |\s|[*_]{1,3}(?=\s)|:|\}|```\w*\n)*+")
_DISPLAY = {"$$": "$$", "\\[": "\\]", "\\(": "\\)"}


@dataclass(frozen=True, slots=True)
class AnswerText:
    """Holds the text of a response after its reasoning has been removed."""

    text: str
    cut_off: bool = False
    strict: bool = False


@dataclass(frozen=True, slots=True)
class Marked:
    """Holds a marked answer, whose text is empty if the marker holds nothing or was cut off."""

    text: str
    enclosed: bool = True
    """A box or a tag says where it ends. After other markers, `text` is the rest of the line."""
    following: str = ""
    """This is all the text after the marker."""
    opens: bool = False
    """The marker is the first thing in the reply, where it may introduce a whole solution."""


def without_thinking(text: str, thinking: bool) -> str:
    """Return the text outside `<think>`, or nothing if the reasoning is still open."""
    if "think>" not in text:
        return "" if thinking else text
    first, *pieces = re.split("(</?think>)", text)
    outside = [] if thinking else [first]
    for tag, piece in zip(pieces[::2], pieces[1::2], strict=True):
        if tag == "</think>":
            if not thinking:  # The prompt opened the tag.
                outside.clear()
            outside.append(piece)
        thinking = tag == "<think>"
    return "" if thinking else "\n".join(outside)


def closing_brace(text: str, start: int) -> int | None:
    """Return the index of the brace that closes a group whose content begins at `start`."""
    depth = 1
    for found in _BRACE.finditer(text, start):
        depth += (found[0] == "{") - (found[0] == "}")
        if depth == 0:
            return found.start()
    return None


def marked_answer(reply: AnswerText) -> Marked | None:
    """Return the last box, else the last tag, else the last `####`, else the last "answer is" or "Answer:"."""
    return _box(reply) or _tag(reply) or _hashes(reply) or _phrase(reply)


def tagged(text: str) -> str | None:
    """Return the content of the last `<answer>`, if it is closed."""
    marked = _tag(AnswerText(text, cut_off=True))
    return marked.text if marked and marked.text else None


def _box(reply: AnswerText) -> Marked | None:
    text = reply.text
    first = min((place for word in ("oxed", "box") if (place := text.find(word)) >= 0), default=len(text))
    boxes = list(_BOX.finditer(text, max(first - len("\\frame"), 0)))
    while boxes:
        found = boxes.pop()
        start = found.end()
        if text.startswith("{", start):
            end = closing_brace(text, start + 1)
            answer = "" if end is None else text[start + 1 : end].strip()
            other = _BOX_OR.fullmatch(text[boxes[-1].end() : found.start()][:LONGEST_ANSWER]) if boxes else None
            is_hedge = answer and other and other[1].strip() != answer
            return Marked(f"{other[1]} or {answer}" if other and is_hedge else answer)
        if start == len(text):
            return Marked("")
        if (text[start].isdigit() or text[start] in "-\\") and (bare := _BARE_BOX.match(text, start)):
            return Marked(bare[0].strip())
    return None


def _tag(reply: AnswerText) -> Marked | None:
    end = None
    for found in reversed(list(_TAG.finditer(reply.text))):
        if found[1]:
            end = found.start()
        elif end is None:
            return Marked("")
        else:
            inside = reply.text[found.end() : end].strip()
            return _phrase(AnswerText(inside)) or Marked(inside)
    return None


def _hashes(reply: AnswerText) -> Marked | None:
    text = reply.text
    if "####" not in text:
        return None
    size = len(text.rstrip())
    for found in reversed(list(_HASHES.finditer(text))):
        line = text[found.end() : found.end() + 200].partition("\n")[0]
        title = line.strip(" \t\r*_")
        is_last = found.end() + len(line) >= size
        wordy = re.match(r"[^\W\d_]{2}|A [a-z]{3}", title) and title.lower() not in ("yes", "no", "true", "false")
        if not title and "####" in text[max(found.start() - 200, 0) : found.start()].rpartition("\n")[2]:
            continue  # These hashes close `#### 18 ####`.
        starts_line = text[max(found.start() - 4, 0) : found.start()].rpartition("\n")[2].strip() == ""
        if not (_TITLE.match(title) or title.endswith(":") or (wordy and starts_line and not is_last)):
            return _after(reply, found)
    return None


def _phrase(reply: AnswerText) -> Marked | None:
    found = list(_PHRASE.finditer(reply.text)) if "answer" in reply.text.lower() else []
    return _after(reply, found[-1]) if found else None


def _after(reply: AnswerText, marker: re.Match[str]) -> Marked:
    lead = _LEAD.match(reply.text, marker.end())
    following = reply.text[lead.end() if lead else marker.end() :]
    line, ended, _ = following.partition("\n")
    if (closer := _DISPLAY.get(following[:2])) and closer not in line[2:]:
        inside, ended, _ = following[2:].partition(closer)
        line = "$" + " ".join(inside.split()) + "$"
    if reply.cut_off and not ended:
        return Marked("")
    opens = not reply.text[: marker.start()].strip(" \n*#")
    return Marked(line.strip(), enclosed=False, following=following, opens=opens)
