"""Read back from a run's manifest what its call was, so that the folder alone can resume the run."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from stridewise.config.configs import LENGTHS
from stridewise.config.objects import DATA_SETTINGS
from stridewise.config.places import fields_of, objects_of, values_of
from stridewise.config.resolve import flatten
from stridewise.core.settings import Hashed, Role
from stridewise.jobs.resume import recorded_config
from stridewise.runs.folder import RunFolder
from stridewise.runs.manifest import Manifest
from stridewise.tasks.data.readers.rows import exists
from stridewise.utils.errors import InputError
from stridewise.utils.secrets import REDACTED
from stridewise.utils.user_code import IN_A_SCRIPT

_FILLED_IN = ("sampler", "template_date")
"""The settings for which a run records a value of its own choice, if the user gave none."""
_SOURCE = re.compile(r"(?P<kind>[\w-]+=)?(?P<place>.*?)(?P<function>:\w+(=[^=:/]*)?)?", re.DOTALL)


def chosen_settings(manifest: Manifest) -> dict[str, Any]:
    """Return the stored settings that the user gave, and any others that are not today's defaults."""
    config = recorded_config(manifest)
    stored = values_of(config)
    objects = objects_of(config)
    defaults = {name: field.get_default(call_default_factory=True) for name, field in fields_of(type(config))}
    defaults |= config.implied({name: stored[name] for name in ("method", "lora") if name in stored})

    unusual = {name for name in stored if defaults[name] not in (stored[name], objects[name])}
    names = {*manifest.given, *unusual.difference(_FILLED_IN)}
    names -= {"accept_edited_code", "steps" if stored["epochs"] else "epochs"}
    return {name: value for name, value in stored.items() if name in names}


def names_a_source(manifest: Manifest) -> set[str]:
    """Return the settings whose values may name a file, a folder or a function."""
    fields = fields_of(type(recorded_config(manifest)))
    return {name for name, field in fields if Role.PATH in field.metadata or Role.FUNCTION in field.metadata}


def resumed_settings(folder: RunFolder, job: str, stated: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that complete the `stated` ones to the call with which the folder's run was made."""
    manifest = folder.manifest()
    if manifest.job != job:
        raise InputError(f"{folder.path} was begun by `{manifest.job}`. Resume it with that, or choose another --out.")
    if manifest.forked_from and not folder.has_steps:
        raise InputError(f"The fork in {folder.path} had not begun. Give --from {manifest.forked_from.checkpoint} too.")

    # Any other setting keeps its recorded value when the run resumes, with a warning if its default has changed.
    needed = {*manifest.given, "method", "lora"}
    for name, field in fields_of(type(recorded_config(manifest))):
        if any(role is Role.FREE or isinstance(role, Hashed) for role in field.metadata):
            needed.add(name)
    replaced = {*stated, *(LENGTHS if stated.keys() & set(LENGTHS) else ())}
    chosen = {name: value for name, value in chosen_settings(manifest).items() if name not in replaced}
    _refuse_unstored(folder, manifest, chosen, stated)

    values = {name: value for name, value in chosen.items() if name in needed or not folder.has_steps}
    return dict(flatten({name: "none" if value is None else value for name, value in values.items()}))


def _refuse_unstored(
    folder: RunFolder, manifest: Manifest, chosen: Mapping[str, Any], stated: Mapping[str, Any]
) -> None:
    """A run stores only the name of an object from a script, and nothing of a secret."""
    sources = names_a_source(manifest)
    lacking: dict[str, str] = {}
    for setting, value in chosen.items():
        for name, text in _texts(setting, value):
            if any(name == key or name.startswith(f"{key}.") for key in stated):
                continue
            if REDACTED in text:
                lacking[name] = "held a password or a key"
            elif setting in sources and is_object(setting, text):
                lacking[name] = f"was an object in a script, {text}"
    if lacking:
        listed = "; ".join(f"its {name} {reason}" for name, reason in lacking.items())
        raise InputError(f"{folder.path} cannot resume from its folder alone: {listed}. Give that again, with --out.")


def is_object(setting: str, text: str) -> bool:
    """Return whether the stored value of a setting that names a source stands for an object of a script."""
    is_records = setting in DATA_SETTINGS and bool(re.fullmatch(r"<[^<>]+>", text))
    return is_records or text.startswith(f"{IN_A_SCRIPT}:")


def _texts(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yield each text in a value, with its dotted key."""
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _texts(f"{name}.{key}", inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _texts(name, inner)
    elif isinstance(value, str):
        yield name, value


def split_source(text: str) -> tuple[str, str, str]:
    """Split `KIND=PLACE:FUNCTION=WEIGHT` into what precedes the place, the place, and what follows it."""
    parts = _SOURCE.fullmatch(text)
    assert parts
    return parts["kind"] or "", parts["place"], parts["function"] or ""


def directory_of(folder: RunFolder) -> Path:
    """Return the directory from which most of the run's relative paths lead to a file. The working one wins a tie.

    The folders above the run come before the recorded directory, since a project may have been copied.
    """
    manifest = folder.manifest()
    sources = names_a_source(manifest)
    chosen = chosen_settings(manifest)
    places = set()
    for setting in sources & chosen.keys():
        for _, text in _texts(setting, chosen[setting]):
            _, place, function = split_source(text)
            places.add(place)
            if function and not place.endswith(".py"):
                module = place.replace(".", "/")
                places |= {f"{module}.py", f"{module}/__init__.py"}

    candidates = [Path.cwd(), *folder.path.resolve().parents]
    if manifest.directory:
        candidates.append(Path(manifest.directory))
    return max(candidates, key=lambda directory: sum(exists(str(directory / place)) for place in places if place))
