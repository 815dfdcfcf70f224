"""An answer stays right in any equivalent form, and is wrong once one of its values changes."""

from fractions import Fraction
from pathlib import Path
from random import Random

import pytest

OLYMPIAD = (Path(__file__).parent / "olympiad.txt").read_text().splitlines()
MISJUDGED = {r"+ [1,\infty) ~ [1, \infty[", "+ (1,1,1) ~ x=y=z=1", r"+ \frac{x^3}{3}+C ~ \frac13x^3+c"}
FRAMES = [
    "So we get $\\boxed{%s}$.",
    "<think>Is it \\boxed{77}?</think><answer>%s</answer>",
    "Final Answer: The final answer is $%s$. I hope it is correct.",
    "Answer: The result for 77 items, given the data, is $%s$.",
]


def number(value, rng):
    top, bottom = value.numerator, value.denominator
    forms = [f"{top}/{bottom}", f"\\frac{{{top}}}{{{bottom}}}", f"\\dfrac{{{3 * top}}}{{{3 * bottom}}}"]
    forms += [f"\\frac{{{top}}}{bottom}", f"{float(value):g}", f"{'-' * (top < 0)}\\sqrt{{{value**2}}}"]
    return rng.choice(forms)


def interval(a, b, c, x):
    inequality = f"{a} < {x} \\le {b}"
    return [f"({a}, {b}]", inequality, f"{b} \\geq {x} > {a}", f"\\{{{x} \\mid {inequality}\\}}", f"{x} \\in ({a},{b}]"]


def ray_and_point(a, b, c, x):
    return [f"(-\\infty, {a}] \\cup \\{{{b}\\}}", f"{x} = {b} \\text{{ or }} {x} \\leq {a}"]


def roots(a, b, c, x):
    return [f"{a}, {b}, {c}", f"\\{{{c}, {a}, {b}\\}}", f"{x} = {b} \\text{{ or }} {x} = {c} \\text{{ or }} {x} = {a}"]


def point(a, b, c, x):
    return [f"({a}, {b}, {c})", f"\\left({a},\\ {b},\\ {c}\\right)", f"(x,y,z) = ({a}, {b}, {c})"]


def points(a, b, c, x):
    return [f"({a}, {b}), ({b}, {a})", f"\\{{({b}, {a}), ({a}, {b})\\}}", f"({b}, {a}) \\text{{ and }} ({a}, {b})"]


def function(a, b, c, x):
    return [f"f({x}) = ({a}) {x}^2 + ({b})", f"f(n) = ({b}) + n^2 \\cdot ({a}) \\text{{ for all }} n"]


def line(a, b, c, x):
    return [f"y = ({a}) x + ({b})", f"2y - 2({b}) = 2({a}) x", f"({a}) x - y + ({b}) = 0"]


@pytest.mark.parametrize("forms", [interval, ray_and_point, roots, point, points, function, line])
def test_forms_do_not_matter_and_values_do(verdict, forms):
    rng = Random(forms.__name__)
    for _ in range(12):
        values = sorted(Fraction(n, 4) for n in rng.sample(range(-41, 41, 2), 3))
        changed = list(values)
        changed[rng.randrange(2)] += Fraction(rng.choice([-1, 1]), 8)
        x = rng.choice(["x", "t", "\\mu", "\\theta"])
        gold, right, wrong = (
            rng.choice(forms(*(number(value, rng) for value in chosen), x)) for chosen in (values, values, changed)
        )
        frame = rng.choice(FRAMES)
        assert verdict(gold, frame % right).correct is True, (gold, frame % right)
        assert verdict(gold, frame % wrong).correct is False, (gold, frame % wrong)


def test_olympiad_answers(verdict):
    cases = {line: line[2:].split(" ~ ") for line in OLYMPIAD if line.startswith(("+", "-"))}
    found = {line: verdict(gold, f"$\\boxed{{{answer}}}$").correct for line, (gold, answer) in cases.items()}
    assert {line for line, correct in found.items() if correct is not line.startswith("+")} == MISJUDGED
