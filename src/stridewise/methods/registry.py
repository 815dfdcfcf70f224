"""The registry lists the methods, and is the only way to them from outside this package.

A method's name is a preset of settings, and the settings choose the specs. So methods combine with no new code.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, JsonValue, ValidationError, ValidationInfo, create_model, field_validator

from stridewise.core.diagnostics import Diagnostic, IdleCheck, IdleWatch, Line
from stridewise.core.protocols import POLICY
from stridewise.core.settings import Hashed, Role, Settings, SpecSetting
from stridewise.methods.ctrl_r.spec import CtrlR
from stridewise.methods.custom import FunctionCredit
from stridewise.methods.dapo import Dapo
from stridewise.methods.distill import Distill
from stridewise.methods.feedback.retrying import RetrySettings
from stridewise.methods.feedback.settings import VerifySettings
from stridewise.methods.feedback.spec import Feedback
from stridewise.methods.feedback.teaching import TeachingSettings
from stridewise.methods.grpo import EntropyControl, GrpoCredit
from stridewise.methods.het import HetCredit
from stridewise.methods.losses import LossSettings, build_loss
from stridewise.methods.maxrl import MaxRl
from stridewise.methods.ngram.spec import ShapeNgram, StrideNgram
from stridewise.methods.raft import Raft
from stridewise.methods.readers import PROBLEM_COLUMNS
from stridewise.methods.shape.credit import MrtCredit, ShapeCredit
from stridewise.methods.spec import CreditMethod, Extension, Method, NamedModel, Needs, Resources
from stridewise.methods.vineppo import VinePpo
from stridewise.trainer.plan import Phase, Plan
from stridewise.utils.errors import suggest
from stridewise.utils.user_code import ScriptObject, Spec, names_function

__all__ = ["EntropyControl", "RetrySettings", "TeachingSettings", "VerifySettings"]
"""What methods offer to commands besides `train`: the control of `audit`, the `Retrying` of `eval`, the `Teaching` of
`sft`, and the settings of `verify`."""

METHODS: tuple[Any, ...] = (
    GrpoCredit,
    Dapo,
    HetCredit,
    StrideNgram,
    ShapeCredit,
    ShapeNgram,
    MrtCredit,
    CtrlR,
    Feedback,
    Raft,
    MaxRl,
    VinePpo,
    Distill,
)
"""The specs, with the extensions in the order in which they are applied."""
DEFAULT = "grpo"
AUDITED = ("stride-ngram", "shape", "mrt", "het")

PRESETS = {name: {"credit": DEFAULT, **values} for spec in METHODS for name, values in spec.presets.items()}
CREDITS = {spec.name: spec for spec in METHODS if issubclass(spec, CreditMethod)}
COLUMNS = (*dict.fromkeys(column for spec in METHODS for column in spec.columns), PROBLEM_COLUMNS)
SKIPPED = {metric: label for spec in METHODS for metric, label in spec.skipped.items()}

_MODEL_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
_RESERVED_NAMES = (POLICY, "model", *(name for spec in METHODS for name in spec.model_names))


def tables_of(spec: Any) -> dict[str, Any]:
    """Return the tables of settings that a spec reads, with their classes."""
    return {f.name: f.type for f in fields(spec) if isinstance(f.type, type) and issubclass(f.type, Settings)}


class _Choice(Settings):
    method: Annotated[SpecSetting, Role.FUNCTION] = Field(
        DEFAULT, description=f"A preset of the other settings: {', '.join(PRESETS)}; or your credit, file.py:function."
    )
    credit: Annotated[SpecSetting, Role.FUNCTION] = DEFAULT
    """How rewards become advantages. The method sets it; it can be another method's, a function, or `shape-ngram`."""
    credit_args: dict[str, JsonValue] = Field(default={})
    """Keyword arguments for your credit function, each given as `credit_args.NAME`."""
    models: Annotated[dict[str, str], Role.PATH, Role.UNSAMPLED, Hashed("{}_revision")] = Field(default={})
    """Frozen models for your credit function: `models.NAME` is a Hugging Face id, folder, checkpoint or adapter."""
    loss: LossSettings = LossSettings()
    max_new_tokens: int = Field(512, ge=1)
    """The length limit of a response, per turn."""

    @field_validator("method", "credit")
    @classmethod
    def _known(cls, name: Spec, info: ValidationInfo) -> Spec:
        if isinstance(name, ScriptObject) or names_function(name):
            return name
        name = name.strip().lower()
        known = PRESETS if info.field_name == "method" else CREDITS
        if name not in known:
            raise ValueError(f"there is no such {info.field_name}. {suggest(name, known)}")
        return name

    @field_validator("models", mode="before")
    @classmethod
    def _have_names(cls, models: Any) -> Any:
        if not isinstance(models, Mapping):
            raise ValueError("each model needs a name. Write models.NAME = MODEL, as in models.teacher")
        return models

    @field_validator("models")
    @classmethod
    def _well_named(cls, models: dict[str, str]) -> dict[str, str]:
        """A name becomes that of files and folders, which on some systems ignore case."""
        taken = set(_RESERVED_NAMES)
        for name, source in models.items():
            if not _MODEL_NAME.fullmatch(name):
                raise ValueError(f"{name!r} is no name. Begin with a letter, and use up to 64 letters, digits, _ or -")
            if name.lower() in taken:
                raise ValueError(f"the name '{name}' is taken. Choose another")
            if not source.strip():
                raise ValueError(f"'{name}' has no model. Give a Hugging Face id or a folder")
            taken.add(name.lower())
        return {
            name: str(Path(source).expanduser()) if source.startswith("~/") else source
            for name, source in models.items()
        }


if TYPE_CHECKING:
    _Tables = _Choice
else:
    _tables = {name: (kind, kind()) for spec in METHODS for name, kind in tables_of(spec).items()}
    _plain = [spec.plain_settings for spec in METHODS if spec.plain_settings]
    _Tables = create_model("_Tables", __base__=(*_plain, _Choice), **_tables)


class MethodSettings(_Tables):
    """The choice of a method, and the tables of all methods."""

    @classmethod
    def implied(cls, stated: Mapping[str, Any]) -> dict[str, Any]:
        method = stated.get("method", DEFAULT)
        preset = {"credit": method} if names_function(str(method)) else PRESETS.get(str(method).strip().lower(), {})
        defaults = super().implied(stated) | preset
        for spec in METHODS:
            defaults |= spec.implied({**preset, **stated})
        return defaults

    @classmethod
    def recorded(cls, settings: Mapping[str, Any]) -> Self:
        """Take the extensions' settings from a run's manifest.

        The credit and the loss are left out, since they may be functions that can no longer be loaded.
        """
        names = {field.name for spec in METHODS if issubclass(spec, Extension) for field in fields(spec)}
        return cls.model_validate({name: value for name, value in settings.items() if name in names})

    @property
    def credit_method(self) -> CreditMethod:
        return self._filled(CREDITS.get(self.credit, FunctionCredit))

    @property
    def methods(self) -> list[Method]:
        """The credit, and then the extensions that are on."""
        return [self.credit_method, *(extension for extension in self._extensions() if extension.on)]

    @property
    def needs(self) -> Needs:
        """The models of all methods and of the user's function. Any other need is the first method's that has it."""
        merged: dict[str, Any] = {}
        models: dict[str, NamedModel] = {}
        for method in reversed(self.methods):
            needs = method.needs
            merged |= {name: need for name, need in vars(needs).items() if need}
            models |= needs.models
        if self.credit not in CREDITS:
            models |= {name: NamedModel(source, scores_policy=True) for name, source in self.models.items()}
        return replace(Needs(**merged), models=models)

    @property
    def idle_checks(self) -> list[IdleCheck]:
        return [check for method in self.methods for check in method.idle_checks()]

    @property
    def idle_from_start(self) -> list[Diagnostic]:
        """What the settings alone show to be idle, before any step."""
        clip = self.loss.idle_clip(PRESETS.get(self.method, {}))
        return [clip] if clip else []

    def warnings(self) -> list[str]:
        warnings = [f"The '{name}' settings have no effect, since {why}." for name, why in self._unused().items()]
        warnings += self.loss.warnings()
        warnings += [warning for method in self.methods for warning in method.warnings()]
        warnings += [str(diagnostic) for diagnostic in self.idle_from_start]
        if self.credit in CREDITS:
            unread = [name for name in ("credit_args", "models") if getattr(self, name)]
            return [f"The '{name}' have no effect, since the credit is {self.credit}." for name in unread] + warnings
        return warnings

    def plan(self, resources: Resources | None = None) -> Plan:
        """Without resources there is no guide and no further model, so rollouts must bring the methods' columns."""
        credit = self.credit_method
        phase = Phase(credit, build_loss(self.loss, self.max_new_tokens), reads_entropy=credit.needs_entropy)
        plan = Plan(lambda _: phase)
        for method in [credit, *self.methods[1:]]:
            plan = method.build(plan, resources)
        return plan

    def _unused(self) -> dict[str, str]:
        """Return the tables that have been changed although no method reads them, each with the reason."""
        reasons = {name: f"the credit is {self.credit}" for spec in CREDITS.values() for name in tables_of(spec)}
        for extension in self._extensions():
            for name in tables_of(extension):
                reasons.setdefault(name, extension.when_off)
        used = {name for method in self.methods for name in tables_of(method)}
        return {
            name: reason
            for name, reason in reasons.items()
            if name not in used and getattr(self, name).model_dump(exclude_defaults=True)
        }

    def _extensions(self) -> list[Extension]:
        return [self._filled(spec) for spec in METHODS if issubclass(spec, Extension)]

    def _filled(self, spec: Any) -> Any:
        return spec(**{field.name: getattr(self, field.name) for field in fields(spec)})


def idle_parts(settings: Mapping[str, Any], lines: Iterable[Line]) -> list[Diagnostic]:
    """Return what a stored run's method left undone, each with the last steps in which it did so."""
    try:
        recipe = MethodSettings.model_validate({k: v for k, v in settings.items() if k in MethodSettings.model_fields})
    except ValidationError:  # A later version's method is unknown here, and its run can still be shown and compared.
        return []
    watch = IdleWatch(recipe.idle_checks)
    return [*recipe.idle_from_start, *{found.title: found for line in lines for found in watch.add(line)}.values()]
