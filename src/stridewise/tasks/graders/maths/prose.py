"""Pick the mathematical answer out of a sentence."""

import re

from stridewise.tasks.graders.markers import LONGEST_ANSWER, AnswerText, Marked, marked_answer
from stridewise.tasks.graders.maths.notation import tidy
from stridewise.tasks.graders.maths.quantities import read_quantity

_SENTENCE_END = re.compile(r"(?<!\bsq)(?<!approx)(?<![ap]\.m)[.?。](?:[*_\"']{0,3})(?=\s|$)|!(?=\s+[A-Z])|<\||</")
_EXPLANATION = re.compile(
    r"\b(?:because|since|which|where|when|as|given|i\.e|but)\b|\s\((?=[A-Za-z]{3})"
    r"|(?<=[\d$*%])\s\((?=\$?\d[\d.,]* ?[-+*/x×a-z])|\s[-–—]\s(?=[a-z]{3})"
)
_FUNCTIONS = r"(?:sqrt|pi|ln|log|exp|inf|infinity|oo|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?)\b"
_TOKEN = re.compile(
    r"(?P<maths>\$\$[^$]{1,400}\$\$|\$(?!\d[\d,.]* [a-z]{2})[^$]{1,400}\$(?!\d)|\\\(.{1,400}?\\\)"
    r"|\\(?:text\w{0,6}|mathrm|mbox|begin|end) ?\{[^{}]{0,80}\}|\\[A-Za-z]+)"
    rf"|(?P<word>(?<![\w^*/+(])(?!{_FUNCTIONS})(?:[^\W\d_]{{2,}}+(?:['’][a-z]+)?(?![\d(_*+])|[aAI](?= [a-z]{{2}}))"
    r"(?:\^\{?\d\}?|/[a-z]+)?)"
)
_HEDGE = re.compile(r"\b(?:or|maybe|perhaps|possibly|either|alternatively|between)\b", re.IGNORECASE)
_SECOND_GUESS = re.compile(
    r"\W{0,4}(?:or|maybe|perhaps|possibly)\b[a-z ,]{0,20}[-$\\(]{0,3}\d[^.\n]{0,40}", re.IGNORECASE
)
_BOUND = re.compile(r"\b(?:not|least|most|than|under|over|above|below)\s*$|n['’]t\s*$", re.IGNORECASE)
_NUMBER = re.compile(
    r"(?:(?<![\w)\]}])[-−–])?(?:\\?\$)?(?<![\d^_])(?<!\^[{-])(?<!\^\{-)"
    r"(?:(?:\d+ ?)?\\[dt]?frac\{-?\d+\}\{\d+\}|\d+ \d+/\d+|\d+:\d\d(?!\d)"
    r"|(?:\d{1,3}(?:(?:,|\{,\}|,\\!|\\,)\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
    r"(?:/\d+(?:\.\d+)?|[eE][-+]?\d+| ?(?:×|x|\*|\\times) ?10\^\{?-?\d+\}?|\^\{?-?\d+\}?)?)"
    r"(?: ?\\?%| (?:hundred|thousand|[mb]illion|trillion)\b| ?(?:π|√\d+))?",
    re.ASCII,
)
_NUMBERED_HEADING = re.compile(
    r"^#{1,6} [* ]{0,3}(?:(?:Step|Part|Case) \d+|\d\d?[.)](?=[* ]{1,3}[A-Za-z]))", re.MULTILINE
)
_BOXED_LABEL = re.compile(
    r"^(?:\\text\w{0,2}\{)?(?:the )?(?:final )?answer(?: is:?|:) ?\}?:?(?=[ \\$\d-])", re.IGNORECASE
)
_COMPOUND = re.compile(r"(?:dollar|euro|pound|hour|hr|minute|year|foot|feet|ft|meter|metre)s?\b")
_OPTION_LABEL = re.compile(r"^\\(?:text|math)\w{0,2}\{ ?\([A-E]\)[\\ ]{0,3}\}(?:\\? |~){0,3}(?=[-\d]|\\[a-z])")
_NUMBER_ALONE = re.compile(r"(-?[0-9]+(?:[.,/][0-9]+)*)\.?")
_FORMULA = re.compile(r"\$\$([^$]{1,400})\$\$|\$([^$]{1,400})\$|\\[(\[](.{1,400}?)\\[)\]]")
_ALTERNATIVE = re.compile(r"(?: [a-z]+)?[$*)\\]{0,3},? \(?(?:or|maybe|perhaps|possibly)\b[a-z ,=]{0,16}[$*(\\]{0,3}")


def find_maths(reply: AnswerText) -> str | None:
    marked = marked_answer(reply)
    if marked is None:
        return None if reply.strict or reply.cut_off else last_number(reply.text)
    if marked.enclosed:
        text = _BOXED_LABEL.sub("", marked.text).strip()
        text = _OPTION_LABEL.sub("", text)
        if text.count("}") > text.count("{"):  # The label's group held the answer too.
            text = text.removesuffix("}")
        is_sentence = len(text) < LONGEST_ANSWER and re.match(r"(?:[A-Za-z']+ ){2}", text)
        return (_from_sentence(text) if is_sentence else None) or text or None
    return _from_line(marked, may_search=not (reply.strict or reply.cut_off))


def _from_line(marked: Marked, may_search: bool) -> str | None:
    if alone := _NUMBER_ALONE.fullmatch(marked.text):
        return alone[1]
    line = marked.text[:LONGEST_ANSWER]
    end = _SENTENCE_END.search(line)
    sentence = line[: end.start()] if end else line
    if end and (guess := _SECOND_GUESS.match(line, end.end())):
        sentence += " " + guess[0].strip()
    sentence = sentence.strip()
    answer = _from_sentence(sentence)
    is_prose = re.match(r"[A-Za-z']{2,},? [A-Za-z']+[ :]", sentence) or sentence.endswith(":")
    if may_search and is_prose and (answer is None or (marked.opens and "\n" in marked.following.strip())):
        return last_number(marked.following) or sentence
    return answer or sentence.strip("* ") or None


def _from_sentence(sentence: str) -> str | None:
    """Return the value that a sentence states. Alternatives are all kept, so that they are judged together."""
    parts = _parts(sentence)
    if not any(_is_value(maths) for _, maths in parts):
        return None
    values = [maths for _, maths in parts if _is_value(maths)]
    if len(values) > 1 and any(_HEDGE.search(words) for words, _ in parts):
        return " or ".join(values)
    explanation = _EXPLANATION.search(sentence)
    if explanation and any(_is_value(maths) for _, maths in _parts(sentence[: explanation.start()])):
        parts = _parts(sentence[: explanation.start()])
    for place in range(len(parts) - 1, 0, -1):
        if "=" in parts[place][1] and any(re.match(r"[-+*/×=] ", maths) for _, maths in parts[1:]):
            parts = [("", parts[place][1].rpartition("=")[2].strip()), *parts[place + 1 :]]  # The sum has words in it.
            break
    places = [place for place, (_, maths) in enumerate(parts) if _is_value(maths)]
    if not places:
        return None
    bold = [place for place in places if "**" in parts[place][1]]
    place = 0 if places[0] == 0 and not parts[0][0] else bold[0] if len(bold) == 1 else places[-1]
    while place and parts[place][0].strip() == "and" and place - 1 in places:
        place -= 1
    before, value = parts[place]
    if _BOUND.search(before):
        return sentence
    if before.lower().endswith(("negative", "minus")):
        value = "-" + value
    for words, maths in parts[place + 1 :]:
        if words in ("and", "to", "plus", "minus", "times", "over") and _is_value(maths):
            value = f"{value} {words} {maths}"
            continue
        if _is_value(maths) and " " not in words.removesuffix(" and") and _COMPOUND.match(words):
            return f"{value} {words} {maths}"  # 2 hours 30 minutes is not 2.
        return _with_unit(value, words)
    return value


def _with_unit(value: str, words: str) -> str:
    if re.match(r"(?:or (?:more|less|fewer|so)|squared|cubed|factorial|thirds|fourths|fifths|tenths)\b", words):
        return f"{value} {words}"
    following = words.split()[:4]
    while following:
        if read_quantity(tidy(f"1 {' '.join(following)}")):
            return f"{value} {' '.join(following)}"
        following.pop()
    return value


def _parts(sentence: str) -> list[tuple[str, str]]:
    """Return each stretch of mathematics with the words before it."""
    parts: list[tuple[str, str]] = []
    words: list[str] = []
    start = 0
    for found in _TOKEN.finditer(sentence):
        if found["word"]:
            if maths := sentence[start : found.start()].strip():
                parts.append((" ".join(words), _trim(maths)))
                words = []
            words.append(found[0])
            start = found.end()
    return [*parts, (" ".join(words), _trim(sentence[start:]))]


def _trim(maths: str) -> str:
    maths = maths.strip(" ,;:\"'_#").removesuffix("(").strip(" ,")
    if maths.count(")") > maths.count("(") and "[" not in maths:
        maths = maths.removesuffix(")")
    return maths[:-1] if re.fullmatch(r"[$*\d,.]{3,}!|\d\d!", maths) else maths


def _is_value(maths: str) -> bool:
    return re.search(r"[\d\\π∞½¼¾]|\$.+\$|[a-z] ?[-+/^=] ?[a-z]", maths) is not None


def last_number(text: str) -> str | None:
    """Return the last number with its sign, its separators, the formula that it is part of, and its alternatives."""
    text = _NUMBERED_HEADING.sub("", text) if "#" in text else text
    digit = re.search(r"[0-9]", text[::-1])
    if not digit:
        return None
    end = len(text) - digit.start()
    start = max(text.rfind("\n", 0, end) + 1, end - 600)
    line = text[start : end + 200].partition("\n")[0]
    numbers = list(_NUMBER.finditer(line))
    if not numbers:
        return None
    for formula in _FORMULA.finditer(line):
        inside = (formula[1] or formula[2] or formula[3]).rpartition("=")[2].strip()
        if formula.start() < end - start <= formula.end() and re.search(r"\\(?:sqrt|pi|[dt]?frac)|\^", inside):
            return inside
    chosen = [numbers.pop()]
    if root := re.search(r"(?:\d*√|(?:\d+\*?)?\\?sqrt[({])$", line[: chosen[0].start()][-20:]):
        return root[0] + chosen[0][0] + {"(": ")", "{": "}"}.get(root[0][-1], "")
    while numbers and _ALTERNATIVE.fullmatch(line, numbers[-1].end(), chosen[0].start()):
        chosen.insert(0, numbers.pop())
    return " or ".join(found[0] for found in chosen)
