"""Decide which values a sentence commits to: those that it asserts, without doubt, in its main clause.

A sentence's subject, its reasons ("since ..."), its circumstances ("in 3 bags") and the terms of its calculations are
set aside. What is left must be one value that is not doubted, denied or given as a bound. The rule knows English
function words and no more grammar, and does not pay where it is unsure: "Tom has 9 apples and buys 8 more" earns
neither number.
"""

import re
from typing import NamedTuple

_GUESS = (
    r"\b(?:or|maybe|perhaps|possib\w+|might|could|may(?= be| also)|alternativ\w+|otherwise|unless|if not|guess)\b|或"
)
GUESSING = re.compile(_GUESS, re.IGNORECASE)
RETRACTING = re.compile(r"\b(?:but|wait|no|(?<!if )not|actually|rather|instead|wrong|mistake|however)\b", re.IGNORECASE)
_END = re.compile(
    r"\.(?<!\bsq.)(?<!approx.)(?<![ap]\.m.)(?<!\..)[*_\"']*(?=\s|$)|。|\n|!(?=\**\s+[A-Z])|<\|\w*\|?>?|</?[A-Za-z]+>"
)
_MOST_VALUES = 40
_FILLER = r"(?: (?:,|it|it's|the|answer|also|even|else|then|instead|well|have|been|be|is))* "
_OFFERED = rf"(?:{_GUESS}){_FILLER}@|@\d+ (?:is (?:also )?possible|otherwise|(?:could|might|may) (?:also|be|work))"
_REASON = r"\b(?:because|since|which|where|when|if|given(?! by)|assuming|such that|as (?:it|there|we)|(?<=, )as)\b"
_IS = (
    r"(?:(?<!that )\b(?:is|are|was|were|be|equals|comes to|to get)|'s|:|(?<=[\d,] )(?:giv|mak|leav)(?:es|ing)(?: us)?)"
    r" (?:about |\w+ly )?@"
)
_BOUND = (
    r"\b(?:not|than|least|most|between|under|over|above|below|almost|nearly|up to|except|exceeds?|bound is"
    r"|(?:instead|root|half|minimum|maximum) of)"
)
_CIRCUMSTANCE = r"(?<!divided )\b(?:in|on|at|for|from|with|after|per|by|the|each)(?: [a-z]+)?"
_JOINT = r" (?:,|(?:, )?(?:and|or)|to|plus|minus|times|divided by) "
_SET_ASIDE = [
    re.compile(pattern)
    for pattern in (
        r"^.*(?<!or )\b(?:so|thus|hence|therefore)\b",  # what led to a conclusion
        rf"^\W*(?:{_REASON}|after |once ).*?(?:,|\bthen\b)",  # a reason before the main clause
        rf"^.*?{_REASON}.*?,(?= (?:is|are|has|equals|comes)\b)",  # a reason between the subject and its verb
        rf"^\W*the (?:\w+ ){{1,3}}(?:of|to|that|when)\b(?:(?!{_IS}|,).)*{_REASON}[^,]*(?={_IS})",  # or in the subject
        rf"(?=\b(?:because|since)\b|{_REASON}(?!.*=))(?!.*(?:{_OFFERED})).*",  # a reason after it
        r"^.*(?<!or )(?==)",  # the terms of a calculation
        rf"^(?!@0 (?:\w+ )?[,;])[^=]*?(?={_IS})",  # the subject
        rf"(?:{_BOUND}|{_CIRCUMSTANCE}) @\d+(?:(?! , @){_JOINT}@\d+)*",  # bounds and circumstances
    )
]
"""The parts of a sentence that assert nothing. Each is removed in turn, unless no value would be left."""
_DOUBT_BEFORE = re.compile(
    rf"{_GUESS}|\b(?:not|no|never|cannot|nor|if|whether|suppose|doubt)\b|n't|but $|{_BOUND} (?:= )?$"
)
_DOUBT_AFTER = re.compile(
    r" (?:(?:is|was|does|would|can|fail)(?:s|n't|not)?\b(?! (?:the|our|correct|right)\b)"
    r"|(?:\w+ )?(?:, )?(?:or|at) (?:more|less|fewer|so|most|least)\b)"
)


class Sentence(NamedTuple):
    words: str
    """The words in lower case and the punctuation, with `@0` for the first value, and `=` before a calculated one."""
    values: list[str]

    def committed(self) -> str | None:
        """Return what is asserted. Several values are returned together, so that none of them is paid alone."""
        if not 0 < len(self.values) <= _MOST_VALUES:
            return None
        clause = self.words
        for pattern in _SET_ASIDE if len(self.values) > 1 else ():
            if "@" in (rest := pattern.sub("", clause)):
                clause = rest
        marks = re.findall(r"@\d+\b", clause)
        before, after = re.split(rf"{marks[0]}\b", self.words)
        lead = re.split(r"[,;@]|\b(?:so|then)\b", re.sub(r"\b(?:who|that) .*(?= is )", "", before))[-1]
        if _DOUBT_BEFORE.search(lead) or _DOUBT_AFTER.match(after):
            return None
        listed = re.search(rf"@\d+(?:{_JOINT}@\d+)*", clause)
        answer = listed[0] if listed and listed[0].count("@") == len(marks) else " , ".join(marks)
        return re.sub(r"@(\d+)", lambda mark: self.values[int(mark[1])], re.sub(" ,(?= [ao])| (?=,)", "", answer))

    def second_guess(self) -> list[str]:
        """Return the second value, if it is offered in place of the first."""
        is_offered = re.match(rf"[^@]*@0(?:(?: , @\d+)*|[^@]*?) ?(?:, )?(?:{_OFFERED})", self.words)
        return self.values[1:2] if is_offered else []

    def open_alternative(self) -> list[str]:
        """Return the last value, if an "or" joins it to whatever comes next."""
        return self.values[-1:] if re.search(rf"\bor(?: maybe| perhaps)?{_FILLER}$", f"{self.words} ") else []


def sentences(text: str) -> list[str]:
    """Return the sentences and lines of a text. A question keeps its question mark."""
    return [sentence for part in _END.split(text.replace("’", "'").replace("?", "?\n")) if (sentence := part.strip())]
