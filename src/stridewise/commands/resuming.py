"""A call of `train` or `sft` that resumes a run by its folder alone may be made from any directory."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stridewise.config.resolve import beside, flatten
from stridewise.jobs.recorded import directory_of
from stridewise.jobs.start import is_incomplete
from stridewise.runs.folder import RunFolder
from stridewise.trainer.on_step import OnStep
from stridewise.utils import console
from stridewise.utils.paths import PathLike


@dataclass(frozen=True)
class RunCall:
    """The arguments of a call that depend on the working directory."""

    out: PathLike | None
    overrides: tuple[Mapping[str, Any], ...]
    on_step: OnStep | None


@contextmanager
def where_its_files_are(call: RunCall, has_own_start: bool) -> Iterator[RunCall]:
    """Work in the directory from which a resumed run's relative paths start, and yield the call as it reads there.

    The paths are not rewritten, since a user's function may open files of its own by relative paths too.
    `has_own_start` says that a recipe or a checkpoint is given, so that the folder's settings are not all there is.
    """
    folder = RunFolder(Path(str(call.out)).expanduser().absolute())
    layers = [dict(flatten(layer)) for layer in call.overrides]
    stated = {key: value for layer in layers for key, value in layer.items() if value is not None}
    here = Path.cwd()
    resumes = call.out and folder.begun and not has_own_start and is_incomplete(stated)
    if not resumes or (directory := directory_of(folder)) == here:
        yield replace(call, overrides=tuple(layers))  # Flattening them again would repeat its warnings.
        return

    console.note(f"The run's files are found from {directory}, so it works there.")
    with chdir(directory):
        on_step = call.on_step and _called_in(here, call.on_step)
        yield replace(call, out=folder.path, overrides=(beside(here, stated),), on_step=on_step)


def _called_in(directory: Path, on_step: OnStep) -> OnStep:
    """The caller's `on_step` keeps the caller's working directory."""

    async def awaited_there(answer: Any) -> object:
        with chdir(directory):
            return await answer

    def call(metrics: dict[str, Any]) -> object:
        with chdir(directory):
            answer = on_step(metrics)
        return awaited_there(answer) if inspect.isawaitable(answer) else answer

    return call
