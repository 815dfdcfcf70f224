"""`export` writes a run's weights as an ordinary Hugging Face folder, or as a PEFT adapter."""

from pathlib import Path
from typing import TYPE_CHECKING

from stridewise.core.protocols import POLICY
from stridewise.jobs.export import (
    Precision,
    declared_models,
    export_checkpoint,
    export_id,
    has_checkpoint,
    source_for,
    whole_weights,
)
from stridewise.jobs.scores import best_step
from stridewise.runs.checksums import CHECKSUMS, damage_in
from stridewise.runs.folder import STAMP, RunFolder
from stridewise.runs.model_card import README, is_unedited
from stridewise.utils import console, files
from stridewise.utils.errors import InputError
from stridewise.utils.paths import PathLike

if TYPE_CHECKING:
    from stridewise.jobs.publishing.hub import Repository


def export(
    run: PathLike,
    out: PathLike | None = None,
    *,
    dtype: Precision = "float32",
    model: str = POLICY,
    step: int | str | None = None,
    adapter: bool = False,
    push: str | None = None,
    public: bool = False,
) -> Path:
    """Write the weights of a run, finished or not, to `out`. Any LoRA adapter is merged in, or written alone.

    `model` is the policy, or another model that the run's method names.
    `step` is a step that has a checkpoint, or "best" for the best on the held-out problems; the default is the latest.
    bfloat16 halves the size, and rounds small updates away.
    `push` uploads the export to that repository of the Hugging Face Hub, which is private unless `public` is set.
    `out` is then optional, and may hold this same export already.
    """
    folder = RunFolder(Path(run).expanduser())
    manifest = folder.manifest()
    if push is None and out is None:
        raise InputError("There is no folder for the export. Name a new one, or give --push.")
    if push is None and public:
        raise InputError("--public applies to an upload. Give --push too.")
    if dtype not in ("float32", "bfloat16"):
        raise InputError(f"The dtype is '{dtype}'. Choose float32 or bfloat16.")
    names = [POLICY, *(name for name, declared in declared_models(manifest).items() if declared.is_exported)]
    if model not in names:
        raise InputError(f"{run} has no model '{model}' to export. Choose from: {', '.join(names)}.")
    if adapter and not manifest.settings["lora"]:
        raise InputError(f"{run} trained all its weights, so it has no adapter. Export it without --adapter.")
    if push is None and out is not None:
        _refuse_if_used(Path(out).expanduser())
    chosen, merged = whole_weights(folder, model, _wanted(folder, step), adapter)
    if adapter and not has_checkpoint(folder, model, chosen):
        raise InputError(f"The {model} of {run} is frozen, so it has no adapter. Export it without --adapter.")

    identity = export_id(manifest, model, chosen, dtype, adapter)
    target = folder.path / "exports" / f"step-{chosen:06}-{identity[:8]}" if out is None else Path(out).expanduser()
    is_written = push is not None and _holds(target, identity)
    if not is_written:
        _refuse_if_used(target)
    repository = None if push is None else _repository(push, public)

    if not is_written:
        source, merged = source_for(folder, model, chosen, merged)
        export_checkpoint(folder, source, model, target, chosen, dtype, merged, adapter)
        if (readme := folder.exported(model) / README).exists() and not is_unedited(readme):
            console.note(f"The export has a new model card. To use your {readme}, copy it into {target}.")
    if repository:
        repository.upload(target, f"Upload step {chosen} with Stridewise")
    return target


def _repository(name: str, public: bool) -> "Repository":
    from stridewise.jobs.publishing.hub import Repository

    return Repository(name, public)


def _refuse_if_used(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already holds something. Export to a new or empty folder.")


def _holds(out: Path, identity: str) -> bool:
    """Return whether a folder has this export already. Its weights must be whole; the rest is the user's to edit."""
    if not ((out / STAMP).is_file() and (out / CHECKSUMS).is_file()):
        return False
    if files.read_json(out / STAMP).get("export") != identity:
        return False
    if damage := damage_in(out, "*.safetensors"):
        raise InputError(f"{damage}. Export to a new folder.")
    return True


def _wanted(folder: RunFolder, step: int | str | None) -> int | None:
    if step is None:
        return None
    if str(step).lower() == "best":
        return best_step(folder)
    if not str(step).removeprefix("step-").isdecimal():
        raise InputError(f"The step is '{step}'. Give a number, or best.")
    return int(str(step).removeprefix("step-"))
