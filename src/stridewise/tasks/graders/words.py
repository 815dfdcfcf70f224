"""Grade short texts, and TableBench's lists of names and numbers.

TableBench's items count in order, except in impact analysis. A number may have more decimals than the gold, and
correlations, trends and statistics may be 10% off.
"""

import re
import unicodedata
from fractions import Fraction

from stridewise.core.problems import Problem
from stridewise.tasks.graders.markers import LONGEST_ANSWER, AnswerText, marked_answer
from stridewise.tasks.graders.maths.notation import tidy
from stridewise.tasks.graders.maths.quantities import read_quantity

_STYLE = re.compile(r"\\(?:text[a-z]{0,6}|math[a-z]{2}|mbox|boxed)\b|\\[()\[\] ,;!]|[{}$*`\\]")
_WRAPPED = re.compile(
    r"(?:\$\$?|`{1,3}|\*\*|\\\()(.+?)(?:\$\$?|`{1,3}|\*\*|\\\))\.?|\\(?:text|math)[a-z]{0,6}\{(.+)\}|\"(.+)\"",
    re.DOTALL,
)
_ASIDE = re.compile(r"(?:^|(?<= ))[(\[](?=\d{4}\)|[^\W\d])[^()\[\]{}+*=]*[)\]](?![\w(\[])")
_CLAUSE_END = re.compile(r"(?<=\w{3})[.!?](?=\s)|(?<=\bno)[.!](?=\s)|,? (?:because|since|as)\b", re.IGNORECASE)
_AGREEING = {"true": "yes", "false": "no"}
_ESTIMATES = ("CorrelationAnalysis", "TrendForecasting", "StatisticalAnalysis")
_UNCHECKABLE = ("CausalAnalysis", "DescriptiveAnalysis", "AnomalyDetection", "ChartGeneration")
_ESTIMATE_TOLERANCE = Fraction(1, 10)


def plain(text: str) -> str:
    """Remove LaTeX and Markdown."""
    return " ".join(_STYLE.sub("", text.replace("\\ ", " ")).split()).strip("_")


def find_text(reply: AnswerText) -> str | None:
    """Return the marked text. A reply of one short line is its own answer."""
    if marked := marked_answer(reply):
        is_hedged = marked.enclosed and re.match(r"\W*(?:or|maybe|perhaps|possibly)\b", marked.surroundings[1], re.I)
        return None if is_hedged else marked.text or None
    whole = reply.text.strip()
    is_short = len(whole) <= 100 and "\n" not in whole
    return whole if whole and is_short and not (reply.strict or reply.cut_off) else None


def normal(text: str) -> str:
    """Remove case, punctuation and a leading article. Numbers keep their signs and points, and C# keeps its #."""
    text = unicodedata.normalize("NFKC", plain(text)).casefold().replace("−", "-")
    text = re.sub(r"['’]|(?<=\d),(?=\d{3}(?!\d))|(?<=\b[a-z])\.(?=[a-z]\b)", "", text)
    text = re.sub(r"(?<=\w)[-–](?=\w)", " ", text)
    kept = [
        character
        if unicodedata.category(character)[0] in "LNMS"
        or (character in "-." and text[place + 1 : place + 2].isdigit())
        or (character == "#" and text[place - 1 : place].isalpha())
        else " "
        for place, character in enumerate(text)
    ]
    words = "".join(kept).split()
    text = " ".join(words[1:] if len(words) > 1 and words[0] in ("a", "an", "the") and words[1] != "or" else words)
    return _AGREEING.get(text, text)


def _is_symbolic(gold: str) -> bool:
    """Say whether punctuation is the substance of a gold, as in `] ] >` and `f(g(x))`, but not in `Paris (Texas)`."""
    return not any(map(str.isalnum, gold)) or bool(re.search(r"[()\[\]{}]", _ASIDE.sub("", _symbols(gold))))


def _symbols(text: str) -> str:
    """Remove the LaTeX, Markdown or quotes around a text, and keep its brackets."""
    for _ in range(3):
        if wrapped := _WRAPPED.fullmatch(text.strip()):
            text = wrapped[wrapped.lastindex or 0]
    return re.sub(r"\\(?:left|right|[,;! ])|\\(?=[{}])|\\[a-z]+\{([^{}]*)\}", r"\1", text).replace("'", '"')


def _same_symbols(gold: str, answer: str) -> bool:
    wanted, given = (re.sub(r"(?<!\w)\s+|\s+(?![\w\\])|\\", "", _symbols(text)).casefold() for text in (gold, answer))
    if flat := re.fullmatch(r"[(\[{](\W?\w[^()\[\]{}]*)[)\]}]", wanted):  # A flat list may omit its brackets.
        return given.removesuffix(".") in (wanted, flat[1])
    return wanted in (given, given.removesuffix("."))


def compare_text(problem: Problem, answer: str) -> bool:
    if answer == problem.answer:
        return True
    if len(answer) > LONGEST_ANSWER:
        return False
    accepted = [str(gold) for gold in (problem.answer, *(problem.grading.get("aliases") or ()))]
    sentence = re.split(r"\. [A-Z](?!r\b)", answer, maxsplit=1)[0]
    if any(_same_symbols(gold, said) for gold in accepted if _is_symbolic(gold) for said in (answer, sentence)):
        return True
    golds = {normal(gold) for gold in accepted if not _is_symbolic(gold)} - {""}
    readings = [answer]
    if not re.search(r"\b(?:or|maybe|perhaps|possibly)\b", answer.partition(" because ")[0], re.IGNORECASE):
        readings.append(_CLAUSE_END.split(plain(answer), maxsplit=1)[0])
        first, *rest = re.split(r"[,;:(]| [-–—] ", readings[-1], maxsplit=1)
        if (
            normal(first) in ("yes", "no")
            and rest
            and not re.match(r"\W*(?:and |but )?(?:yes|no|true|false)\W*(?:,|$)", rest[0], re.I)
        ):
            readings.append(first)
    if any(normal(reading) in golds for reading in readings):
        return True
    wanted = read_quantity(tidy(problem.answer[:LONGEST_ANSWER]))
    keeps_zeros = re.match(r"0\d", problem.answer) or re.match(r"0\d", answer)
    return wanted is not None and not keeps_zeros and wanted == read_quantity(tidy(answer))


def text_fault(problem: Problem) -> str | None:
    return "it is too long to be a final answer" if len(problem.answer) > LONGEST_ANSWER else None


def compare_table(problem: Problem, answer: str) -> bool:
    if len(answer) > LONGEST_ANSWER:
        return False
    kind = problem.grading.get("qsubtype")
    relative = _ESTIMATE_TOLERANCE if kind in _ESTIMATES else Fraction(0)
    golds, answers = _items(problem.answer), _items(answer)
    if kind == "ImpactAnalysis":
        golds, answers = sorted(golds, key=normal), sorted(answers, key=normal)
    return len(golds) == len(answers) and all(_same_item(*pair, relative) for pair in zip(golds, answers, strict=True))


def _items(text: str) -> list[str]:
    return [item.strip() for item in re.split(r"(?<!\d),|,(?!\d{3}(?!\d))", plain(text).removesuffix("."))]


def _same_item(gold: str, answer: str, relative: Fraction) -> bool:
    wanted, given = read_quantity(tidy(gold)), read_quantity(tidy(answer), letters_are_units=True)
    if not wanted or not given or (wanted.unit and given.unit and wanted.unit != given.unit):
        return normal(gold) == normal(answer)
    allowed = relative * abs(wanted.value)
    if decimals := re.search(r"\.(\d+)", gold):  # The gold was rounded, so an answer may give more places.
        allowed = max(allowed, Fraction(1, 2 * 10 ** len(decimals[1])))
    return abs(wanted.value - given.value) <= allowed


def table_fault(problem: Problem) -> str | None:
    if problem.grading.get("qsubtype") in _UNCHECKABLE or problem.answer.startswith("y_references"):
        return "it is a chart or a free text, which cannot be checked"
    return text_fault(problem)
