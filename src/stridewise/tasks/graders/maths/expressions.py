"""Compare the values of expressions with Math-Verify's LaTeX parser and SymPy. This module runs in a worker process.

Math-Verify's own comparison rounds to six places and drops small differences, so it is not used.
"""

import random
import re
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from sympy.core.function import AppliedUndef

from stridewise.tasks.graders.maths.quantities import Tolerance, read_quantity

_LARGEST_BITS = 1_000_000
_HUGE = sympy.Function("huge")
_CONFIG = ConversionConfig(interpret_as_mixed_fractions=False, lowercase_symbols=False)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\b(?:np|numpy|math|sympy)\.", ""),
        (r"(?<![\\A-Za-z])(?:infinity|infty|inf|oo)(?![A-Za-z])", r"\\infty "),
        (r"(?<![\\A-Za-z])(pi|sqrt|ln|log|exp|theta|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?)(?![A-Za-z])", r"\\\1 "),
        (r"(?<=\d),(?=\d{3}(?!\d))", ""),
        (r"\\sqrt +(\d+)", r"\\sqrt{\1}"),
        (r"\\sqrt(\d)", r"\\sqrt{\1}"),
        (r"\\sqrt +([A-Za-z]|\\pi)", r"\\sqrt{\1}"),
        (r"\^ ?(-?\d+(?:\.\d+)?)", r"^{\1}"),
        (r"(?<![\d.^_])(\d+) ?(\\frac\{\d+\}\{\d+\})(?!\^)", r"(\1+\2)"),
        (r"(\d+(?:\.\d+)?) ?°", r"(\1 \\cdot \\pi/180)"),
        (r"(?<![\d.])(\d+\.?\d*)[eE]([-+]?\d+)", r"(\1 \\cdot 10^{\2})"),
        # The parser takes these variables for Euler's number and the gamma function, so they get rarer names.
        (r"\\gamma(?![a-z])", r"\\varsigma"),
        (r"\\Gamma(?![a-z]| ?\()", r"\\Upsilon"),
        (r"(?<!\\)E", r"\\varpi "),
        (r"(?<![A-Za-z])e(?=_)", r"\\iota"),
        (r" _", "_"),
        (r"\\text\{ ?(\w+) ?\}", r"\1"),
        (r"(?<=[\d)}]) ?(?=\()(?<!\\log_\d)(?<!\\log_\d )(?<!\})(?<!\} )", r" \\cdot "),
    ]
]


def same_value(gold: str, answer: str, tolerance: Tolerance) -> bool:
    return equal(parse(gold), parse(answer), tolerance)


def equal(wanted: Any, given: Any, tolerance: Tolerance) -> bool:
    if wanted is None or given is None:
        return False
    if wanted == given:
        return True
    if any(value.has(_HUGE, sympy.oo, -sympy.oo) for value in (wanted, given)):
        return False
    compared = False
    for point in _points(wanted, given):
        left, right = _evaluate(wanted, point), _evaluate(given, point)
        if left.has(sympy.nan, sympy.zoo) or right.has(sympy.nan, sympy.zoo):
            continue
        if not _is_zero(left - right) and not _within(left, right, tolerance):
            return False
        compared = True
    return compared


def proportional(gold: tuple[str, str], answer: tuple[str, str], keep_sign: bool) -> bool:
    """Say whether one relation, given as its two sides, is the other times a constant."""
    sides = [parse(side) for side in (*gold, *answer)]
    if any(side is None for side in sides):
        return False
    wanted, given = sides[0] - sides[1], sides[2] - sides[3]
    if not wanted.free_symbols or wanted.free_symbols != given.free_symbols:
        return False
    ratios = [_evaluate(wanted, point) / _evaluate(given, point) for point in _points(wanted, given)]
    ratios = [ratio for ratio in ratios if not ratio.has(sympy.nan, sympy.zoo)]
    if len(ratios) < 2 or _is_zero(ratios[0]) or (keep_sign and not ratios[0].is_positive):
        return False
    return all(_is_zero(ratio - ratios[0]) for ratio in ratios[1:])


@lru_cache(maxsize=1024)
def parse(text: str) -> Any:
    """Return the exact value of a tidy expression, or None if it has none."""
    if quantity := read_quantity(text):
        return None if quantity.unit else sympy.Rational(quantity.value)
    if re.search(r"\d +\d|\.\d*\.|(?<![\\A-Za-z])(?:or|and|to|not) ", text):
        return None
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = re.sub(r"(?<!\d)(?:\d+\.\d*|\.\d+)", lambda found: f"({Fraction(found[0])})", _braced(text))
    try:
        parsed = latex2sympy(text, normalization_config=None, conversion_config=_CONFIG)
        value = _evaluate(parsed, {}) if isinstance(parsed, sympy.Expr) else None
    except MemoryError:
        raise
    except Exception:  # The parser raises plain Exception for what it cannot read.
        return None
    return None if value is None or value.has(sympy.nan, sympy.zoo) else value


def _braced(text: str) -> str:
    """Give plain text's `sqrt(x)` and `2^(n+1)` the braces that LaTeX needs."""
    pieces, closers = [], []
    for piece in re.split(r"((?:\\sqrt|\^) *\(|[()])", text):
        if piece.endswith("("):
            closers.append(")" if piece == "(" else "}")
            piece = piece if piece == "(" else piece[:-1].rstrip() + "{"
        elif piece == ")" and closers:
            piece = closers.pop()
        pieces.append(piece)
    return "".join(pieces)


def _evaluate(node: Any, point: dict[Any, Any]) -> Any:
    """Evaluate an expression from its leaves up. A number that is too large to compute stays as it is written."""
    if node.is_Symbol:
        return {"i": sympy.I, "e": sympy.E}.get(node.name) or point.get(node, node)
    if not node.args:
        return node
    if isinstance(node, sympy.Sum | sympy.Product | sympy.Integral | sympy.Limit | sympy.Derivative):
        return node.subs(point).doit() if point or not node.free_symbols else node
    parts = [_evaluate(part, point) for part in node.args]
    if isinstance(node, sympy.UnevaluatedExpr):
        return parts[0]
    if isinstance(node, AppliedUndef) and node.func != _HUGE and len(parts) == 1 and not node.args[0].is_number:
        return _evaluate(sympy.Symbol(node.name), point) * parts[0]  # n(n+1) is a product.
    if node.is_Pow and parts[0] not in (0, 1, -1) and parts[0].is_number and parts[1].is_Rational:
        size = max(abs(parts[0].p), parts[0].q).bit_length() if parts[0].is_Rational else 8
        if abs(parts[1]) * size > _LARGEST_BITS:
            return _HUGE(*parts)
    if node.is_Pow and parts[0].is_number and parts[0].is_negative and parts[1].is_Rational and parts[1].q % 2:
        return (-1) ** parts[1].p * (-parts[0]) ** parts[1]  # An odd root is the real one.
    if isinstance(node, sympy.factorial) and parts[0].is_Integer and parts[0] > 50_000:
        return _HUGE(*parts)
    return node.func(*parts)


def _points(*expressions: Any) -> Iterator[dict[Any, Any]]:
    """Yield fixed values for the variables. Expressions that agree at all of them are taken to be equal."""
    symbols = sorted(set().union(*(expression.free_symbols for expression in expressions)), key=str)
    if not symbols:
        yield {}
        return
    whole = sympy.floor, sympy.ceiling, sympy.binomial, sympy.factorial, sympy.Mod, sympy.Sum, sympy.Product
    counts = any(e.has(*whole) or any(power.base.is_negative for power in e.atoms(sympy.Pow)) for e in expressions)
    signed = any(expression.has(sympy.Abs, sympy.Max, sympy.Min) for expression in expressions)
    draw = random.Random(0)
    for turn in range(24 if counts or signed else 4):
        if counts:
            yield {symbol: sympy.Integer(draw.randint(1, 30) if n else turn + 1) for n, symbol in enumerate(symbols)}
        else:
            low, high = (-2000, 2000) if signed else (11, 90 if turn % 2 else 900)
            yield {symbol: sympy.Rational(draw.randint(low, high), 97) for symbol in symbols}


def _is_zero(value: Any) -> bool:
    """A true difference reads the same at two precisions, however small it is. Rounding error does not."""
    if value.is_Rational:
        return bool(value == 0)
    rough, fine = (value.evalf(digits, maxn=digits * 10) for digits in (30, 60))
    if not fine.is_number or fine.atoms(sympy.Function):
        return bool(sympy.expand(value) == 0)
    return bool(fine == 0 or abs(fine) < abs(rough) * sympy.Float("1e-20"))


def _within(gold: Any, answer: Any, tolerance: Tolerance) -> bool:
    if not (tolerance.absolute or tolerance.relative) or (gold - answer).has(AppliedUndef):
        return False
    allowed = max(sympy.Rational(tolerance.absolute), sympy.Rational(tolerance.relative) * abs(gold.evalf(30)))
    return bool(abs((gold - answer).evalf(30)) <= allowed)
