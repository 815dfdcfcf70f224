"""Compare sets of real numbers, however they are written. This module runs in a worker process."""

import re
from typing import Any

import sympy

from stridewise.tasks.graders.maths.expressions import equal, parse
from stridewise.tasks.graders.maths.notation import bracketed, spelling, split, split_keeping
from stridewise.tasks.graders.maths.quantities import Tolerance

_VARIABLE = r"(?:[A-Za-z]|\\(?!pi\b|infty)[A-Za-z]+)(?: ?_ ?(?:\w|\{\w+\}))?(?:\([a-z]\))?"
_SUBJECT = re.compile(rf"\|?{_VARIABLE}\|?")
_RELATION = r"[<>=]|\\(?:[lg]e|ne)(?![a-z])"
_REALS = re.compile(r"\\mathbb\{R\}|R|(?:all)?real(?:number)?s", re.IGNORECASE)
_SURELY_A_SET = re.compile(
    r"[<>]|\\(?:[lg]e|ne|cup|cap|in|infty|setminus|backslash|mathbb)(?![a-z])|real|\{[^,]*[|:]| U "
)
_BUILDER = re.compile(
    rf"\\?\{{ ?({_VARIABLE}) ?(?:\\in ?\\mathbb\{{R\}})? ?[|:] ?(.*?)(?:, ?\1 ?\\in ?\\mathbb\{{R\}})? ?\\?\}}"
)
_MIRRORED = {">": "<", "\\ge": "\\le", "<": ">", "\\le": "\\ge"}
_LINE = sympy.Interval(-sympy.oo, sympy.oo)


def same_set(gold: str, answer: str, tolerance: Tolerance) -> bool:
    """Say whether both are intervals, unions, inequalities in one variable or set-builders of the same numbers."""
    if not (_SURELY_A_SET.search(gold) or _SURELY_A_SET.search(answer)):
        return False  # (1, 2) may be a point.
    variables: set[str] = set()
    try:
        wanted, given = (_pieces(_read(text.replace("°", ""), variables)) for text in (gold, answer))
    except (TypeError, ValueError):  # One of them is not a set of real numbers.
        return False
    are_matched = (any(_same_piece(piece, other, tolerance) for other in given) for piece in wanted)
    return len(variables) < 2 and len(wanted) == len(given) and all(are_matched)


def _same_piece(gold: tuple[Any, ...], answer: tuple[Any, ...], tolerance: Tolerance) -> bool:
    return gold[2:] == answer[2:] and equal(gold[0], answer[0], tolerance) and equal(gold[1], answer[1], tolerance)


def _pieces(found: Any) -> list[tuple[Any, ...]]:
    """Return the ends of each interval or point in a set, and whether each end is open."""
    if isinstance(found, sympy.Union):
        return [piece for part in found.args for piece in _pieces(part)]
    if isinstance(found, sympy.FiniteSet):
        return [(point, point, False, False) for point in found]
    if not isinstance(found, sympy.Interval):
        raise ValueError
    return [found.args]


def _read(text: str, variables: set[str]) -> Any:
    """Return the SymPy set that a text describes, and add the name of its free variable to `variables`."""
    if len(parts := split(text, r"\\cup(?![a-z])|,? or |\\lor|\\vee|(?<=[)\]}]) ?U ?(?=[(\[\\])")) > 1:
        return sympy.Union(*(_read(part, variables) for part in parts))
    if len(parts := split(text, r",? and |[,;]|\\cap(?![a-z])|\\land|\\wedge")) > 1:
        if re.fullmatch(rf"{_VARIABLE} ?\\ne.*", parts[-2]) and not re.search(_RELATION, parts[-1]):
            parts[-1] = re.sub(r"(?<=\\ne).*", " ", parts[-2]) + parts[-1]  # This is `x \ne 1, 2`.
        sets = [_read(part, variables) for part in parts]
        both = sympy.Intersection(*sets)
        return sympy.Union(*sets) if both.is_empty and len(split(text, "[,;]")) > 1 else both
    if len(parts := split(text, r"\\setminus|\\backslash|-(?= ?\\\{)")) == 2 and parts[0]:
        return _read(parts[0], variables) - _read(parts[1], variables)
    if builder := _BUILDER.fullmatch(text):
        own = {spelling(builder[1])}
        found = _read(builder[2], own)
        if len(own) > 1:
            raise ValueError
        return found
    if member := re.fullmatch(rf"({_VARIABLE}) ?\\in(?![a-z]) ?(.*)", text):
        variables.add(spelling(member[1]))
        return _read(member[2], variables)
    if _REALS.fullmatch(spelling(text)):
        return _LINE
    if len(sides := split_keeping(text, _RELATION)) > 1:
        return _solutions(sides, variables)
    brackets, inside = bracketed(text) or ("", "")
    if brackets == "{}":
        return sympy.FiniteSet(*map(_number, split(inside, ",")))
    if len(ends := split(inside, "[,;]")) == 2 and brackets in ("()", "(]", "[)", "[]"):
        return _interval(ends[0], ends[1], brackets[0] == "(", brackets[1] == ")")
    if brackets == "()" and re.search(_RELATION, inside):
        return _read(inside, variables)
    raise ValueError


def _solutions(sides: list[str], variables: set[str]) -> Any:
    """Return the set that a solved relation describes, given its sides and the signs between them."""
    if len(sides) == 3 and sides[1] == "=" and re.match(r"[(\[]|\\\{", sides[2]) and "," in sides[2]:
        return _read(sides[2], variables)  # This is a named set, such as `D = [0, 1]`.
    if sides[1] in (">", "\\ge") if len(sides) == 5 else not _SUBJECT.fullmatch(sides[0]):
        sides = [_MIRRORED.get(side, side) for side in reversed(sides)]
    name = sides[0 if len(sides) == 3 else 2]
    if len(sides) > 5 or not _SUBJECT.fullmatch(name):
        raise ValueError
    variables.add(spelling(name.strip("|")))
    if len(sides) == 5:
        if not {sides[1], sides[3]} <= {"<", "\\le"}:
            raise ValueError
        found = _interval(sides[0], sides[4], sides[1] == "<", sides[3] == "<")
    elif sides[1] in ("=", "\\ne"):
        points = sympy.FiniteSet(*(_number(sides[2].replace("\\pm", sign)) for sign in "+-"))
        found = points if sides[1] == "=" else _LINE - points
    elif sides[1] in ("<", "\\le"):
        found = _interval("-\\infty", sides[2], True, sides[1] == "<")
    else:
        found = _interval(sides[2], "\\infty", sides[1] == ">", True)
    if not name.startswith("|"):
        return found
    half = _pieces(found & sympy.Interval(0, sympy.oo))
    return sympy.Union(*(sympy.Interval(a, b, c, d) | sympy.Interval(-b, -a, d, c) for a, b, c, d in half))


def _interval(low: str, high: str, left_open: bool, right_open: bool) -> Any:
    found = sympy.Interval(_number(low), _number(high), left_open, right_open)
    if found is sympy.EmptySet:
        raise ValueError
    return found


def _number(text: str) -> Any:
    if (value := parse(text)) is None or value.has(sympy.I):
        raise ValueError
    return value
