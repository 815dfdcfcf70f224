"""Grade multiple choice."""

import re
import unicodedata
from string import ascii_uppercase

from stridewise.core.problems import Problem
from stridewise.tasks.graders.commitment import GUESSING, RETRACTING, Sentence, sentences
from stridewise.tasks.graders.markers import LONGEST_ANSWER, AnswerText, marked_answer, unboxed_answer
from stridewise.tasks.graders.words import plain

_PREAMBLE = re.compile(r"(?:option|choice|letter)\b[ :]*|[选選][项項]? ?", re.IGNORECASE)
_LETTER = re.compile(r"[(\[\"'【]? ?([A-Za-z])(?: ?[)\]\"】]|'(?![a-z])|(?![\w'’-]|\.\w|\(| ?[+=^<>≈]))", re.ASCII)
_SECOND_LETTER = re.compile(
    r"^[.)\]]? ?(?:[,/&;]|and\b)? ?(?:and )?(?:[Oo]ption )?[(\[]?([A-Z])[)\]]?(?:$|[.,/;]| (?:and|or|[A-Z])\b)"
    r"|\b(?:[Oo]r|[Mm]aybe|[Pp]erhaps|[Pp]ossibly)\b,? (?:[a-z]{2,9} ){0,3}[(\[]?([A-HJ-Z]|I(?! [a-z]))(?![\w'’])"
    r"|^ ?(?:,|/|or|and) ?\(?([a-z])\)?\.?$|(?:,|;|\band) \(([A-Z])\)(?! (?:is|was|has|does)\b)"
    r"|(?:[、和与及或]|或者|[还也]是|可能是) ?(?:选项)?\(?([A-Z])(?![A-Za-z])| \(?([B-J])[.)] .{1,200} \(?[C-J][.)] "
)
_NAMED = re.compile(
    r"(?:[Oo]ption |[Cc]hoice )?(?<![\w'°])\(?(?!I'|[AI] (?!is|or|and)[a-z])([A-J])\)?(?![\w'-]| ?[+=^<>≈])"
)
_CHOOSING = re.compile(
    r"\b(?:answer|correct|right|best|final|closest|my)\b.*(?:is|be|:) (?:\w+ly )?@"
    r"|@\d+ is (?:the )?(?:answer|correct|right|best)"
    r"|\b(?:choose|pick|select|go with|match\w*|correspond\w* to|leaves|it is|it's) @"
    r"|\b(?:so|thus|hence|therefore)\W*@\d+$"
)
_NUMBERED = re.compile(r"(?:option |choice )?\(?([1-9])(?:[.):]+(?: \D*)?)?", re.IGNORECASE)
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
    is_option = _option_words(text) in options.values()
    letter = _letter(text)
    if not (letter or is_option or _NAMED.match(text)):
        letter = _read(next(iter(sentences(text)), "")).committed()
    onwards = f"{letter}, {marked.surroundings[1]}" if marked.enclosed else marked.following[:200]
    if letter and _read(_plain(onwards)).second_guess() not in ([], [letter]):
        return None
    if letter == "A" and not marked.enclosed and re.match(r"\W*A[.)] .+\n\W*B[.)] .+\n\W*C[.)] ", marked.following):
        return text  # The options are being gone through.
    if not text or (letter and (letter in text or not marked.enclosed) and letter <= max(options, default="J")):
        return letter
    # A box may hold a formula of the working, and "the answer is" may be followed by other words than the letter.
    later = unboxed_answer(reply._replace(text=marked.following)) if marked.enclosed else None
    stated = later and _letter(_plain(later.text))
    if may_search and not (stated or letter or _NAMED.match(text)):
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
        return None
    letter, after = found[1], rest[found.end() :]
    is_word = found[0] == letter and (letter in "AI" or letter.islower()) and re.match(r" [a-z]", after)
    if is_word and not re.match(r" (?:because|since|as|is|which|and|or)\b", after):
        return None
    others = {other.upper() for second in _SECOND_LETTER.finditer(after) for other in second.groups() if other}
    return None if others - {letter.upper()} else letter.upper()


def _read(text: str) -> Sentence:
    """Read a sentence whose values are the letters of options."""
    parts = _NAMED.split(text.replace("@", ""))
    marked = [f" @{place // 2} " if place % 2 else part.lower() for place, part in enumerate(parts)]
    return Sentence(" ".join(re.findall(r"[@\w']+|[,;:]", "".join(marked))), parts[1::2])


def _stated(text: str) -> str | None:
    """Return the one letter that a text speaks of choosing, not counting those that it takes back."""
    chosen: set[str] = set()
    for line in map(_plain, sentences(text[-LONGEST_ANSWER:])):
        sentence = _read(line)
        if chosen and GUESSING.search(line):
            chosen.update(sentence.values)
        elif RETRACTING.match(line):
            chosen.clear()
        if _CHOOSING.search(sentence.words) and not line.endswith("?") and (letter := sentence.committed()):
            chosen.add(letter)
    return chosen.pop() if len(chosen) == 1 else None


def _alone(text: str, options: dict[str, str]) -> str | None:
    """Return the letter of a reply that is an option, or whose first or last line alone is one: "B. Nitrogen"."""
    lines = [_plain(line) for line in text.splitlines() if line.strip()]
    if len(lines) == 1 and _option_words(lines[0]) in options.values() and len(lines[0]) > 1:
        return lines[0]
    if len(lines) == 1 and _NUMBERED.fullmatch(lines[0]):
        return lines[0]
    labelled = [found for line in lines if (found := _LABELLED.fullmatch(line))]
    if len({found[1] for found in labelled}) != 1 or not {lines[0], lines[-1]} & {found[0] for found in labelled}:
        return None
    letter, words = labelled[-1][1].upper(), labelled[-1][2]
    if words and options:
        is_own = _option_words(re.split(r"\. |,? (?:because|since)\b", words)[0]) == options.get(letter)
        return letter if _option_words(words) == options.get(letter) or (is_own and _letter(labelled[-1][0])) else None
    return None if re.search(r"\b(?:wrong|incorrect|not)\b", words or "") else _letter(labelled[-1][0])


def _options(problem: Problem | None) -> dict[str, str]:
    options = (problem.grading.get("options") if problem else None) or ()
    return {letter: _option_words(str(option)) for letter, option in zip(ascii_uppercase, options, strict=False)}


def _gold_letter(problem: Problem) -> str:
    return plain(problem.answer).strip("()[]. ").upper()


def compare_choice(problem: Problem, answer: str) -> bool:
    if problem.grading.get("numbered") and (numbered := _NUMBERED.fullmatch(answer)):
        answer = ascii_uppercase[int(numbered[1]) - 1]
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
