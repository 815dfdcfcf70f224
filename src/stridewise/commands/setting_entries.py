"""List every setting once, with the commands that take it, for `stridewise settings` and the manual."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from pydantic.fields import FieldInfo

from stridewise.config.configs import AuditConfig, EvalConfig, SftConfig, TrainConfig, VerifyConfig
from stridewise.config.places import places_of
from stridewise.core.settings import Settings
from stridewise.jobs.study_plan import StudySettings

CONFIGS: Mapping[str, type[Settings]] = {
    "train": TrainConfig,
    "sft": SftConfig,
    "eval": EvalConfig,
    "verify": VerifyConfig,
    "audit": AuditConfig,
    "study": StudySettings,
}
"""Each command's settings. A study's file may also have any setting of `train`."""


@dataclass(frozen=True)
class Meaning:
    """What a setting is to one command."""

    description: str
    default: str | None
    """The default as a recipe spells it, or None if the setting is required or unset by default."""


@dataclass(frozen=True)
class SettingEntry:
    name: str
    path: tuple[str, ...]
    """The setting's place in the config of the first command that takes it."""
    meanings: Mapping[str, Meaning]
    """The meaning for each command that takes it."""


def setting_entries() -> list[SettingEntry]:
    paths: dict[str, tuple[str, ...]] = {}
    meanings: dict[str, dict[str, Meaning]] = {}
    for command, config in CONFIGS.items():
        for name, place in places_of(config).items():
            paths.setdefault(name, place.paths[0])
            meanings.setdefault(name, {})[command] = _meaning_of(place.field)
    return [SettingEntry(name, path, meanings[name]) for name, path in paths.items()]


def _meaning_of(field: FieldInfo) -> Meaning:
    description = " ".join((field.description or "").split())
    default = None if field.is_required() else field.get_default(call_default_factory=True)
    if default in (None, (), {}):
        return Meaning(description, None)
    return Meaning(description, json.dumps(default, ensure_ascii=False))
