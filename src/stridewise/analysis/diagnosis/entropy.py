"""Entropy has collapsed, so the policy explores little."""

from stridewise.analysis.diagnosis.records import Records
from stridewise.core.diagnostics import Diagnostic

COLLAPSED = 0.25
"""The share of its starting value under which entropy has collapsed."""


def collapsed_entropy(records: Records) -> Diagnostic | None:
    entropy = records.trend("entropy")
    if not (entropy and entropy.after.mean < COLLAPSED * entropy.before.mean) or records.has_learned:
        return None
    return Diagnostic(
        "Entropy collapsed",
        f"It fell from {entropy.before.mean:.2g} to {entropy.after.mean:.2g} nats a token, so the model explores "
        "little.",
        "Unless it has learned the task, lower lr, raise temperature, or set loss.entropy.",
        "entropy",
    )
