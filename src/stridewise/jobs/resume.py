"""A folder's work goes on only with the settings and the inputs with which it began."""

from collections.abc import Collection, Mapping
from datetime import date
from pathlib import Path
from typing import Any, TypeVar

from stridewise.config.configs import Config, RunConfig, SftConfig, TrainConfig
from stridewise.config.objects import DATA_SETTINGS
from stridewise.config.places import fields_of, objects_of, restored, values_of, with_values
from stridewise.core.settings import Hashed, Role
from stridewise.jobs.code import fingerprints, refuse_edited_code
from stridewise.jobs.length import refuse_other_length
from stridewise.runs.folder import RunFolder
from stridewise.runs.manifest import Manifest, refuse_changes, revision_key
from stridewise.runs.migrations import RETIRED
from stridewise.utils import console
from stridewise.utils.errors import InputError

C = TypeVar("C", bound=Config)
R = TypeVar("R", bound=RunConfig)

_REREAD = (
    " If the file is unchanged, the earlier Stridewise that began the run misread it: compare the first prompt of "
    "`stridewise check` with the run's report, and go on from its weights with --from."
)


def recorded_config(manifest: Manifest) -> RunConfig:
    kind: type[RunConfig] = TrainConfig if manifest.job == TrainConfig.job else SftConfig
    return restored(kind, manifest.settings)


def hashed_inputs(config: Config) -> dict[str, str]:
    """Map each setting that names an input to the key of that input's hash in the manifest.

    Each entry of a dict is an input of its own, such as `models.teacher`, and its name is filled into the key.
    """
    values = objects_of(config)
    inputs: dict[str, str] = {}
    for name, field in fields_of(type(config)):
        for role in field.metadata:
            if isinstance(role, Hashed) and isinstance(values[name], dict):
                inputs |= {f"{name}.{entry}": role.key.format(entry) for entry in values[name]}
            elif isinstance(role, Hashed):
                inputs[name] = role.key
    return inputs


def flat_values(config: Config) -> dict[str, Any]:
    """Return the stored value of each setting. The entries of a dict of inputs take the place of that dict."""
    values = values_of(config)
    objects = objects_of(config)
    for name, field in fields_of(type(config)):
        if isinstance(objects[name], dict) and any(isinstance(role, Hashed) for role in field.metadata):
            values |= {f"{name}.{entry}": value for entry, value in values.pop(name).items()}
    return values


def fixed_settings(kind: type[Config]) -> list[str]:
    """Return the names of the settings that may not change when work resumes."""
    return [name for name, field in fields_of(kind) if Role.FREE not in field.metadata]


def model_setting(config: Config, model: str) -> str | None:
    """Return the setting that gives the source of the model with this name."""
    return next((name for name, key in hashed_inputs(config).items() if key == revision_key(model)), None)


def dated(config: C, manifest: Manifest | None) -> C:
    """Fill in `template_date` with the day on which the work began, so that its prompts stay the same."""
    if config.model.template_date:
        return config
    recorded = manifest.settings.get("template_date") if manifest else None
    return with_values(config, {"template_date": date.fromisoformat(recorded) if recorded else date.today()})


def with_recorded(config: C, manifest: Manifest, folder: Path, inputs: Collection[str]) -> C:
    """Return the config with which stored work goes on, or refuse it if the user has changed a setting.

    A setting that the user gave neither then nor now keeps its recorded value, whatever today's default is. The
    `inputs` are left out, since the caller compares their content.
    """
    recorded = restored(type(config), manifest.settings)
    then = flat_values(recorded)
    now = flat_values(config)
    fixed = [name for name in fixed_settings(type(config)) if name in now and name not in inputs]
    changed = [name for name in fixed if then[name] != now[name]]
    by_user = [name for name in changed if name in config.given or name in manifest.given]
    refuse_changes(folder, {name: then[name] for name in by_user}, {name: now[name] for name in by_user})
    if changed:
        listed = ", ".join(f"{name}={then[name]!r}" for name in changed)
        console.warn(f"{folder} goes on with what it recorded, in place of today's defaults: {listed}.")
    recorded_values = objects_of(recorded)
    return with_values(config, {name: recorded_values[name] for name in changed})


def check_resume(folder: RunFolder, config: R) -> tuple[R, Manifest | None]:
    """Return the config to go on with, and the manifest of the run that the folder holds, if it holds one.

    A run that died before its first step may begin again with other settings.
    """
    previous = folder.manifest() if folder.begun else None
    if not (previous and folder.has_steps):
        return dated(config, None), None
    refuse_changes(folder.path, {"the command": previous.job}, {"the command": config.job})
    config = with_recorded(dated(config, previous), previous, folder.path, hashed_inputs(config))
    eval_data = config.evaluation.eval_data
    if bool(previous.settings["eval_data"]) != bool(eval_data):
        refuse_changes(folder.path, {"eval_data": previous.settings["eval_data"]}, {"eval_data": eval_data})
    _refuse_other_names(folder.path, recorded_config(previous), config)
    if not config.checkpoints.accept_edited_code:
        fix = "choose another --out, or go on with the new code by --set accept_edited_code=true"
        refuse_edited_code(folder.path, previous, fingerprints(config), fix)
    if not config.length.epochs:  # Otherwise its length is known only once the data has been read.
        refuse_other_length(folder, config, previous)
    return config, previous


def refuse_other_inputs(folder: RunFolder, config: RunConfig, previous: Manifest, hashes: Mapping[str, Any]) -> None:
    """Refuse inputs whose content has changed. One that is only read otherwise than by an earlier release passes."""
    then = flat_values(recorded_config(previous))
    now = flat_values(config)
    changed_by_us = {retired.hash_key for retired in RETIRED if retired.setting in previous.had_retired}
    for name, key in hashed_inputs(config).items():
        columns = f"{name}_columns_hash"
        same_columns = previous.hashes.get(columns, hashes.get(columns)) == hashes.get(columns)
        if previous.hashes.get(key) == hashes.get(key) and same_columns:
            continue
        maybe_reread = previous.is_from_earlier_release and name in DATA_SETTINGS
        if then[name] == now[name] and (key in changed_by_us or (maybe_reread and _is_older(now[name], folder))):
            console.warn(f"The {name} of {folder.path} is now read otherwise than by the release that began the run.")
            continue
        raise InputError(
            f"{folder.path} was begun with other {name}: {now[name] or 'the default'} does not hold what "
            f"{then[name] or 'the default'} held then. Put that back, or choose another --out."
            + (_REREAD if maybe_reread else "")
        )


def tell_of_retired(folder: Path, manifest: Manifest) -> None:
    """Say that an earlier release's work goes on under today's behaviour, and what its retired settings do now."""
    if manifest.is_from_earlier_release:
        changes = [retired.change for retired in RETIRED if retired.setting in manifest.had_retired]
        particulars = f": {'; '.join(changes)}" if changes else ""
        console.warn(
            f"{folder} was begun by an earlier release, and goes on under today's behaviour{particulars}. "
            "CHANGELOG.md lists what has changed."
        )


def _refuse_other_names(folder: Path, recorded: Config, config: Config) -> None:
    """Refuse an entry that has been added to a dict of inputs, or left out of it."""
    then = flat_values(recorded)
    now = flat_values(config)
    names = sorted(then.keys() ^ now.keys())
    refuse_changes(folder, {name: then.get(name) for name in names}, {name: now.get(name) for name in names})


def _is_older(data: str, folder: RunFolder) -> bool:
    """Return whether the data is a file that has not been modified since the run last read it."""
    file = Path(str(data)).expanduser()
    return file.is_file() and file.stat().st_mtime < (folder.path / folder.MANIFEST).stat().st_mtime
