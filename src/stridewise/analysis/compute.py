"""What a run has spent by a step, with the training of the model that it began from."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from stridewise.analysis.earlier_training import EarlierRun, earlier_runs, total_flops
from stridewise.runs.folder import RunFolder
from stridewise.utils import files


@dataclass(frozen=True)
class Spending:
    metrics: Sequence[Mapping[str, Any]]
    earlier: Sequence[EarlierRun]
    """The runs that led to the starting model, and whose compute and time count as this run's."""

    @classmethod
    def of(cls, run: RunFolder, shared: Collection[EarlierRun]) -> Self:
        """Read a run. The `shared` earlier runs are left out."""
        revisions = {earlier.revision for earlier in shared}
        counted = [earlier for earlier in earlier_runs(run) if earlier.revision not in revisions]
        return cls(files.read_lines(run.metrics), counted)

    def sampled_tokens(self, step: int) -> int:
        return sum(line["sampled_tokens"] for line in self.metrics[:step])

    def seconds(self, step: int) -> float:
        return sum(run.seconds for run in self.earlier) + sum(line["seconds"] for line in self.metrics[:step])

    def flops(self, step: int) -> int | None:
        return total_flops([*({"flops": run.flops} for run in self.earlier), *self.metrics[:step]])


def shared_training(runs: Sequence[RunFolder]) -> list[EarlierRun]:
    """Return the earlier runs from whose models all of these began. Like pretraining, those count for none."""
    histories = [earlier_runs(run) for run in runs]
    revisions = [{earlier.revision for earlier in history} for history in histories]
    first = histories[0] if histories else []
    return [earlier for earlier in first if all(earlier.revision in others for others in revisions)]
