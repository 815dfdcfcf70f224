"""A policy does not move if it has had a signal to learn from, and its records are precise enough to show no change.

Flat curves cannot tell a rate that is too low from a policy that has learned what it can. Unchanged held-out responses
can, unless rounding on a GPU changes them by itself.
"""

import math

from stridewise.analysis.diagnosis.rates import scaled_rate
from stridewise.analysis.diagnosis.records import Records
from stridewise.analysis.diagnosis.series import CLEAR
from stridewise.core.diagnostics import Diagnostic

FEWEST_STEPS = 10
SAME_TEXTS = 0.8
"""Evaluations draw the same random numbers. With this share of responses unchanged, the policy is much as it was."""
FEWEST_TEXTS = 20
FEWEST_FLAT_STEPS = 30
PRECISION = 0.025
"""Flat curves count once the standard error of the change in entropy, the steadiest, is at most this share of it."""
FLAT_ERRORS = 2.5
MOVED_ERRORS = 2.0
LEAST_SIGNAL = 0.4
"""With a smaller share of groups whose rewards differ, the rate is not what holds the policy back."""
_WATCHED = ("reward", "entropy", "response_tokens", "distill/kl", "prefix/share")


def unmoved_policy(records: Records) -> Diagnostic | None:
    if len(records.steps) < FEWEST_STEPS or records.has_learned or not _had_signal(records):
        return None
    if records.first and records.last and abs(records.last.errors_above(records.first)) > MOVED_ERRORS:
        return None
    if same_texts := _same_texts(records):
        finding, factor = same_texts
        verdict = "The updates are too small"
    elif _is_flat(records):
        finding = f"In {len(records.steps)} steps, reward, entropy and length have changed by no more than their noise."
        factor = 10.0
        verdict = "Unless it has learned all that it can, the updates are too small"
    else:
        return None
    advice = f"{verdict}: try {scaled_rate(records, factor)}."
    return Diagnostic("The policy is not moving", finding, advice, "reward")


def _had_signal(records: Records) -> bool:
    uniform = records.over("uniform_groups", records.between(0))
    return records.has_teacher or bool(uniform and 1 - uniform.mean >= LEAST_SIGNAL)


def _same_texts(records: Records) -> tuple[str, float] | None:
    """Return the finding, and the factor for the rate at which about half of the responses would have changed."""
    first = records.first
    last = records.last
    if not (first and last) or records.place_after(last.step) - records.place_after(first.step) < FEWEST_STEPS:
        return None
    count = len(last.texts)
    changed = last.changed_texts
    if count < FEWEST_TEXTS or changed > (1 - SAME_TEXTS) * count:
        return None
    # Few changes that all go one way are learning, as when a response is one letter.
    if abs(last.accuracy - first.accuracy) * count > MOVED_ERRORS * math.sqrt(changed) or _has_moved(records, CLEAR):
        return None
    is_greedy = records.settings.get("eval_temperature") == 0  # A greedy response hides all but a large change.
    factor = 10.0 if is_greedy else min(max(0.5 * count / max(changed, 1), 10.0), 100.0)
    same = f"{1 - changed / count:.0%} of the held-out responses are word for word those of step {first.step}"
    return f"At step {last.step}, {same}.", factor


def _is_flat(records: Records) -> bool:
    if len(records.steps) < FEWEST_FLAT_STEPS or records.is_steered or _has_moved(records, FLAT_ERRORS):
        return False
    half = len(records.steps) // 2
    entropy = records.change("entropy", records.between(0, half), records.between(half))
    return bool(entropy and entropy.error <= PRECISION * entropy.before.mean)


def _has_moved(records: Records, errors: float) -> bool:
    """Compare the later half with the earlier one, and with the very start, since a run may learn at once."""
    half = len(records.steps) // 2
    starts = (records.between(0, half), records.at_first)
    changes = (records.change(metric, start, records.between(half)) for metric in _WATCHED for start in starts)
    return any(change and change.is_clear(errors) for change in changes)
