"""Find where a response marks its answer. Every search here takes time linear in the text.

Reasoning that is never closed has no answer, and neither has a last box that is empty or unclosed. In a response that
was cut off, an unmarked answer never counts, and `####` or "answer is" counts only if its line has ended.
"""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from stridewise.core.problems import Problem
from stridewise.tasks.graders.commitment import GUESSING, RETRACTING, sentences

LONGEST_ANSWER = 4000
"""No answer of more characters than this is parsed as mathematics."""

_BOX = re.compile(r"(?:\\|\x08(?=oxed)|(?<![A-Za-z])(?=boxed\{))(?:b?oxed|fbox|framebox)(?![A-Za-z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BARE_BOX = re.compile(r"[^$\n]{1,80}?(?=\$|\\[)\]]|\n)")
_REASONING = re.compile(
    r"[<\[◁]\|?(?:(?P<end>/|end_(?:of_)?)|(?:begin|start)_(?:of_)?)?(?:seed:)?"
    r"(?P<name>think|thinking|thoughts?|reasoning|scratchpad|working_out)\|?[>\]▷]"
    r"|<\|channel\|?>(?:analysis|thought)|(?P<final><\|channel\|>final(?:<\|message\|>)?|<channel\|>)",
    re.IGNORECASE,
)
_JOINING = re.compile(r"(?:\\q?quad|\\text|\band\b|also|[和及]|\n ?\d\d?[.)]|\([b-e]\)|\\item|[^\w=≈→⇒])*+")
_CONCLUDING = re.compile(r"\b(?:so|thus|hence|therefore|final|then|equivalently)\b|\.\s+(?:The|This|We)\b", re.I)
_NAMING = re.compile(r"(?<![\w+*/^}-])(?<![-+*/] )[A-Za-z](?:_\{?\d\}?)? ?= ?\$?$")
_OFFERED_TOGETHER = re.compile(r"\d(?:,?(?:or|and)|[,;])#|#[^#=]{1,40}?(?:,?or|and|[,;](?!\d{3}))-?[\d\\]")
"""With # for a box and no spaces, this finds a value that is listed before or after the box."""
_TAG = re.compile(r"<(/?)answer>", re.IGNORECASE)
_HASHES = re.compile(r"(?<!#)####(?!#)")
_PHRASE = re.compile(
    r"(?<![a-z])answer(?:[*_]{0,3}(?: to (?:the|this|your) (?:question|problem))?\s{1,3}is\b(?!n['’]t)[*_]{0,3} ?[:：]?"
    r"|[*_}]{0,3} ?[:：])",
    re.IGNORECASE,
)
_CHINESE_PHRASE = re.compile(
    r"(?:答案|正确选项|正確選項)[*_]{0,3}(?:(?:应该?|應該?|就)?[是为為选選] ?[:：]?| ?[:：】])"
    r"|(?:故|因此|所以|应)[选選][:：]?(?= ?\W?[A-J])|答[:：](?= ?[A-J]\W*$)"
)
_TITLE = re.compile(
    r"(?:step|part|case|section|method|approach|example|solution|explanation|conclusion|summary|analysis|reasoning"
    r"|verification|check|final|answer|result|calculations?|problem|question|note)\b"
    r"|\d{1,2}[.):]\**\s+\**[a-z]{2}[^.]{0,80}$",
    re.IGNORECASE,
)
_LEAD = re.compile(r"(?:\n[-•] |\s|[*_]{1,3}(?=\s)|:|```\w*\n)*+")
_IN_GROUP = re.compile(r"\{[^{}]*$")
_DISPLAY = {"$$": "$$", "\\[": "\\]", "\\(": "\\)"}


class AnswerText(NamedTuple):
    """Holds the text of a response after its reasoning has been removed."""

    text: str
    cut_off: bool = False
    strict: bool = False
    problem: Problem | None = None
    """The search for an answer may use the options and the form of the gold, but not its values."""

    @property
    def gold(self) -> str:
        return self.problem.answer if self.problem and self.problem.grader == "math" else ""

    @property
    def values_wanted(self) -> int:
        return _count_values(self.gold)


class Marked(NamedTuple):
    """Holds a marked answer, whose text is empty if the marker holds nothing or was cut off."""

    text: str
    enclosed: bool = True
    """A box or a tag says where it ends. After other markers, `text` is the rest of the line."""
    following: str = ""
    """All the text after the marker."""
    opens: bool = False
    """The marker is the first thing in the reply, where it may introduce a whole solution."""
    preceding: str = ""

    @property
    def surroundings(self) -> tuple[str, str]:
        """The text just before and just after the answer, each as one sentence without the answer's delimiters."""
        before = self.preceding[-80:].rstrip(" $*\\([")
        after = re.sub(r"^(?:[$*]|\\[)\]])+", "", self.following[:200])
        return ", ".join(sentences(before)), " " + ", ".join(sentences(after))


def without_thinking(text: str, thinking: bool) -> str:
    """Return the text outside `<think>` and other models' reasoning tags, or nothing if the reasoning is still open."""
    if not (thinking or "<" in text or "[" in text or "◁" in text):
        return text
    outside: list[str] = []
    start, opened = 0, "think" if thinking else None
    for tag in _REASONING.finditer(text):
        name = (tag["name"] or "channel").lower()
        if tag[0].startswith("[") and not tag[0].isupper():
            continue  # This is an index in a program, such as `scores[thought]`.
        if not (tag["end"] or tag["final"]):
            if not opened:
                outside.append(text[start : tag.start()])
                opened = name
        elif opened in (name, None):
            outside = outside if opened else []  # A tag that was never opened here was opened by the prompt.
            start, opened = tag.end(), None
    return "" if opened else "\n".join([*outside, text[start:]])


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
    return _together(reply, _boxes(_without_inner_boxes(reply.text))) or unboxed_answer(reply)


def unboxed_answer(reply: AnswerText) -> Marked | None:
    return _together(reply, _tags(reply.text)) or _hashes(reply) or _phrase(reply)


def tagged(text: str) -> str | None:
    """Return the content of the last `<answer>`, if it is closed."""
    return next((inside.text or None for inside, _, _ in _tags(text)), None)


def _count_values(text: str) -> int:
    return 1 + len(re.findall(r"(?<!\\)[,;](?!\d{3}(?!\d)|\\!|\}|[^\w,]*(?:or|and)\b)|\\pm|\b(?:or|and)\b", text))


def _without_inner_boxes(text: str) -> str:
    """Unwrap the boxes inside a box that offers alternatives or a list, so that all of it is judged."""
    if text.count("box") < 2:
        return text
    starts = {found.end(): found.start() for found in _BOX.finditer(text)}
    opened: list[int] = []
    boxes: list[tuple[int, int]] = []
    for brace in _BRACE.finditer(text):
        if brace[0] == "{":
            opened.append(brace.start())
        elif brace[0] == "}" and opened and (start := opened.pop()) in starts:
            boxes.append((start, brace.start()))
    start, end = boxes.pop() if boxes else (0, 0)
    inner = [box for box in boxes if box[0] > start]
    if not inner or not _OFFERED_TOGETHER.search(re.sub(r"\\text|[\s{}$]|\\[ ,;]", "", _BOX.sub("#", text[start:end]))):
        return text
    dropped = {place for brace, closer in inner for place in (*range(starts[brace], brace + 1), closer)}
    return "".join(character for place, character in enumerate(text) if place not in dropped)


def _boxes(text: str) -> Iterator[tuple[Marked, int, int]]:
    """Yield each box with its start and its end, from the last to the first."""
    if "oxed" not in text and "box" not in text:
        return
    first = min(place for word in ("oxed", "box") if (place := text.find(word)) >= 0)
    limit = len(text)
    for found in reversed(list(_BOX.finditer(text, max(first - len("\\frame"), 0)))):
        start = found.end()
        if text.startswith("{", start):
            end = closing_brace(text[start:limit], 1)
            yield Marked(text[start + 1 : start + (end or 0)].strip()), found.start(), start + (end or 0) + 1
            limit = found.start()
        elif start == len(text):
            yield Marked(""), found.start(), start
        elif (text[start].isdigit() or text[start] in "-\\") and (bare := _BARE_BOX.match(text, start)):
            yield Marked(bare[0].strip()), found.start(), bare.end()


def _tags(text: str) -> Iterator[tuple[Marked, int, int]]:
    """Yield each `<answer>` with its start and its end, from the last to the first."""
    closer = None
    for found in reversed(list(_TAG.finditer(text))) if "<" in text else ():
        if found[1]:
            closer = found
        else:
            inside = text[found.end() : closer.start()].strip() if closer else ""
            yield _phrase(AnswerText(inside)) or Marked(inside), found.start(), (closer or found).end()
            closer = None


def _together(reply: AnswerText, marks: Iterator[tuple[Marked, int, int]]) -> Marked | None:
    """Return the last box or tag, joined with those that are offered along with it, so that all are judged.

    Those are the ones that only a list, a word such as "or" or a repeated phrase separates from it. Earlier ones that
    were not taken back are added while there are fewer values than are asked for.
    """
    if not (mark := next(marks, None)):
        return None
    last, start, end = mark
    text, starts, joint = reply.text, {last.text: start}, ", "
    for earlier, earlier_start, earlier_end in marks if last.text else ():
        gap = text[earlier_end:start]
        if not earlier.text or RETRACTING.search(gap):
            break
        if unit := re.match(r"(?:\$|\\\))? [a-z]+", text[end : end + 30]):
            gap = gap.removeprefix(unit[0])
        words = gap.lower().strip(" \n.,;$\\()[]")
        is_repeated = len(words) > 3 and words in text[max(earlier_start - len(gap), 0) : earlier_start].lower()
        is_listed = is_repeated or _JOINING.fullmatch(_NAMING.sub("", gap))
        if len(gap.split()) < 8 and GUESSING.search(gap) and not _CONCLUDING.search(gap):
            joint = " or "
        elif not (is_listed or _count_values(", ".join(starts)) < reply.values_wanted):
            break
        start = earlier_start
        starts.setdefault(earlier.text, start)
    if len(starts) == 1:
        return last if last.following else Marked(last.text, last.enclosed, text[end:], preceding=text[:start])
    names = (_NAMING.search(text, max(start - 12, 0), start) for start in starts.values())
    values = [(name[0].rstrip("$") if name else "") + value for name, value in zip(names, starts, strict=True)]
    return Marked(joint.join(reversed(values)), following=text[end:], preceding=text[:start])


def _hashes(reply: AnswerText) -> Marked | None:
    text = reply.text
    if "####" not in text:
        return None
    size = len(text.rstrip())
    markers = []
    for found in _HASHES.finditer(text):
        line = text[found.end() : found.end() + 200].partition("\n")[0]
        title = line.strip(" \t\r*_")
        is_last = found.end() + len(line) >= size
        wordy = re.match(r"[^\W\d_]{2}|A [a-z]{3}", title) and title.lower() not in ("yes", "no", "true", "false")
        if not title and "####" in text[max(found.start() - 200, 0) : found.start()].rpartition("\n")[2]:
            continue  # These hashes close `#### 18 ####`.
        starts_line = text[max(found.start() - 4, 0) : found.start()].rpartition("\n")[2].strip() == ""
        if not (_TITLE.match(title) or title.endswith(":") or (wordy and starts_line and not is_last)):
            markers.append(found)
    return _last_run(reply, markers)


def _phrase(reply: AnswerText) -> Marked | None:
    found = list(_PHRASE.finditer(reply.text)) if "answer" in reply.text.lower() else []
    found += [] if reply.text.isascii() else _CHINESE_PHRASE.finditer(reply.text)
    return _last_run(reply, sorted(found, key=re.Match.end))


def _last_run(reply: AnswerText, markers: list[re.Match[str]]) -> Marked | None:
    """Return what follows the last marker, joined with the answers of like markers that stand right before it."""
    if not markers:
        return None
    last = _after(reply, markers[-1])
    answers = [last.text.rstrip(".")]
    for later, earlier in pairwise(reversed(markers)):
        between = sentences(reply.text[earlier.end() : later.start()])
        lead = between.pop() if len(between) == 2 else ""  # These are the words before the marker, such as "The".
        before = reply.text[max(earlier.start() - len(lead) - 1, 0) : earlier.start()]
        is_repeated = earlier[0] == later[0] and lead in before
        if not is_repeated or len(between) != 1 or RETRACTING.search(between[0]) or between[0].endswith("?"):
            break
        answers.append(between[0])
    distinct = dict.fromkeys(reversed(answers))
    return last._replace(text=" or ".join(distinct)) if last.text and len(distinct) > 1 else last


def _after(reply: AnswerText, marker: re.Match[str]) -> Marked:
    lead = _LEAD.match(reply.text, marker.end())
    following = reply.text[lead.end() if lead else marker.end() :]
    if following.startswith("}") and _IN_GROUP.search(reply.text, max(marker.start() - 80, 0), marker.end()):
        following = _LEAD.sub("", following[1:], count=1)  # The brace closes `\text{Answer: }`.
    line, ended, _ = following.partition("\n")
    if (closer := _DISPLAY.get(following[:2])) and closer not in line[2:]:
        inside, ended, _ = following[2:].partition(closer)
        line = "$" + " ".join(inside.split()) + "$"
    if reply.cut_off and not ended:
        return Marked("")
    opens = not reply.text[: marker.start()].strip(" \n*#")
    return Marked(line.strip(), enclosed=False, following=following, opens=opens, preceding=reply.text[: marker.end()])
