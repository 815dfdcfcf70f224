"""Decides what `2,5` and `1.234` mean in a table, for a whole column at once. A doubt is always reported.

The separator decides, and so do the cells that can be read in one way only. Where that does not settle it, the row is
refused until `decimal_mark` is given. In a tab-separated file or a workbook, a column with `2,5` and no decimal point
is read with decimal commas, with a warning.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from stridewise.tasks.data.readers.cells import RowError
from stridewise.utils.console import Warnings
from stridewise.utils.errors import quoted

DOUBTFUL = re.compile(r"[-+−]?\d+(?:[.,\xa0\u202f' ]\d+)+\s?%?|\(\d[\d.,]*\)|\d[\d.,]*-", re.ASCII)
"""The form of a cell whose meaning depends on the locale."""

_SIGNED = re.compile(r"([-+−]?)(.*?)\s?(%?)")
_GROUPS = r"[1-9]\d{0,2}(?:[%s\xa0\u202f' ]\d{3})+"
_READINGS = {
    ".": re.compile(rf"(?:{_GROUPS % ','}|\d+)(?:\.\d+)?"),
    ",": re.compile(rf"(?:{_GROUPS % '.'}|\d+)(?:,\d+)?"),
}
_PAIR = re.compile(r"\d+,\d+")


def _read(digits: str, mark: str) -> str | None:
    """Return the number in plain digits, if it is valid where `mark` is the decimal mark."""
    return re.sub(rf"[^\d{mark}]", "", digits).replace(",", ".") if _READINGS[mark].fullmatch(digits) else None


def _parts(cell: str) -> tuple[str, str, str]:
    found = _SIGNED.fullmatch(cell)
    return (found[1], found[2], found[3]) if found else ("", cell, "")


class Numbers:
    def __init__(self, separator: str, mark: str | None, rows: Callable[[], Iterable[Sequence[str]]]) -> None:
        """`separator` is empty for a workbook. `rows` reads the table again, which is done once at most."""
        self._separator, self._mark, self._rows = separator, mark, rows
        self._signs: dict[int, set[str]] | None = None
        self._warnings = Warnings()

    def meaning(self, cell: str, column: int, where: str) -> str:
        if cell[-1] in ")-":
            bare = cell.strip("()-")
            raise RowError(where, f"{quoted(cell)} may be a negative number. Write it as -{bare} or as {bare}.")
        sign, digits, percent = _parts(cell)
        point, comma = _read(digits, "."), _read(digits, ",")
        if point == comma or (self._mark is None and comma is None):
            return f"{sign}{point}{percent}" if point and not re.fullmatch(r"[\d.,]+", digits) else cell
        if (self._mark or self._decide(cell, point, comma, column, where)) == "," and comma:
            return f"{sign}{comma}{percent}"
        return cell

    def _decide(self, cell: str, point: str | None, comma: str | None, column: int, where: str) -> str:
        if point is None and not _PAIR.fullmatch(_parts(cell)[1]):
            return ","
        signs = self._survey()[column]
        doubt = f"{quoted(cell)} may be {point or 'a list of two numbers'} or {comma}"
        fix = "Say which is the decimal mark: --set decimal_mark=point or --set decimal_mark=comma."
        for_comma = "comma" in signs or ("pair" in signs and self._separator != "," and "list" not in signs)
        if "point" in signs and for_comma and self._separator == ";":
            raise RowError(where, f"{doubt}, since its column has both decimal points and commas. {fix}")
        if for_comma and "point" not in signs:
            if "comma" not in signs and self._separator != ";":
                self._warnings.once(str(column), f"{where}: {doubt}. This column is read with decimal commas. {fix}")
            return ","
        if not signs & {"point", "list"} and (point is None or self._separator == ";"):
            raise RowError(where, f"{doubt}. {fix}")
        if point is None or (self._separator == "\t" and "," in cell and "point" not in signs):
            self._warnings.once(str(column), f"{where}: {doubt}. This column is read with decimal points. {fix}")
        return "."

    def _survey(self) -> dict[int, set[str]]:
        """Return, for each column, the kinds of cell in it that can be read in one way only."""
        if self._signs is None:
            self._signs = defaultdict(set)
            for cells in self._rows():
                for column, cell in enumerate(cells):
                    if len(cell) < 40 and DOUBTFUL.fullmatch(cell):
                        digits = _parts(cell)[1]
                        point, comma = _read(digits, "."), _read(digits, ",")
                        if point and not comma:
                            self._signs[column].add("point")
                        elif comma and not point:
                            self._signs[column].add("pair" if _PAIR.fullmatch(digits) else "comma")
                        elif not point and re.fullmatch(r"[\d,]+", digits):
                            self._signs[column].add("list")
        return self._signs
