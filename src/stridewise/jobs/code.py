"""A folder records fingerprints of the user's functions, so that work is never continued with edited ones."""

import hashlib
import json
import platform
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stridewise.config.mixtures import own_rewards
from stridewise.config.places import fields_of, objects_of
from stridewise.core.problems import Problem
from stridewise.core.settings import Role, Settings
from stridewise.runs.manifest import Fingerprints, Manifest
from stridewise.tasks.agents.loading import load_agent
from stridewise.utils import console
from stridewise.utils.errors import InputError
from stridewise.utils.fingerprint import fingerprint, ignore_own_changes
from stridewise.utils.user_code import Spec, load_function, names_function, split_weight


def user_functions(settings: Settings) -> dict[str, Callable[..., Any]]:
    """Load the functions that the settings name, each under a label such as `reward file.py:length`."""
    named: list[tuple[str, Spec]] = []
    values = objects_of(settings)
    for name, field in fields_of(type(settings)):
        value = values[name]
        if Role.FUNCTION in field.metadata and name != "method":  # a method that is a function is also the credit
            named += [("tool" if name == "tools" else name, spec) for spec in _specs_in(value)]
        for data in _specs_in(value):
            named += [("reward", spec) for spec in own_rewards(data)]

    found: dict[str, Callable[..., Any]] = {}
    for kind, spec in named:
        if names_function(spec):
            label = f"{kind} {spec}"
            label += "'" * sum(other.startswith(label) for other in found)
            found[label] = load_agent(spec) if kind == "agent" else load_function(split_weight(spec)[0])
    return found


def _specs_in(value: Any) -> Iterable[Spec]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, tuple):
        return value
    return [] if value is None else [value]


def fingerprints(settings: Settings) -> Fingerprints:
    return {label: _fingerprint(label, function) for label, function in user_functions(settings).items()}


def _fingerprint(label: str, function: Callable[..., Any]) -> dict[str, str]:
    """A tool's docstring and type hints count too, since the model reads them."""
    if not (label.startswith("tool ") and hasattr(function, "__name__")):
        return fingerprint(function)
    from stridewise.engine.model.tool_format import schema_of

    schema = hashlib.sha256(json.dumps(schema_of(function)).encode()).hexdigest()[:16]
    return fingerprint(function) | {"its docstring or type hints": schema}


@contextmanager
def running_code(settings: Settings) -> Iterator[Fingerprints]:
    """Yield the fingerprints for a job. What the functions do to their own variables during it is no edit."""
    functions = user_functions(settings)
    before = {label: _fingerprint(label, function) for label, function in functions.items()}
    try:
        yield before
    finally:
        for label, function in functions.items():
            ignore_own_changes(function, before[label])


def columns_hash(problems: Sequence[Problem]) -> str:
    """A user's function can read any column, and the data's own hash covers only the prompts and the gold answers."""

    def spelt(value: Any) -> str:
        return hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else type(value).__name__

    digest = hashlib.sha256()
    for problem in problems:
        digest.update(json.dumps(sorted(problem.columns.items()), default=spelt, skipkeys=True).encode())
    return digest.hexdigest()


def refuse_edited_code(folder: Path, manifest: Manifest, now: Fingerprints, fix: str) -> None:
    then, version = manifest.code, manifest.versions["python"]
    if then and version.split(".")[:2] != list(platform.python_version_tuple()[:2]):
        console.warn(f"{folder} was begun under Python {version}, so edits to your functions cannot be noticed.")
        return
    for label in sorted(then.keys() & now.keys()):
        if changed := [name for name in {**then[label], **now[label]} if then[label].get(name) != now[label].get(name)]:
            raise InputError(
                f"The {label} has changed since {folder} was begun, in {', '.join(changed[:5])}. "
                f"Put that back, or {fix}."
            )
