"""Read a saved audit into the content of its page."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import pyarrow as pa

from stridewise.analysis.report.curves import GENERATOR
from stridewise.analysis.report.decoder import Decoder
from stridewise.analysis.report.run import page_name
from stridewise.analysis.report.sample import ShownRollouts, draw_sample, explain, stored_steps
from stridewise.analysis.report.stored import read_table
from stridewise.analysis.scoring_settings import may_have_accuracy
from stridewise.methods.ngram.table import Pattern
from stridewise.methods.registry import EntropyControl
from stridewise.runs.audit_folder import AuditFolder, Scores, StoredCredit, Summary
from stridewise.utils.errors import InputError


@dataclass(frozen=True)
class AuditPage:
    name: str
    settings: Mapping[str, Any]
    versions: Mapping[str, str]
    summary: Summary | None
    """None while the audit is still sampling."""
    credits: Sequence[Scores]
    """A response's `credits` are in this order."""
    has_accuracy: bool
    sample: ShownRollouts
    sample_note: str
    control: str = EntropyControl.name
    patterns: Sequence[Pattern] = ()
    phases: Mapping[int, str] = field(default_factory=dict)
    kind: Literal["audit"] = "audit"


def audit_page(
    audit: AuditFolder, settings: Mapping[str, Any], batches: Iterable[int], problems: Sequence[str]
) -> AuditPage:
    manifest = audit.manifest()
    credits = sorted(audit.credits().values(), key=lambda credit: -credit.scores.agreement.value)
    stored = audit.steps("rollouts")
    asked = stored_steps(audit, batches)
    phases = dict.fromkeys(asked or stored, GENERATOR)
    sample = draw_sample(audit, Decoder(audit), phases, problems, partial(_with_credits, audit, credits))
    return AuditPage(
        name=page_name(audit.path),
        settings=settings,
        versions=manifest.versions,
        summary=audit.summary(),
        credits=[credit.scores for credit in credits],
        has_accuracy=may_have_accuracy(manifest.settings),
        sample=sample,
        sample_note=explain(sample, len(stored), asked, problems, of_audit=True),
    )


def _with_credits(audit: AuditFolder, credits: Sequence[StoredCredit], batch: int) -> pa.Table:
    """Read a batch's rollouts, with a column `credits` that holds each credit's advantages and weights."""
    table = read_table(audit.rollouts(batch))
    columns = []
    for credit in credits:
        file = credit.folder.rollouts(batch)
        values = read_table(file, ("advantage", "weight"))
        if len(values) != len(table):
            raise InputError(f"{file} does not hold the rollouts of {audit.rollouts(batch)}. Restore it from a copy.")
        columns.append(values.to_struct_array().combine_chunks())
    if not columns:
        return table
    return table.append_column("credits", pa.StructArray.from_arrays(columns, list(map(str, range(len(columns))))))
