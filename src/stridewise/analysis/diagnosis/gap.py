"""The sampler and the learner disagree about the log-probs of the sampled tokens."""

from stridewise.analysis.diagnosis.records import Records, in_words
from stridewise.core.diagnostics import Diagnostic

NOTABLE = 1e-3
LARGE = 0.1


def logprob_gap(records: Records) -> Diagnostic | None:
    gap = records.trend("logprob_gap")
    if not gap or records.total("replay/share"):  # Older weights sampled the replayed groups, so a gap is expected.
        return None
    is_growing = gap.after.is_over(max(2 * gap.before.mean, NOTABLE))
    if not (is_growing or gap.after.is_over(LARGE)):
        return None
    return Diagnostic(
        f"The log-prob gap is {'growing' if is_growing else 'large'}",
        f"The sampler and the learner differed by {gap.before.mean:.2g} nats a token at first, and by "
        f"{gap.after.mean:.2g} in {in_words(records.lately)}. The update assumes that they agree.",
        "Try dtype=float32, or a lower lr.",
        "logprob_gap",
    )
