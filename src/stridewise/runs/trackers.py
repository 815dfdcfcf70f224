"""Send a copy of the metrics to TensorBoard or Weights & Biases. The run folder stays the record.

Each needs the extra of its name. Weights & Biases takes its project and its mode from its own environment variables.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stridewise.core.seeds import derive
from stridewise.runs.manifest import Manifest
from stridewise.utils.errors import InputError, brief, import_extra

Track = Callable[[int, Mapping[str, Any]], None]


def require(tracker: str | None) -> None:
    if tracker:
        import_extra(tracker, tracker, f"tracker={tracker}")


@contextmanager
def tracking(tracker: str | None, folder: Path, manifest: Manifest, done: int) -> Iterator[Track]:
    if tracker == "tensorboard":
        from torch.utils.tensorboard import SummaryWriter

        with SummaryWriter(str(folder / "tensorboard"), purge_step=done + 1) as writer:

            def add_scalars(step: int, metrics: Mapping[str, Any]) -> None:
                for name, value in _numbers(metrics).items():
                    writer.add_scalar(name, value, step)

            yield add_scalars
    elif tracker == "wandb":
        with _wandb_run(folder, manifest) as run:
            run.define_metric("*", step_metric="step")  # Its own counter cannot go back to a checkpoint.
            yield lambda step, metrics: run.log({**_numbers(metrics), "step": step})
    else:
        yield lambda step, metrics: None


def _wandb_run(folder: Path, manifest: Manifest) -> Any:
    import wandb

    try:
        return wandb.init(
            project=os.environ.get("WANDB_PROJECT", "stridewise"),
            name=folder.resolve().name,
            id=f"{derive(manifest.created, str(folder.resolve())):x}",
            resume="allow",
            dir=folder,
            config=dict(manifest.settings),
        )
    except wandb.Error as error:
        raise InputError(f"Weights & Biases: {brief(error)} Run `wandb login`, or set WANDB_MODE=offline.") from None


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if isinstance(value, int | float)}
