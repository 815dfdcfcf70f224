"""A mixture is several named sets of problems, each of which may be read and graded in its own way."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, TypeVar

from pydantic import GetPydanticSchema, ValidationError
from pydantic_core import core_schema

from stridewise.core.settings import Settings
from stridewise.tasks.data.problems import DataSettings
from stridewise.tasks.graders.settings import GradingSettings
from stridewise.utils.errors import suggest
from stridewise.utils.user_code import ScriptObject, Spec

S = TypeVar("S", bound=Settings)

SOURCE = "data"
"""The key of a set's source in its table."""
GRADING_KEYS = ("grader", "strict", "reward", "reward_threshold")
OWN_KEYS = (*GRADING_KEYS, *DataSettings.model_fields)
"""The settings that a set may have for itself."""
_NAME = re.compile(r"\w([\w +-]{0,58}\w)?")
"""A name is part of a metric's name and of a setting's, so it has no slash and no dot."""


@dataclass(frozen=True)
class NamedSet:
    name: str
    source: Spec
    changes: Mapping[str, Any]
    """The settings in which it differs from the run."""

    def applied_to(self, settings: S) -> S:
        known = type(settings).model_fields
        return settings.model_copy(update={key: value for key, value in self.changes.items() if key in known})

    @property
    def grading(self) -> dict[str, Any]:
        return {key: value for key, value in self.changes.items() if key in GRADING_KEYS}

    def stored(self) -> str | dict[str, Any]:
        if not self.changes:
            return str(self.source)
        changes = dict(self.changes)
        if "reward" in changes:
            changes["reward"] = [str(spec) for spec in changes["reward"]]
        return {SOURCE: str(self.source), **changes}


@dataclass(frozen=True)
class Mixture:
    sets: tuple[NamedSet, ...]
    """In the order of their names, so that the order in which they were written changes nothing."""

    def __iter__(self) -> Iterator[NamedSet]:
        return iter(self.sets)

    def __str__(self) -> str:
        return " + ".join(self.names)

    @property
    def names(self) -> list[str]:
        return [named.name for named in self.sets]

    def read_like(self, training: "Data") -> "Mixture":
        """Give each held-out set the settings of the training set of its name, but for its own and the split."""
        namesakes = {named.name: named for named in training} if isinstance(training, Mixture) else {}
        sets = []
        for named in self:
            inherited = dict(namesakes[named.name].changes) if named.name in namesakes else {}
            inherited.pop("split", None)
            sets.append(replace(named, changes=dict(sorted({**inherited, **named.changes}.items()))))
        return Mixture(tuple(sets))


Data = Spec | Mixture


def sources_of(data: Data | None) -> list[Spec]:
    if isinstance(data, Mixture):
        return [named.source for named in data]
    return [data] if data else []


def own_rewards(data: object) -> list[Spec]:
    """Return the reward functions that the sets of a mixture have for themselves. Any other value has none."""
    sets = data.sets if isinstance(data, Mixture) else ()
    return [spec for named in sets for spec in named.changes.get("reward", ())]


def _validated(value: Any, as_text: core_schema.ValidatorFunctionWrapHandler) -> Data:
    if isinstance(value, ScriptObject | Mixture):
        return value
    if isinstance(value, Mapping):
        return Mixture(tuple(_named_set(name, value[name]) for name in sorted(value)))
    return as_text(value)


def _named_set(name: str, table: Any) -> NamedSet:
    if not _NAME.fullmatch(name):
        raise ValueError(f"a set cannot be called {name!r}. Use up to 60 letters, digits, spaces and hyphens")
    changes = dict(table) if isinstance(table, Mapping) else {SOURCE: table}
    source = changes.pop(SOURCE, None)
    source = os.fspath(source) if isinstance(source, os.PathLike) else source
    if not (source and isinstance(source, Spec)):
        raise ValueError(f"the set '{name}' has no source. Give its file or name as {SOURCE}, beside its settings")
    if unknown := [key for key in changes if key not in OWN_KEYS]:
        raise ValueError(f"the set '{name}' cannot have its own '{unknown[0]}'. {suggest(unknown[0], OWN_KEYS)}")

    for kind in (DataSettings, GradingSettings):
        stated = {key: value for key, value in changes.items() if key in kind.model_fields}
        try:
            checked = kind.model_validate(stated)
        except ValidationError as error:
            [fault, *_] = error.errors()
            raise ValueError(f"in the set '{name}', {'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None
        changes |= {key: getattr(checked, key) for key in stated}
    return NamedSet(name, source, dict(sorted(changes.items())))


def _stored(data: Data) -> Any:
    return {named.name: named.stored() for named in data} if isinstance(data, Mixture) else str(data)


def _one_or_mixture(min_length: int) -> GetPydanticSchema:
    schema = core_schema.no_info_wrap_validator_function(
        _validated,
        core_schema.str_schema(min_length=min_length),
        serialization=core_schema.plain_serializer_function_ser_schema(_stored),
    )
    return GetPydanticSchema(lambda *_: schema)


DataSetting = Annotated[Data, _one_or_mixture(min_length=0)]
RequiredData = Annotated[Data, _one_or_mixture(min_length=1)]
