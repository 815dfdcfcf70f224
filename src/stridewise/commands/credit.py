"""`credit` replays a credit over stored rollouts, with no model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from stridewise.analysis.report.stored import read_vocabulary
from stridewise.commands.options import MoreSettings
from stridewise.config.resolve import flatten, resolve
from stridewise.core.arrays import Floats, as_tokens
from stridewise.core.protocols import POLICY
from stridewise.core.rollouts import Group
from stridewise.core.token_text import Vocabulary
from stridewise.jobs.stored_rollouts import StoredRollout, stored_rollout
from stridewise.methods.registry import MethodSettings, tables_of
from stridewise.runs.audit_folder import AuditFolder
from stridewise.runs.folder import RunFolder
from stridewise.tasks.data.readers.cells import Reading, Row
from stridewise.tasks.data.readers.rows import read_rows
from stridewise.trainer.plan import Phase, with_credit
from stridewise.utils import console
from stridewise.utils.errors import InputError
from stridewise.utils.paths import PathLike

_AS_STORED = Reading(exact_floats=True)
_UNREAD = ("loss", "models")
"""The settings of a run that a replay has no use for."""


@dataclass(frozen=True, eq=False)
class Credited:
    """One rollout's credit, with a value for each of its tokens."""

    group: Any
    advantage: Floats
    weight: Floats | None
    """The factor of each token's loss. None stands for 1 throughout."""


def credit(
    source: PathLike,
    *,
    method: str | Callable[..., Any] | None = None,
    max_new_tokens: int | None = None,
    settings: MoreSettings = None,
) -> Iterator[Credited]:
    """Yield the credit of each rollout of a run, or of a file from any trainer, in their order.

    A run's own settings are the defaults. Rows with the same `step` are credited together, as in training.
    """
    path = Path(source).expanduser()
    folders = (kind(place) for place in [path, *path.absolute().parents[:2]] for kind in (RunFolder, AuditFolder))
    run = next((folder for folder in folders if folder.begun), None)
    stated = dict(flatten(settings or {}))
    inherited = _inherited(run, method, stated.get("credit"))
    recipe = resolve(MethodSettings, inherited, stated, {"method": method, "max_new_tokens": max_new_tokens})
    if recipe.credit_method.samples:
        raise InputError(
            f"The credit {recipe.credit} takes a `context` to sample or to score, and a replay has no model. "
            "Try it with `audit` or `train`."
        )
    for warning in recipe.warnings():
        console.warn(warning)
    plan = recipe.plan()
    recorded_schedule = MethodSettings.recorded(run.manifest().settings).needs.schedule if run else None
    follows_schedule = recorded_schedule and recorded_schedule == recipe.needs.schedule
    of_policy = next(phase for phase in map(plan.phase, count(1)) if phase.model == POLICY)

    def phase(step: Any) -> Phase:
        """Only a run's own rollouts follow the method's schedule. Any others are the policy's solutions."""
        return plan.phase(step) if follows_schedule and isinstance(step, int) else of_policy

    whole_run = run and path.is_dir() and path.absolute() in (run.path.absolute(), run.rollouts(1).parent.absolute())
    files = (
        [f for f in map(run.rollouts, run.steps("rollouts")) if pq.read_metadata(f).num_rows]
        if run and whole_run
        else [path]
    )
    if not files:
        raise InputError(f"{source} has no rollouts. Give a run of `train` that has made a step.")
    vocabulary = cache(lambda: read_vocabulary(run.vocabulary(POLICY)) if run else None)
    return (
        one
        for file in files
        for one in _replay(file, list(read_rows(str(file), _AS_STORED)), phase, recipe, vocabulary)
    )


def _inherited(run: RunFolder | None, method: Any, credit: Any) -> Mapping[str, Any]:
    """Another method brings its own preset, and keeps the run's other tables."""
    stored = run.manifest().settings if run else {}
    tables = {key: value for key, value in stored.items() if key in MethodSettings.model_fields and key not in _UNREAD}
    chosen = resolve(MethodSettings, {"method": method, "credit": credit})
    if method is not None and tables.get("credit") and str(chosen.method) != tables.get("method"):
        return {
            key: value for key, value in tables.items() if key in (*tables_of(chosen.credit_method), "max_new_tokens")
        }
    arguments = tables.pop("credit_args", {})
    values = {key: "none" if value is None else value for key, value in flatten(tables)}  # None would be the default
    if credit is None or str(chosen.credit) == tables.get("credit"):
        values |= dict(flatten({"credit_args": arguments}))
    if callable(method) and tables.get("credit") == str(chosen.method):  # The run has only the function's name.
        values["credit"] = method
    return values


def _replay(
    file: Path,
    rows: Sequence[Row],
    phase: Callable[[Any], Phase],
    recipe: MethodSettings,
    vocabulary: Callable[[], Vocabulary | None],
) -> list[Credited]:
    if not rows:
        raise InputError(f"{file} has no rollouts. Each needs 'group', 'tokens' and 'reward'.")
    credit = recipe.credit_method
    columns = [column for method in recipe.methods for column in method.columns]
    stored = [stored_rollout(row, credit, str(recipe.credit), columns, vocabulary) for row in rows]
    steps: dict[str, dict[str, list[StoredRollout]]] = {}
    for one in stored:
        steps.setdefault(str(one.step), {}).setdefault(str(one.group), []).append(one)
    results = {}
    for step in steps.values():
        groups = [
            Group(members[0].problem, as_tokens([]), tuple(m.rollout for m in members)) for members in step.values()
        ]
        credited, _ = with_credit(groups, phase(next(iter(step.values()))[0].step))
        for members, group in zip(step.values(), credited, strict=True):
            for one, rollout in zip(members, group.rollouts, strict=True):
                assert rollout.advantage is not None
                results[one] = Credited(one.group, rollout.advantage, rollout.weight)
    return [results[one] for one in stored]
