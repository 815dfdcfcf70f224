"""The counts that a step's rates are out of."""

from collections.abc import Mapping
from typing import Any

from stridewise.analysis.report.curves import GENERATOR, phase_of
from stridewise.core.diagnostics import Line


def step_totals(line: Line, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Count a step's groups and responses. Replayed ones were counted when they were sampled, and are not again."""
    if "anchors" in line:
        all_groups = line["anchors"]
        group_size = settings["feedback.redirections"]
    else:
        all_groups = settings["prompts"]
        # A verifier step has one response to each problem.
        group_size = settings.get("group_size", 1) if phase_of(line) == GENERATOR else 1
    groups = round(all_groups * (1 - (line.get("replay/share") or 0)))
    judged = groups * group_size - (line.get("missing_rewards") or 0)
    return {
        **{key: line.get(key) for key in ("step", "phase", "trained_tokens", "stuck_problems")},
        "all_groups": all_groups,
        "all_responses": all_groups * group_size,
        "groups": groups,
        "responses": groups * group_size,
        "judged": judged,
        "segments": round(line["segments"] * judged) if line.get("segments") else None,
    }
