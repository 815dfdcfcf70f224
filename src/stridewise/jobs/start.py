"""Find where a run starts: afresh, from its own folder's checkpoint, or from another run's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from stridewise.config.configs import RunConfig, TrainConfig
from stridewise.config.places import with_values
from stridewise.config.resolve import flatten, recipe_values, resolve
from stridewise.core.ranks import Ranks
from stridewise.jobs.fork import Fork, inherited_settings, pending_fork
from stridewise.jobs.launch import refuse_differences
from stridewise.jobs.recorded import resumed_settings
from stridewise.jobs.resume import check_resume, flat_values, hashed_inputs, model_setting, recorded_config
from stridewise.runs import trackers
from stridewise.runs.bases import held_copy
from stridewise.runs.folder import RunFolder
from stridewise.runs.manifest import ForkOrigin, Manifest
from stridewise.utils.errors import InputError
from stridewise.utils.paths import PathLike

C = TypeVar("C", bound=RunConfig)

_RETENTION = ("keep_best", "keep_checkpoints")
"""The settings that a resumed run keeps unless they are given, so that a forgotten flag removes no checkpoint."""


@dataclass(frozen=True)
class Start:
    folder: RunFolder
    previous: Manifest | None = None
    """The folder's manifest, if its run has made a step."""
    fork: Fork | None = None
    """The fork that has yet to be made in the folder."""
    origin: ForkOrigin | None = None
    """What the run is forked from, now or when it began."""
    model_names: Mapping[str, str] = field(default_factory=dict)
    """The name that the user gave for each model that is read from a run's own copy, by setting."""

    @property
    def earlier(self) -> Manifest | None:
        """The manifest of the work that this run goes on from."""
        return self.previous or (self.fork.manifest if self.fork else None)

    @property
    def order_offset(self) -> int:
        return self.origin.order_offset if self.origin else 0

    def pinned_revision(self, config: RunConfig, model: str) -> str | None:
        """Return the revision with which a model began, unless it has another name now. It holds a hub model still."""
        setting = model_setting(config, model)
        if not (self.earlier and setting):
            return None
        has_same_name = flat_values(recorded_config(self.earlier)).get(setting) == flat_values(config)[setting]
        return self.earlier.revision(model) if has_same_name else None


def run_config(
    kind: type[C],
    recipe: PathLike | None,
    out: PathLike | None,
    *overrides: Mapping[str, Any],
    from_checkpoint: PathLike | None = None,
) -> tuple[C, RunFolder]:
    """Turn a call's arguments into a config and a folder. A recipe may name its own `out`, which is no setting."""
    values = recipe_values(recipe) if recipe else {}
    out_in_recipe = values.pop("out", None)
    out = out or out_in_recipe
    if from_checkpoint and not out:
        raise InputError("A fork needs a folder of its own. Give --out.")
    folder = RunFolder(Path(str(out)).expanduser())
    layers = [dict(flatten(layer)) for layer in overrides]
    stated = {key: value for layer in (values, *layers) for key, value in layer.items() if value is not None}
    if out and kind is TrainConfig and (of_fork := inherited_settings(folder, from_checkpoint, stated)):
        values = of_fork | values
    elif out and folder.begun and not from_checkpoint and is_incomplete(stated):
        values = resumed_settings(folder, kind.job, stated) | values
    config = resolve(kind, values, *layers, origin=recipe)
    if not out:
        raise InputError('There is no folder for the run. Give --out, or put out = "..." in the recipe.')
    trackers.require(config.records.tracker)
    return config, folder


def is_incomplete(stated: Mapping[str, Any]) -> bool:
    """Return whether these settings are too few to begin a run, so that they can only add to a folder's."""
    names = {key.partition(".")[0] for key in stated}
    return "model" not in names or not names & {"data", "environment_factory"}


def resolve_start(config: C, folder: RunFolder, from_checkpoint: PathLike | None, ranks: Ranks) -> tuple[Start, C]:
    """Return the start, and the config with what the stored work decides. Changed settings are refused."""
    inputs = hashed_inputs(config)
    refuse_differences({name: value for name, value in flat_values(config).items() if name not in inputs}, ranks)
    config, previous = ranks.on_every_rank(lambda: check_resume(folder, config))
    fork = ranks.lead(lambda: pending_fork(folder, from_checkpoint))
    if previous:
        config = with_values(config, {name: previous.settings[name] for name in _RETENTION if name not in config.given})

    model_names: dict[str, str] = {}
    origin = None
    if fork:
        config, model_names = _with_held_bases(config, fork.parent, fork.manifest)
        origin = fork.origin(config.batches.fresh_prompts)
    elif previous:
        config, model_names = _with_held_bases(config, folder, previous)
        origin = previous.forked_from
    return Start(folder, previous, fork, origin, model_names), config


def _with_held_bases(config: C, holder: RunFolder, manifest: Manifest) -> tuple[C, dict[str, str]]:
    """Read each model that is named as before from the copy that `holder` keeps. Also return the replaced names."""
    then = flat_values(recorded_config(manifest))
    now = flat_values(config)
    names: dict[str, str] = {}
    copies: dict[str, str] = {}
    for model in holder.models_with_held_bases():
        setting = model_setting(config, model)
        copy = held_copy(holder.held_base(model))
        if not (copy and setting and now[setting] and then.get(setting)):
            continue
        if Path(now[setting]).resolve() == Path(then[setting]).resolve():
            names[setting] = then[setting]
            copies.setdefault(then[setting], str(copy))  # Models that began from one base still share it.
    return with_values(config, {setting: copies[name] for setting, name in names.items()}), names
