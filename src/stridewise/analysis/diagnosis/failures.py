"""Responses that a grader, a reward function, an environment or an agent failed to judge."""

from stridewise.analysis.diagnosis.records import Records
from stridewise.core.diagnostics import Diagnostic


def time_outs(records: Records) -> Diagnostic | None:
    if not (count := int(records.total("time_outs"))):
        return None
    return Diagnostic(
        "The grader timed out",
        f"It, or a reward function, gave up on {_responses(count)}, which earned nothing even if right.",
        "Read them in the report under 'time-out', and raise grading_seconds or reward_seconds if they are sound.",
        "time_outs",
    )


def missing_rewards(records: Records) -> Diagnostic | None:
    if not (count := int(records.total("missing_rewards"))):
        return None
    return Diagnostic(
        "Some responses got no reward",
        f"{_responses(count)} could not be judged, since a grader, a reward function, an environment or an agent "
        "failed. Training and the scores leave such responses out.",
        "Read them in the report under 'not judged', and run `stridewise check` with the same settings.",
        "missing_rewards",
    )


def _responses(count: int) -> str:
    return "1 response" if count == 1 else f"{count:,} responses"
