"""Generates the problems of `--data arithmetic`: word problems of one or two steps.

A hash of the calculation decides its split, so a held-out calculation never occurs in training in any wording.
"""

from collections.abc import Callable, Iterator
from itertools import islice

from stridewise.core.problems import Message, Problem
from stridewise.core.seeds import derive, generator

SIZES = {False: 4000, True: 500}

_NAMES = ("Ada", "Ben", "Chen", "Dara", "Eli", "Fay", "Gus", "Hana", "Ivo", "Jo", "Kai", "Lena", "Mo", "Nia", "Omar")
_THINGS = ("apples", "books", "cards", "coins", "eggs", "marbles", "pencils", "shells", "stamps", "stickers")
_Draw = Callable[[int, int], int]


def _add(draw: _Draw) -> tuple[tuple[int, ...], int, tuple[str, ...]]:
    a, b = draw(2, 60), draw(2, 39)
    return (a, b), a + b, (
        "{name} has {0} {things} and buys {1} more. How many {things} does {name} have now?",
        "A box holds {0} {things}. {name} adds {1} more. How many {things} are in the box?",
    )  # fmt: skip


def _subtract(draw: _Draw) -> tuple[tuple[int, ...], int, tuple[str, ...]]:
    a = draw(10, 80)
    b = draw(2, a - 1)
    return (a, b), a - b, (
        "{name} has {0} {things} and gives away {1}. How many {things} does {name} have left?",
        "A shop has {0} {things}. {name} buys {1} of them. How many {things} are left in the shop?",
    )  # fmt: skip


def _multiply(draw: _Draw) -> tuple[tuple[int, ...], int, tuple[str, ...]]:
    a, b = draw(2, 9), draw(2, 20)
    return (a, b), a * b, (
        "{name} has {0} bags with {1} {things} in each. How many {things} does {name} have?",
        "For {0} days, {name} collects {1} {things} a day. How many {things} is that in all?",
    )  # fmt: skip


def _add_then_subtract(draw: _Draw) -> tuple[tuple[int, ...], int, tuple[str, ...]]:
    a, b = draw(5, 30), draw(2, 20)
    c = draw(2, a)
    return (a, b, c), a + b - c, (
        "{name} has {0} {things}, finds {1} more and then loses {2}. How many {things} does {name} have now?",
    )  # fmt: skip


def problems(held_out: bool) -> list[Problem]:
    split = "held-out" if held_out else "training"
    made = []
    for number, (question, answer) in enumerate(islice(_distinct(split, held_out), SIZES[held_out]), 1):
        where, columns = f"arithmetic, {split} problem {number}", {"question": question, "answer": answer}
        made.append(Problem(where, (Message("user", question),), answer, columns=columns))
    return made


def _distinct(split: str, held_out: bool) -> Iterator[tuple[str, str]]:
    rng, seen = generator("arithmetic", split), set()
    while True:
        kind = (_add, _subtract, _multiply, _add_then_subtract)[rng.integers(4)]
        numbers, answer, wordings = kind(lambda low, high: int(rng.integers(low, high + 1)))
        wording, name, things = (choices[rng.integers(len(choices))] for choices in (wordings, _NAMES, _THINGS))
        question = wording.format(*numbers, name=name, things=things)
        if (derive(kind.__name__, *sorted(numbers)) % 5 == 0) == held_out and question not in seen:
            seen.add(question)
            yield question, str(answer)
