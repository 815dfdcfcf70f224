"""Score credited groups, and add the credits that are new to the audit's folder."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from stridewise.analysis.agreement import estimate
from stridewise.analysis.audit_scores import agreements, weighted_credit
from stridewise.analysis.forecast import mean_estimate
from stridewise.core.rollouts import rollouts_of
from stridewise.jobs.audit.arms import BASELINE, CONTROL, Arm
from stridewise.jobs.audit.records import Batches, write_credited
from stridewise.runs.audit_folder import AuditFolder, Scores

if TYPE_CHECKING:
    from stridewise.jobs.audit.forecasting import Forecasts


def store_credits(
    folder: AuditFolder, arms: Mapping[str, Arm], credited: Mapping[str, Batches], forecasts: "Forecasts | None"
) -> None:
    """A credit that the folder has already is stored again only for a forecast that differs from the stored one."""
    earlier = {name: credit.scores for name, credit in folder.credits().items()}
    resampled = {name: agreements(list(chain(*batches))) for name, batches in credited.items()}
    for name, arm in arms.items():
        scores = Scores(
            name,
            _digest(arm, credited[name]),
            arm.probed_with,
            agreement=estimate(resampled[name]),
            over_control=None if name == CONTROL else estimate(resampled[name] - resampled[CONTROL]),
        )
        if forecasts:
            scores = _with_forecast(scores, forecasts)
        stored = earlier.get(name)
        if not stored or stored.digest != scores.digest or (forecasts and stored.forecast != scores.forecast):
            with folder.adding_credit(scores) as credit_folder:
                write_credited(credit_folder, credited[name])


def _with_forecast(scores: Scores, forecasts: "Forecasts") -> Scores:
    changes = forecasts.changes[scores.name]
    lead = None if scores.name == BASELINE else mean_estimate(changes - forecasts.changes[BASELINE])
    return replace(scores, forecast=mean_estimate(changes), forecast_over_grpo=lead, forecast_lora=forecasts.lora)


def _digest(arm: Arm, batches: Batches) -> str:
    digest = hashlib.sha256(arm.config.method.loss.model_dump_json().encode())
    for rollout in rollouts_of(chain(*batches)):
        digest.update(weighted_credit(rollout).astype(np.float32).tobytes())
    return digest.hexdigest()
