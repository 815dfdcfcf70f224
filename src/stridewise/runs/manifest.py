"""A manifest records what an output folder was made from, so that work with anything else can be refused."""

import platform
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from stridewise.core.protocols import POLICY
from stridewise.runs.migrations import HAD_RETIRED, migrate
from stridewise.utils import files
from stridewise.utils.errors import InputError

FORMAT = 3
"""The version of everything that is stored in an output folder."""

Fingerprints = Mapping[str, Mapping[str, str]]
"""For each of the user's functions, a hash of each thing that it depends on."""


@dataclass(frozen=True)
class ForkOrigin:
    checkpoint: str
    """The path of the parent's checkpoint."""
    step: int
    order_offset: int = 0
    """How far the fork's place in the order of the data is from that of a run that always had its `prompts`."""


def versions() -> dict[str, str]:
    libraries = ("stridewise", "torch", "transformers", "peft", "math-verify", "numpy")
    return {"python": platform.python_version(), **{name: version(name) for name in libraries}}


@dataclass(frozen=True)
class Manifest:
    """The manifest of a run or of an evaluation."""

    job: str
    """The command: `train`, `sft` or `eval`."""
    settings: Mapping[str, Any]
    """Every setting under the name that users write, with a table for each dotted prefix. No secret is among them."""
    hashes: Mapping[str, Any]
    """The revisions of the models and the hashes of the other inputs."""
    given: tuple[str, ...] = ()
    """The names of the settings that the user gave, as opposed to defaults and presets."""
    unsampled: tuple[str, ...] = ()
    """The settings through which a run spends more than its sampled tokens show."""
    code: Fingerprints = field(default_factory=dict)
    versions: Mapping[str, str] = field(default_factory=versions)
    created: str = ""
    forked_from: ForkOrigin | None = None
    directory: str = ""
    """The working directory, from which the settings' relative paths start. Earlier releases recorded none."""
    format: int = FORMAT
    had_retired: tuple[str, ...] = ()
    """The settings in which the stored work had a value that has since been retired."""

    @classmethod
    def read(cls, file: Path) -> Self:
        """Read a file of any release. It is one flat record, in which every key that is no field is a hash."""
        record = read_record(file)
        job = record.pop("job", "eval")
        record = migrate(record, job)
        origin = record.pop("forked_from", None)
        return cls(
            job=job,
            settings=record.pop("settings"),
            given=tuple(record.pop("given")),
            unsampled=tuple(record.pop("unsampled", ())),
            code=record.pop("code"),
            versions=record.pop("versions"),
            created=record.pop("created", ""),
            forked_from=ForkOrigin(**origin) if origin else None,
            directory=record.pop("directory", ""),
            format=record.pop("format"),
            had_retired=tuple(record.pop(HAD_RETIRED)),
            hashes=record,
        )

    def write(self, file: Path) -> None:
        record = {
            "format": self.format,
            "job": self.job,
            "created": self.created,
            **self.hashes,
            "settings": self.settings,
            "given": self.given,
            "code": self.code,
            "versions": self.versions,
        }
        if self.unsampled:
            record["unsampled"] = self.unsampled
        if self.forked_from:
            record["forked_from"] = asdict(self.forked_from)
        if self.directory:
            record["directory"] = self.directory
        files.write_json(file, record)

    def revision(self, model: str = POLICY) -> str | None:
        return self.hashes.get(revision_key(model))

    @property
    def is_from_earlier_release(self) -> bool:
        return self.format < FORMAT

    @property
    def reward_code(self) -> list[Mapping[str, str]]:
        return [hashes for label, hashes in self.code.items() if label.startswith("reward ")]


def revision_key(model: str) -> str:
    """Return the key under which a manifest's `hashes` have the revision of the model with this name."""
    return "model_revision" if model == POLICY else f"{model}_revision"


def read_record(file: Path) -> dict[str, Any]:
    """Read the JSON of any kind of manifest, and refuse one that this version cannot open."""
    record = files.read_json(file)
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise InputError(f"{file} was not written by Stridewise. Choose another folder.")
    if record["format"] > FORMAT:
        raise InputError(f"{file} has format {record['format']}, from a later Stridewise. Upgrade to open it.")
    return record


def refuse_changes(folder: Path, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    changes = [
        f"{key} was {before.get(key)!r} and is now {now.get(key)!r}"
        for key in {**before, **now}
        if before.get(key) != now.get(key)
    ]
    if changes:
        raise InputError(
            f"{folder} was begun with other settings: {'; '.join(changes)}. Put them back, or choose another --out."
        )
