"""Record what it cost to train the model with which a run begins, so that a comparison can count that too."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from stridewise.analysis.overlap import run_behind
from stridewise.core.protocols import POLICY
from stridewise.runs.folder import STAMP, RunFolder
from stridewise.utils import files

EARLIER = "earlier.json"
"""The runs that led to a run's starting model, from the first. A run that began with any other model has none."""


@dataclass(frozen=True)
class EarlierRun:
    """A run that a later one began from, up to the step that was taken."""

    revision: str | None
    """The revision of the model that it gave."""
    flops: int | None
    """None if its release did not count them."""
    seconds: float


def total_flops(lines: Sequence[Mapping[str, Any]]) -> int | None:
    """Return the FLOPs of these lines of metrics, or None if a release that did not count them made any."""
    counts = [line.get("flops") for line in lines]
    return None if None in counts else sum(filter(None, counts))


def earlier_runs(run: RunFolder) -> list[EarlierRun]:
    file = run.path / EARLIER
    return [EarlierRun(**record) for record in files.read_json(file)] if file.is_file() else []


def record_earlier_runs(run: RunFolder) -> None:
    """Write the record before a run's first step. The earlier runs may then be moved, deleted or trained further."""
    if run.has_steps:
        return
    if found := _found_behind(run):
        files.write_json(run.path / EARLIER, [asdict(earlier) for earlier in found])
    else:
        (run.path / EARLIER).unlink(missing_ok=True)


def _found_behind(run: RunFolder) -> list[EarlierRun]:
    manifest = run.manifest()
    if manifest.forked_from:  # A fork has its parent's metrics already.
        parent = run_behind(manifest.forked_from.checkpoint)
        return earlier_runs(parent) if parent else []
    model = manifest.settings["model"]
    source = run_behind(model)
    step = _step_of(Path(model))
    if not source or step is None:
        return []
    lines = files.read_lines(source.metrics)[:step]
    last = EarlierRun(manifest.revision(), total_flops(lines), sum(line["seconds"] for line in lines))
    return [*earlier_runs(source), last]


def _step_of(model: Path) -> int | None:
    """Return the step that a run's model or checkpoint is from, or None if the folder has no stamp."""
    for folder in (model, model / POLICY, model / "model"):
        with suppress(OSError, ValueError, LookupError, TypeError):
            return int(files.read_json(folder / STAMP)["step"])
    return None
