"""Any supported file, as a stream of rows."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stridewise.errors import InputError
from stridewise.tasks.readers.text import read_text


@dataclass(frozen=True, slots=True)
class Row:
    where: str
    columns: Mapping[str, Any]


def cell_text(value: Any) -> str:
    return "" if value is None else str(value)


def find_column(columns: Mapping[str, Any], *names: str) -> str | None:
    """The column that has the first of these names, regardless of case."""
    return next((key for name in names for key in columns if key.casefold() == name.casefold()), None)


def read_rows(source: str) -> Iterator[Row]:
    path = Path(source)
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            try:
                yield Row(f"{path.name}, line {number}", json.loads(line))
            except ValueError as error:
                raise InputError(f"{path.name}, line {number}: {error}") from None
