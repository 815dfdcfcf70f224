"""The registry lists the methods, and is the only way to them from outside this package.

A method's name is a preset of settings, and the settings choose the specs. So methods combine with no new code.
"""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, JsonValue, ValidationError, ValidationInfo, create_model, field_validator

from stridewise.core.diagnostics import Diagnostic, IdleCheck, IdleWatch, Line
from stridewise.core.settings import Role, Settings
from stridewise.methods.ctrl_r.spec import CtrlR
from stridewise.methods.custom import FunctionCredit
from stridewise.methods.dapo import Dapo
from stridewise.methods.feedback import standalone as verifier
from stridewise.methods.feedback.spec import Feedback
from stridewise.methods.grpo import EntropyControl, GrpoCredit
from stridewise.methods.het import HetCredit
from stridewise.methods.losses import LossSettings, build_loss
from stridewise.methods.maxrl import MaxRl
from stridewise.methods.ngram.spec import ShapeNgram, StrideNgram
from stridewise.methods.raft import Raft
from stridewise.methods.readers import PROBLEM_COLUMNS
from stridewise.methods.shape.credit import MrtCredit, ShapeCredit
from stridewise.methods.spec import CreditMethod, Extension, Method, Needs, Resources
from stridewise.methods.vineppo import VinePpo
from stridewise.trainer.plan import Phase, Plan
from stridewise.utils.errors import suggest
from stridewise.utils.user_code import names_function

__all__ = ["EntropyControl", "verifier"]  # `audit` uses the control; `eval`, `sft` and `verify` use a verifier alone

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
)
"""Extensions are applied in this order."""
DEFAULT = "grpo"
AUDITED = ("stride-ngram", "shape", "mrt", "het")

PRESETS = {name: {"credit": DEFAULT, **values} for spec in METHODS for name, values in spec.presets.items()}
CREDITS = {spec.name: spec for spec in METHODS if issubclass(spec, CreditMethod)}
COLUMNS = (*dict.fromkeys(column for spec in METHODS for column in spec.columns), PROBLEM_COLUMNS)


def tables_of(spec: Any) -> dict[str, Any]:
    """Return the tables of settings that a spec reads, with their classes."""
    return {f.name: f.type for f in fields(spec) if isinstance(f.type, type) and issubclass(f.type, Settings)}


class _Choice(Settings):
    method: Annotated[str, Role.FUNCTION] = Field(
        DEFAULT, description=f"A preset of the other settings: {', '.join(PRESETS)}; or your credit, file.py:function."
    )
    credit: Annotated[str, Role.FUNCTION] = DEFAULT
    """How rewards become advantages. The method sets it; it can be another method's, a function, or `shape-ngram`."""
    credit_args: dict[str, JsonValue] = Field(default={})
    """Your credit function gets each `credit_args.NAME` as a keyword argument."""
    loss: LossSettings = LossSettings()
    max_new_tokens: int = Field(512, ge=1)
    """The length limit of a response, per turn."""

    @field_validator("method", "credit")
    @classmethod
    def _known(cls, name: str, info: ValidationInfo) -> str:
        if names_function(name):
            return name
        name, known = name.strip().lower(), PRESETS if info.field_name == "method" else CREDITS
        if name not in known:
            raise ValueError(f"there is no such {info.field_name}. {suggest(name, known)}")
        return name


if TYPE_CHECKING:
    _Tables = _Choice
else:
    _tables = {name: (kind, kind()) for spec in METHODS for name, kind in tables_of(spec).items()}
    _Tables = create_model("_Tables", __base__=_Choice, **_tables)


class MethodSettings(_Tables):
    """The choice of a method, and the tables of all methods."""

    @classmethod
    def implied(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        method = given.get("method", DEFAULT)
        preset = {"credit": method} if names_function(str(method)) else PRESETS.get(str(method).strip().lower(), {})
        return super().implied(given) | preset | verifier.implied_prompts({**preset, **given})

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
        """The credit comes first, and then the extensions that are on."""
        return [self.credit_method, *(extension for extension in self._extensions() if extension.on)]

    @property
    def needs(self) -> Needs:
        """Each need is that of the first method that has it."""
        each = [vars(method.needs) for method in reversed(self.methods)]
        return Needs(**{name: need for needs in each for name, need in needs.items() if need})

    @property
    def idle_checks(self) -> list[IdleCheck]:
        return [check for method in self.methods for check in method.idle_checks()]

    @property
    def idle_from_start(self) -> list[Diagnostic]:
        """The settings alone show these, before any step."""
        clip = self.loss.idle_clip(PRESETS.get(self.method, {}))
        return [clip] if clip else []

    def warnings(self) -> list[str]:
        methods = self.methods
        reasons = {name: f"the credit is {self.credit}" for spec in CREDITS.values() for name in tables_of(spec)}
        reasons |= {name: e.when_off for e in self._extensions() for name in tables_of(e) if name not in reasons}
        used = {name for method in methods for name in tables_of(method)}
        unused_args = self.credit_args and self.credit in CREDITS
        own = [f"The 'credit_args' have no effect, since the credit is {self.credit}."] if unused_args else []
        return (
            own
            + [
                f"The '{name}' settings have no effect, since {reason}."
                for name, reason in reasons.items()
                if name not in used and getattr(self, name).model_dump(exclude_defaults=True)
            ]
            + [*self.loss.warnings(), *(warning for method in methods for warning in method.warnings())]
            + [str(diagnostic) for diagnostic in self.idle_from_start]
        )

    def plan(self, resources: Resources | None = None) -> Plan:
        """Without resources there is no guide and no verifier, so rollouts must bring their log-ratios and reviews."""
        credit = self.credit_method
        phase = Phase(credit, build_loss(self.loss, self.max_new_tokens), reads_entropy=credit.needs_entropy)
        plan = Plan(lambda _: phase)
        for method in [credit, *self.methods[1:]]:
            plan = method.build(plan, resources)
        return plan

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
