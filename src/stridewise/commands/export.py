"""`export`: a run's weights as an ordinary Hugging Face folder."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from stridewise.core.protocols import POLICY
from stridewise.engine.settings import ModelSettings
from stridewise.methods.feedback.client import VERIFIER
from stridewise.methods.feedback.settings import CARRIED
from stridewise.runs.folder import RunFolder
from stridewise.utils import files
from stridewise.utils.errors import InputError, RunError
from stridewise.utils.paths import PathLike

if TYPE_CHECKING:
    from stridewise.engine.model.source import ModelSource

Precision = Literal["float32", "bfloat16"]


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
    feedback = settings.get("feedback", {})
    if model not in ((POLICY, VERIFIER) if feedback.get("use") else (POLICY,)):
        raise InputError(
            f"{run} has no model '{model}'. Export its policy; only stride-feedback and tango have a verifier."
        )
    if not (folder.saved_step or folder.model_step):
        raise InputError(f"{run} has no checkpoint yet. Let it train until it saves one.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already holds something. Export to a new or empty folder.")

    from stridewise.engine.model.source import ModelSource

    if folder.model_step >= folder.saved_step:  # then the starting model need not exist any more
        written = ModelSource(ModelSettings(model=str(folder.model if model == POLICY else folder.verifier)))
        _write(written, out, _stamp(folder, folder.model_step, model), None, 0, dtype)
        return out
    name, revision = settings["model"], manifest["model_revision"]
    if model == VERIFIER:
        name, revision = feedback["verifier"] or name, manifest["verifier_revision"]
    source = ModelSource(ModelSettings(model=name), revision)
    if settings["lora"] and source.revision != revision:
        raise InputError(f"{name} has changed since {run} began, so its adapter does not fit. Put it back.")
    write_run_model(folder, source, settings["lora"], out, dtype, model)
    return out


def write_run_model(
    folder: RunFolder, source: "ModelSource", lora: int, out: Path, dtype: Precision = "float32", model: str = POLICY
) -> None:
    step = folder.saved_step
    _write(source, out, _stamp(folder, step, model), folder.checkpoint(step) / model, lora, dtype)


def _stamp(folder: RunFolder, step: int, model: str) -> dict[str, Any]:
    """A verifier carries the prompts that it was trained with."""
    if model == POLICY:
        return {"step": step}
    feedback = folder.manifest()["settings"]["feedback"]
    return {"step": step, "feedback": {key: feedback[key] for key in CARRIED}}


def _write(
    source: "ModelSource", out: Path, stamp: dict[str, Any], checkpoint: Path | None, lora: int, dtype: Precision
) -> None:
    from stridewise.engine.model.export import write_model

    try:
        with files.atomic_write(out.resolve()) as scratch:
            write_model(source, scratch, checkpoint, lora, dtype)
            files.write_json(scratch / "stridewise.json", stamp)
    except OSError as error:
        raise RunError(f"Cannot write {out}: {error}. Make room there and run the same command again.") from None
