"""The folder of `audit --out`. Files are only ever added to it, and each appears whole or not at all."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from stridewise.core.estimate import Estimate
from stridewise.runs.folder import RunFolder
from stridewise.utils import files
from stridewise.utils.errors import InputError

T = TypeVar("T")


@dataclass(frozen=True)
class Entropies:
    """A comparison of the entropies of tokens in right and in wrong responses."""

    right: float
    wrong: float
    token_overlap: float
    """1 if no threshold on a token's entropy distinguishes the two, and 0 if one does so perfectly."""
    response_overlap: float
    """The same for a response's mean entropy."""


@dataclass(frozen=True)
class Summary:
    """What an audit's rollouts and true values show, whatever the credit."""

    problems: int
    responses: int
    """Only responses with two steps or more count."""
    steps: int
    ceiling: Estimate
    """The interval is that of a perfect credit's agreement. The value is its upper end, and so bounds every credit."""
    reliability: Estimate
    """The agreement of two independent estimates of the truth."""
    entropy: Entropies | None


@dataclass(frozen=True)
class Scores:
    """What an audit has found for one credit."""

    name: str
    digest: str
    """A hash of the advantages, the weights and the loss, by which an unchanged credit is known again."""
    probed_with: Mapping[str, Any]
    """The settings on which the credit's own columns may depend, such as those of its potentials."""
    agreement: Estimate
    over_control: Estimate | None = None
    forecast: Estimate | None = None
    forecast_over_grpo: Estimate | None = None
    forecast_lora: int | None = None
    """The rank of the adapter that the forecast moved, or 0 if it moved all weights."""


@dataclass(frozen=True)
class StoredCredit:
    folder: RunFolder
    """The audit's rollouts again, with this credit's advantages, weights and columns."""
    scores: Scores


class AuditFolder(RunFolder):
    """The rollouts lie as a run's do, with a file for each batch of problems."""

    MANIFEST = "audit.json"
    SUMMARY = "summary.json"
    SCORES = "credit.json"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.fresh = RunFolder(path / "forecast")
        """The further rollouts, on which a forecast's step is judged."""

    def summary(self) -> Summary | None:
        """Return None until every problem has its rollouts."""
        file = self.path / self.SUMMARY
        return _read(Summary, file) if file.is_file() else None

    def write_summary(self, summary: Summary) -> None:
        files.write_json(self.path / self.SUMMARY, asdict(summary))

    def credits(self) -> dict[str, StoredCredit]:
        """Return the latest credit of each name."""
        stored = (StoredCredit(RunFolder(path), _read(Scores, path / self.SCORES)) for path in self._credit_folders())
        return {credit.scores.name: credit for credit in stored}

    @contextmanager
    def adding_credit(self, scores: Scores) -> Iterator[RunFolder]:
        """Yield the folder for a credit's rollouts. An earlier credit of the same name stays as it is."""
        number = max((int(path.name) for path in self._credit_folders()), default=0) + 1
        with files.atomic_write(self.path / "credits" / f"{number:03}") as scratch:
            files.write_json(scratch / self.SCORES, asdict(scores))
            yield RunFolder(scratch)

    def _credit_folders(self) -> list[Path]:
        numbered = (path for path in self.path.glob("credits/*") if path.name.isdecimal())
        return sorted(numbered, key=lambda path: int(path.name))


def _read(kind: type[T], file: Path) -> T:
    try:
        return TypeAdapter(kind).validate_python(files.read_json(file))
    except (OSError, ValidationError):
        raise InputError(f"{file} is missing or damaged. Restore it from a copy.") from None
