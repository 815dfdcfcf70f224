"""A policy has collapsed if its responses got worse, and no reward paid for that."""

from stridewise.analysis.diagnosis.rates import scaled_rate
from stridewise.analysis.diagnosis.records import Records
from stridewise.analysis.diagnosis.symptoms import accuracy_rose, symptoms
from stridewise.core.diagnostics import Diagnostic

RUINED = 0.1
"""Under this accuracy the updates were far too large, and not just too large."""


def collapse(records: Records) -> Diagnostic | None:
    found = symptoms(records)
    if not found:
        return None
    first = found[0]
    finding = " ".join(f"{symptom.text[0].upper()}{symptom.text[1:]}." for symptom in found)
    if accuracy_rose(records, first.before, first.after):
        finding += " Accuracy in training rose meanwhile, so the model has fitted its training problems at their cost."
        advice = "Train on more problems, or on some that are like the held-out ones, and set keep_best."
    else:
        accuracy = records.over(records.accuracy_metric, first.after)
        factor = 0.1 if accuracy is None or accuracy.mean < RUINED else 0.3
        advice = f"Begin again from before the fall, with smaller updates: try {scaled_rate(records, factor)}."
        if records.has_teacher:
            advice += " Check the teacher's own accuracy too."
    return Diagnostic("The policy has collapsed", finding, advice, first.metric)
