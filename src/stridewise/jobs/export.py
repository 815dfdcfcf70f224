"""A run's weights are exported as an ordinary Hugging Face folder, or as a PEFT adapter."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from stridewise.core.protocols import POLICY
from stridewise.engine.settings import ModelSettings
from stridewise.jobs.publishing.card import ModelCard
from stridewise.jobs.publishing.names import without_paths
from stridewise.methods.registry import MethodSettings, TeachingSettings
from stridewise.methods.spec import NamedModel
from stridewise.runs.bases import INNER_BASE, Base, held_copy, inherited_place, is_in_a_run
from stridewise.runs.checksums import added_to, damage_in, set_aside, unused_name, write_checksums
from stridewise.runs.folder import STAMP, RunFolder, checkpoint_damage
from stridewise.runs.manifest import Manifest
from stridewise.runs.model_card import NEW_CARD, README, is_unedited, signed
from stridewise.utils import console, files
from stridewise.utils.errors import InputError

if TYPE_CHECKING:
    from stridewise.engine.model.source import ModelSource

Precision = Literal["float32", "bfloat16"]
_ONCE_WITHOUT_TOWER = ("qwen3_5_text", "qwen3_5_moe_text")
"""The types that an older run's merged model has if it lost its base's vision tower."""


def declared_models(manifest: Manifest) -> Mapping[str, NamedModel]:
    """Return the models that a run's methods declare beside the policy."""
    return MethodSettings.recorded(manifest.settings).needs.models


def base_of(manifest: Manifest, model: str) -> Base:
    """Return a model's base, under the name that the user gave."""
    return Base.recorded(manifest, model, None if model == POLICY else declared_models(manifest)[model].source)


def stamp_of(manifest: Manifest, model: str) -> dict[str, Any]:
    """Return what a model's weights need to be used away from their run: their base, and the settings they carry."""
    if model == POLICY:
        carried = TeachingSettings.carried_by(manifest.settings)
    else:
        carried = declared_models(manifest)[model].carried
    return {"base": asdict(base_of(manifest, model)), **carried}


def has_checkpoint(folder: RunFolder, model: str, step: int) -> bool:
    """Return whether a step's checkpoint should have a model's weights. Earlier releases saved frozen ones too."""
    if model == POLICY or declared_models(folder.manifest())[model].trains:
        return True
    return (folder.checkpoint(step) / model).is_dir()


def source_for(folder: RunFolder, model: str, step: int, merged: bool) -> tuple["ModelSource", bool]:
    """Return the model to export a step from, and whether it has been merged with that step's weights."""
    from stridewise.engine.model.source import ModelSource, base_source

    saved = has_checkpoint(folder, model, step)

    def base() -> ModelSource:
        if not saved and (inherited := held_copy(inherited_place(folder, model))):
            return ModelSource(ModelSettings(model=str(inherited)))
        found = base_of(folder.manifest(), model).held_in(folder.held_base(model))
        replaced = saved and not found.settings["lora"]
        return base_source(found, str(folder.path), ModelSettings(model=found.model), replaced=replaced)

    if not merged:
        return base(), False
    source = ModelSource(ModelSettings(model=str(folder.exported(model))))
    if source.config.model_type in _ONCE_WITHOUT_TOWER and step in folder.steps("checkpoints"):
        with suppress(InputError):  # The merged model needs no base.
            if (whole := base()).has_tower and not checkpoint_damage(folder.checkpoint(step), model):
                return whole, False
    return source, True


def export_result(folder: RunFolder, sources: Mapping[str, "ModelSource"]) -> None:
    """Write a run's models into its own folder. The policy comes last, since its folder marks the run as finished."""
    step = folder.saved_step
    declared = declared_models(folder.manifest())
    for model, source in reversed(list(sources.items())):
        if model != POLICY and not (model in declared and declared[model].is_exported):
            continue
        # The original may have been pruned while this run trained.
        if held_copy(folder.held_base(model)) or held_copy(inherited_place(folder, model)):
            source, _ = source_for(folder, model, step, merged=False)
        export_checkpoint(folder, source, model, folder.exported(model), step)


def export_checkpoint(
    folder: RunFolder,
    source: "ModelSource",
    model: str,
    out: Path,
    step: int,
    dtype: Precision = "float32",
    merged: bool = False,
    adapter: bool = False,
) -> None:
    """Write `source` with a checkpoint's weights, or as it is if it has been `merged` with them already."""
    from stridewise.engine.model.export import write_adapter, write_model
    from stridewise.engine.model.trained import Checkpoint

    manifest = folder.manifest()
    checkpoint = Checkpoint(folder.checkpoint(step) / model, base_of(manifest, model))
    stamp = {key: value for key, value in stamp_of(manifest, model).items() if adapter or key != "base"}
    out = out.resolve()
    with files.atomic_write(out) as scratch:
        if not adapter:
            is_complete = merged or not has_checkpoint(folder, model, step)
            write_model(source, scratch, None if is_complete else checkpoint, dtype)
        elif source.base or is_in_a_run(source.name):
            # PEFT cannot load such a base, or could not for long, so it goes along as an ordinary model.
            write_model(source, scratch / INNER_BASE, None)
            write_adapter(source, scratch, checkpoint, dtype, base_name=str(out / INNER_BASE))
            stamp["base"] |= {"model": str(out / INNER_BASE), "revision": ""}
            console.note(f"The adapter's base is in {out / INNER_BASE}.")
        else:
            write_adapter(source, scratch, checkpoint, dtype)
        if out != folder.exported(model).resolve():
            stamp["export"] = export_id(manifest, model, step, dtype, adapter)
        files.write_json(scratch / STAMP, {"step": step, **without_paths(stamp)})

        # The card is the user's to edit, so it has no checksum. PEFT writes one of its own, with a local path.
        (scratch / README).unlink(missing_ok=True)
        write_checksums(scratch)
        card = ModelCard(folder, model, checkpoint.base, step, dtype, adapter, source.has_tower).text()
        _keep_added_files(out, scratch)
        _write_card(card, scratch, out)


def export_id(manifest: Manifest, model: str, step: int, dtype: Precision, adapter: bool) -> str:
    """Return a hash by which an export is known again, so that an upload can be repeated without writing it anew."""
    described = json.dumps([manifest.created, manifest.hashes, manifest.settings, model, step, dtype, adapter])
    return hashlib.sha256(described.encode()).hexdigest()[:16]


def _write_card(text: str, scratch: Path, out: Path) -> None:
    """A README that has been carried over is the user's, and the card then gets another name."""
    name = README
    if os.path.lexists(scratch / README):
        name = NEW_CARD if not os.path.lexists(scratch / NEW_CARD) else unused_name(scratch / README, "new").name
        console.warn(f"{out / README} is yours and stays, so it may describe earlier weights. The new card is {name}.")
    (scratch / name).write_bytes(signed(text))


def _keep_added_files(old: Path, new: Path) -> None:
    """Carry what others have put into a model's folder over to the folder that replaces it."""
    if not (old.is_dir() and any(old.iterdir())):
        return
    added = added_to(old)
    if added:
        added = [file for file in added if not (file in (old / README, old / NEW_CARD) and is_unedited(file))]
    if added is None or any((new / file.relative_to(old)).exists() for file in added):
        moved = set_aside(old, "earlier")
        console.note(f"{old} may hold files of yours, so it is now {moved}.")
        return
    for file in added:
        files.link(file, new / file.relative_to(old))


def whole_weights(folder: RunFolder, model: str, wanted: int | None, adapter: bool) -> tuple[int, bool]:
    """Return the `wanted` step or else the last with whole weights, and whether they are in the run's merged model."""
    copies = [(step, False) for step in folder.steps("checkpoints")]
    faults = []
    if folder.model_step and folder.exported(model).exists() and not adapter:
        copies.append((folder.model_step, True))  # It is preferred, since it does not need the starting model.
    elif folder.model.exists() and (damage := damage_in(folder.model, STAMP)):
        faults.append(damage)
    if wanted is not None and copies:
        steps = sorted({step for step, _ in copies})
        if wanted not in steps:
            raise InputError(f"{folder.path} has no checkpoint of step {wanted}. Choose from: {str(steps)[1:-1]}.")
        copies = [copy for copy in copies if copy[0] == wanted]
    for step, merged in sorted(copies, reverse=True):
        damage = None
        if merged:
            damage = damage_in(folder.exported(model))
        elif has_checkpoint(folder, model, step):
            damage = checkpoint_damage(folder.checkpoint(step), model)
        if not damage:
            if faults:
                console.warn(f"{'; '.join(faults)}. Exporting the whole copy of step {step} instead.")
            return step, merged
        faults.append(damage)
    if faults:
        raise InputError(
            f"{folder.path} has no whole weights to export: {'; '.join(faults)}. Restore them from a copy."
        )
    raise InputError(f"{folder.path} has no checkpoint yet. Let it train until it saves one.")
