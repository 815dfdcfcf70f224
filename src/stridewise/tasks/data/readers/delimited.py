"""CSV and TSV, with whichever separator they have."""

import csv
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice

from stridewise.tasks.data.readers.cells import Reading, Row, RowError
from stridewise.tasks.data.readers.tables import HEAD, Line, find_header, table_rows
from stridewise.utils.text import DAMAGED, TextFile, damaged

_SEPARATORS = ",\t;|"
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
_FENCE = re.compile(r"```\w*\s*")


def read_delimited(file: TextFile, name: str, reading: Reading) -> Iterator[Row | RowError]:
    csv.field_size_limit(max(csv.field_size_limit(), reading.max_record))
    declared = _DECLARED.match(next(file.lines(100), None) or "")
    separator = declared[1] if declared else max(_SEPARATORS, key=partial(_fit, file, reading))
    return table_rows(partial(_grid, file, name, separator, reading), separator, reading)


def _fit(file: TextFile, reading: Reading, separator: str) -> tuple[int, bool, int]:
    """The right separator brings out a header with usual names, and rows that are as wide as it."""
    head = [line[1] for line in islice(_grid(file, "", separator, reading), HEAD) if not isinstance(line, RowError)]
    if not head:
        return 0, False, 0
    index, usual = find_header(head, reading)
    width = len(head[index])
    return usual, width > 1, sum(len(cells) == width for cells in head[index:])


class _TooLong(Exception):
    pass


class _Feed:
    """Lines for the csv module. It keeps those of the record being read, and stops at the limit of size."""

    def __init__(self, file: TextFile, limit: int) -> None:
        self._lines, self._limit = file.lines(limit), limit
        self.record: list[str] = []
        self.number = self._size = 0

    def __iter__(self) -> "_Feed":
        return self

    def __next__(self) -> str:
        line = next(self._lines)
        self.number += 1
        self._size = (self._size if self.record else 0) + len(line or "")
        if line is None or self._size > self._limit:
            raise _TooLong
        if not self.record:
            line = line.removeprefix("\ufeff")
            if (line.startswith("`") and _FENCE.fullmatch(line)) or (self.number == 1 and _DECLARED.match(line)):
                line = "\n"
        self.record.append(line)
        return line


def _grid(file: TextFile, name: str, separator: str, reading: Reading) -> Iterator[Line | RowError]:
    feed = _Feed(file, reading.max_record)
    reader = csv.reader(feed, delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        where = f"{name}, line {feed.number + 1}"
        feed.record.clear()
        try:
            cells = next(reader, None)
        except _TooLong:
            yield reading.too_long(where)
            continue
        except csv.Error:
            cells = _loosely(feed.record, separator)
            if cells is None:
                lost = f" It takes in the lines up to {feed.number}." if len(feed.record) > 1 else ""
                yield RowError(where, f'a quote is not closed. Inside quotes, write a quote twice ("").{lost}')
                continue
        if cells is None:
            return
        if any(map(damaged, feed.record)):
            yield RowError(where, DAMAGED)
        elif any(cells := [cell.strip() for cell in cells]):
            yield where, cells


def _loosely(lines: list[str], separator: str) -> list[str] | None:
    """A record with spaces after a closing quote, or one whose quotes are just text, as in `"Up" has?<tab>2`."""
    tidied = [re.sub(rf'" ++(?={re.escape(separator)}|$)', '"', line) for line in lines]
    try:
        return next(csv.reader(tidied, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        cells = lines[0].split(separator)
        return cells if len(lines) == 1 and all(cell.count('"') % 2 == 0 for cell in cells) else None
