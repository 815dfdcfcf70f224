"""The credits that an audit compares: the user's methods, and the controls."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from pydantic import ValidationError

from stridewise.analysis.audit_scores import ShuffledTruth
from stridewise.config.configs import AuditConfig
from stridewise.config.resolve import read_assignment, resolve
from stridewise.core.rollouts import Rollout
from stridewise.core.settings import Settings
from stridewise.methods.registry import DEFAULT, EntropyControl, MethodSettings, tables_of
from stridewise.methods.spec import NamedModel
from stridewise.trainer.plan import Phase
from stridewise.utils.errors import InputError
from stridewise.utils.secrets import without_secrets

BASELINE = DEFAULT
"""The credit with which forecasts are compared."""
CONTROL = EntropyControl.name
"""The credit with which agreements are compared."""
CONTROLS = (BASELINE, CONTROL, ShuffledTruth.name)


@dataclass(frozen=True)
class Arm:
    config: AuditConfig
    phase: Phase

    @classmethod
    def of(cls, name: str, config: AuditConfig) -> Self:
        needs = resolve(MethodSettings, {"method": config.method.method}).needs
        if needs.local_logits or needs.schedule:
            raise InputError(
                f"An audit compares credits on the same plain rollouts, and {name} needs its own. Leave it out."
            )
        return cls(config, config.method.plan().phase(1))

    @property
    def probed_with(self) -> dict[str, Any]:
        """The tables of settings that the credit reads, and the bonuses in the rewards of its continuations."""
        tables = {name: table.model_dump(mode="json") for name, table in self._tables.items()}
        return without_secrets(tables) | {"bonuses": self._bonuses}

    def probes_as(self, probed_with: Mapping[str, Any]) -> bool:
        """Say whether the bonuses and the tables that both credits read are equal. A newer setting has its default."""
        shared = {name: table for name, table in self._tables.items() if name in probed_with}
        try:
            equal = all(
                type(table)(**probed_with[name]).model_dump() == table.model_dump() for name, table in shared.items()
            )
        except ValidationError:
            return False
        return equal and probed_with["bonuses"] == self._bonuses

    @property
    def _tables(self) -> dict[str, Settings]:
        method = self.config.method
        return {name: getattr(method, name) for name in tables_of(method.credit_method)}

    @property
    def _bonuses(self) -> list[str]:
        return list(map(repr, self.phase.bonuses))


def arm_settings(methods: Any) -> dict[str, Mapping[str, Any]]:
    """Return each method's settings by its name. A function is numbered if its name is taken."""
    arms: dict[str, Mapping[str, Any]] = {}
    for method in [methods] if isinstance(methods, str) or callable(methods) else methods:
        if isinstance(method, str):
            if method not in CONTROLS or method == BASELINE:
                arms[method] = _settings_in(method)
        else:
            name = getattr(method, "__name__", type(method).__name__)
            arms[f"{name} {len(arms) + 1}" if name in (*arms, *CONTROLS) else name] = {"method": method}
    return arms


def _settings_in(name: str) -> dict[str, Any]:
    method, *assignments = name.split(",")
    if not all("=" in assignment for assignment in assignments):
        raise InputError(
            f"'{name}' is not one method. Repeat --method, and give a method's own settings as NAME,KEY=VALUE."
        )
    return {"method": method, **dict(map(read_assignment, assignments))}


def with_default_method(config: AuditConfig) -> AuditConfig:
    method = resolve(MethodSettings, {"max_new_tokens": config.sampling.max_new_tokens})
    return config.model_copy(update={"method": method})


def controls(config: AuditConfig) -> dict[str, Arm]:
    """The controls have grpo's default settings, whatever the recipe's method is."""
    baseline = Arm.of(BASELINE, with_default_method(config))
    return {
        BASELINE: baseline,
        CONTROL: replace(baseline, phase=replace(baseline.phase, credit=EntropyControl())),
        ShuffledTruth.name: replace(baseline, phase=replace(baseline.phase, credit=ShuffledTruth())),
    }


def common_bonuses(arms: Sequence[Arm]) -> tuple[Callable[[Rollout], float], ...]:
    """All methods are held to one truth, so its reward includes only the bonuses that every one of them has."""
    each = [arm.phase.bonuses for arm in arms] or [()]
    return tuple(bonus for bonus in each[0] if all(bonus in bonuses for bonuses in each))


def named_models(arms: Sequence[Arm]) -> dict[str, NamedModel]:
    """Return the models that any of the methods scores with. They are loaded once, so each name means one model."""
    models: dict[str, NamedModel] = {}
    for arm in arms:
        for name, model in arm.config.method.needs.models.items():
            if models.setdefault(name, model) != model:
                raise InputError(f"Two methods set models.{name} to different models. Give each a name of its own.")
    return models
