"""A run's weights are exported as an ordinary Hugging Face folder."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

from stridewise.core.protocols import POLICY
from stridewise.methods.registry import MethodSettings
from stridewise.runs.folder import RunFolder
from stridewise.utils import files
from stridewise.utils.errors import RunError

if TYPE_CHECKING:
    from stridewise.engine.model.source import ModelSource

Precision = Literal["float32", "bfloat16"]


def export_checkpoint(
    folder: RunFolder, source: "ModelSource", model: str, out: Path, dtype: Precision = "float32", merged: bool = False
) -> None:
    """Write `source` with the last checkpoint's weights, or as it is if it has been `merged` with them already.

    A verifier carries the prompts that it was trained with.
    """
    from stridewise.engine.model.export import write_model

    settings, step = folder.manifest()["settings"], folder.model_step if merged else folder.saved_step
    verifier = None if model == POLICY else MethodSettings.recorded(settings).needs.verifier
    try:
        with files.atomic_write(out.resolve()) as scratch:
            write_model(source, scratch, None if merged else folder.checkpoint(step) / model, settings["lora"], dtype)
            files.write_json(scratch / "stridewise.json", {"step": step, **(verifier.carried if verifier else {})})
    except OSError as error:
        raise RunError(f"Cannot write {out}: {error}. Make room there and run the same command again.") from None
