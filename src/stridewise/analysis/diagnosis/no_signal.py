"""A group whose responses all earn the same teaches nothing, unless there is a teacher."""

from stridewise.analysis.diagnosis.records import Records, in_words
from stridewise.core.diagnostics import Diagnostic

MANY = 0.5


def no_signal(records: Records) -> Diagnostic | None:
    uniform = records.over("uniform_groups", records.lately)
    if records.has_teacher or not (uniform and uniform.is_over(MANY)):
        return None
    accuracy = records.over(records.accuracy_metric, records.lately)
    problems = "other" if accuracy is None else "harder" if accuracy.mean > 0.5 else "easier"
    return Diagnostic(
        "Many groups gave no signal",
        f"In {uniform.mean:.0%} of the groups of {in_words(records.lately)}, every response earned the same reward.",
        f"Use {problems} problems, or raise group_size.",
        "uniform_groups",
    )
