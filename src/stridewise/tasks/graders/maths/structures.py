"""Compare lists, sets, tuples, intervals, matrices and equations. This module runs in a worker process."""

import re
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise

from stridewise.tasks.graders.maths.expressions import magnitude, proportional, same_value
from stridewise.tasks.graders.maths.notation import bracketed, spelling, split, split_keeping
from stridewise.tasks.graders.maths.quantities import Tolerance, read_quantity, same_quantity, split_unit, units_agree

_LIST = r",? (?:or|and) |[,;]"
_ORDER = r"<|>|\\[lg]e(?![a-z])"
_SYMBOL = r"(?:[A-Za-z]+|\\(?!pi\b|frac|sqrt|sin|cos|tan|log|ln)[A-Za-z]+)"
_NAME = re.compile(
    rf"(?:\\text\{{[A-Za-z ]+\}}|(?:m? ?\\angle|\\triangle)[\w {{}}]+|\\\w+\{{\w+\}}|{_SYMBOL})"
    r"(?: ?_ ?(?:\{.{1,20}\}|\w))?(?:\^\{-1\}|'+)? ?(?:\([\w ,\\]{1,20}\))?|\((?:[a-z], ?)+[a-z]\)"
)
_MATRIX = re.compile(r"[(\[]? ?\\begin\{([pbB]?matrix|array)\}(?:\{[lcr|]+\})?(.*)\\end\{\1\} ?[)\]]?")
_BASE = re.compile(r"\(?([0-9A-F]+)\)?_\{?(\d+)\}?")
_REALS = re.compile(r"\\mathbb\{R\}|(?:all)?real(?:number)?s", re.IGNORECASE)


def same(gold: str, answer: str, tolerance: Tolerance) -> bool:
    """Say whether two tidy answers mean the same."""
    if spelling(gold) == spelling(answer):
        return True
    wanted, given = read_quantity(gold), read_quantity(answer, letters_are_units=True)
    if wanted and given:
        return same_quantity(wanted, given, tolerance)
    ranges = _ranges(gold), _ranges(answer)
    if ranges[0] and ranges[1] and ranges != ([gold], [answer]):
        variables = [_variable(text) for text in (gold, answer)]
        if all(variables) and variables[0] != variables[1]:
            return False
        return _paired(ranges[0], ranges[1], tolerance)
    golds, answers = _members(gold), _members(answer)
    if wanted and len(answers) > 1 and " or " not in answer:  # The gold 100,200 may be two numbers.
        golds = gold.split(",")
    if (golds, answers) == ([gold], [answer]):
        return _same_statement(gold, answer, tolerance)
    if _paired(golds, answers, tolerance):
        return True
    if len(golds) == 1 and " or " in answer:  # One value said in two ways is not a hedge.
        return all(same(golds[0], other, tolerance) for other in answers)
    if len(golds) == 1 < len(answers) and golds[0].endswith(")") and not bracketed(answer) and "\\pm" not in answer:
        if all(re.match("[xyz] ?=", member) for member in answers):
            answers.sort()
        return _same_statement(golds[0], f"({', '.join(answers)})", tolerance)
    if len(answers) == 1 < len(golds) and _names_differ(golds):
        return _same_statement(f"({', '.join(golds)})", answers[0], tolerance)
    return False


def _members(text: str) -> list[str]:
    """Return the values of a list or a set, with each plus-or-minus written out."""
    if read_quantity(text):
        return [text]
    named = split(text, r"=|\\in(?![a-z])")
    enclosed = bracketed(named[-1]) if len(named) == 1 or _NAME.fullmatch(named[0]) else None
    if enclosed and enclosed[0] == "{}" and len(named) <= 2:
        text = enclosed[1]
    if ", " in text:
        text = re.sub(r"(?<![\d(\[,])(\d{1,3}),(\d{3})(?![\d)\]]|,\d)", r"\1\2", text)
    members = []
    for member in split(text, _LIST):
        if re.search(r"\\(?:pm|mp)(?![a-z])", member):
            for plus, minus in ("+-", "-+"):
                members.append(re.sub(r"\\mp ?", minus, re.sub(r"\\pm ?", plus, member)))
        else:
            members.append(member)
    return members


def _names_differ(members: list[str]) -> bool:
    names = {sides[0] for member in members if len(sides := split(member, "=")) > 1}
    return len(names) == len(members)


def _paired(golds: list[str], answers: list[str], tolerance: Tolerance) -> bool:
    """Say whether each gold has an answer of its own. Order counts if only the gold says which value is which."""
    if len(golds) != len(answers):
        return False
    if _names_differ(golds) and not any("=" in answer for answer in answers):
        return _in_order(golds, answers, tolerance)
    left = list(answers)
    for gold in golds:
        match = next((answer for answer in left if same(gold, answer, tolerance)), None)
        if match is None:
            return False
        left.remove(match)
    return True


def _in_order(golds: list[str], answers: list[str], tolerance: Tolerance) -> bool:
    return len(golds) == len(answers) and all(same(*pair, tolerance) for pair in zip(golds, answers, strict=True))


def _variable(text: str) -> str | None:
    sides = split(text, rf"{_ORDER}|\\ne(?![a-z])| or ")
    return next((side for side in sides if re.fullmatch(r"[a-zA-Z]", side)), None)


def _ranges(text: str) -> list[str] | None:
    """Return the intervals of a union, or of inequalities in one variable."""
    text = re.sub(r"^[a-zA-Z] ?\\in(?![a-z]) ?", "", text)
    whole, *holes = split(text, r"\\setminus|\\backslash|-(?= ?\\\{)")
    if holes:
        return _punctured(_ranges(whole), holes)
    if _REALS.fullmatch(spelling(text)):
        return ["(-\\infty,\\infty)"]
    variable, ranges = _variable(text), []
    for part in split(text, r"\\cup(?![a-z])|,? or |(?<=[)\]]) ?U ?(?=[(\[])"):
        pieces = split_keeping(part, rf"{_ORDER}|\\ne(?![a-z])")
        if len(pieces) == 1:
            enclosed = bracketed(part)
            if not enclosed or not (len(split(enclosed[1], ",")) == 2 or (enclosed[0] == "{}" and part != text)):
                return None
            ranges.append(part)
            continue
        if pieces[1] in (">", "\\ge"):
            pieces = [{">": "<", "\\ge": "\\le", "<": ">", "\\le": ">"}.get(piece, piece) for piece in reversed(pieces)]
        if pieces[:2] == [variable, "\\ne"] and len(pieces) == 3:
            ranges += [f"(-\\infty,{pieces[2]})", f"({pieces[2]},\\infty)"]
            continue
        if len(pieces) == 3:
            pieces = ["-\\infty", "<", *pieces] if pieces[0] == variable else [*pieces, "<", "\\infty"]
        if len(pieces) != 5 or pieces[2] != variable or not {pieces[1], pieces[3]} <= {"<", "\\le"}:
            return None
        ranges.append(f"{'(' if pieces[1] == '<' else '['}{pieces[0]},{pieces[4]}{')' if pieces[3] == '<' else ']'}")
    return ranges


def _punctured(ranges: list[str] | None, holes: list[str]) -> list[str] | None:
    """Return the intervals that are left of one interval when a set of inner points is removed."""
    if not ranges or len(ranges) != 1 or len(holes) != 1:
        return None
    interval, points = bracketed(ranges[0]), bracketed(holes[0])
    if not interval or not points or points[0] != "{}" or len(interval[0]) != 2:
        return None
    low, high = split(interval[1], ",")
    ends = [low, *sorted(split(points[1], ","), key=magnitude), high]
    inner = "".join(f"{point})\\cup({point}," for point in ends[1:-1])
    is_inside = all(magnitude(left) < magnitude(right) for left, right in pairwise(ends))
    return _ranges(f"{interval[0][0]}{low},{inner}{high}{interval[0][1]}") if is_inside else None


def _same_statement(gold: str, answer: str, tolerance: Tolerance) -> bool:
    """Compare two answers of which each is one value, one equation or one inequality."""
    exact, *rounded = split(answer, r"\\approx")
    if len(rounded) == 1:
        if not exact or _NAME.fullmatch(exact):
            return same(gold, rounded[0], tolerance)
        close = same(split(exact, "=")[-1], rounded[0], replace(tolerance, relative=Fraction(1, 50)))
        return same(gold, exact, tolerance) or (close and same(gold, rounded[0], tolerance))
    orders = split_keeping(gold, _ORDER), split_keeping(answer, _ORDER)
    if len(orders[0]) > 1 or len(orders[1]) > 1:
        return _same_inequality(*orders)
    golds, answers = split(gold, "="), split(answer, "=")
    if len(golds) == len(answers) == 1:
        return _same_object(gold, answer, tolerance)
    gold_named, answer_named = bool(_NAME.fullmatch(golds[0])), bool(_NAME.fullmatch(answers[0]))
    if len(golds) == 1:
        worked_out = answer_named or not answers[0] or same(answers[-2], answers[-1], tolerance)
        return worked_out and same(gold, answers[-1], tolerance)
    if len(answers) == 1:
        return gold_named and same(golds[-1], answer, tolerance)
    if gold_named and answer_named:
        names = {spelling(golds[0]), spelling(answers[0])}
        if len(names) == 1 or names == {"y", "f(x)"}:
            return same(golds[-1], answers[-1], tolerance)
    return proportional((golds[0], golds[-1]), (answers[0], answers[-1]), keep_sign=False)


def _same_inequality(gold: list[str], answer: list[str]) -> bool:
    if len(gold) != 3 or len(answer) != 3 or (gold[1] in "<>") != (answer[1] in "<>"):
        return False
    first, second = ((low, high) if sign in ("<", "\\le") else (high, low) for low, sign, high in (gold, answer))
    return proportional(first, second, keep_sign=True)


def _rows(text: str) -> tuple[str, list[list[str]]] | None:
    """Return the brackets and entries of a matrix, or of a tuple or interval as one row."""
    if matrix := _MATRIX.fullmatch(text):
        rows = [split(row, "&") for row in split(matrix[2], r"\\\\") if row]
        return "matrix", rows
    enclosed = bracketed(text)
    if enclosed and len(entries := split(enclosed[1], "[,;]")) > 1:
        return enclosed[0], [entries]
    return None


def _same_object(gold: str, answer: str, tolerance: Tolerance) -> bool:
    golds, answers = _rows(gold), _rows(answer)
    if not golds or not answers:
        return not golds and not answers and _same_scalar(gold, answer, tolerance)
    kinds, wanted, given = {golds[0], answers[0]}, golds[1], answers[1]
    if "matrix" in kinds and len(kinds) == 2:  # A vector may be written as a tuple, and a matrix as a list of rows.
        matrix, row = (wanted, given[0]) if golds[0] == "matrix" else (given, wanted[0])
        return _in_order([cells[0] if len(cells) == 1 else f"[{', '.join(cells)}]" for cells in matrix], row, tolerance)
    if len(kinds) == 2 and len(wanted[0]) == 2 and "langlerangle" not in kinds:
        return False
    return len(wanted) == len(given) and all(_in_order(*rows, tolerance) for rows in zip(wanted, given, strict=True))


def _same_scalar(gold: str, answer: str, tolerance: Tolerance) -> bool:
    plain = [spelling(text) for text in (gold, answer)]
    bases = [_BASE.fullmatch(text) for text in plain]
    if any(base and base[1][0].isdigit() for base in bases):
        digits = [base[1] if base else text for base, text in zip(bases, plain, strict=True)]
        return digits[0] == digits[1] and len({base[2] for base in bases if base}) == 1
    if _is_words(gold) or _is_words(answer) or any(re.search(r"\d:[0-5]\d(?!\d)", text) for text in plain):
        return len({re.sub(r"^the|[().]", "", text.casefold()) for text in plain}) == 1
    (gold, gold_unit), (answer, answer_unit) = split_unit(gold), split_unit(answer)
    if not units_agree(gold_unit, answer_unit):
        return False
    if (gold_unit == "%") != (answer_unit == "%"):
        scaled = (f"({gold})/100", answer) if gold_unit else (gold, f"({answer})/100")
        if same_value(*scaled, tolerance):
            return True
    return same_value(gold, answer, tolerance)


def _is_words(text: str) -> bool:
    """Say whether the letters are a word, which must not be read as a product, since east is not seat."""
    if re.fullmatch(r"\\text\{[^\\{}]*\}", text):
        return True
    return bool(re.fullmatch(r"[^\W\d_]{4,}(?: [^\W\d_]+)*", text)) and not re.match(r"infinity|sqrt|abcd|theta", text)
