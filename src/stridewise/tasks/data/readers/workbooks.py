"""Reads Excel workbooks. A cell is read as the text that was typed into it, as far as that can be recovered."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from fractions import Fraction
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

from stridewise.tasks.data.readers.cells import Cell, Reading, Row, RowError, Unpacked, cell_text
from stridewise.tasks.data.readers.splits import choose_split
from stridewise.tasks.data.readers.tables import HEAD, Line, find_header, table_rows
from stridewise.utils.console import note
from stridewise.utils.errors import InputError, brief

_CELL_BYTES = 64
"""Each cell counts this much besides its text, since a row with one distant cell unpacks to thousands."""


def read_workbook(path: Path, name: str, reading: Reading) -> Iterator[Row | RowError]:
    import openpyxl

    with path.open("rb") as file:
        try:
            Unpacked(path, name).add(sum(part.file_size for part in zipfile.ZipFile(file).infolist()))
            with warnings.catch_warnings(action="ignore"):  # It warns of styles and extensions, which are not read.
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        except Exception as error:
            raise _unreadable(name, error) from None
        sheets = {sheet.title: sheet for sheet in book.worksheets if sheet.sheet_state == "visible"}
        title = _choose(sheets, path, name, reading)
        label = f"{name}, sheet {title}" if len(sheets) > 1 else name
        # The sheet is held whole, as the workbook's strings already are, since its cells are surveyed after closing.
        lines = list(_grid(sheets[title], path, label)) if title else []
    yield from table_rows(lambda: iter(lines), "", reading)


def _unreadable(name: str, error: Exception) -> InputError:
    if isinstance(error, InputError):
        return error
    return InputError(f"{name} is not a readable xlsx workbook ({brief(error)}). Save it again as xlsx or CSV.")


def _choose(sheets: dict[str, Any], path: Path, name: str, reading: Reading) -> str | None:
    """Return the sheet with the data, which is not always the first."""
    usual = {}
    for title, sheet in sheets.items():
        if head := [cells for _, cells in islice(_grid(sheet, path, name), HEAD)]:
            usual[title] = min(find_header(head, reading)[1], 2)
    if len(usual) < 2:
        return next(iter(usual), None)
    likely = [title for title in usual if reading.split or usual[title] == max(usual.values())]
    title = likely[0] if len(likely) == 1 else choose_split(name, likely, reading)
    note(f"{name}: reading the sheet '{title}'")
    return title


def _grid(sheet: Any, path: Path, name: str) -> Iterator[Line]:
    unpacked = Unpacked(path, name)
    sheet.reset_dimensions()  # Some writers state them wrongly.
    try:
        for number, row in enumerate(sheet.iter_rows(), 1):
            where = f"{name}, row {number}"
            cells = [_text(cell, where) for cell in row]
            unpacked.add(_CELL_BYTES * len(cells) + sum(map(len, cells)))
            if any(cells):
                yield where, cells
    except Exception as error:
        raise _unreadable(name, error) from None


def _text(cell: Any, where: str) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return value.replace("_x000D_", "").replace("\r\n", "\n").strip()
    shape = re.sub(r'"[^"]*"|\\.|\[[^\]]*\]', "", cell.number_format or "").lower()
    if isinstance(value, datetime.datetime):
        text = value.isoformat(" ").removesuffix(" 00:00:00")
        return text if "y" in shape and "d" in shape else Cell(text, partial(_turned_into_date, where, text))
    if isinstance(value, datetime.time):
        return f"{value.hour}:{value:%M}" + (f":{value:%S}" if "s" in shape else "")
    if isinstance(value, datetime.timedelta):
        return Cell(str(value), partial(_turned_into_date, where, str(value)))
    if isinstance(value, bool) or not isinstance(value, int | float):
        return cell_text(value)
    text = _number(value, shape)
    return Cell(text, lambda: text)  # A stored number has no ambiguous decimal mark.


def _number(value: float, shape: str) -> str:
    if "%" in shape:
        return _number(value * 100, "") + "%"
    if re.search(r"\?/[?\d]", shape):
        fraction = Fraction(value).limit_denominator(10_000)
        if abs(fraction - value) < 1e-12:
            return str(fraction)
    text = cell_text(float(f"{value:.15g}") if isinstance(value, float) else value)  # Excel shows 15 digits.
    return text.zfill(len(shape)) if re.fullmatch("0+", shape) else text


def _turned_into_date(where: str, text: str) -> NoReturn:
    raise RowError(
        where,
        f"the cell holds the date or time {text}, which Excel makes of entries such as 1/2. "
        "Format the column as text and type it again.",
    )
