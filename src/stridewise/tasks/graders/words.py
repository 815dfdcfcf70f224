"""The graders of multiple choice and of short texts."""

import re
import unicodedata
from collections.abc import Sequence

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


def plain(text: str) -> str:
    """The words without LaTeX and Markdown."""
    return " ".join(_STYLE.sub("", text.replace("\\ ", " ")).split()).strip("_")


def find_choice(reply: AnswerText) -> str | None:
    """The letter, or else the marked text as it is, which may be an option's."""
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
    """The marked text. A reply of one short line is its own answer."""
    if marked := marked_answer(reply):
        return marked.text or None
    whole = reply.text.strip()
    is_short = len(whole) <= 100 and "\n" not in whole
    return whole if whole and is_short and not (reply.strict or reply.cut_off) else None


def normal(text: str) -> str:
    """Without case, punctuation and a leading article. Signs and points stay in numbers, as + and # do in C++."""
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
