"""Migrations of the stored records that are no run's manifest: a study's, a proving ground's, metrics and responses.

Like those in `migrations`, they change nothing on disk.
"""

from collections.abc import Mapping
from typing import Any

from stridewise.core.verdicts import Reason

_FIRST_TUNING_SEEDS = 1
"""The default of the releases that did not record `tuning_seeds`."""


def migrate_study(record: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in what a study's manifest predates."""
    return {
        "fewer_seeds": {},
        "tuning_seeds": _FIRST_TUNING_SEEDS,
        "template_date": None,
        "claims": {},
        "finished": {},
        "repeated": {},
        **record,
    }


def migrate_ground(record: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in what a proving ground's manifest predates. One that names no variant is of the plain ground."""
    return {**record, "settings": {"variant": "plain", **record["settings"]}}


def migrate_metrics(line: Mapping[str, Any], may_have_accuracy: bool) -> Mapping[str, Any]:
    """Take from a line of the policy's metrics an accuracy that its reward cannot give.

    The first release recorded a lone reward function's 1 or 0 as an accuracy.
    """
    return line if may_have_accuracy else {**line, "accuracy": None}


def migrate_response(response: Mapping[str, Any], may_have_accuracy: bool) -> Mapping[str, Any]:
    """Take from an evaluation's response a verdict that its reward cannot give, as `migrate_metrics` does."""
    if may_have_accuracy or response["reward"] is None:
        return response
    return {**response, "reason": Reason.SCORED, "correct": None}
