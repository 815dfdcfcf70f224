"""An arm may begin with a stage of `sft`. Its settings are among the arm's, as `sft.NAME`.

Each run has a stage of its own, with its seed. RL begins from the stage's model, with the compute that is left.

So RL's step 0 is after the stage. Once RL has begun, the stage's `model/` and `checkpoints/` may be deleted.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stridewise.analysis.earlier_training import earlier_runs, total_flops
from stridewise.config.configs import LENGTHS, SftConfig, TrainConfig
from stridewise.config.places import places_of, values_of
from stridewise.config.resolve import beside, resolve
from stridewise.core.settings import Settings
from stridewise.jobs.resume import check_resume, recorded_config
from stridewise.runs.folder import RunFolder
from stridewise.runs.manifest import refuse_changes
from stridewise.utils import files
from stridewise.utils.errors import InputError

STAGE = "sft."
"""The beginning of the names of a stage's settings."""

_INHERITED_PARTS = ("model", "sampling", "task", "batches", "learner", "checkpoints", "seed")
_NOT_INHERITED = ("answer_column", "lr", "target_kl", "lr_schedule", "warmup_steps", "keep_best")
"""The settings of those parts whose value for RL does not suit imitation."""


def has_stage(arm: Mapping[str, Any]) -> bool:
    return any(name.startswith(STAGE) for name in arm)


def without_stage(arm: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arm.items() if not name.startswith(STAGE)}


def arm_beside(folder: Path, arm: Mapping[str, Any], *more: type[Settings]) -> dict[str, Any]:
    """Read an arm of a file in this folder, so that the stage's paths are found as the others are."""
    stage = beside(folder, _stated(arm))
    return beside(folder, without_stage(arm), *more) | {STAGE + name: value for name, value in stage.items()}


def stage_folder(run: Path) -> RunFolder:
    return RunFolder(run.parent / "sft" / run.name)


def stage_config(arm: Mapping[str, Any]) -> SftConfig:
    """A stage has the arm's model, task, data and hardware, unless it names its own."""
    inherited = {name: value for name, value in arm.items() if _is_inherited(name.partition(".")[0])}
    try:
        return resolve(SftConfig, inherited, _stated(arm))
    except InputError as error:
        raise InputError(f"In the stage of sft: {error}") from None


def train_settings(run: Path, arm: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of a run's RL. Until its stage has finished, the budget is still the whole one."""
    settings = without_stage(arm)
    if not has_stage(arm):
        return settings
    budget = resolve(TrainConfig, settings).length.max_flops
    settings.pop("revision", None)
    folder = RunFolder(run)
    # A run that has begun holds its starting model under the recorded name, wherever the study has been moved.
    settings["model"] = folder.manifest().settings["model"] if folder.has_steps else str(stage_folder(run).model)
    if budget:
        spent = _stage_flops(run)
        if spent >= budget:
            raise InputError(
                f"The stage in {stage_folder(run).path} took {spent:.3g} FLOPs, which leaves nothing of "
                f"max_flops={budget:.3g}. Raise that, or delete the stage and shorten it, as by sft.max_flops."
            )
        settings["max_flops"] = budget - spent
    return settings


def train_config(run: Path, arm: Mapping[str, Any]) -> TrainConfig:
    return resolve(TrainConfig, train_settings(run, arm))


def checked_stage(run: Path, arm: Mapping[str, Any]) -> SftConfig:
    """Return the config with which a run's stage goes on. Once RL has begun from it, even its length is fixed."""
    stage = stage_folder(run)
    config, previous = check_resume(stage, stage_config(arm))
    if RunFolder(run).has_steps:
        if not previous:
            raise InputError(
                f"{run} has begun, and {stage.path} holds no stage of sft that it began from. Restore that folder, "
                "or give the arm with a stage another name."
            )
        then = values_of(recorded_config(previous))
        now = values_of(config)
        names = ["epochs", "max_flops"] if config.length.epochs else [*LENGTHS, "max_flops"]
        refuse_changes(stage.path, {STAGE + n: then[n] for n in names}, {STAGE + n: now[n] for n in names})
    return config


def _stated(arm: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(STAGE): value for name, value in arm.items() if name.startswith(STAGE)}


def _is_inherited(name: str) -> bool:
    place = places_of(SftConfig).get(name)
    return bool(place and place.paths[0][0] in _INHERITED_PARTS and name not in _NOT_INHERITED)


def _stage_flops(run: Path) -> int:
    """A run that has begun has its own record, since the model of its stage may be gone."""
    if RunFolder(run).has_steps:
        return sum(earlier.flops or 0 for earlier in earlier_runs(RunFolder(run))[-1:])
    stage = stage_folder(run)
    return total_flops(files.read_lines(stage.metrics)[: stage.model_step]) or 0
