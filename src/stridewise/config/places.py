"""The one table that maps the flat names of settings to their places in a config.

A flat name is what a recipe, `--set` and a manifest spell: `lr`, or `loss.kl` for a setting in a table. The name of a
part is never in it, so parts can be rearranged without changing what users write or have stored.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from stridewise.core.settings import Role, Settings
from stridewise.utils.errors import InputError
from stridewise.utils.secrets import without_secrets

S = TypeVar("S", bound=Settings)
Path = tuple[str, ...]


@dataclass(frozen=True)
class Place:
    field: FieldInfo
    paths: tuple[Path, ...]
    """The attributes that lead to the value. A setting that two parts read, such as `steps`, has a path in each."""


@cache
def places_of(kind: type[Settings]) -> Mapping[str, Place]:
    places: dict[str, Place] = {}
    for name, path, field in _walk(kind, prefix="", above=()):
        known = places.get(name, Place(field, ()))
        places[name] = Place(known.field, (*known.paths, path))
    return places


def fields_of(kind: type[Settings]) -> Iterator[tuple[str, FieldInfo]]:
    return ((name, place.field) for name, place in places_of(kind).items())


def built(kind: type[S], values: Mapping[str, Any]) -> S:
    """Validate values by their flat names. A name may go on into a setting that is a dict, as `credit_args.k` does."""
    places = places_of(kind)
    tree = _empty_parts(kind)
    for name, value in values.items():
        setting, *keys = [name] if name in places else name.split(".")
        for path in places[setting].paths:
            _put(tree, (*path, *keys), value)
    return kind.model_validate(tree)


def restored(kind: type[S], record: Mapping[str, Any]) -> S:
    """Return the settings that `record_of` stored. One that the record lacks takes its default."""
    values = {}
    for name in places_of(kind):
        *tables, key = name.split(".")
        table = reduce(lambda outer, inner: outer.get(inner, {}), tables, record)
        if key in table:
            values[name] = table[key]
    try:
        return built(kind, values)
    except ValidationError as error:
        raise InputError(
            f"The folder's manifest is damaged. Restore it from a copy.\n{complaints(kind, error)}"
        ) from None


def complaints(kind: type[Settings], error: ValidationError) -> str:
    """Return a line for each fault, under the setting's flat name."""
    return "\n".join(dict.fromkeys(_complaint(kind, fault) for fault in error.errors()))


def objects_of(settings: Settings) -> dict[str, Any]:
    """Return each setting's value by its flat name."""
    return {name: reduce(getattr, place.paths[0], settings) for name, place in places_of(type(settings)).items()}


def values_of(settings: Settings) -> dict[str, Any]:
    """Return each setting's value by its flat name, as it is stored in JSON. No secret is among them."""
    stored: Any = without_secrets(settings.model_dump(mode="json"))
    return {name: reduce(dict.get, place.paths[0], stored) for name, place in places_of(type(settings)).items()}


def record_of(settings: Settings) -> dict[str, Any]:
    """Return the settings as a manifest stores them."""
    return nested(values_of(settings))


def with_values(settings: S, values: Mapping[str, Any]) -> S:
    """Return a copy of the settings with these values, which are not validated. Names are as `built` takes them."""
    places = places_of(type(settings))
    for name, value in values.items():
        if name not in places:
            name, key = name.split(".")
            value = {**objects_of(settings)[name], key: value}
        for path in places[name].paths:
            settings = _with_value(settings, path, value)
    return settings


def flat_name(kind: type[Settings], path: Path) -> str:
    """Return a path without the names of parts."""
    field = kind.model_fields.get(path[0]) if path else None
    if field and Role.PART in field.metadata:
        return flat_name(_class_of(field), path[1:])
    return ".".join(path)


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """Turn dotted keys into tables."""
    tree: dict[str, Any] = {}
    for name, value in values.items():
        _put(tree, tuple(name.split(".")), value)
    return tree


def _complaint(kind: type[Settings], fault: Any) -> str:
    """Pydantic's location also names the member of a union that was tried, which is no part of the key."""
    path = (step for step in fault["loc"] if isinstance(step, str) and not re.search(r"\[|^constrained-", step))
    key = flat_name(kind, tuple(path))
    message = fault["msg"].removeprefix("Value error, ").removeprefix("Input ").rstrip(".")
    if fault["type"] == "missing":
        return f"The setting '{key}' is missing. Give --{key.replace('_', '-')}, or put it in the recipe."
    message += "" if message.endswith("?") else "."
    return f"Setting {key} = {fault['input']!r:.200}: {message}" if key else message


def _walk(kind: type[Settings], prefix: str, above: Path) -> Iterator[tuple[str, Path, FieldInfo]]:
    for name, field in kind.model_fields.items():
        path = (*above, name)
        if Role.PART in field.metadata:
            yield from _walk(_class_of(field), prefix, path)
        elif isinstance(field.default, Settings):
            yield from _walk(type(field.default), f"{prefix}{name}.", path)
        else:
            yield f"{prefix}{name}", path, field


def _empty_parts(kind: type[Settings]) -> dict[str, Any]:
    parts = {name: field for name, field in kind.model_fields.items() if Role.PART in field.metadata}
    return {name: _empty_parts(_class_of(field)) for name, field in parts.items()}


def _class_of(part: FieldInfo) -> type[Settings]:
    kind: Any = part.annotation
    return kind


def _put(tree: dict[str, Any], path: Path, value: Any) -> None:
    for key in path[:-1]:
        tree = tree.setdefault(key, {})
    tree[path[-1]] = value


def _with_value(settings: S, path: Path, value: Any) -> S:
    if len(path) > 1:
        value = _with_value(getattr(settings, path[0]), path[1:], value)
    return settings.model_copy(update={path[0]: value})
