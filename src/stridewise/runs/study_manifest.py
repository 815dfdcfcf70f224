"""A study's manifest: what was decided before its results were seen, and what was changed afterwards."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from datetime import date
from typing import Any, Literal, Self

from pydantic import Field

from stridewise.core.settings import Settings
from stridewise.runs.folder import StudyFolder
from stridewise.runs.manifest import FORMAT, read_record
from stridewise.runs.record_migrations import migrate_study
from stridewise.utils import files

SeedsByArm = Mapping[str, Sequence[int]]
At = Literal["compute", "tokens", "steps"]
"""What is equal between the runs in a view of a comparison."""


class Claim(Settings):
    """One comparison of two arms, which a study names beforehand."""

    arm: str
    against: str
    """The arm to compare with. The default is the study's first."""
    measure: Literal["accuracy", "tokens"] = "accuracy"
    """What is claimed: `accuracy`, a higher score on the held-out problems, or `tokens`, shorter responses to them."""
    at: At = "tokens"
    """Where the arms are compared: at equal `compute`, sampled `tokens` or `steps`."""
    subject: str | None = None
    """The named held-out set, or the subject, on which the arms are compared. The default is all problems."""
    effect: float = Field(5.0, gt=0)
    """The smallest gain that would matter: in points of accuracy, or in percent of tokens saved."""


@dataclass(frozen=True)
class RecordedClaim:
    claim: Claim
    named_first: bool
    """Whether the claim was in the study before either of its arms had results."""


@dataclass(frozen=True)
class PlanChanges:
    """How a study's plan has changed since it first had a result."""

    added_seeds: Sequence[int] = ()
    dropped_seeds: SeedsByArm = field(default_factory=dict)
    """The seeds that left the plan unfinished. A finished one keeps counting."""
    added_arms: Sequence[str] = ()
    dropped_arms: Sequence[str] = ()
    """The arms that left the plan after they had results."""
    changed_settings: Sequence[str] = ()


@dataclass(frozen=True)
class StudyManifest:
    """The content of `study.json`."""

    arms: Sequence[str]
    """The arms' names, with the baseline first."""
    seeds: Sequence[int]
    tuning_seeds: int
    fewer_seeds: Mapping[str, int] = field(default_factory=dict)
    """The number of seeds of each arm that runs only the first few."""
    template_date: date | None = None
    """The day that the chat template reads in all new runs, or None if the study's release did not record one."""
    claims: Mapping[str, RecordedClaim] = field(default_factory=dict)
    finished: SeedsByArm = field(default_factory=dict)
    """The seeds that have ever finished, whatever has become of the plan or of their folders."""
    repeated: SeedsByArm = field(default_factory=dict)
    """The finished seeds whose folders were deleted, and that were begun again."""
    recorded_changes: PlanChanges | None = None
    """None until the study is run again after a result was seen."""
    learning_rates: Mapping[str, float] | None = None
    """The learning rate that was chosen for each tuned arm, or None until the tuning has ended."""
    target_kls: Mapping[str, float] | None = None
    """The same for `target_kl`, if that was tuned instead."""
    sft_learning_rates: Mapping[str, float] | None = None
    """The same for the rate of each stage of `sft`, or None if no stage was tuned."""
    format: int = FORMAT

    @classmethod
    def read(cls, folder: StudyFolder) -> Self:
        """Read a study of any release. Its file is one flat record."""
        record = migrate_study(read_record(folder.path / folder.MANIFEST))
        changes = {change.name: record[change.name] for change in fields(PlanChanges) if change.name in record}
        day = record["template_date"]
        return cls(
            arms=record.get("arms", ()),
            seeds=record.get("seeds", ()),
            tuning_seeds=record["tuning_seeds"],
            fewer_seeds=record["fewer_seeds"],
            template_date=date.fromisoformat(day) if day else None,
            claims={name: _read_claim(claim) for name, claim in record["claims"].items()},
            finished=record["finished"],
            repeated=record["repeated"],
            recorded_changes=PlanChanges(**changes) if changes else None,
            learning_rates=record.get("learning_rates"),
            target_kls=record.get("target_kls"),
            sft_learning_rates=record.get("sft_learning_rates"),
            format=record["format"],
        )

    def write(self, folder: StudyFolder) -> None:
        """Write the flat record. What is None is left out."""
        record = {
            "format": self.format,
            "arms": self.arms,
            "seeds": self.seeds,
            "fewer_seeds": self.fewer_seeds,
            "tuning_seeds": self.tuning_seeds,
            "template_date": self.template_date.isoformat() if self.template_date else None,
            "claims": {name: _claim_record(claim) for name, claim in self.claims.items()},
            "finished": self.finished,
            "repeated": self.repeated,
            **(asdict(self.recorded_changes) if self.recorded_changes else {}),
            "learning_rates": self.learning_rates,
            "target_kls": self.target_kls,
            "sft_learning_rates": self.sft_learning_rates,
        }
        known = {key: value for key, value in record.items() if value is not None}
        files.write_json(folder.path / folder.MANIFEST, known)

    @property
    def changes(self) -> PlanChanges:
        return self.recorded_changes or PlanChanges()

    def planned_seeds(self, arm: str) -> Sequence[int]:
        return self.seeds[: self.fewer_seeds.get(arm)]

    def counted_seeds(self, arm: str) -> list[int]:
        """Return the seeds that are planned, and then every other that has ever finished."""
        return list(dict.fromkeys([*self.planned_seeds(arm), *self.finished.get(arm, ())]))


def _read_claim(record: Mapping[str, Any]) -> RecordedClaim:
    stated = {key: record[key] for key in Claim.model_fields if key in record}
    return RecordedClaim(Claim(**stated), record["named_first"])


def _claim_record(recorded: RecordedClaim) -> dict[str, Any]:
    return {**recorded.claim.model_dump(exclude_none=True), "named_first": recorded.named_first}
