"""A study's manifest records what was decided before its results were seen, and what was added afterwards."""

from collections.abc import Mapping
from typing import Any

from stridewise.analysis.arms import has_finished, seeds_of
from stridewise.analysis.claims import Claim
from stridewise.runs.folder import StudyFolder
from stridewise.runs.manifest import FORMAT
from stridewise.session.study_plan import StudyPlan
from stridewise.utils.errors import InputError


def study_record(plan: StudyPlan, folder: StudyFolder, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Refuse to change or drop a claim once one of its arms has a result."""
    seeds = stored.get("seeds", ())
    seen = {arm for arm in stored.get("arms", ()) if any(has_finished(folder.run(arm, seed)) for seed in seeds)}
    claims = {
        name: claim.model_dump() | {"named_first": not seen & {claim.arm, claim.against}}
        for name, claim in plan.claims.items()
    }
    for name, before in stored.get("claims", {}).items():
        if seen & {before["arm"], before["against"]}:
            stated = {key: before[key] for key in Claim.model_fields}
            if name not in plan.claims or plan.claims[name].model_dump() != stated:
                listed = ", ".join(f"{key} = {value!r}" for key, value in stated.items())
                raise InputError(
                    f"The claim '{name}' has results in {folder.path}, so it must stay as it was named: {listed}. "
                    "Put it back, and add another claim if you need one."
                )
            claims[name] = before
    new = {seed for arm in plan.arms for seed in {*plan.seeds_of(arm)} - {*seeds_of(stored, arm)}} if seen else set()
    added = [seed for seed in plan.seeds if seed in stored.get("added_seeds", ()) or seed in new]
    tuning_seeds = plan.settings.tuning_seeds
    if stored and "tuning_seeds" not in plan.settings.given:  # The first release's default was 1, and is not recorded.
        tuning_seeds = stored.get("tuning_seeds", 1)
    return {
        "format": FORMAT,
        "arms": list(plan.arms),
        "seeds": plan.seeds,
        "fewer_seeds": plan.fewer_seeds,
        "added_seeds": added,
        "tuning_seeds": tuning_seeds,
        "claims": claims,
    }
