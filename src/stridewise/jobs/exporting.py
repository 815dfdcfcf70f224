"""`export`: a run's weights as an ordinary Hugging Face folder."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

from stridewise.engine.settings import ModelSettings
from stridewise.errors import InputError, RunError
from stridewise.resolving import PathLike
from stridewise.runs import files
from stridewise.runs.folder import RunFolder

if TYPE_CHECKING:
    from stridewise.engine.source import ModelSource

Precision = Literal["float32", "bfloat16"]


def export(run: PathLike, out: PathLike, *, dtype: Precision = "float32") -> Path:
    """Write the latest weights of a run, finished or not, to `out`, with any LoRA adapter merged in.

    bfloat16 halves the size, and rounds small updates away.
    """
    folder, out = RunFolder(Path(run)), Path(out)
    manifest = folder.manifest()
    settings = manifest["settings"]
    if dtype not in ("float32", "bfloat16"):
        raise InputError(f"The dtype is '{dtype}'. Choose float32 or bfloat16.")
    if not (folder.saved_step or folder.model_step):
        raise InputError(f"{run} has no checkpoint yet. Let it train until it saves one.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already holds something. Export to a new or empty folder.")

    from stridewise.engine.source import ModelSource

    if folder.model_step >= folder.saved_step:  # then the starting model need not exist any more
        _write(ModelSource(ModelSettings(model=str(folder.model))), out, folder.model_step, None, 0, dtype)
        return out
    source = ModelSource(ModelSettings(model=settings["model"]), manifest["model_revision"])
    if settings["lora"] and source.revision != manifest["model_revision"]:
        raise InputError(
            f"{settings['model']} has changed since {run} began, so its adapter does not fit. Put it back."
        )
    write_run_model(folder, source, settings["lora"], out, dtype)
    return out


def write_run_model(
    folder: RunFolder, source: "ModelSource", lora: int, out: Path, dtype: Precision = "float32"
) -> None:
    step = folder.saved_step
    _write(source, out, step, folder.checkpoint(step) / "policy", lora, dtype)


def _write(source: "ModelSource", out: Path, step: int, checkpoint: Path | None, lora: int, dtype: Precision) -> None:
    from stridewise.engine.export import write_model

    try:
        with files.whole(out.resolve()) as scratch:
            write_model(source, scratch, checkpoint, lora, dtype)
            files.write_json(scratch / "stridewise.json", {"step": step})
    except OSError as error:
        raise RunError(f"Cannot write {out}: {error}. Make room there and run the same command again.") from None
