"""An audit, from top to bottom. A stage is skipped if the folder has its results, so the model may never load."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING

from stridewise.analysis.audit_scores import summarise
from stridewise.config.configs import AuditConfig
from stridewise.core.problems import Problem
from stridewise.core.protocols import POLICY
from stridewise.jobs.audit.arms import Arm, controls
from stridewise.jobs.audit.records import Batches, read_batch
from stridewise.jobs.audit.replay import Replay
from stridewise.jobs.audit.sampling import AuditSampler
from stridewise.jobs.audit.saved import inputs_are_known, saved_manifest
from stridewise.jobs.audit.scoring import store_credits
from stridewise.jobs.audit.task import AuditTask, open_task
from stridewise.jobs.samplers import actors_for, with_sampler
from stridewise.runs.audit_folder import AuditFolder, Summary
from stridewise.trainer.plan import with_credit
from stridewise.utils import console
from stridewise.utils.errors import InputError, RunError

if TYPE_CHECKING:
    from stridewise.jobs.audit.forecasting import Forecasts


def run_audit(config: AuditConfig, methods: Mapping[str, Arm], folder: AuditFolder, forecast: bool | None) -> int:
    """Add the methods' and the controls' credits to the folder, and return the number of tokens that were sampled.

    Unless `forecast` says, only the audit that scores a folder's first credits makes forecasts.
    """
    saved = saved_manifest(folder)
    summary = folder.summary()
    wants_forecast = not folder.credits() if forecast is None else forecast
    arms = {**methods, **{name: arm for name, arm in controls(config).items() if name not in methods}}

    # Replay: a credit that needs no model is applied to the saved rollouts.
    credited: dict[str, Batches] = {}
    if saved and summary:
        replay = Replay(folder, _saved_batches(folder, summary))
        credited = {name: batches for name, arm in arms.items() if (batches := replay.credited(arm))}
        if len(credited) == len(arms) and not wants_forecast and inputs_are_known(folder, saved, config):
            store_credits(folder, arms, credited, None)
            return 0

    pending = {name: arm for name, arm in methods.items() if name not in credited}
    with open_task(config, list(pending.values()), folder) as task:
        # Sample: the rollouts and true values that are missing, and the probes of the other credits.
        sampler = AuditSampler(task, folder, pending)
        controls_left = {name: arm for name, arm in arms.items() if name not in credited and name not in pending}
        fresh = task.fresh_batches() if wants_forecast else []
        if pending or not summary or len(folder.fresh.steps("rollouts")) < len(fresh):
            credited |= _sample(task, sampler, folder, controls_left, fresh)

        forecasts = None
        try:
            if wants_forecast:
                forecasts = _forecast(task, folder, arms, credited, fresh)
        except (InputError, RunError) as error:
            if forecast:
                store_credits(folder, arms, credited, None)
                raise type(error)(f"No forecast can be made. {error}") from None
            console.warn(f"No forecast is made. {error}")
    store_credits(folder, arms, credited, forecasts)
    return sampler.sampled_tokens


def _saved_batches(folder: AuditFolder, summary: Summary) -> Batches:
    batches = [read_batch(folder, step) for step in folder.steps("rollouts")]
    if (count := sum(map(len, batches))) != summary.problems:
        raise InputError(
            f"{folder.path} has the rollouts of {count:,} problems, and it audited {summary.problems:,}. "
            "Restore its folder rollouts/ from a copy."
        )
    return batches


def _sample(
    task: AuditTask,
    sampler: AuditSampler,
    folder: AuditFolder,
    controls_left: Mapping[str, Arm],
    fresh: Sequence[Sequence[Problem]],
) -> dict[str, Batches]:
    """Return the sampler's credits and the controls. The models are freed when this returns."""
    with actors_for(with_sampler(task.config, task.sources[POLICY]), task.sources) as actors:
        batches, credited = sampler.credited(actors)
        if not folder.summary():
            folder.write_summary(summarise(list(chain(*batches))))
        sampler.add_fresh(actors, fresh)
    for name, arm in controls_left.items():
        credited[name] = [with_credit(groups, arm.phase)[0] for groups in batches]
    return credited


def _forecast(
    task: AuditTask,
    folder: AuditFolder,
    arms: Mapping[str, Arm],
    credited: Mapping[str, Batches],
    fresh: Sequence[Sequence[Problem]],
) -> "Forecasts":
    from stridewise.jobs.audit.forecasting import forecast  # It imports torch.

    credits = {}
    for name, arm in arms.items():  # Saved groups lack their problems' images.
        groups = zip(chain(*credited[name]), task.problems, strict=True)
        credits[name] = [replace(group, problem=problem) for group, problem in groups], arm.phase.loss
    judged = [group for step, problems in enumerate(fresh, 1) for group in read_batch(folder.fresh, step, problems)]
    return forecast(task.config, task.sources[POLICY], credits, judged)
