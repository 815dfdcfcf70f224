"""Grade multiple choice."""

import re
import unicodedata
from string import ascii_uppercase

from stridewise.core.types import Problem
from stridewise.tasks.graders.markers import LONGEST_ANSWER, AnswerText, marked_answer, unboxed_answer
from stridewise.tasks.graders.words import plain

_PREAMBLE = re.compile(
    r"(?:(?:the|correct|option|choice|letter|answer|is|clearly|probably|likely|most|therefore|thus|indeed|definitely)\b"
    r"[ :,]*|[选選][项項]? ?)+",
    re.IGNORECASE,
)
_LETTER = re.compile(r"[(\[\"'【]? ?([A-Za-z])(?: ?[)\]\"'】]|(?![\w'’-]|\.\w|\(| ?[+=^<>≈]))", re.ASCII)
_SECOND_LETTER = re.compile(
    r"^[.)\]]? ?(?:[,/&;]|and\b)? ?(?:and )?(?:[Oo]ption )?[(\[]?([A-Z])[)\]]?(?:$|[.,/;]| (?:and|or|[A-Z])\b)"
    r"|\b(?:[Oo]r|[Mm]aybe|[Pp]erhaps|[Pp]ossibly)\b,? (?:[a-z]{2,9} ){0,3}[(\[]?([A-HJ-Z]|I(?! [a-z]))(?![\w'’])"
    r"|^ ?(?:,|/|or|and) ?\(?([a-z])\)?\.?$|(?:,|;|\band) \(([A-Z])\)(?! (?:is|was|has|does)\b)"
    r"|(?:[、和与及或]|或者|[还也]是|可能是) ?(?:选项)?\(?([A-Z])(?![A-Za-z])| \(?([B-J])[.)] .{1,200} \(?[C-J][.)] "
)
_BEST = r"(?:correct|right|best|final|only|closest|appropriate|valid)"
_CHOOSING = re.compile(
    rf"\b(?:(?:(?:{_BEST}|my|the) (?:option|choice|one|statement|letter|response)|answer)(?: [a-z]+){{0,4}}?"
    r" (?:is|(?:would|should|must|will|has to) be)|(?:I|we)(?:'ll|'d| will| would)? (?:choose|pick|select|go with)"
    r"|(?:corresponds? to|corresponding to|matches|is|select|choose|leaves)(?= (?:option|choice))|answer [-–—]"
    rf"|{_BEST} (?:option|choice)(?=:)|(?:so|thus|hence|therefore),?(?: it is)?(?= (?:option )?\(?[A-J]\)?\.?$)):? ",
    re.IGNORECASE,
)
_ENDORSED = re.compile(
    rf"(?<![\w'])\(?([A-J])\)?(?: \([^()]{{1,80}}\))? is (?:therefore )?(?:the )?(?:{_BEST}|answer)\b"
)
_DOUBTING = re.compile(r"\b(?:if|whether|suppose|assume|not|neither|cannot|maybe|perhaps|may|might)\b|n't\b", re.I)
_LABELLED = re.compile(
    r"(?:[Oo]ption |[Cc]hoice )?[(\[]?([A-Z]|[a-j](?=\)))(?:[)\]]?\.?|(?:[.:)\]]|\)\.| [-–—]) (.{1,200}))"
)


def find_choice(reply: AnswerText) -> str | None:
    """Return the chosen letter, or else the marked text, which may be the text of an option."""
    may_search = not (reply.strict or reply.cut_off)
    options = _options(reply.problem)
    marked = marked_answer(reply)
    if marked is None:
        return (_stated(reply.text) or _alone(reply.text, options)) if may_search else None
    text = _plain(marked.text)
    letter = _letter(text)
    if letter == "A" and not marked.enclosed and re.match(r"\W*A[.)] .+\n\W*B[.)] .+\n\W*C[.)] ", marked.following):
        return text  # The options are being gone through.
    if not text or (letter and (letter in text or not marked.enclosed) and letter <= max(options, default="J")):
        return letter
    # A box may hold a formula of the working, and "the answer is" may be followed by other words than the letter.
    later = unboxed_answer(reply._replace(text=marked.following)) if marked.enclosed else None
    stated = later and _letter(_plain(later.text))
    if not (stated or letter) and may_search:
        is_option = _option_words(text) in options.values()
        stated = _stated(marked.following if is_option else reply.text)
    return stated or letter or text


def _plain(text: str) -> str:
    return plain(unicodedata.normalize("NFKC", text[:LONGEST_ANSWER]).replace("。", ". "))


def _letter(text: str) -> str | None:
    """Return the letter with which a plain text begins or ends, unless the text offers another one too."""
    preamble = _PREAMBLE.match(text)
    rest = text[preamble.end() :] if preamble else text
    found = _LETTER.match(rest)
    if not found:
        last = re.fullmatch(r"[^()]+(?: \((?:option |choice )?([A-Z])\)|, (?:option|choice) ([A-Z]))\.?", text)
        return last[1] or last[2] if last and not re.search(r"\b(?:or|not)\b", text) else None
    letter, after = found[1], rest[found.end() :]
    is_word = found[0] == letter and (letter in "AI" or letter.islower()) and re.match(r" [a-z]", after)
    if is_word and not re.match(r" (?:because|since|as|is|which|and|or)\b", after):
        return None
    others = {other.upper() for second in _SECOND_LETTER.finditer(after) for other in second.groups() if other}
    return None if others - {letter.upper()} else letter.upper()


def _stated(text: str) -> str | None:
    """Return the letter of the last "the correct option is B", or the only letter that is said to be correct."""
    chosen, endorsed = None, set()
    for line in text[-LONGEST_ANSWER:].splitlines():
        for sentence in re.split(r"(?<=[.?!]) (?![Oo]r\b)", _plain(line)):
            for found in _CHOOSING.finditer(sentence):
                rest = sentence[found.end() :]
                if not _DOUBTING.search(sentence[: found.end()].rpartition(", so")[2]) and "?" not in rest:
                    is_letter = re.search(r"\b[A-J]\b", rest[:30])
                    chosen = _letter(rest) if is_letter else chosen
            for found in _ENDORSED.finditer(sentence):
                before = sentence[: found.start()]
                if not _DOUBTING.search(before.rpartition(", so")[2]) and not sentence.endswith("?"):
                    endorsed |= {found[1], *re.findall(r"\b([A-J])\)?,? (?:or|and) (?:option )?$", before)}
    return chosen or (endorsed.pop() if len(endorsed) == 1 else None)


def _alone(text: str, options: dict[str, str]) -> str | None:
    """Return the letter of a reply that is an option, or whose first or last line alone is one: "B. Nitrogen"."""
    lines = [_plain(line) for line in text.splitlines() if line.strip()]
    if len(lines) == 1 and _option_words(lines[0]) in options.values() and len(lines[0]) > 1:
        return lines[0]
    labelled = [found for line in lines if (found := _LABELLED.fullmatch(line))]
    if len({found[1] for found in labelled}) != 1 or not {lines[0], lines[-1]} & {found[0] for found in labelled}:
        return None
    letter, words = labelled[-1][1].upper(), labelled[-1][2]
    if words and options:
        is_own = _option_words(re.split(r"\. |,? (?:because|since)\b", words)[0]) == options.get(letter)
        return letter if _option_words(words) == options.get(letter) or (is_own and _letter(labelled[-1][0])) else None
    return (
        None if re.search(r"\b(?:wrong|incorrect|not (?:correct|right))\b", words or "") else _letter(labelled[-1][0])
    )


def _options(problem: Problem | None) -> dict[str, str]:
    options = (problem.grading.get("options") if problem else None) or ()
    return {letter: _option_words(str(option)) for letter, option in zip(ascii_uppercase, options, strict=False)}


def _gold_letter(problem: Problem) -> str:
    return plain(problem.answer).strip("()[]. ").upper()


def compare_choice(problem: Problem, answer: str) -> bool:
    if len(answer) == 1 and answer.isalpha():
        return answer.upper() == _gold_letter(problem)
    said = _option_words(answer)
    letters = [letter for letter, words in _options(problem).items() if words == said]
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
