"""Pick the mathematical answer out of a sentence."""

import re
from itertools import dropwhile

from stridewise.tasks.graders.markers import LONGEST_ANSWER, AnswerText, Marked, marked_answer
from stridewise.tasks.graders.maths.notation import split, tidy
from stridewise.tasks.graders.maths.quantities import read_quantity

_SENTENCE_END = re.compile(r"(?<!\bsq)(?<!approx)(?<![ap]\.m)[.?。](?:[*_\"']{0,3})(?=\s|$)|!(?=\s+[A-Z])|<\||</")
_CLAUSE = r"\b(?:because|since|which|where|when|whenever|if|as|given(?! by)|assuming|such that|i\.e|but)\b"
_EXPLANATION = re.compile(
    rf"{_CLAUSE}|\s\((?=[A-Za-z]{{3}})|(?<=[\d$*%])\s\((?=\$?\d[\d.,]* ?[-+*/x×a-z])|\s[-–—]\s(?=[a-z]{{3}})"
)
_SO = r"(?:(?:so|thus|hence|therefore),? )"
_BEFORE_MAIN_CLAUSE = re.compile(
    rf"^{_SO}?(?:(?:{_CLAUSE}|(?:with|after|for|in|at|using) )(?:[^,]|,\S)*+, )+(?!{_CLAUSE}|and )(?=[a-z]{{2}})"
    rf"|^[a-z]{{2}}.*, (?:and )?{_SO}(?!that)",
    re.IGNORECASE,
)
_VERB = r"(?:is|are|was|equals|comes|has|will|would|must|gives?|takes|makes|costs|yields)"
_INSERTED = re.compile(rf"(?:, | \(){_CLAUSE}.{{1,200}}?[,)](?= {_VERB} )")
_SUBJECT = re.compile(
    rf"{_SO}?the (?:(?:first |last )?\d+ )?(?:(?!(?:an?|the|has|had|will) )(?:[a-z-]+|\$[a-z]\$) ){{1,4}}"
    r"(?:of|for|that|to|in|with|at|on|after|between|from|when|where|which|given|such)\b",
    re.IGNORECASE,
)
_COPULA = re.compile(
    r"(?:^| )(?<!which )(?<!that )(?<!who )(?:is|are|was|were|be|equals?|(?:comes|amounts|(?:comes|works) out) to)"
    r"(?: (?:not|at least|at most|\w+ than|negative|minus|equal to|given by|about|then|therefore|just|[a-z]+ly))*$"
)
_FUNCTIONS = r"(?:sqrt|pi|ln|log|exp|inf|infinity|oo|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?)\b"
_TOKEN = re.compile(
    r"(?P<maths>\$\$[^$]{1,400}\$\$|\$(?!\d[\d,.]* [a-z]{2})[^$]{1,400}\$(?!\d)|\\\(.{1,400}?\\\)"
    r"|\\(?:text\w{0,6}|mathrm|mbox|begin|end) ?\{[^{}]{0,80}\}|\\[A-Za-z]+)"
    rf"|(?P<word>[\u4e00-\u9fff]+|(?<![\w^*/+(])(?!{_FUNCTIONS})(?:[^\W\d_]{{2,}}+(?:['’][a-z]+)?(?![\d(_*+])"
    r"|[aAI](?= [a-z]{2})|(?<=[a-z] )a(?= [$\d\\](?![a-z]{2} )))(?:\^\{?\d\}?|/[a-z]+)?)"
)
_HEDGE = re.compile(r"\b(?:or|maybe|perhaps|possibly|either|alternatively|between)\b|或", re.IGNORECASE)
_SECOND_GUESS = re.compile(
    r"\W{0,4}(?:or|maybe|perhaps|possibly)\b[a-z ,]{0,20}[-$\\(]{0,3}\d[^.\n]{0,40}", re.IGNORECASE
)
_BOUND = re.compile(r"\b(?:not|least|most|than|under|over|above|below)\s*$|n['’]t\s*$", re.IGNORECASE)
_NUMBER = re.compile(
    r"(?:(?<![\w)\]}])[-−–])?(?:\\?\$)?(?<![\d^_])(?<!\^[{-])(?<!\^\{-)"
    r"(?:(?:\d+ ?)?\\[dt]?frac\{-?\d+\}\{\d+\}|\d+ \d+/\d+|\d+:\d\d(?!\d)"
    r"|(?:\d{1,3}(?:(?:,|\{,\}|,\\!|\\[, ]|[ \u00a0\u2009\u202f])\d{3})+(?!/?\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
    r"(?:/\d+(?:\.\d+)?|[eE][-+]?\d+| ?(?:×|x|\*|\\times) ?10\^\{?-?\d+\}?|\^\{?-?\d+\}?)?)"
    r"(?: ?\\?%| (?:hundred|thousand|[mb]illion|trillion)\b| ?(?:π|√\d+))?",
    re.ASCII,
)
_NUMBERED_HEADING = re.compile(
    r"^#{1,6} [* ]{0,3}(?:(?:Step|Part|Case) \d+|\d\d?[.)](?=[* ]{1,3}[A-Za-z]))", re.MULTILINE
)
_BOXED_LABEL = re.compile(
    r"^(?:(?:\\text\w{0,2}\{)?(?:the )?(?:final )?answer(?: is:?|:) ?\}?:?|\\text\w{0,2}\{[a-z ]+(?: is| are|:) ?\})"
    r"(?=[ \\$\d-])",
    re.IGNORECASE,
)
_COMPOUND = re.compile(r"(?:dollar|euro|pound|hour|hr|minute|year|foot|feet|ft|meter|metre)s?\b")
_OPTION_LABEL = re.compile(r"^\\(?:text|math)\w{0,2}\{ ?\([A-E]\)[\\ ]{0,3}\}(?:\\? |~){0,3}(?=[-\d]|\\[a-z])")
_NUMBER_ALONE = re.compile(r"(-?[0-9]+(?:[.,/][0-9]+)*)\.?")
_FORMULA = re.compile(
    rf"\\(?:[dt]?frac|binom|[lg]e|ne|pm|cdot|div)|sqrt|matrix|\b{_FUNCTIONS}|[\^!]|\|\S+\||\b[a-z]\(\d|\d:\d(?!\d)"
    r"|(?:[\d)}]|\b[A-Za-z]) ?(?:[+*<>]|/(?![hsmgl]\b)|(?<!\d)-|-(?!\d)) ?(?:[-\d(\\]|[A-Za-z]\b)"
    r"|\d(?:[a-fi-knp-rt-z]\b| [a-z]\b(?!-$)|\()|[(\[{](?!\d+,\d{3}\))[^(),]*+,[^()]*[)\]}]"
)
_BREAK = re.compile(r"[.:;]\$? +|\s\((?=[A-Za-z]{3})|\.?<[|/][^>]*>?")
_DENIAL = re.compile(
    r"(?:(?P<contrast>,? rather than|,? instead of|, not|, and not| \(not)"
    r"|(?:\bnot|\bNOT|n['’]t|\bcannot|\bnever|\b[Nn]o (?:longer|way))"
    r"(?: (?:be|is|it|it's|equal|to|think|believe|have|get|come|[a-z]+ly)){0,4}"
    r"|\b(?:than|nor|except|anything but|rules? out|root of|power of)"
    r"|(?:\d|\b[a-z]) (?:times|plus|minus|over|divided by)) (?:[$*]|\\\(|[a-z] ?= ?){0,3}$"
)
_REJECTION = re.compile(
    r"(?:[$*]|\\\)){0,2} (?:(?:is ?n[o'’]t|was ?n[o'’]t|can ?(?:no|['’])t be) (?:the|an?|it|correct|right|possible)\b"
    r"|(?:is|was|would be) (?:wrong|incorrect|impossible|rejected|extraneous)|does ?n[o'’]t work"
    r"|(?P<power>squared|cubed))"
)
_AMONG_WORDS = re.compile(
    rf"(?:^|: |\b(?!and |or |{_FUNCTIONS})[a-z]{{2,}} )\$?[\d.]+(?:,\d{{3}}[\d.]*)*(?: (?!pi\b)[a-z]{{2}}\D*)?$"
)
_ALTERNATIVE = re.compile(r"(?: [a-z]+)?[$*)\\]{0,3},? \(?(?:or|maybe|perhaps|possibly)\b[a-z ,=]{0,16}[$*(\\]{0,3}")


def find_maths(reply: AnswerText) -> str | None:
    marked = marked_answer(reply)
    if marked is None:
        return None if reply.strict or reply.cut_off else _last_value(reply.text, reply)
    if marked.enclosed:
        text = _BOXED_LABEL.sub("", marked.text).strip()
        text = _OPTION_LABEL.sub("", text)
        if text.count("}") > text.count("{"):  # The label's group held the answer too.
            text = text.removesuffix("}")
        is_sentence = len(text) < LONGEST_ANSWER and re.match(r"(?:[A-Za-z']+ ){2}", text)
        return (_from_sentence(text) if is_sentence else None) or text or None
    return _from_line(marked, reply)


def _from_line(marked: Marked, reply: AnswerText) -> str | None:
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
    may_search = not (reply.strict or reply.cut_off)
    if may_search and is_prose and (answer is None or (marked.opens and "\n" in marked.following.strip())):
        return _last_value(marked.following, reply) or sentence
    return answer or sentence.strip("* ") or None


def _from_sentence(sentence: str) -> str | None:
    """Return the value that a sentence states. Alternatives are all kept, so that they are judged together."""
    parts = _parts(sentence)
    if not _has_value(parts):
        return None
    # The numbers of a subject are not alternatives: "the chance of 1 or 2 heads is 3/4".
    said = parts[min(_predicates(parts), default=0) :] if _SUBJECT.match(sentence) else parts
    values = [maths for _, maths in said if _is_value(maths)]
    if len(values) > 1 and any(_HEDGE.search(words) for words, _ in said):
        return " or ".join(values)
    has_subject = parts[0][0] or re.fullmatch(r"[$\\(]*[A-Za-z]+(?:\(\w+\))?[$\\)]*", parts[0][1])
    parts = _main_clause(sentence) if has_subject else _before(_EXPLANATION, sentence)
    for place in range(len(parts) - 1, 0, -1):
        if "=" in parts[place][1] and any(re.match(r"[-+*/×=] ", maths) for _, maths in parts[1:]):
            parts = [("", parts[place][1].rpartition("=")[2].strip()), *parts[place + 1 :]]  # The sum has words in it.
            break
    places = [place for place, (_, maths) in enumerate(parts) if _is_value(maths)]
    if not places:
        return None
    bold = [place for place in places if "**" in parts[place][1]]
    is_first = places[0] == 0 and (not parts[0][0] or _COPULA.search(parts[0][0]))
    place = bold[0] if len(bold) == 1 and parts[0][0] else 0 if is_first else places[-1]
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


def _main_clause(sentence: str) -> list[tuple[str, str]]:
    """Return the parts of a sentence that state its value, without its explanations and the numbers of its subject."""
    if _SUBJECT.match(sentence) and not _predicates(_parts(sentence)):
        sentence = sentence.replace(": ", ", is ")
    for pattern in _BEFORE_MAIN_CLAUSE, _INSERTED:
        sentence = rest if _has_value(_parts(rest := pattern.sub("", sentence, count=1))) else sentence
    parts = _before(_EXPLANATION, sentence)
    if not _predicates(parts) and _SUBJECT.match(sentence):  # The clause belongs to the subject, and the verb follows.
        whole = _before(re.compile(rf", {_CLAUSE}|\b(?:because|since)\b"), sentence)
        parts = whole if _predicates(whole) else parts
    return parts[max(_predicates(parts), default=0) :]


def _before(pattern: re.Pattern[str], sentence: str) -> list[tuple[str, str]]:
    """Return the parts before the first match of a pattern, or all parts if those hold no value."""
    head = _parts(pattern.split(sentence, maxsplit=1)[0])
    return head if _has_value(head) else _parts(sentence)


def _predicates(parts: list[tuple[str, str]]) -> list[int]:
    """Return the places of the values that follow a verb such as "is"."""
    return [place for place, (words, maths) in enumerate(parts) if _is_value(maths) and _COPULA.search(words)]


def _has_value(parts: list[tuple[str, str]]) -> bool:
    return any(_is_value(maths) for _, maths in parts)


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


def _last_value(text: str, reply: AnswerText) -> str | None:
    """Return the last number with the formula or list that it is part of, its alternatives, and any denial of it."""
    text = _NUMBERED_HEADING.sub("", text) if "#" in text else text
    digit = re.search(r"[0-9]", text[::-1])
    if not digit:
        return None
    end = len(text) - digit.start()
    line = text[max(text.rfind("\n", 0, end) + 1, end - 600) : end + 200].partition("\n")[0]
    numbers = list(_NUMBER.finditer(line))
    if not numbers:
        return _last_formula(line, reply)
    chosen = [last := numbers.pop()]
    if denial := _DENIAL.search(line, max(last.start() - 30, 0), last.start()):
        is_contrast = denial["contrast"] and numbers and "." not in line[numbers[-1].end() : denial.start()]
        return _last_value(line[: denial.start()], reply) if is_contrast else line[denial.start() : last.end()]
    if rejection := _REJECTION.match(line, last.end()):
        return last[0] + rejection[0] if rejection["power"] else f"not {last[0]}"
    if not _AMONG_WORDS.search(line, max(last.start() - 12, 0)) and (formula := _last_formula(line, reply)):
        return formula
    while numbers and _ALTERNATIVE.fullmatch(line, numbers[-1].end(), chosen[0].start()):
        chosen.insert(0, numbers.pop())
    return " or ".join(found[0] for found in chosen)


def _last_formula(line: str, reply: AnswerText) -> str | None:
    """Return the formula, equation or list that holds a line's last digit, or None if that is just a number."""
    # GSM8K's solutions note their sums in <<...>>, and a sentence's closing exclamation mark is no factorial.
    parts = _parts(re.sub(r"<<[^<>]*>>|!(?=\**(?: [A-Z]|$))", "", line))
    items: list[str] = []
    joint, lead = ", ", ""
    for lead, maths in dropwhile(lambda part: not re.search("[0-9]", part[1]), reversed(parts)):
        *earlier, stretch = [s for s in _BREAK.split(maths) if _is_value(s)] or [""]
        items = split(tidy(stretch), r",(?!\d{3}(?!\d))") + items
        joint = f" {lead} " if lead in ("and", "or") else joint
        if earlier or lead not in ("and", "or"):
            break
    items = list(filter(None, items)) or [""]
    is_list = len(items) > 2 or joint != ", " or reply.values_wanted > 1
    if len(items) > 1 and is_list and (reply.values_wanted > 1 or len({item.rpartition("=")[0] for item in items}) < 2):
        return joint.join(items)
    *left, value = split(items[-1], r"=|\\approx")
    if left and ("=" in reply.gold or (len(left[0]) > 1 and re.search(r"(?:[Ss]olve|equation(?: is)?)$", lead))):
        return items[-1]
    bare = re.sub(r"\\text\{[^{}]*\}(?:\^\{?\d\}?)?|(?<=\d) [msg]\b(?:[/^]\w+)*|_\{?\d+", "", value)
    return value if _FORMULA.search(bare) and re.search(r"\d", bare) else None
