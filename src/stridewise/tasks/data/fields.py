"""What every reader of a record's fields needs."""

import ast
import json
import warnings
from collections.abc import Mapping
from typing import Any

from stridewise.tasks.data.readers.cells import find_column, listed


class Unusable(ValueError):
    """Why a record cannot be made a problem, and how to mend it."""


class LeftOut(Exception):
    """A sound record, of a kind that has no checkable answer. Its argument names the kind."""


def nested(value: Any) -> Any:
    """A list or an object, also where it was saved as JSON or Python text. Any other value as it is."""
    if not isinstance(value, str) or value.lstrip()[:1] not in ("[", "{"):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(value.strip()) if len(value) < 100_000 else value
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value


def optional(columns: Mapping[str, Any], *names: str) -> Any:
    key = find_column(columns, *names)
    return None if key is None else columns[key]


def required(columns: Mapping[str, Any], *names: str) -> Any:
    value = optional(columns, *names)
    if value is None or value == "":
        raise Unusable(f"it has no {names[0]!r}; its columns are {listed(columns)}. Fill it in or delete the record.")
    return value
