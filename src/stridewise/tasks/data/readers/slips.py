"""Finds the typing slips that leave a CSV file well formed: an unquoted 1,000 and a stray quote."""

import re
from collections.abc import Sequence

from stridewise.tasks.data.readers.cells import plain_name
from stridewise.tasks.data.readers.names import USUAL, WORKED
from stridewise.utils.console import Warnings

_NUMBER = re.compile(r"[-+$€£]*[\d.]+%?")
_GROUPED = re.compile(r"(?<![\d.])\d{1,3},\d{3}(?!\d)")
_SHORT_TEXT = re.compile(r"\S+(?: \S+){0,2}(?<![.?:,$])")


class Slips:
    """Compares each row with the table's first rows."""

    def __init__(self, separator: str, names: Sequence[str], head: Sequence[Sequence[str]]) -> None:
        self._separator, self._warnings = separator, Warnings()
        others = [index for index, name in enumerate(names) if index and plain_name(name) not in USUAL - WORKED]
        self._textual = [index for index in others if separator == "," and _is_textual(head, index, names[index])]
        self._multiline = any("\n" in "".join(cells) and not self._swallows_rows(cells) for cells in head)

    def find(self, cells: Sequence[str], where: str) -> str | None:
        """Return what is wrong with the row, if anything."""
        for index in self._textual:
            if number := _split_number(cells, index):
                return f"the comma in {number} splits it into two cells. Put double quotes around its cell."
        if "\n" in "".join(cells) and self._swallows_rows(cells):
            slip = 'a quote joins several lines that look like rows. Delete it, or write it twice ("") inside quotes.'
            if not self._multiline:
                return slip
            self._warnings.once("quote", f"{where}: {slip}")  # In this table it may well be meant.
        return None

    def _swallows_rows(self, cells: Sequence[str]) -> bool:
        """Return whether each line has as many cells as the row, and ends with the same kind of cell."""
        lines = [line for line in self._separator.join(cells).split("\n") if line.strip()]
        rows = [re.split(rf"{re.escape(self._separator)}(?! )", line) for line in lines]
        ending = _NUMBER if _NUMBER.fullmatch(rows[-1][-1]) else _SHORT_TEXT
        alike = all(len(row) == len(cells) and (ending.fullmatch(row[-1]) or row[-1].isalpha()) for row in rows)
        return alike and len(cells) > 1 and len(rows) > 1 and len(lines[0]) >= 10 and " " in lines[0]


def _split_number(cells: Sequence[str], index: int) -> str | None:
    """If this cell is a number, return the number with a thousands comma that may have pushed it here."""
    if index < len(cells) and _NUMBER.fullmatch(cells[index]):
        if (found := _GROUPED.search(f"{cells[index - 1]},{cells[index]}")) and _NUMBER.fullmatch(cells[index - 1]):
            return found[0]
        if index > 1 and not _NUMBER.fullmatch(cells[index - 1]) and re.match(r"\d{3}\D", cells[index - 1]):
            found = _GROUPED.search(f"{cells[index - 2][-4:]},{cells[index - 1][:4]}")
            return found[0] if found else None
    return None


def _is_textual(head: Sequence[Sequence[str]], index: int, name: str) -> bool:
    """Return whether a number of three digits is out of place in this column."""
    rest = [cells[index] if index < len(cells) else "" for cells in head if not _split_number(cells, index)]
    if numbers := [cell for cell in rest if _NUMBER.fullmatch(cell)]:  # It may be an optional level from 1 to 5.
        return all(len(cell) == 1 for cell in numbers) and any(len(cells) <= index for cells in head)
    return any(rest) or 2 * len(rest) >= len(head) or plain_name(name).startswith(("note", "comment", "remark"))
