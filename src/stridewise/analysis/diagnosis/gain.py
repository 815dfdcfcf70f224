"""Say how much of a gain in accuracy may be only that more responses now end with an answer that can be read.

The problems that were cut off are often the harder ones, so the true share can be several times smaller.
"""

from stridewise.analysis.diagnosis.held_out import Shares
from stridewise.analysis.diagnosis.records import Records
from stridewise.analysis.diagnosis.symptoms import accuracy_rose
from stridewise.core.diagnostics import Diagnostic

GAIN_ERRORS = 2.0
NOTABLE_PART = 0.25


def gain_in_form(records: Records) -> Diagnostic | None:
    first = records.first
    last = records.last
    if first and last and first.shares and last.shares and last.step > first.step:
        has_gained = last.errors_above(first) > GAIN_ERRORS
        return _described("Held-out accuracy", first.shares, last.shares) if has_gained else None
    if records.is_steered or not accuracy_rose(records, records.at_first, records.lately):
        return None
    return _described("Accuracy in training", _shares(records, records.at_first), _shares(records, records.lately))


def _described(name: str, before: Shares, after: Shares) -> Diagnostic | None:
    """Each response that has come to have an answer counts as right as often as the answers were at the start."""
    gain = after.right - before.right
    answered_before = _right_among_answers(before)
    answered_after = _right_among_answers(after)
    rate = answered_after if answered_before is None else answered_before
    from_cut_off = (rate or 0) * (before.cut_off - after.cut_off)
    from_no_answer = (rate or 0) * (before.no_answer - after.no_answer)
    part = min((from_cut_off + from_no_answer) / gain, 1.0)
    if part < NOTABLE_PART:
        return None

    causes = []
    if from_cut_off > 0:
        causes.append(f"fewer responses being cut off ({before.cut_off:.0%} to {after.cut_off:.0%})")
    if from_no_answer > 0:
        causes.append(f"fewer having no readable answer ({before.no_answer:.0%} to {after.no_answer:.0%})")
    finding = (
        f"{name} rose from {before.right:.0%} to {after.right:.0%}, and up to {part:.0%} of that gain may come from "
        f"{' and '.join(causes)}."
    )
    if answered_before is not None and answered_after is not None:
        finding += f" Among responses with an answer, accuracy went from {answered_before:.0%} to {answered_after:.0%}."
    is_length = from_cut_off >= from_no_answer
    remedy = "with a higher length limit" if is_length else "with a prompt that asks for the answer's format"
    advice = f"Before you claim better reasoning, evaluate the starting model {remedy}."
    return Diagnostic(
        "Some of the gain may be only in how responses end", finding, advice, "cut_off" if is_length else "no_answer"
    )


def _right_among_answers(shares: Shares) -> float | None:
    answered = 1 - shares.cut_off - shares.no_answer
    return min(shares.right / answered, 1.0) if answered > 1e-6 else None


def _shares(records: Records, steps: range) -> Shares:
    stretches = [
        records.over(metric, steps) for metric in (records.accuracy_metric, "cut_off", records.no_answer_metric)
    ]
    return Shares(*(stretch.mean if stretch else 0.0 for stretch in stretches))
