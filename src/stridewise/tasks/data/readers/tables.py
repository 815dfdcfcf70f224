"""Turns a grid of cells into rows: finds the header among titles and notes, and leaves out what is not data."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice

from stridewise.tasks.data.readers.cells import Cell, Reading, Row, RowError, find_column, plain_name
from stridewise.tasks.data.readers.names import QUESTIONS, USUAL
from stridewise.tasks.data.readers.numbers import DOUBTFUL, Numbers
from stridewise.tasks.data.readers.slips import Slips
from stridewise.utils.console import note
from stridewise.utils.errors import quoted

Line = tuple[str, list[str]]
"""A line of the grid is its place and its trimmed cells, of which at least one is filled."""

HEAD = 50
"""The header is among this many first lines."""
_TOTAL = re.compile(r"(?:(?:grand |sub)?totals?|sum|summe|gesamt|totale|итого|合计|合計):?", re.IGNORECASE)


def find_header(lines: Sequence[Sequence[str]], reading: Reading) -> tuple[int, int]:
    """Return the header's index, and how many usual names it has."""
    known = USUAL | {plain_name(name) for name in reading.names}
    usual = [len({plain_name(cell) for cell in cells if len(cell) < 200} & known) for cells in lines]
    filled = [sum(map(bool, cells)) for cells in lines]
    width = max(Counter(filled).items(), key=lambda item: (item[1], item[0]))[0]
    first_full = next(index for index, count in enumerate(filled) if count >= width)
    # One usual word alone may be a title or a value.
    likely = [index for index, count in enumerate(usual) if count > 1 or (count and index <= first_full)]
    best = max(likely, key=lambda index: (usual[index], filled[index], -index), default=first_full)
    return best, usual[best]


def table_rows(
    grid: Callable[[], Iterator[Line | RowError]], separator: str, reading: Reading
) -> Iterator[Row | RowError]:
    lines = grid()
    head = list(islice(lines, HEAD))
    readable = [line for line in head if not isinstance(line, RowError)]
    if not readable:
        yield from (line for line in head if isinstance(line, RowError))
        return
    index, usual = find_header([cells for _, cells in readable], reading)
    top = readable[index]
    body = head[head.index(top) + 1 :]
    # The run's other table may have a header of its own.
    if reading.columns and not (usual > 1 and find_column(top[1], *QUESTIONS[0], "q", reading.columns[0])):
        top, body = (readable[0][0], list(reading.columns)), head
    header, names = top[1], _names(*top)
    slips = Slips(separator, names, [line[1] for line in body if not isinstance(line, RowError)])
    numbers = Numbers(
        separator, reading.decimal_mark, lambda: (line[1] for line in grid() if not isinstance(line, RowError))
    )
    for line in _without_total(chain(body, lines)):
        if isinstance(line, RowError):
            yield line
            continue
        where, cells = line
        if cells == header:  # Files that were joined end to end repeat their header.
            continue
        if separator and len(cells) > len(names) and any(cells[len(names) :]):
            yield RowError(
                where,
                f"it has {len(cells)} cells, but the header has {len(names)}. "
                f"Put double quotes around any cell with {separator!r} in it.",
            )
            continue
        if separator and (slip := slips.find(cells, where)):
            yield RowError(where, slip)
            continue
        columns = {}
        for index, name in enumerate(names):
            cell = cells[index] if index < len(cells) else ""
            if len(cell) < 40 and type(cell) is str and DOUBTFUL.fullmatch(cell):
                cell = Cell(cell, partial(numbers.meaning, cell, index, where))
            if cell or header[index]:
                columns[name] = cell
        yield Row(where, columns, reading.folder)


def _names(where: str, header: Sequence[str]) -> list[str]:
    names: dict[str, str] = {}
    for number, cell in enumerate(header, 1):
        if plain_name(cell) in names and plain_name(cell) in USUAL - {"id"}:
            raise RowError(where, f"two columns are called {quoted(cell)}. Rename one.")
        name = str(cell) or f"column {number}"
        while plain_name(name) in names:
            name = f"{name} ({number})"
        names[plain_name(name)] = name
    return list(names.values())


def _without_total(lines: Iterable[Line | RowError]) -> Iterator[Line | RowError]:
    held: Line | None = None
    for line in lines:
        if held:
            yield held
        held = line if not isinstance(line, RowError) and _is_total(line[1]) else None
        if not held:
            yield line
    if held:
        note(f"{held[0]} is a row of totals, and is left out.")


def _is_total(cells: Sequence[str]) -> bool:
    filled = filter(None, cells)
    return bool(_TOTAL.fullmatch(next(filled))) and not any(re.search(r"[^\W\deE]", cell) for cell in filled)
