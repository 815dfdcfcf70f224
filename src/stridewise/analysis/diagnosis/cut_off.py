"""Many responses reach the length limit. A higher limit is advised only where it would not feed the cause."""

from statistics import fmean

from stridewise.analysis.diagnosis.records import Records, in_words
from stridewise.analysis.diagnosis.series import Change
from stridewise.core.diagnostics import Diagnostic

MANY = 0.2
REPETITIVE = 0.6


def many_cut_off(records: Records) -> Diagnostic | None:
    share = records.trend("cut_off")
    if not (share and share.after.is_over(MANY)):
        return None
    result = "most such responses count as wrong" if records.has("accuracy") else "were scored unfinished"
    finding = f"{share.after.mean:.0%} reached the length limit in {in_words(records.lately)}, and {result}."
    return Diagnostic("Many responses were cut off", finding, _advice(records, share), "cut_off")


def _advice(records: Records, share: Change) -> str:
    has_grown = share.before.mean < share.after.mean / 2
    if not records.grader_is_reward and (has_grown or _cut_off_pays(records)):
        return "The reward may be paying for length, and a higher limit would feed that. Make it favour finished ones."
    repetition = records.over("repetition", records.lately)
    if repetition and repetition.mean > REPETITIVE:
        return "They mostly repeat themselves, so a higher limit would not help. Read them, and check the prompt."
    return "Raise max_new_tokens, or ask for brevity with system_prompt."


def _cut_off_pays(records: Records) -> bool:
    rows = [row for row in records.rollouts(records.lately, ("cut_off", "reward")) if row["reward"] is not None]
    cut_off = [row["reward"] for row in rows if row["cut_off"]]
    finished = [row["reward"] for row in rows if not row["cut_off"]]
    return bool(cut_off and finished) and fmean(cut_off) > fmean(finished)
