"""`export` writes a run's weights as an ordinary Hugging Face folder."""

from pathlib import Path
from typing import Literal

from stridewise.core.protocols import POLICY, VERIFIER
from stridewise.engine.settings import ModelSettings
from stridewise.methods.registry import MethodSettings
from stridewise.runs.folder import RunFolder
from stridewise.runs.manifest import revision_key
from stridewise.session.export import Precision, export_checkpoint, whole_weights
from stridewise.utils.errors import InputError
from stridewise.utils.paths import PathLike


def export(
    run: PathLike, out: PathLike, *, dtype: Precision = "float32", model: Literal["policy", "verifier"] = "policy"
) -> Path:
    """Write the latest weights of a run, finished or not, to `out`, with any LoRA adapter merged in.

    bfloat16 halves the size, and rounds small updates away.
    """
    folder, out = RunFolder(Path(run).expanduser()), Path(out).expanduser()
    manifest = folder.manifest()
    settings = manifest["settings"]
    if dtype not in ("float32", "bfloat16"):
        raise InputError(f"The dtype is '{dtype}'. Choose float32 or bfloat16.")
    verifier = MethodSettings.recorded(settings).needs.verifier
    if model not in ((POLICY, VERIFIER) if verifier else (POLICY,)):
        raise InputError(f"{run} has no model '{model}'. Export its policy; only some methods train a verifier.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already holds something. Export to a new or empty folder.")
    step, merged = whole_weights(folder, model)

    from stridewise.engine.model.source import ModelSource

    if merged:
        source = ModelSource(ModelSettings(model=str(folder.exported(model))))
        export_checkpoint(folder, source, model, out, step, dtype, merged=True)
        return out
    name = (verifier.model if verifier and model == VERIFIER else None) or settings["model"]
    source = ModelSource(
        ModelSettings(model=name, chat_template=settings["chat_template"]), manifest[revision_key(model)]
    )
    if settings["lora"] and source.revision != manifest[revision_key(model)]:
        raise InputError(f"{name} has changed since {run} began, so its adapter does not fit. Put it back.")
    export_checkpoint(folder, source, model, out, step, dtype)
    return out
