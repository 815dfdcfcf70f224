"""A claim's verdict, its interval and its count of seeds, on simulated studies whose truth is known."""

import numpy as np
import pytest

from stridewise.analysis.claims import findings
from stridewise.runs.study_manifest import Claim, RecordedClaim

PROBLEMS = 100


def simulated(rng, seeds, gain=0.0, saved=0.0, spread=0.04):
    """Return two arms' accuracy and tokens, by seed and problem."""
    easy, long = rng.uniform(0.3, 0.7, PROBLEMS), rng.uniform(50, 400, PROBLEMS)

    def arm(gain, saved):
        right = rng.binomial(4, np.clip(easy + gain + rng.normal(0, spread, (seeds, 1)), 0, 1)) / 4
        tokens = long * (1 - saved) * rng.normal(1, 0.1, (seeds, 1)) * rng.normal(1, 0.2, (seeds, PROBLEMS))
        return np.stack([right, tokens, right], axis=-1)

    return {"base": arm(0, 0), "own": arm(gain, saved)}


def judged(tables, **claim):
    stored = RecordedClaim(Claim(arm="own", against="base", **claim), named_first=True)
    [found] = findings({"a claim": stored}, lambda at, subject: tables, [])
    return found


@pytest.mark.parametrize("measure", ["accuracy", "tokens"])
def test_a_null_claim_seldom_gets_a_verdict_of_better_or_worse(measure):
    rng = np.random.default_rng(0)
    verdicts = [judged(simulated(rng, 10), measure=measure).verdict for _ in range(600)]
    assert 0.025 < np.mean([verdict in ("better", "worse") for verdict in verdicts]) < 0.075
    assert "no gain above 5 points" in verdicts


def test_the_interval_of_the_tokens_saved_holds_the_truth():
    rng = np.random.default_rng(1)
    intervals = [judged(simulated(rng, 8, saved=0.4), measure="tokens").interval for _ in range(400)]
    assert 0.92 < np.mean([low < 40 < high for low, high in intervals]) < 0.98


def test_the_seeds_that_an_effect_needs_detect_it_four_times_in_five():
    rng = np.random.default_rng(2)
    seeds = round(np.median([judged(simulated(rng, 10), effect=5).seeds_needed for _ in range(30)]))
    verdicts = [judged(simulated(rng, seeds, gain=0.05)).verdict for _ in range(300)]
    assert 0.72 < verdicts.count("better") / 300 < 0.9
    assert verdicts.count("no gain above 5 points") / 300 < 0.05


def test_a_claim_without_its_view_or_with_one_seed_gets_a_note_and_no_verdict():
    claim, notes = RecordedClaim(Claim(arm="own", against="base"), named_first=True), []
    rng = np.random.default_rng(3)
    for views in ({"steps": simulated(rng, 5)}, {"tokens": simulated(rng, 1)}):
        assert findings({"x": claim}, lambda at, subject, views=views: views.get(at, {}), notes) == []
    assert notes == ["The claim 'x' needs two finished seeds of each arm, evaluated at equal tokens."] * 2
