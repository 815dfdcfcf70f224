"""The base of every group of settings, and the roles that a field can declare with `Annotated`."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, GetPydanticSchema, ValidationInfo, field_validator
from pydantic_core import core_schema

from stridewise.utils.user_code import ScriptObject, Spec


class Role(Enum):
    PATH = auto()
    """The value may name a file, which is also looked for beside the recipe."""
    FUNCTION = auto()
    """The value is a built-in name or a user's function, whose file is also looked for beside the recipe."""
    FREE = auto()
    """The value may change when a run resumes."""
    FLAG = auto()
    """The setting is in a table, and can also be given by its last name alone."""
    UNSAMPLED = auto()
    """When set, it brings work or knowledge that sampled tokens do not count, so arms are compared at equal compute."""
    PART = auto()
    """The field holds a part of a config. Users name the part's settings as if they were the config's own."""


T = TypeVar("T")
Part = Annotated[T, Role.PART]


@dataclass(frozen=True)
class Hashed:
    """The setting names an input that may be moved or renamed. The hash under `key` in run.json must not change."""

    key: str


ONE_OR_MANY = BeforeValidator(lambda value: [value] if isinstance(value, Spec | Mapping) else value)


def _text_or_object(min_length: int) -> GetPydanticSchema:
    """Validate text as text, let a script's object pass as it is, and store either as text."""
    schema = core_schema.no_info_wrap_validator_function(
        lambda value, as_text: value if isinstance(value, ScriptObject) else as_text(value),
        core_schema.str_schema(min_length=min_length),
        serialization=core_schema.to_string_ser_schema(when_used="always"),
    )
    return GetPydanticSchema(lambda *_: schema)


SpecSetting = Annotated[Spec, _text_or_object(min_length=0)]
RequiredSpec = Annotated[Spec, _text_or_object(min_length=1)]


class Settings(BaseModel):
    """Settings are frozen and typed, and an unknown key is an error. A field's docstring is its entry in the manual."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )
    _given: frozenset[str] = frozenset()

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_no_number(cls, value: Any, info: ValidationInfo) -> Any:
        """Pydantic would read `lora = true` as a rank of 1."""
        if isinstance(value, bool) and cls.model_fields[info.field_name or ""].annotation not in (bool, bool | None):
            raise ValueError("this setting is not a switch")
        return value

    @classmethod
    def implied(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the defaults that depend on other settings. Keys are dotted, as in `loss.kl`."""
        return {}

    @property
    def given(self) -> frozenset[str]:
        """The dotted names of the settings that the user gave, as opposed to defaults and presets."""
        return self._given


class StepSettings(Settings):
    """The trainer stops at the last step, and the optimizer decays its learning rate toward it."""

    steps: Annotated[int, Role.FREE] = Field(100, ge=1)
    """The last step. A finished run goes on when this is raised, unless its learning rate decays."""
