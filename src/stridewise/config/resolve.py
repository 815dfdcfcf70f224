"""A TOML recipe and flags become checked settings here. Flags beat the recipe, and the recipe beats a preset."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from stridewise.config.configs import LENGTHS, TrainConfig
from stridewise.config.lora import lora_settings
from stridewise.config.mixtures import SOURCE
from stridewise.config.objects import DATA_SETTINGS, as_data, as_functions
from stridewise.config.other_names import explain_unknown
from stridewise.config.places import built, complaints, fields_of
from stridewise.core.settings import Role, Settings
from stridewise.runs.migrations import migrate_recipe
from stridewise.utils.errors import InputError
from stridewise.utils.paths import PathLike
from stridewise.utils.secrets import REDACTED
from stridewise.utils.toml import read_toml
from stridewise.utils.user_code import ScriptObject

S = TypeVar("S", bound=Settings)

_USERS_KEYS = (
    "chat_template_kwargs",
    "credit_args",
    "data_weights",
    "environment_factory",
    "models",
    "vllm_args",
    *DATA_SETTINGS,
)
"""The settings whose keys are the user's own names, in which case and hyphens matter."""
_PATH_IN_VALUE = re.compile(r"(?P<name>[\w-]+=)?(?P<path>.+?)(?P<function>(?<=\.py):\w+(=.*)?)?")


def resolve(kind: type[S], *layers: Mapping[str, Any], origin: PathLike | None = None) -> S:
    """Later layers win, and a value of None is one that was not given. `origin` is the file of the first layer."""
    fields = dict(fields_of(kind))
    short = {name.rpartition(".")[2]: name for name, field in fields.items() if Role.FLAG in field.metadata}
    flat = [{short.get(key, key): value for key, value in flatten(layer) if value is not None} for layer in layers]
    given = _with_sets_gathered({key: value for layer in flat for key, value in layer.items()})
    if later := {key for layer in flat[1:] for key in LENGTHS if str(layer.get(key)).lower() != "none"}:
        given = {key: value for key, value in given.items() if key in later or key not in LENGTHS}
    if withheld := [key for key, value in given.items() if REDACTED in str(value)]:
        raise InputError(f"The setting {withheld[0]} held a password or a key, which is never stored. Give it again.")
    given |= {key: as_functions(value) for key, value in given.items() if _holds_functions(key, fields)}
    values = {
        key: _typed(key, value, _field(key, fields, f"{origin}: " if origin and key in layers[0] else ""))
        for key, value in (kind.implied(given) | given).items()
    }
    try:
        settings = built(kind, values)
    except ValidationError as error:
        raise InputError(complaints(kind, error)) from None
    settings._given = frozenset(key if key in fields else key.partition(".")[0] for key in given)
    return settings


def recipe_values(file: PathLike) -> dict[str, Any]:
    return beside(Path(file).expanduser().parent, dict(flatten(read_toml(file))))


def beside(folder: Path, values: Mapping[str, Any], *more: type[Settings]) -> dict[str, Any]:
    """Read the values of a file in this folder, which an earlier release may have written.

    A path that does not exist from the working directory is looked for beside the file.
    """
    values = migrate_recipe(values)
    kinds: list[type[Settings]] = [TrainConfig, *more]
    roles = {name: field.metadata for kind in kinds for name, field in fields_of(kind)}
    roles |= {name.rpartition(".")[2]: own for name, own in roles.items() if Role.FLAG in own}

    def is_path(key: str, value: Any) -> bool:
        declared = roles.get(key) or roles.get(key.partition(".")[0], [])  # A key in a dict has the dict's roles.
        return Role.PATH in declared or (Role.FUNCTION in declared and ".py:" in str(value))

    def found(value: Any) -> Any:
        if isinstance(value, list):
            return [found(item) for item in value]
        if isinstance(value, dict):  # A mixture, whose sets may be tables.
            return {name: found_in_set(one) if isinstance(one, dict) else found(one) for name, one in value.items()}
        parts = None if isinstance(value, ScriptObject) else _PATH_IN_VALUE.fullmatch(str(value))
        if not parts or os.path.exists(parts["path"]):  # noqa: PTH110
            return value
        moved = folder / parts["path"]
        return f"{parts['name'] or ''}{moved}{parts['function'] or ''}" if os.path.exists(moved) else value  # noqa: PTH110

    def found_in_set(table: Mapping[str, Any]) -> dict[str, Any]:
        return {key: found(value) if is_path(key, value) else value for key, value in table.items()}

    return {key: found(value) if is_path(key, value) else value for key, value in values.items()}


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield dotted keys, with data from a script named. A setting's case and hyphens do not matter."""
    for key, value in values.items():
        head, dot, rest = f"{prefix}{key}".strip().partition(".")
        head = head.lower().replace("-", "_")
        key = head + dot + (rest if head in _USERS_KEYS else rest.lower().replace("-", "_"))
        if key in DATA_SETTINGS:
            yield key, as_data(key, value)
        elif isinstance(value, Mapping):
            yield from flatten(value, f"{key}.")
        elif key == "lora" and hasattr(value, "peft_type"):
            yield from lora_settings(value).items()
        else:
            yield key, value


def _with_sets_gathered(values: Mapping[str, Any]) -> dict[str, Any]:
    """Put keys such as `data.math` and `data.math.grader` into the mixture that they are part of."""
    gathered = dict(values)
    for key, value in values.items():
        setting, *inner = key.split(".", 2)
        if setting in DATA_SETTINGS and inner:
            del gathered[key]
            sets = gathered[setting] if isinstance(gathered.get(setting), dict) else {}
            name, own_key = [*inner, SOURCE][:2]
            earlier = sets.get(name)
            table = earlier if isinstance(earlier, dict) else {SOURCE: earlier}
            gathered[setting] = as_data(setting, {**sets, name: {**table, own_key: value}})
    return gathered


def _holds_functions(key: str, fields: Mapping[str, FieldInfo]) -> bool:
    field = fields.get(key) or fields.get(key.partition(".")[0])  # A key in a dict has the dict's roles.
    return bool(field and Role.FUNCTION in field.metadata)


def _field(key: str, fields: Mapping[str, FieldInfo], where: str) -> FieldInfo:
    table = key.partition(".")[0]
    if key in fields or (table in fields and get_origin(fields[table].annotation) is dict):
        return fields.get(key) or fields[table]
    raise InputError(where + explain_unknown(key, fields))


def read_assignment(text: str) -> tuple[str, Any]:
    """Read `KEY=VALUE` from a command line. A credit's argument has no declared type, so its spelling decides."""
    key, _, value = text.partition("=")
    if not _is_credit_argument(next(flatten({key: None}))[0]):
        return key.strip(), value
    with suppress(tomllib.TOMLDecodeError):
        return key.strip(), _toml_value(value)
    return key.strip(), float(value) if re.fullmatch(r"[-+]?(\.\d+|\d+\.)", value) else value


def _is_credit_argument(key: str) -> bool:
    return key.startswith("credit_args.")


def _toml_value(text: str) -> Any:
    return tomllib.loads(f"value = {text.lower() if text in ('True', 'False') else text}")["value"]


def _typed(key: str, value: Any, field: FieldInfo) -> Any:
    """Convert text from the command line to its setting's type. Pydantic reads numbers and switches itself."""
    if isinstance(value, list | tuple):
        return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in value]
    if not isinstance(value, str) or _is_credit_argument(key):
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    kinds, origin = get_args(field.annotation), get_origin(field.annotation)
    if origin is dict and kinds[1] is str and "." in key:
        return value
    if value.lower() == "none" and type(None) in kinds:
        return None
    if origin is dict or (tuple in (origin, *map(get_origin, kinds)) and value.startswith("[")):
        with suppress(tomllib.TOMLDecodeError):
            return _toml_value(value)
    return value
