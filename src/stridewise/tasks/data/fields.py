"""Looks up a record's fields, and defines the errors for a record that makes no problem."""

import ast
import json
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from stridewise.tasks.data.readers.cells import find_column, listed


class Unusable(ValueError):
    """Says why a record cannot be made a problem, and how to fix it."""


class LeftOut(Exception):
    """The record is valid, but of a kind that has no checkable answer. The argument names the kind."""


def nested(value: Any) -> Any:
    """Parse a list or an object that was saved as JSON or Python text. Return any other value as it is."""
    if not isinstance(value, str) or value.lstrip()[:1] not in ("[", "{"):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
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
