"""Generates the problems of `--data shapes`: pictures of coloured shapes, with questions that count them.

The answers 1 to 4 are equally frequent for every question, so a model that does not look gets a quarter right.
A hash of what is drawn in which cell decides a picture's split, so a held-out one never occurs in training.
"""

import io
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from itertools import islice

import numpy as np

from stridewise.core.problems import Message, Problem
from stridewise.core.seeds import derive, generator

SIZES = {False: 2000, True: 400}
SIDE, CELLS = 256, 3
"""A picture's side has this many pixels and cells. A cell holds at most one shape."""
MOST_COUNTED, MOST_OTHERS = 4, 3

KINDS = ("circle", "square", "triangle")
COLOURS = {"red": (220, 30, 30), "green": (30, 160, 50), "blue": (30, 70, 220), "yellow": (240, 200, 0)}


@dataclass(frozen=True, order=True)
class Figure:
    cell: int
    kind: str
    colour: str


def problems(held_out: bool) -> list[Problem]:
    split = "held-out" if held_out else "training"
    rng = generator("shapes", split)
    return [
        Problem(
            f"shapes, {split} problem {n}",
            (Message("user", question),),
            str(count),
            columns={"question": question, "answer": str(count)},
            images=(_draw(scene, rng),),
            subject=subject,
        )
        for n, (subject, question, count, scene) in enumerate(islice(_distinct(rng, held_out), SIZES[held_out]), 1)
    ]


def _distinct(rng: np.random.Generator, held_out: bool) -> Iterator[tuple[str, str, int, tuple[Figure, ...]]]:
    seen: set[tuple[Figure, ...]] = set()
    while True:
        by_kind, count = len(seen) % 2 == 0, len(seen) // 2 % MOST_COUNTED + 1
        names, free = (KINDS, tuple(COLOURS)) if by_kind else (tuple(COLOURS), KINDS)
        wanted, *others = (names[place] for place in rng.permutation(len(names)))
        drawn = [wanted] * count + [others[rng.integers(len(others))] for _ in range(rng.integers(MOST_OTHERS + 1))]
        pairs = [(name, free[rng.integers(len(free))])[:: 1 if by_kind else -1] for name in drawn]
        cells = rng.permutation(CELLS**2).tolist()
        scene = tuple(sorted(Figure(cell, *pair) for cell, pair in zip(cells, pairs, strict=False)))
        is_held_out = derive(*(part for shape in scene for part in astuple(shape))) % 5 == 0
        if is_held_out == held_out and scene not in seen:
            seen.add(scene)
            things = f"{wanted}s" if by_kind else f"{wanted} shapes"
            question = f"How many {things} are in the picture? Give the number in digits."
            yield "by kind" if by_kind else "by colour", question, count, scene


def _draw(scene: tuple[Figure, ...], rng: np.random.Generator) -> bytes:
    from PIL import Image, ImageDraw

    picture, width = Image.new("P", (SIDE, SIDE), "white"), SIDE // CELLS
    pen = ImageDraw.Draw(picture)
    for shape in scene:
        size = int(rng.integers(width // 2, width * 3 // 4))
        top, left = (width * index + int(rng.integers(4, width - size - 3)) for index in divmod(shape.cell, CELLS))
        bottom, right, fill = top + size, left + size, COLOURS[shape.colour]
        if shape.kind == "triangle":
            pen.polygon([(left, bottom), (right, bottom), (left + size // 2, top)], fill)
        else:
            (pen.ellipse if shape.kind == "circle" else pen.rectangle)((left, top, right, bottom), fill)
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()
