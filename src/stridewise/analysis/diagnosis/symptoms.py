"""Find the signs that responses have got worse. They are a gamed reward if the reward rose, and else a collapse."""

from collections.abc import Iterator
from dataclasses import dataclass

from stridewise.analysis.diagnosis.records import WINDOW, Records, in_words
from stridewise.analysis.diagnosis.series import CLEAR, Change

LOST_SHARE = 0.2
"""Accuracy has fallen once this share of it is lost, and at least `LEAST_FALL`."""
LEAST_FALL = 0.05
HELD_OUT_ERRORS = 3.0
STEERED_ACCURACY = 0.15
"""A curriculum and prefixes pull the accuracy of training towards a half, but never this far down."""
LEAST_RISE = 0.3
"""The rise in the share of responses with no answer, or of repeated n-grams, that counts."""


@dataclass(frozen=True)
class Symptom:
    text: str
    """A clause that says what got worse."""
    metric: str
    before: range
    after: range


def symptoms(records: Records) -> list[Symptom]:
    found = [_accuracy_fell(records), _held_out_accuracy_fell(records)]
    if not accuracy_rose(records, records.at_first, records.lately):
        found.append(_share_rose(records, records.no_answer_metric, "the share of responses with no answer"))
        found.append(_share_rose(records, "repetition", "the share of text that repeats itself"))
    return [symptom for symptom in found if symptom]


def accuracy_rose(records: Records, before: range, after: range) -> bool:
    change = records.change(records.accuracy_metric, before, after)
    return bool(change and change.size > 0 and change.is_clear(2))


def _accuracy_fell(records: Records) -> Symptom | None:
    metric = records.accuracy_metric
    for before, after, change in _changes(records, metric):
        is_large = -change.size >= max(LOST_SHARE * change.before.mean, LEAST_FALL)
        is_explained = records.is_steered and change.after.mean > STEERED_ACCURACY
        if is_large and not is_explained and _is_clear(records, metric, change):
            name = "accuracy" if metric == "accuracy" else "the grader's accuracy"
            return Symptom(f"{name} fell {_from_to(change, before, after)}", metric, before, after)
    return None


def _held_out_accuracy_fell(records: Records) -> Symptom | None:
    best = records.best
    last = records.last
    if not (best and last and last.errors_above(best) < -HELD_OUT_ERRORS):
        return None
    if best.accuracy - last.accuracy < max(LOST_SHARE * best.accuracy, LEAST_FALL):
        return None
    fall = f"from {best.accuracy:.0%} at step {best.step} to {last.accuracy:.0%} at step {last.step}"
    start = records.place_after(best.step)
    stop = records.place_after(last.step)
    width = min(WINDOW, (stop - start) // 2)
    before = records.between(start, start + width)
    return Symptom(
        f"held-out accuracy fell {fall}", records.accuracy_metric, before, records.between(stop - width, stop)
    )


def _share_rose(records: Records, metric: str, name: str) -> Symptom | None:
    for before, after, change in _changes(records, metric):
        is_explained = records.is_steered and change.after.mean < 1 - STEERED_ACCURACY and metric != "repetition"
        if change.size >= LEAST_RISE and not is_explained and _is_clear(records, metric, change):
            return Symptom(f"{name} rose {_from_to(change, before, after)}", metric, before, after)
    return None


def _changes(records: Records, metric: str) -> Iterator[tuple[range, range, Change]]:
    """Compare the latest steps with earlier ones, the largest change first.

    A sudden change shows in few steps and a slow one only in many, and the best of a run may lie anywhere in it.
    """
    count = len(records.steps)
    width = max(WINDOW, count // 10)
    changes = []
    for latest in sorted({WINDOW, 2 * WINDOW, 2 * width}) if records.has(metric) else ():
        earlier = count - latest
        if earlier < 1:
            break
        after = records.between(earlier)
        bounds = [(0, 1), (0, 3), (0, earlier), *((start, start + width) for start in range(0, earlier, width))]
        for before in [records.between(start, stop) for start, stop in bounds if stop <= earlier]:
            if change := records.change(metric, before, after):
                changes.append((before, after, change))
    yield from sorted(changes, key=lambda found: -abs(found[2].size))


def _is_clear(records: Records, metric: str, change: Change) -> bool:
    """A few steps can agree by chance, so the change must also be clear by two other measures of the noise.

    They are that of the whole run, and a third of the most that a share can vary with the problems that a step draws.
    """
    weight = change.before.count / (change.before.count + change.after.count)
    share = weight * change.before.mean + (1 - weight) * change.after.mean
    variance = max(records.noise(metric), share * (1 - share) / records.settings["prompts"] / 3)
    return change.is_clear(3) and abs(change.size) > CLEAR * change.error_for(variance)


def _from_to(change: Change, before: range, after: range) -> str:
    return f"from {change.before.mean:.0%} in {in_words(before)} to {change.after.mean:.0%} in {in_words(after)}"
