"""Grade answers in words: the letter of an option, a short text, or TableBench's list of names and numbers."""

import re
import unicodedata
from collections.abc import Sequence
from fractions import Fraction

from stridewise.core.types import Problem
from stridewise.tasks.graders.markers import LONGEST_ANSWER, AnswerText, marked_answer
from stridewise.tasks.graders.maths.notation import tidy
from stridewise.tasks.graders.maths.quantities import read_quantity

_STYLE = re.compile(r"\\(?:text[a-z]{0,6}|math[a-z]{2}|mbox|boxed)\b|\\[()\[\] ,;!]|[{}$*`\\]")
_PREAMBLE = re.compile(
    r"(?:(?:the|correct|option|choice|letter|answer|is|clearly|probably|likely|most|therefore|definitely)\b[ :,]*)+",
    re.IGNORECASE,
)
_LETTER = re.compile(r"[(\[\"']? ?([A-Za-z])(?: ?[)\]\"']|(?![\w'’+=^-]|\.\w))")
_SECOND_LETTER = re.compile(
    r"^[.)\]]? ?(?:[,/&;]|and\b)? ?(?:and )?[(\[]?([A-Z])[)\]]?(?:$|[.,/;]| (?:and|or|[A-Z])\b)"
    r"|\b(?:[Oo]r|[Mm]aybe|[Pp]erhaps|[Pp]ossibly)\b,? (?:[a-z]{2,9} ){0,3}[(\[]?([A-HJ-Z]|I(?! [a-z]))(?![\w'’])"
    r"|^ ?(?:,|/|or|and) ?\(?([a-z])\)?\.?$|(?:,|;|\band) \(([A-Z])\)(?! (?:is|was|has|does)\b)"
)
_CLAUSE_END = re.compile(r"(?<=\w{3})[.!?](?=\s)|(?<=\bno)[.!](?=\s)|,? (?:because|since|as)\b", re.IGNORECASE)
_AGREEING = {"true": "yes", "false": "no"}
_ESTIMATES = ("CorrelationAnalysis", "TrendForecasting", "StatisticalAnalysis")
_UNCHECKABLE = ("CausalAnalysis", "DescriptiveAnalysis", "AnomalyDetection", "ChartGeneration")
_ESTIMATE_TOLERANCE = Fraction(1, 10)


def plain(text: str) -> str:
    """Remove LaTeX and Markdown."""
    return " ".join(_STYLE.sub("", text.replace("\\ ", " ")).split()).strip("_")


def find_choice(reply: AnswerText) -> str | None:
    """Return the chosen letter, or else the marked text, which may be the text of an option."""
    marked = marked_answer(reply)
    if marked is None:
        whole = plain(reply.text) if len(reply.text) < 20 and not (reply.strict or reply.cut_off) else ""
        return whole.strip("().") if re.fullmatch(r"\(?[A-Z]\)?\.?", whole) else None
    text = plain(marked.text[:LONGEST_ANSWER])
    preamble = _PREAMBLE.match(text)
    rest = text[preamble.end() :] if preamble else text
    found = _LETTER.match(rest)
    if not found:
        last = re.fullmatch(r"[^()]+ \((?:option |choice )?([A-Z])\)\.?", text)
        return last[1] if last and not re.search(r"\b(?:or|not)\b", text) else text or None
    letter, after = found[1], rest[found.end() :]
    is_word = found[0] == letter and (letter in "AI" or letter.islower()) and re.match(r" [a-z]", after)
    if is_word and not re.match(r" (?:because|since|as|is|which|and|or)\b", after):
        return text
    others = {other.upper() for second in _SECOND_LETTER.finditer(after) for other in second.groups() if other}
    return text if others - {letter.upper()} else letter.upper()


def _gold_letter(problem: Problem) -> str:
    return plain(problem.answer).strip("()[]. ").upper()


def compare_choice(problem: Problem, answer: str) -> bool:
    if len(answer) == 1 and answer.isalpha():
        return answer.upper() == _gold_letter(problem)
    options: Sequence[object] = problem.grading.get("options") or ()
    said = _option_words(answer)
    letters = [chr(ord("A") + n) for n, option in enumerate(options) if _option_words(str(option)) == said]
    return letters == [_gold_letter(problem)] or answer == problem.answer


def _option_words(text: str) -> str:
    return plain(text).casefold().removesuffix(".").replace(" ", "")


def choice_fault(problem: Problem) -> str | None:
    letter, options = _gold_letter(problem), problem.grading.get("options")
    if not re.fullmatch("[A-Z]", letter):
        return "it is not one letter"
    if options and ord(letter) - ord("A") >= len(options):
        return f"there are only {len(options)} options"
    return None


def find_text(reply: AnswerText) -> str | None:
    """Return the marked text. A reply of one short line is its own answer."""
    if marked := marked_answer(reply):
        return marked.text or None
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


def compare_text(problem: Problem, answer: str) -> bool:
    if answer == problem.answer:
        return True
    if len(answer) > LONGEST_ANSWER:
        return False
    golds = {normal(str(gold)) for gold in (problem.answer, *(problem.grading.get("aliases") or ()))} - {""}
    readings = [answer]
    if not re.search(r"\b(?:or|maybe|perhaps|possibly)\b", answer.partition(" because ")[0], re.IGNORECASE):
        readings.append(_CLAUSE_END.split(plain(answer), maxsplit=1)[0])
        first, *rest = re.split(r"[,;:(]| [-–—] ", readings[-1], maxsplit=1)
        if (
            normal(first) in ("yes", "no")
            and rest
            and not re.match(r"\W*(?:and |but )?(?:yes|no|true|false)\W*$", rest[0], re.I)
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
