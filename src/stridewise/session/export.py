"""A run's weights are exported as an ordinary Hugging Face folder."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

from stridewise.core.protocols import POLICY
from stridewise.methods.registry import MethodSettings
from stridewise.runs.checksums import damage_in, write_checksums
from stridewise.runs.folder import STAMP, RunFolder, checkpoint_damage
from stridewise.utils import console, files
from stridewise.utils.errors import InputError, RunError

if TYPE_CHECKING:
    from stridewise.engine.model.source import ModelSource

Precision = Literal["float32", "bfloat16"]


def export_checkpoint(
    folder: RunFolder,
    source: "ModelSource",
    model: str,
    out: Path,
    step: int,
    dtype: Precision = "float32",
    merged: bool = False,
) -> None:
    """Write `source` with a checkpoint's weights, or as it is if it has been `merged` with them already.

    A verifier carries the prompts that it was trained with.
    """
    from stridewise.engine.model.export import write_model

    settings = folder.manifest()["settings"]
    verifier = None if model == POLICY else MethodSettings.recorded(settings).needs.verifier
    try:
        with files.atomic_write(out.resolve()) as scratch:
            write_model(source, scratch, None if merged else folder.checkpoint(step) / model, settings["lora"], dtype)
            files.write_json(scratch / STAMP, {"step": step, **(verifier.carried if verifier else {})})
            write_checksums(scratch)
    except OSError as error:
        raise RunError(f"Cannot write {out}: {error}. Make room there and run the same command again.") from None


def whole_weights(folder: RunFolder, model: str) -> tuple[int, bool]:
    """Return the last step whose weights are whole, and whether they are in the finished run's merged model."""
    copies = [(step, False) for step in folder.steps("checkpoints")]
    faults = []
    if folder.model_step and folder.exported(model).exists():
        copies.append((folder.model_step, True))  # It is preferred, since it does not need the starting model.
    elif folder.model.exists() and (damage := damage_in(folder.model, STAMP)):
        faults.append(damage)
    for step, merged in sorted(copies, reverse=True):
        damage = damage_in(folder.exported(model)) if merged else checkpoint_damage(folder.checkpoint(step), model)
        if not damage:
            if faults:
                console.warn(f"{'; '.join(faults)}. Exporting the whole copy of step {step} instead.")
            return step, merged
        faults.append(damage)
    if faults:
        raise InputError(f"{folder.path} has no whole weights: {'; '.join(faults)}. Restore them from a copy.")
    raise InputError(f"{folder.path} has no checkpoint yet. Let it train until it saves one.")
