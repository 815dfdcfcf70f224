"""Judge a study's claims. Each is one comparison that was named before the runs, so its interval is not widened."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stridewise.analysis.differences import difference, seeds_for
from stridewise.analysis.estimates import Interval
from stridewise.core.arrays import Floats
from stridewise.runs.study_manifest import Claim, RecordedClaim


@dataclass(frozen=True)
class Finding:
    """The gain, its interval and the effect are in points: hundredths of the score, or of the other arm's tokens."""

    claim: str
    arm: str
    against: str
    measure: str
    at: str
    effect: float
    seeds: int
    """The number of seeds of the arm that has fewer. The gain uses all the seeds of both."""
    gain: float
    interval: Interval
    verdict: str
    """One of `better`, `worse`, `no gain above N points` and `cannot tell`."""
    seeds_needed: int | None
    """The number of seeds for each arm that detects a true gain of `effect` with 80% power.

    None if a thousand do not, as when the held-out problems are too few.
    """
    named_first: bool
    """False if the claim was added to the study after one of its arms had results."""


def findings(
    claims: Mapping[str, RecordedClaim], views: Mapping[str, Mapping[str, Floats]], notes: list[str]
) -> list[Finding]:
    """`views` has each arm's scores by seed, problem and measure, at equal `steps` and `tokens`, if known."""
    found = []
    for name, recorded in claims.items():
        claim = recorded.claim
        tables = [views.get(claim.at, {}).get(arm, np.empty(0)) for arm in (claim.against, claim.arm)]
        if min(map(len, tables)) < 2:
            notes.append(f"The claim '{name}' needs two finished seeds of each arm, evaluated at equal {claim.at}.")
        else:
            found.append(_judged(name, claim, tables, recorded.named_first))
    return found


def _judged(name: str, claim: Claim, tables: Sequence[Floats], named_first: bool) -> Finding:
    pair = [table[:, :, int(claim.measure == "tokens")] for table in tables]
    judged = ~np.isnan(np.concatenate(pair)).any(axis=0)
    base, arm = (100 * table[:, judged] for table in pair)
    if claim.measure == "tokens":  # By the delta method, the ratio r of two means varies as (arm - r · base) / base.
        ratio = arm.mean() / base.mean()
        unit = base.mean() / 100
        base = -(ratio * (base - base.mean()) + base.mean()) / unit
        arm = -arm / unit
    gain = difference(base, arm)
    small = gain.verdict == "cannot tell" and gain.interval[1] < claim.effect and gain.interval[0] < gain.interval[1]
    return Finding(
        claim=name,
        **claim.model_dump(),
        seeds=min(len(base), len(arm)),
        gain=gain.mean,
        interval=gain.interval,
        verdict=f"no gain above {claim.effect:g} points" if small else gain.verdict,
        seeds_needed=seeds_for(claim.effect, base, arm),
        named_first=named_first,
    )
