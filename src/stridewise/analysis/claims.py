"""Judge a study's claims. Each is one comparison that was named before the runs, so its interval is not widened."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from pydantic import Field

from stridewise.analysis.differences import difference, seeds_for
from stridewise.analysis.estimates import Interval
from stridewise.core.settings import Settings
from stridewise.core.types import Floats


class Claim(Settings):
    arm: str
    against: str
    """The study's first arm is the default."""
    measure: Literal["accuracy", "tokens"] = "accuracy"
    """The claim is of a higher score on the held-out problems, or of shorter responses to them."""
    at: Literal["tokens", "steps"] = "tokens"
    """The arms are compared at equal sampled tokens, or at equal steps."""
    effect: float = Field(5.0, gt=0)
    """This is the smallest gain that would matter: in points of accuracy, or in percent of tokens saved."""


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
    """This counts the seeds of the arm that has fewer. The gain uses all the seeds of both."""
    gain: float
    interval: Interval
    verdict: str
    """This is `better`, `worse`, `no gain above N points` or `cannot tell`."""
    seeds_needed: int | None
    """This many seeds for each arm detect a true gain of `effect` with 80% power.
    It is None if a thousand do not, as when the held-out problems are too few."""
    named_first: bool
    """This is false if the claim was added to the study after one of its arms had results."""


def findings(
    claims: Mapping[str, Mapping[str, Any]], views: Mapping[str, Mapping[str, Floats]], notes: list[str]
) -> list[Finding]:
    """`views` has each arm's scores by seed, problem and measure, at equal `steps` and `tokens`, if known."""
    found = []
    for name, stored in claims.items():
        claim = Claim(**{key: stored[key] for key in Claim.model_fields})
        tables = [views.get(claim.at, {}).get(arm, np.empty(0)) for arm in (claim.against, claim.arm)]
        if min(map(len, tables)) < 2:
            notes.append(f"The claim '{name}' needs two finished seeds of each arm, evaluated at equal {claim.at}.")
        else:
            found.append(_judged(name, claim, tables, stored["named_first"]))
    return found


def _judged(name: str, claim: Claim, tables: Sequence[Floats], named_first: bool) -> Finding:
    pair = [table[:, :, int(claim.measure == "tokens")] for table in tables]
    judged = ~np.isnan(np.concatenate(pair)).any(axis=0)
    base, own = (100 * table[:, judged] for table in pair)
    if claim.measure == "tokens":  # By the delta method, the ratio r of two means varies as (own - r · base) / base.
        ratio, unit = own.mean() / base.mean(), base.mean() / 100
        base, own = -(ratio * (base - base.mean()) + base.mean()) / unit, -own / unit
    gain, seeds = difference(base, own), min(len(base), len(own))
    small = gain.verdict == "cannot tell" and gain.interval[1] < claim.effect and gain.interval[0] < gain.interval[1]
    return Finding(
        claim=name,
        **claim.model_dump(),
        seeds=seeds,
        gain=gain.mean,
        interval=gain.interval,
        verdict=f"no gain above {claim.effect:g} points" if small else gain.verdict,
        seeds_needed=seeds_for(claim.effect, base, own),
        named_first=named_first,
    )
