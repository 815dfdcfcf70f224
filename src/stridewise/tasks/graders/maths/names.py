"""Read the names in an answer: of the quantity asked for, of a function's arguments, and of arbitrary constants."""

import re

from stridewise.tasks.graders.maths.notation import spelling

_SYMBOL = r"(?:[A-Za-z]+|\\(?!pi\b|frac|sqrt|sin|cos|tan|log|ln)[A-Za-z]+)"
NAME = re.compile(
    rf"(?:\\text\{{[A-Za-z ]+\}}|(?:m? ?\\angle|\\triangle)[\w {{}}]+|\\\w+\{{\w+\}}|{_SYMBOL})"
    r"(?: ?_ ?(?:\{.{1,20}\}|\w))?(?:\^\{-1\}|'+)? ?(?:\([\w ,\\]{1,20}\))?|\((?:[a-z], ?)+[a-z]\)"
)
_TOKEN = re.compile(r"\\text\{[^{}]*\}|\\[A-Za-z]+|sqrt|exp|log|ln|pi|(?:arc)?(?:sin|cos|tan)|([A-Za-z])")
_FUNCTION = re.compile(r"([A-Za-z](?:\^\{-1\}|'*))(?:\(|_(?=[kmn]$))((?:(?:[a-z]|\\(?!pi)[a-z]+),?)++)\)?")
_DECLARING = (
    r"(?:\b(?:is|are|an|any|all|some|every|each|and|in|arbitrary|fixed|constants?|reals?|integers?|numbers?|positive"
    r"|natural|rational|[A-Za-z])\b|(?<=[xy]) ?> ?0|\\in\b|\\mathbb\{[A-Z]\}(?:[_^]\{?(?:\+|> ?0)\}?)?|[ ,.()])++"
)
_REMARK = re.compile(rf"[ ,;(]*(?:\b(?:for|where|with) |\\forall|(?<=[ ,(])(?=[a-z] ?\\in ?\\mathbb)){_DECLARING}$")
_EVERY = re.compile(
    r"^(?:for )?(?:all|any|every) (?:real |positive )?(?:numbers?|integers?|reals?) (?=.*(?:[<>]|\\[lg]e))"
)


def letters(text: str) -> set[str]:
    return set(_TOKEN.findall(text)) - {""}


def _renamed(text: str, names: dict[str, str]) -> str:
    return _TOKEN.sub(lambda found: f" {names[found[0]]} " if found[0] in names else found[0], text).strip()


def same_name(gold: str, answer: str) -> bool:
    """Say whether two left-hand sides name one thing. One of them may lack the other's subscript or arguments."""
    short, long = sorted((spelling(gold), spelling(answer)), key=len)
    return short == long or (long.startswith((f"{short}_", f"{short}(")) and bool(NAME.fullmatch(long)))


def is_quantity(left: str, right: str) -> bool:
    """Say whether `left = right` gives the value of a quantity, as `m+n = 19` does, and is not left to be solved."""
    if NAME.fullmatch(left):
        return True
    if re.search(r"\b(?:not|if|or)\b|\\[lgn]e(?![a-z])", left) or not (
        letters(left) or re.search(r"\\(?:text|[a-z]+a\b|phi|mu)", left)
    ):
        return False
    bare = spelling(left).replace("\\cdot", "")
    if not re.fullmatch(r"[-+*\w^{}()./]+", bare) or re.search(r"_|/\(?[A-Za-z]|[a-z]{3}|[fghP]\(", bare):
        return True  # It is not a polynomial.
    if len(letters(left)) == 1:
        return not re.search(r".[-+]|\dx", bare)
    return not (letters(left) & letters(right) or (right == "0" and re.search(r"\d", bare)))


def function_bodies(gold: list[str], answer: list[str]) -> tuple[str, str] | None:
    """Given the sides of two definitions of one function, return their bodies in the gold's names for the arguments."""
    wanted = _FUNCTION.fullmatch(spelling(gold[0]))
    if not wanted or len(gold) != 2 or len(answer) != 2:
        return None
    given = _FUNCTION.fullmatch(f"{wanted[1]}(x)" if answer[0] == "y" else spelling(answer[0]))
    if not given or wanted[1].lower() != given[1].lower() or wanted[2].count(",") != given[2].count(","):
        return None
    names = dict(zip(given[2].split(","), wanted[2].split(","), strict=True))
    if letters(answer[1]) & (set(names.values()) - set(names)):  # f(x) = 5t is a constant, and not f(t) = 5t.
        return None
    return gold[1], _with_constant_of(gold[1], _renamed(answer[1], names), {"c", "C"}, set(names.values()))


def without_remarks(gold: str, answer: str) -> tuple[str, str]:
    """Remove remarks such as "for all real x" and "where k is an integer", unless the two answers' remarks differ."""
    texts = [" ".join(re.sub(r"\\text\{([^{}]*)\}", r" \1 ", text).split()) for text in (gold, answer)]
    remarks = [_EVERY.match(text) or _REMARK.search(text, 1) for text in texts]
    if not any(remarks) or len({_domain(remark[0]) for remark in remarks if remark} - {""}) > 1:
        return gold, answer
    gold, answer = (
        text.replace(remark[0], "") if remark else given
        for given, text, remark in zip((gold, answer), texts, remarks, strict=True)
    )
    declared = {name for remark in remarks if remark for name in re.findall(r"\b[A-Za-z]\b", remark[0])}
    return gold, _with_constant_of(gold, answer, declared, letters(gold.rpartition("=")[0] + answer.rpartition("=")[0]))


def _domain(remark: str) -> str:
    domains = {
        "N": r"\{N\}|natural|positive integer|\{Z\}[_^]",
        "Z": r"\{Z\}|integer",
        "Q": r"\{Q\}|rational",
        "R": r"\{R\}|real",
    }
    return next((name for name, pattern in domains.items() if re.search(pattern, remark)), "")


def _with_constant_of(gold: str, answer: str, arbitrary: set[str], fixed: set[str]) -> str:
    """Give the answer's arbitrary constant the gold's name for it, if that is the one letter in which they differ."""
    wanted, given = (letters(text.rpartition("=")[2]) - fixed - {"e", "i"} for text in (gold, answer))
    if len(wanted - given) == len(given - wanted) == 1 and (wanted ^ given) & arbitrary:
        return _renamed(answer, {(given - wanted).pop(): (wanted - given).pop()})
    return answer
