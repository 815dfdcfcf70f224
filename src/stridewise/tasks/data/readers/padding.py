"""Arrow gives each object the keys of all objects in its column, as nulls. A prompt must not show those.

Records keep that padding, since reward functions that were written for TRL or verl may look up any key.

Tests keep it too. Arrow cannot tell a null from an absent key, so a call or a test in which that matters must be stored
as JSON text.
"""

from collections.abc import Mapping
from typing import Any

from stridewise.tasks.data.readers.cells import find_column


class PaddedRecord(dict[str, Any]):
    """A record that has been through Arrow, so that a null in one of its objects stands for an absent key."""


class JsonObject(dict[str, Any]):
    """An object that Arrow stored as JSON text, so that its nulls are real."""


def unpadded(columns: Mapping[str, Any], *names: str) -> Any:
    """Return the first of these columns that the record has, without the keys that Arrow added to its objects."""
    key = find_column(columns, *names)
    if key is None:
        return None
    return _without_nulls(columns[key]) if isinstance(columns, PaddedRecord) else columns[key]


def marked_if_padded(record: dict[str, Any]) -> dict[str, Any]:
    """Recognize a record that was exported from Arrow by its tools: a schema's property is never null otherwise."""
    return PaddedRecord(record) if "tools" in record and _has_null_property(record["tools"]) else record


def _has_null_property(tools: Any) -> bool:
    if isinstance(tools, list):
        return any(map(_has_null_property, tools))
    if not isinstance(tools, dict):
        return False
    properties = tools.get("properties")
    if isinstance(properties, dict) and None in properties.values():
        return True
    return _has_null_property([tools.get("function"), tools.get("parameters")])


def _without_nulls(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if isinstance(value, dict) and not isinstance(value, JsonObject):
        return {key: _without_nulls(part) for key, part in value.items() if part is not None}
    return value
