"""`audit` measures whether a method puts credit where it belongs, and forecasts what it would teach."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Unpack

from stridewise.commands.options import AuditOptions, Function, MoreSettings
from stridewise.config.resolve import recipe_values
from stridewise.core.estimate import Estimate
from stridewise.jobs.audit.arms import CONTROLS, Arm, arm_settings
from stridewise.jobs.audit.saved import audit_config, saved_manifest
from stridewise.jobs.audit.stages import run_audit
from stridewise.jobs.samplers import check_sampler
from stridewise.methods.registry import AUDITED
from stridewise.runs.audit_folder import AuditFolder, Summary
from stridewise.runs.locking import claim
from stridewise.utils import console
from stridewise.utils.errors import InputError
from stridewise.utils.paths import PathLike


@dataclass(frozen=True)
class Audit(Summary):
    """The figures of each credit by its name, the controls among them. Intervals are 95%, over problems."""

    sampled_tokens: int
    """The tokens that this call sampled."""
    agreement: Mapping[str, Estimate]
    """The correlation with the true advantage, over the steps inside responses."""
    over_control: Mapping[str, Estimate]
    """Each method's agreement minus that of `grpo x entropy`."""
    forecast: Mapping[str, Estimate]
    """The change in the mean reward after one step along the credit's gradient, for the credits that have one."""
    forecast_over_grpo: Mapping[str, Estimate]


def audit(
    recipe: PathLike | None = None,
    *,
    methods: Sequence[Function] | None = None,
    method: Function | None = None,
    out: PathLike | None = None,
    forecast: bool | None = None,
    settings: MoreSettings = None,
    **options: Unpack[AuditOptions],
) -> Audit:
    """Compare each method's credit with the true advantage of each step, on the same rollouts of a model.

    A method may carry settings of its own, as in `"NAME,KEY=VALUE"`. A function is listed under its name.
    `method` names one, in place of `methods`.

    `out` keeps the rollouts and true values. Given again, or in place of `recipe`, that folder scores further credits
    on them. A new audit makes a `forecast` unless that is False, and a saved one only if it is True.
    """
    if recipe and Path(recipe).expanduser().is_dir():
        out = _saved_folder(Path(recipe).expanduser(), out)
        recipe = None
    values = recipe_values(recipe) if recipe else {}
    values.pop("out", None)  # That is the folder of the recipe's run.
    layers = values, settings or {}, options

    with _claimed(out) as folder:
        config = audit_config(folder, *layers, origin=recipe)
        check_sampler(config)
        named = arm_settings(method or methods or ([] if folder.credits() or methods is not None else AUDITED))
        arms = {name: Arm.of(name, audit_config(folder, *layers, arm)) for name, arm in named.items()}
        if saved := saved_manifest(folder):
            console.note(f"Using the rollouts and true values that {folder.path} has had since {saved.created[:10]}.")
        sampled_tokens = run_audit(config, arms, folder, forecast)
        return _result(folder, sampled_tokens, arms)


def _saved_folder(path: Path, out: PathLike | None) -> Path:
    if not AuditFolder(path).begun:
        raise InputError(f"{path} is no saved audit: it has no {AuditFolder.MANIFEST}. Give a new one as --out.")
    if out and Path(out).expanduser().resolve() != path.resolve():
        raise InputError(f"New credits are added to the saved audit in {path}. Leave --out out, or copy that folder.")
    return path


@contextmanager
def _claimed(out: PathLike | None) -> Iterator[AuditFolder]:
    if not out:
        with TemporaryDirectory(prefix="stridewise-audit-") as scratch:
            yield AuditFolder(Path(scratch))
        return
    path = Path(out).expanduser()
    with claim(path, AuditFolder.MANIFEST):
        yield AuditFolder(path)


def _result(folder: AuditFolder, sampled_tokens: int, named: Container[str]) -> Audit:
    scores = sorted((credit.scores for credit in folder.credits().values()), key=lambda s: s.name in CONTROLS)

    def by_name(estimates: Iterable[Estimate | None]) -> dict[str, Estimate]:
        return {credit.name: found for credit, found in zip(scores, estimates, strict=True) if found}

    return Audit(
        **vars(folder.summary()),
        sampled_tokens=sampled_tokens,
        agreement=by_name(credit.agreement for credit in scores),
        over_control=by_name(c.over_control if c.name in named or c.name not in CONTROLS else None for c in scores),
        forecast=by_name(credit.forecast for credit in scores),
        forecast_over_grpo=by_name(credit.forecast_over_grpo for credit in scores),
    )
