"""A fork is a new run that goes on from another's checkpoint. It copies what it needs, so the parent may then go.

A fork takes the weights, AdamW's state, the reference model, the step count, the metrics and the place in the data, so
with no setting changed it equals the unbroken run. Another model, shape of adapter or `freeze_vision` is refused. The
method's state is taken if it still fits, the evaluations if they are scored alike, and the rollouts if no setting that
can alter the weights differs.
"""

import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stridewise.config.configs import LENGTHS, TrainConfig
from stridewise.config.parts import TrainBatchSettings
from stridewise.config.places import restored, values_of
from stridewise.config.resolve import resolve
from stridewise.core.protocols import POLICY, Stateful
from stridewise.jobs.resume import fixed_settings, flat_values, hashed_inputs, recorded_config
from stridewise.jobs.scores import HeldOutScores
from stridewise.runs.folder import RunFolder, checkpoint_damage, load_part
from stridewise.runs.manifest import ForkOrigin, Manifest
from stridewise.trainer.rescoring import HELD_OUT
from stridewise.utils import console, files
from stridewise.utils.errors import InputError
from stridewise.utils.paths import PathLike

_SHAPE_THE_WEIGHTS = ("model", "quantize", "lora", "lora_alpha", "lora_targets", "freeze_vision")
_IN_A_SCRIPT = re.compile(r"<python>:.*|<(eval_)?data>")


@dataclass(frozen=True)
class Fork:
    """A fork that has no checkpoint of its own yet."""

    parent: RunFolder
    step: int
    manifest: Manifest
    """The parent's manifest."""

    @property
    def checkpoint(self) -> Path:
        return self.parent.checkpoint(self.step)

    def origin(self, prompts: int) -> ForkOrigin:
        """Return the manifest's record of a fork that takes this many prompts a step."""
        parents_offset = self.manifest.forked_from.order_offset if self.manifest.forked_from else 0
        drawn = parents_offset + self.step * restored(TrainBatchSettings, self.manifest.settings).fresh_prompts
        return ForkOrigin(str(self.checkpoint), self.step, drawn - self.step * prompts)

    def check(self, manifest: Manifest) -> None:
        """Refuse a fork that cannot work, before any model loads."""
        checkpoint = self.checkpoint
        changed = _changes(self.manifest, manifest)
        if unfit := [name for name in _SHAPE_THE_WEIGHTS if name in changed]:
            raise InputError(
                f"The weights in {checkpoint} do not fit a run with another {unfit[0]}. Leave that as it was, or "
                f"begin a new run from them with --model {checkpoint}."
            )
        if (steps := manifest.settings["steps"]) < self.step:
            raise InputError(f"{checkpoint} is past steps={steps}, and a fork keeps the count. Raise --steps.")
        if damage := checkpoint_damage(checkpoint):
            raise InputError(f"{damage}. Fork from another checkpoint, or restore it from a copy.")
        console.note(f"Forking {self.parent.path} at step {self.step}, with {', '.join(changed) or 'nothing'} changed.")
        if steps == self.step:
            console.warn(f"A fork keeps the count of steps, so with steps={steps} it trains no further. Raise --steps.")

    def copy_fitted(self, folder: RunFolder) -> None:
        """Copy what a method fitted before the first step. The method itself sees whether that still applies."""
        for file in self.parent.path.glob("*.safetensors"):
            if not file.name.startswith("damaged-"):
                _copy(file, folder.path / file.name)

    def copy_records(self, folder: RunFolder, scoring_changes: Sequence[str]) -> None:
        """Copy the records up to the fork's step, except those that the new settings would misdescribe.

        `scoring_changes` names what makes the fork score held-out responses otherwise than its parent.
        """
        parent = self.parent
        manifest = folder.manifest()
        if not _changes(self.manifest, manifest):
            for step in self._until("rollouts"):
                _copy(parent.rollouts(step), folder.rollouts(step))
            if parent.images.is_dir():
                _copy(parent.images, folder.images)
        if scoring_changes:
            if self._until("evals"):
                console.note(f"The parent's evaluations are left out: they differ in {', '.join(scoring_changes)}.")
        else:
            for step in self._until("evals"):
                _copy(parent.evaluation(step), folder.evaluation(step))
            if parent.scored(HELD_OUT).is_file():
                _copy(parent.scored(HELD_OUT), folder.scored(HELD_OUT))
            scores = HeldOutScores(folder).by_step() if manifest.settings["keep_best"] else {}
            best = max(
                (s for s in self._until("checkpoints") if s in scores), key=scores.__getitem__, default=self.step
            )
            if best < self.step:
                _copy(parent.checkpoint(best), folder.checkpoint(best))
        files.write_lines(
            folder.metrics, [line for line in files.read_lines(parent.metrics) if line["step"] <= self.step]
        )

    def load(self, parts: Mapping[str, Stateful], manifest: Manifest) -> None:
        """Load each part that still fits, and name the others."""
        checkpoint = self.checkpoint
        changed = _changes(self.manifest, manifest)
        stored = {entry.name for entry in checkpoint.iterdir() if entry.is_dir()}
        for name, part in parts.items():
            unfit = [setting for setting in getattr(part, "depends_on", ()) if setting in changed]
            if name != POLICY and self.manifest.revision(name) != manifest.revision(name):
                unfit.append("its model")
            if name in stored and not unfit:
                load_part(part, checkpoint / name)
            else:
                why = f"{', '.join(unfit)} changed" if name in stored else "the parent has none"
                console.warn(f"The fork's '{name}' starts afresh, since {why}.")
        for name in sorted(stored - parts.keys()):
            if not manifest.revision(name):
                console.warn(f"The parent's '{name}' is left out, since this method has none.")
            elif manifest.revision(name) != self.manifest.revision(name):
                console.warn(f"The parent's '{name}' is left out, since its model changed.")

    def _until(self, kind: str) -> list[int]:
        return [step for step in self.parent.steps(kind) if step <= self.step]


def pending_fork(folder: RunFolder, checkpoint: PathLike | None) -> Fork | None:
    """Return the fork that has yet to be made in the folder. Once it has been, the parent is not read again."""
    named = Path(checkpoint).expanduser().resolve() if checkpoint else None
    if folder.has_steps:
        origin = folder.manifest().forked_from
        if named and not (origin and Path(origin.checkpoint) == named):
            raise InputError(
                f"{folder.path} holds a run that was not forked from {checkpoint}. Give the fork a new --out, or "
                "leave --from out to resume that run."
            )
        if not origin or max(folder.saved_step, folder.model_step) >= origin.step:
            return None
        named = Path(origin.checkpoint)
    if not named:
        return None
    parent = RunFolder(named.parent.parent)
    steps = {parent.checkpoint(step): step for step in parent.steps("checkpoints")} if parent.begun else {}
    if named not in steps:
        others = [*steps] or [*map(RunFolder(named).checkpoint, RunFolder(named).steps("checkpoints"))]
        fix = f"Choose from: {', '.join(map(str, others))}." if others else "Give RUN/checkpoints/step-N."
        raise InputError(f"{named} is not a checkpoint inside a run's folder. {fix}")
    if (manifest := parent.manifest()).job != "train":
        raise InputError(f"{named} is from `{manifest.job}`. Begin a new run from it with --model in place of --from.")
    return Fork(parent, steps[named], manifest)


def inherited_settings(folder: RunFolder, checkpoint: PathLike | None, stated: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a fork takes over: its parent's settings at first, and its own when it resumes.

    Values that came from a preset or a default are left out, so that another method brings its own.
    """
    fork = pending_fork(folder, checkpoint)
    manifest = folder.manifest() if folder.has_steps else fork.manifest if fork else None
    if not (manifest and (fork or manifest.forked_from)):
        return {}
    recorded = values_of(recorded_config(manifest))
    basis = {name: recorded[name] for name in ("method", "lora")} | {"model": "any", "data": "any"}
    usual = [values_of(resolve(TrainConfig, basis))]
    if str(stated.get("method", recorded["method"])).strip().lower() != recorded["method"]:
        # The parent's preset may have grown since. What it left at the default then is no choice of the user's.
        usual.append(values_of(resolve(TrainConfig, basis | {"method": None})))
    chosen = {*manifest.given, *basis, *(n for n in recorded if all(one[n] != recorded[n] for one in usual))}
    dropped = LENGTHS if set(LENGTHS) & set(stated) else ["steps" if recorded["epochs"] else "epochs"]
    names = (chosen & recorded.keys()) - {*stated, *dropped, "accept_edited_code"}
    for name in sorted(names):
        values = recorded[name] if isinstance(recorded[name], list) else [recorded[name]]
        if any(_IN_A_SCRIPT.fullmatch(str(value)) for value in values):
            raise InputError(f"The run's {name} was an object in a script. Give it again, from Python.")
    return {name: "none" if recorded[name] is None else recorded[name] for name in sorted(names)}


def _changes(then: Manifest, now: Manifest) -> list[str]:
    """Name the settings that can alter the weights and differ between two manifests. Inputs count by their content."""
    theirs = _compared_values(then)
    ours = _compared_values(now)
    fixed = set(fixed_settings(TrainConfig)) - {"eval_data"}
    names = [name for name in {**theirs, **ours} if name in fixed or name.partition(".")[0] in fixed]
    changed = [name for name in names if theirs.get(name) != ours.get(name)]
    if then.code and then.code != now.code:
        changed.append("the functions")
    return changed


def _compared_values(manifest: Manifest) -> dict[str, Any]:
    config = recorded_config(manifest)
    return flat_values(config) | {name: manifest.hashes.get(key) for name, key in hashed_inputs(config).items()}


def _copy(source: Path, target: Path) -> None:
    with files.atomic_write(target) as scratch:
        (shutil.copytree if source.is_dir() else shutil.copyfile)(source, scratch)
