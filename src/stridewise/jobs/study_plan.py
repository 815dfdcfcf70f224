"""Read a study's file, and check its arms, seeds, step sizes and claims before anything runs."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from stridewise.analysis.comparison import held_out_sampling
from stridewise.config.configs import TrainConfig
from stridewise.config.mixtures import DataSetting
from stridewise.config.objects import as_functions
from stridewise.config.places import fields_of, record_of
from stridewise.config.resolve import flatten, recipe_values, resolve
from stridewise.core.settings import ONE_OR_MANY, Role, Settings
from stridewise.jobs.length import unsampled_settings
from stridewise.jobs.study_stage import STAGE, arm_beside, has_stage, stage_config, without_stage
from stridewise.methods.registry import PRESETS
from stridewise.runs.study_manifest import Claim
from stridewise.utils.errors import InputError, suggest
from stridewise.utils.paths import PathLike
from stridewise.utils.toml import read_toml
from stridewise.utils.user_code import function_name

_COMMAS = BeforeValidator(lambda value: value.split(",") if isinstance(value, str) and "," in value else value)


class StudySettings(Settings):
    out: str = Field(min_length=1)
    """The study's folder."""
    recipe: Annotated[str | None, Role.PATH] = None
    """The recipe that all arms start from. Any setting of `train` at the top of the study's file overrides it."""
    seeds: Annotated[PositiveInt | tuple[NonNegativeInt, ...], _COMMAS] = 3
    """A number N for the seeds 0 to N - 1, or a list of seeds. An arm with `seeds = n` runs the first n."""
    learning_rates: Annotated[tuple[PositiveFloat, ...], ONE_OR_MANY, _COMMAS] = ()
    """The learning rates to try. Each arm that sets no `lr` takes the one that does best on `validation_data`."""
    target_kls: Annotated[tuple[PositiveFloat, ...], ONE_OR_MANY, _COMMAS] = ()
    """The values of `target_kl` to try in the same way, in place of the learning rates."""
    sft_learning_rates: Annotated[tuple[PositiveFloat, ...], ONE_OR_MANY, _COMMAS] = ()
    """The rates to try for each stage of `sft` that sets no `sft.lr`, each with every step size of the arm's RL."""
    tuning_seeds: PositiveInt = 3
    """The number of seeds with which each value is tried. Their mean score decides."""
    validation_data: Annotated[DataSetting | None, Role.PATH] = None
    """The problems on which the value is chosen. None of them may be in `eval_data`."""
    workers: PositiveInt | None = None
    """The number of runs that train at a time. Unset, it is one for each GPU, or else for each core."""

    def grids(self, arm: Mapping[str, Any], stated: Collection[str]) -> dict[str, tuple[float, ...]]:
        """Return the values to try for each step size that the arm has, and that is not `stated` in its own table."""
        stage_rates = self.sft_learning_rates if has_stage(arm) else ()
        grids = {f"{STAGE}lr": stage_rates, "lr": self.learning_rates, "target_kl": self.target_kls}
        return {setting: values for setting, values in grids.items() if values and setting not in stated}


@dataclass(frozen=True)
class StudyPlan:
    settings: StudySettings
    seeds: tuple[int, ...]
    arms: Mapping[str, Mapping[str, Any]]
    """Each arm's settings for `train` and for its stage of `sft`, with the baseline first."""
    grids: Mapping[str, Mapping[str, tuple[float, ...]]]
    """For each arm that is tuned on the validation data, the values to try for each setting."""
    claims: Mapping[str, Claim]
    fewer_seeds: Mapping[str, int]
    """The number of seeds of each arm that runs only the first few."""

    def seeds_of(self, arm: str) -> tuple[int, ...]:
        return self.seeds[: self.fewer_seeds.get(arm)]


def read_plan(file: PathLike | None, arms: Any = None, *overrides: Mapping[str, Any], claims: Any = None) -> StudyPlan:
    document = read_toml(file) if file else {}
    folder = Path(file).expanduser().parent if file else Path()
    in_file = document.pop(next((key for key in document if key.lower() == "arms"), "arms"), None)
    named = document.pop("claims", {})
    listed = in_file if arms is None else arms
    file = file or "The study"
    values = arm_beside(folder, dict(flatten(document)), StudySettings)
    values |= {key: value for layer in overrides for key, value in flatten(layer) if value is not None}
    for key in without_stage(values).keys() - {
        name for kind in (StudySettings, TrainConfig) for name, _ in fields_of(kind)
    }:
        if (hint := suggest(key, [*StudySettings.model_fields, "arms", "claims"])).startswith("Did"):
            raise InputError(f"{file}: There is no setting '{key}'. {hint}")
    study_values = {key: values.pop(key) for key in StudySettings.model_fields if key in values}
    settings = resolve(StudySettings, study_values, origin=file)
    recipe = recipe_values(settings.recipe) if settings.recipe else {}
    base = {key: value for key, value in recipe.items() if key not in ("out", "seed")} | values
    tables = _arms(file, listed)
    fewer = {name: arm.pop("seeds") for name, arm in tables.items() if "seeds" in arm}
    changes = {name: arm_beside(folder, arm) for name, arm in tables.items()}
    if any(table.keys() & {"seed", f"{STAGE}seed"} for table in (values, *changes.values())):
        raise InputError(f"{file} sets 'seed'. A study gives its arms their seeds: set 'seeds'.")
    seeds = tuple(range(settings.seeds)) if isinstance(settings.seeds, int) else tuple(dict.fromkeys(settings.seeds))
    is_tuned = settings.learning_rates or settings.target_kls or settings.sft_learning_rates
    if not seeds or (is_tuned and not settings.validation_data):
        raise InputError(f"{file} needs {'validation_data to choose a step size' if seeds else 'a seed'}. Add it.")
    for name, count in fewer.items():
        if type(count) is not int or not 0 < count <= len(seeds):
            raise InputError(
                f"{file}: the arm '{name}' has seeds = {count!r}. An arm runs the first of the study's seeds: give it "
                f"a number from 1 to {len(seeds)}, or give the study more."
            )
    if settings.learning_rates and settings.target_kls:
        raise InputError(f"{file} has both learning_rates and target_kls. Tune one of them.")

    first = _resolved(file, *next(iter(changes.items())), base)
    if not first.evaluation.eval_data:
        raise InputError(f"{file} has no eval_data, so its arms could not be compared. Add it.")
    # An arm may train at another temperature or length, and is still evaluated as the baseline is.
    sampling = held_out_sampling(record_of(first))
    base |= {"eval_temperature": sampling["temperature"], "eval_max_new_tokens": sampling["max_new_tokens"]}
    by_compute = set()
    for name, arm in changes.items():
        config = _resolved(file, name, arm, base)
        if unlike := _unlike_evaluation(config, first):
            raise InputError(f"{file}: the arm '{name}' would be evaluated with another {unlike}. Make them equal.")
        if has_stage(base | arm) or config.length.max_flops or unsampled_settings(config):
            by_compute.add(name)
    grids = {name: found for name, arm in changes.items() if (found := settings.grids(base | arm, stated=arm))}
    checked = _claims(file, named if claims is None else claims, list(changes), by_compute)
    return StudyPlan(settings, seeds, {name: base | arm for name, arm in changes.items()}, grids, checked, fewer)


def _unlike_evaluation(arm: TrainConfig, baseline: TrainConfig) -> str | None:
    """Return the first thing in which an arm's evaluation differs from the baseline's."""
    sampling = held_out_sampling(record_of(arm))
    baseline_sampling = held_out_sampling(record_of(baseline))
    for name, value in sampling.items():
        if value != baseline_sampling[name]:
            return name
    if arm.evaluation.eval_data != baseline.evaluation.eval_data:
        return "eval_data"
    return "eval_limit" if arm.evaluation.eval_limit != baseline.evaluation.eval_limit else None


def _claims(file: PathLike, listed: Any, arms: list[str], by_compute: set[str]) -> dict[str, Claim]:
    """A claim that is named after an arm is about that arm. One on an arm of `by_compute` is at equal compute."""
    if not isinstance(listed, dict) or not all(isinstance(claim, dict) for claim in listed.values()):
        raise InputError(f'{file}: each claim is a table. Write [claims.NAME], and under it arm = "ARM".')
    claims = {}
    for name, table in listed.items():
        where = f"{file}, claim '{name}'"
        claim = resolve(Claim, {"arm": name, "against": arms[0]} | table, origin=where)
        for arm in {claim.arm, claim.against} - {*arms}:
            raise InputError(f"{where}: there is no arm '{arm}'. {suggest(arm, arms)}")
        if claim.arm == claim.against:
            raise InputError(f"{where}: it compares '{claim.arm}' with itself. Set `arm` or `against` to another arm.")
        if "at" not in claim.given and by_compute & {claim.arm, claim.against}:
            claim = claim.model_copy(update={"at": "compute"})
        claims[name] = claim
    return claims


def _arms(file: PathLike, listed: Any) -> dict[str, dict[str, Any]]:
    """Read a list of methods, or a table of tables. An arm that is named after a method has that method."""
    if isinstance(listed, list | tuple) and all(isinstance(arm, str) or callable(arm) for arm in listed):
        named = {function_name(as_functions(arm)): arm for arm in listed}
        if len(named) < len(listed):
            raise InputError(f"{file} has two arms of the same name. Give each its own, in a table or a dict of arms.")
        listed = named
    if isinstance(listed, dict):
        listed = {
            name: {"method": arm} if isinstance(arm, str) or callable(arm) else arm for name, arm in listed.items()
        }
    if not isinstance(listed, dict) or len(listed) < 2 or not all(isinstance(arm, dict) for arm in listed.values()):
        raise InputError(
            f'{file} needs two arms or more. Write arms = ["METHOD", "METHOD"], or an [arms.NAME] table for each.'
        )
    arms: dict[str, dict[str, Any]] = {}
    for name, arm in listed.items():
        taken = (*map(str.lower, arms), "tuning", "study.json")
        if not re.fullmatch(r"\w[\w .=+-]{0,59}", name) or name.lower() in taken:
            raise InputError(
                f"{file}: '{name}' cannot name an arm's folder. Use a new name of letters, digits, . = + and -."
            )
        if arm.keys() <= {"seeds"} and name.lower() not in PRESETS and arms:
            raise InputError(f"{file}: the arm '{name}' changes nothing and is not a method. {suggest(name, PRESETS)}")
        arms[name] = ({"method": name} if name.lower() in PRESETS else {}) | dict(flatten(arm))
    return arms


def _resolved(file: PathLike, name: str, arm: Mapping[str, Any], base: Mapping[str, Any]) -> TrainConfig:
    try:
        if "sft" in {**base, **arm}:
            raise InputError('A stage of sft is a table of settings. Write sft.data = "FILE" and sft.steps = N.')
        config = resolve(TrainConfig, without_stage(base), without_stage(arm))
        if has_stage({**base, **arm}):
            stage_config({**base, **arm})
        return config
    except InputError as error:
        raise InputError(f"{file}, arm '{name}': {error}") from None
