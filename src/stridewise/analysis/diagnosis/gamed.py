"""A reward is gamed if it rises while the responses get worse."""

from stridewise.analysis.diagnosis.records import Records
from stridewise.analysis.diagnosis.series import Change
from stridewise.analysis.diagnosis.symptoms import Symptom, accuracy_rose, symptoms
from stridewise.analysis.diagnosis.words import grown_words
from stridewise.core.diagnostics import Diagnostic
from stridewise.core.verdicts import TRACKED_ACCURACY
from stridewise.tasks.graders.rewards import weights_by_name

RISE_ERRORS = 2.0
"""The symptom is already clear, so the reward's rise needs less proof."""


def gamed_reward(records: Records) -> Diagnostic | None:
    if records.grader_is_reward or (records.has_teacher and not records.settings["distill"]["reward_weight"]):
        return None
    for symptom in symptoms(records):
        if accuracy_rose(records, symptom.before, symptom.after):
            continue  # Training goes well and only the held-out score falls, which no reward is to blame for.
        total = records.change("reward", symptom.before, symptom.after)
        if not total or (total.size < 0 and total.is_clear(RISE_ERRORS)):
            continue
        # A score may have reached its ceiling before the responses began to get worse.
        for before in (symptom.before, records.at_first):
            if found := _described(records, symptom, before):
                return found
    return None


def _described(records: Records, symptom: Symptom, before: range) -> Diagnostic | None:
    total = records.change("reward", before, symptom.after)
    if not total or total.size <= 0:
        return None
    function = _most_paid(records, before, symptom.after)
    if function:
        name, change = function
        subject = f"The score of {name}"
    elif total.is_clear(RISE_ERRORS) and not records.functions:
        name, change = "", total
        subject = "The reward"
    else:
        return None
    sentences = [
        f"{subject} went from {change.before.mean:.3g} to {change.after.mean:.3g}, while {symptom.text}.",
        _length(records, before, symptom.after),
        grown_words(records, before, symptom.after),
    ]
    advice = (
        f"Make {name or 'the reward'} pay only for right answers, cap it, or lower its weight, and begin again from "
        "before the fall."
    )
    if records.has(TRACKED_ACCURACY):
        advice += " The grader is no part of this reward: add it, unless it cannot read the answers that you ask for."
    finding = " ".join(filter(None, sentences))
    return Diagnostic("The reward is being gamed", finding, advice, f"reward/{name}" if name else "reward")


def _most_paid(records: Records, before: range, after: range) -> tuple[str, Change] | None:
    """Return the function whose clear change has added most to the reward, if any has added to it."""
    weights = weights_by_name(records.settings.get("reward") or ())
    changes = {name: records.change(f"reward/{name}", before, after) for name in records.functions}
    clear = {name: change for name, change in changes.items() if change and change.is_clear(RISE_ERRORS)}
    gains = {name: weights.get(name, 1.0) * change.size for name, change in clear.items()}
    name = max(gains, key=gains.__getitem__, default=None)
    return (name, clear[name]) if name and gains[name] > 0 else None


def _length(records: Records, before: range, after: range) -> str:
    change = records.change("response_tokens", before, after)
    if not (change and change.is_clear(RISE_ERRORS)):
        return ""
    return f"Responses went from {change.before.mean:,.0f} to {change.after.mean:,.0f} tokens."
