"""A saved audit goes on only with the settings and the inputs from which its rollouts came.

Inputs may move, since they are compared by their content. Nothing in the folder is overwritten: an edited credit is
added, and the latest of each name is shown.
"""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from stridewise.config.configs import AuditConfig
from stridewise.config.places import fields_of, objects_of, places_of, record_of, restored, values_of, with_values
from stridewise.config.resolve import flatten, resolve
from stridewise.core.seeds import derive
from stridewise.core.settings import Hashed, Role
from stridewise.engine.settings import LoraSettings
from stridewise.jobs.code import fingerprints, refuse_edited_code
from stridewise.jobs.resume import dated
from stridewise.runs.audit_folder import AuditFolder
from stridewise.runs.manifest import Fingerprints, Manifest, refuse_changes
from stridewise.utils.errors import InputError
from stridewise.utils.paths import PathLike
from stridewise.utils.user_code import ScriptObject

NEW_FOLDER = "choose another --out to audit again"
_TRAINING_PARTS = ("method", "learner", "length", "evaluation", "checkpoints", "records")
"""The parts of the config on which no rollout depends."""
_STAMPS = "input_stamps"
_FROM_SCRIPT = "from_script"


def saved_manifest(folder: AuditFolder) -> Manifest | None:
    """Until it has rollouts, an audit may begin again with other settings."""
    return folder.manifest() if folder.begun and (folder.steps("rollouts") or folder.summary()) else None


def audit_config(folder: AuditFolder, *layers: Mapping[str, Any], origin: PathLike | None = None) -> AuditConfig:
    """Resolve the layers. What a saved audit has fixed is taken from it, and refused if it is given otherwise."""
    saved = saved_manifest(folder)
    if not saved:
        return dated(resolve(AuditConfig, *layers, origin=origin), None)
    fixed_keys = {name.partition(".")[0] for name in _fixed()}
    recorded = restored(AuditConfig, {key: value for key, value in saved.settings.items() if key in fixed_keys})
    recorded_objects = objects_of(recorded)
    stated = {key.partition(".")[0] for layer in layers for key, value in flatten(layer) if value is not None}
    required = {name: recorded_objects[name] for name in ("model", "data", "lora") if name not in stated}
    config = resolve(AuditConfig, *layers, required, origin=origin)
    config._given = config.given - required.keys()

    then = values_of(recorded)
    now = values_of(config)
    compared = [name for name in _fixed() if name in config.given and name not in _inputs()]
    refuse_changes(folder.path, {name: then[name] for name in compared}, {name: now[name] for name in compared})
    return with_values(config, {name: recorded_objects[name] for name in _fixed() if name not in config.given})


def inputs_are_known(folder: AuditFolder, saved: Manifest, config: AuditConfig) -> bool:
    """Say whether each input that is given again is, without being read, certainly the one that was audited."""
    if any(Role.FUNCTION in field.metadata and name in config.given for name, field in fields_of(type(config.task))):
        refuse_edited_code(folder.path, saved, fingerprints(config.task), NEW_FOLDER)
    stamps = _stamps(config, config.given.intersection(_inputs()))
    return all(stamp and stamp == saved.hashes[_STAMPS].get(name) for name, stamp in stamps.items())


def refuse_missing_objects(folder: AuditFolder, saved: Manifest, config: AuditConfig) -> None:
    """Of data or a function from a script, the folder has only the name."""
    if missing := [name for name in saved.hashes.get(_FROM_SCRIPT, ()) if name not in config.given]:
        raise InputError(
            f"This needs the model and the task of {folder.path}, whose {' and '.join(missing)} came from a script. "
            f"Call stridewise.audit with {', '.join(f'{name}=...' for name in missing)} as before."
        )


def new_manifest(config: AuditConfig, hashes: Mapping[str, Any], code: Fingerprints) -> Manifest:
    """Inputs are recorded with absolute paths, so that the audit goes on from anywhere."""
    objects = objects_of(config)
    paths = {name: str(path.resolve()) for name in _inputs() if (path := _path(objects[name]))}
    from_script = [name for name in _fixed() if _holds_object(objects[name])]
    return Manifest(
        job="audit",
        settings=record_of(with_values(config, paths)),
        hashes={**hashes, _STAMPS: _stamps(config, _inputs()), _FROM_SCRIPT: from_script},
        given=tuple(sorted(config.given)),
        code=code,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
    )


def _fixed() -> list[str]:
    """Return the settings that the rollouts depend on, and those of the adapter, so that all forecasts compare."""
    return [
        name
        for name, place in places_of(AuditConfig).items()
        if Role.FREE not in place.field.metadata
        and (name in LoraSettings.model_fields or any(path[0] not in _TRAINING_PARTS for path in place.paths))
    ]


def _inputs() -> list[str]:
    """Return the fixed settings that are compared by what they hold, and not by their names."""
    places = places_of(AuditConfig)
    return [name for name in _fixed() if any(isinstance(role, Hashed) for role in places[name].field.metadata)]


def _stamps(config: AuditConfig, names: Iterable[str]) -> dict[str, str | None]:
    objects = objects_of(config)
    return {name: _stamp(objects[name]) for name in names}


def _stamp(source: Any) -> str | None:
    """Hash a name, or else the sizes and times of the files that it names. An object from a script has no stamp."""
    if not isinstance(source, str):
        return None
    file, is_code, member = source.partition(".py:")
    path = _path(f"{file}.py" if is_code else source)
    if not path:
        return f"{derive(source):016x}"
    found = [entry for entry in (path, *sorted(path.rglob("*"))) if entry.is_file()]
    described = [f"{entry.name} {entry.stat().st_size} {entry.stat().st_mtime_ns}" for entry in found]
    return f"{derive(member, *described):016x}"


def _holds_object(value: Any) -> bool:
    members = value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else [value]
    return any(isinstance(member, ScriptObject) for member in members)


def _path(source: Any) -> Path | None:
    path = Path(source).expanduser() if isinstance(source, str) else None
    return path if path and path.exists() else None
