"""The counts that a step's rates are out of."""

from collections.abc import Mapping
from typing import Any

from stridewise.analysis.report.curves import GENERATOR, phase_of
from stridewise.core.diagnostics import Line


def step_totals(line: Line, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Count a step's groups and responses. Replayed ones were counted when they were sampled, and are not again."""
    if "anchors" in line:
        groups = line["anchors"]
        group_size = settings["feedback.redirections"]
    elif phase_of(line) == GENERATOR:
        replayed = round(settings["replay.share"] * settings["prompts"]) if settings.get("replay.size") else 0
        groups = settings["prompts"] - replayed
        group_size = settings.get("group_size", 1)
    else:  # A verifier step has one response to each problem.
        groups = settings["prompts"]
        group_size = 1
    judged = groups * group_size - (line.get("missing_rewards") or 0)
    return {
        **{key: line.get(key) for key in ("step", "phase", "trained_tokens", "stuck_problems")},
        "groups": groups,
        "responses": groups * group_size,
        "judged": judged,
        "segments": round(line["segments"] * judged) if line.get("segments") else None,
    }
