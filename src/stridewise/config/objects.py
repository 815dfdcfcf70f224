"""Functions and data from a script become values of settings here."""

import math
from collections.abc import Mapping, Sized
from os import PathLike
from typing import Any, SupportsFloat

from stridewise.config.mixtures import SOURCE, Mixture
from stridewise.utils.errors import InputError
from stridewise.utils.user_code import ScriptObject

DATA_SETTINGS = ("data", "eval_data", "validation_data")
_KINDS = "a list of dicts, a Dataset, a DataFrame, or the name of a file"


def as_functions(value: Any) -> Any:
    """Name each callable in a value. In a list of rewards, `(function, weight)` weights one."""
    if not isinstance(value, list | tuple):
        return _named(value) if callable(value) else value
    if len(value) == 2 and isinstance(value[1], SupportsFloat) and not callable(value[1]):
        function, number = value
        weight = number if type(number) is int else float(number)
        if not math.isfinite(weight):
            raise InputError(f"A reward has the weight {weight}, which is not a number. Give a finite one.")
        return _named(function, weight) if callable(function) else f"{function}={weight!r}"
    return [as_functions(one) for one in value]


def _named(function: Any, weight: float | None = None) -> ScriptObject:
    inner = getattr(function, "func", function)  # of a functools.partial
    name = str(getattr(inner, "__name__", type(inner).__name__)).strip("<>")
    return ScriptObject(name, function, weight)


def as_data(setting: str, value: Any) -> Any:
    """Name the records in a value, which may be a dict of named sets, or for `evaluate` a list of several."""
    if _is_mixture(value):
        return {str(name): _named_set(str(name), one) for name, one in value.items()}
    if isinstance(value, list | tuple) and value and all(_is_a_set(one) for one in value):
        return [_records(f"{setting} {number}", one) for number, one in enumerate(value, 1)]
    return _records(setting, value)


def _is_mixture(value: Any) -> bool:
    """A DatasetDict holds the splits of one set, and a dict of columns holds lists that are not of records."""
    if not (isinstance(value, Mapping) and value) or "Dataset" in type(value).__name__:
        return False
    columns = [one for one in value.values() if isinstance(one, list | tuple) and one]
    return all(isinstance(column[0], Mapping) for column in columns)


def _named_set(name: str, value: Any) -> Any:
    if not isinstance(value, Mapping) or "Dataset" in type(value).__name__:
        return _records(name, value)
    table = {str(key).lower().replace("-", "_"): one for key, one in value.items()}
    if "reward" in table:
        table["reward"] = as_functions(table["reward"])
    return table | {SOURCE: _records(name, table.get(SOURCE))}


def _is_a_set(value: Any) -> bool:
    is_source = isinstance(value, str | PathLike | ScriptObject | Sized) or callable(value)
    return is_source and not isinstance(value, Mapping)


def _records(name: str, value: Any) -> Any:
    if value is None or isinstance(value, str | PathLike | ScriptObject | Mixture):
        return value
    if callable(value) and not isinstance(value, Sized):
        return _named(value)  # an environment's class
    kind = type(value).__name__
    if hasattr(value, "reset") and hasattr(value, "step"):
        raise InputError(f"{name} is one instance of {kind}, and each episode needs its own. Give {name}={kind}.")
    if isinstance(value, Mapping):
        first = next(iter(value), "train")
        fix = f"Pick one split, as in {name}=dataset[{first!r}]." if "Dataset" in kind else f"Give {_KINDS}."
        raise InputError(f"{name} is a {kind}. {fix}")
    if not isinstance(value, Sized):
        fix = "Take a fixed part of it, as in list(itertools.islice(records, 10_000))."
        endless = f"it has no length and may be endless. {fix}" if hasattr(value, "__iter__") else f"not {_KINDS}."
        raise InputError(f"{name} is a {kind}, and {endless}")
    if not len(value):
        raise InputError(f"{name} is an empty {kind}. Give it records; look for a filter that removed them all.")
    return ScriptObject(name, value)
