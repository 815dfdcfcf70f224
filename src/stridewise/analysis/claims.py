"""Judge a study's claims. Each is one comparison that was named before the runs, so its interval is not widened."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stridewise.analysis.differences import difference, seeds_for
from stridewise.analysis.estimates import Interval
from stridewise.analysis.standings import SCORE, TOKENS
from stridewise.core.arrays import Floats
from stridewise.runs.study_manifest import At, Claim, RecordedClaim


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
    subject: str | None = None
    """The held-out set or the subject to which the claim is confined."""


def findings(
    claims: Mapping[str, RecordedClaim], tables_at: Callable[[At, str | None], Mapping[str, Floats]], notes: list[str]
) -> list[Finding]:
    """`tables_at` gives each arm's scores by seed, problem and measure, in a view and on a subject, if it has any."""
    found = []
    for name, recorded in claims.items():
        claim = recorded.claim
        by_arm = tables_at(claim.at, claim.subject)
        tables = [by_arm.get(arm, np.empty(0)) for arm in (claim.against, claim.arm)]
        if min(map(len, tables)) < 2:
            notes.append(f"The claim '{name}' needs two finished seeds of each arm, evaluated at equal {claim.at}.")
            continue
        pair = [table[:, :, TOKENS if claim.measure == "tokens" else SCORE] for table in tables]
        judged = ~np.isnan(np.concatenate(pair)).any(axis=0)
        if judged.sum() < 2:
            notes.append(f"The claim '{name}' needs two problems that are held out, and judged in every run.")
        else:
            found.append(_judged(name, claim, [table[:, judged] for table in pair], recorded.named_first))
    return found


def _judged(name: str, claim: Claim, pair: Sequence[Floats], named_first: bool) -> Finding:
    base, arm = (100 * table for table in pair)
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
