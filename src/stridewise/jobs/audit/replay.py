"""Apply a credit to a saved audit's rollouts with no model, from their columns and from earlier credits' probes."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import Any

from stridewise.analysis.report.stored import read_vocabulary
from stridewise.core.protocols import POLICY
from stridewise.core.rollouts import Group, Rollout, regrouped, rollouts_of
from stridewise.core.token_text import Vocabulary, decode_tokens
from stridewise.jobs.audit.arms import Arm
from stridewise.jobs.audit.records import Batches, Record, read_records, with_columns
from stridewise.methods.spec import STORED, Stored
from stridewise.runs.audit_folder import AuditFolder
from stridewise.runs.folder import RunFolder
from stridewise.trainer.plan import with_credit
from stridewise.utils.errors import RunError


class _NotStored(RunError):
    """A credit reads a value that only the model or the data can give. A credit function's caller lets it pass."""


class Replay:
    def __init__(self, folder: AuditFolder, batches: Batches) -> None:
        self._folder = folder
        self._batches = batches
        self._records = cache(read_records)
        self._earlier = list(folder.credits().values())

    def credited(self, arm: Arm) -> Batches | None:
        """Return None if the credit needs the model."""
        method = arm.config.method
        if method.credit_method.samples or method.needs.models:
            return None
        for source in self._sources(arm):
            with suppress(_NotStored):
                steps = range(1, len(self._batches) + 1)
                return [with_credit(self._stored_groups(arm, source, step), arm.phase)[0] for step in steps]
        return None

    def _sources(self, arm: Arm) -> Iterator[RunFolder]:
        """Yield the plain rollouts, and then those of each credit that would have probed as this one does."""
        yield self._folder
        for credit in self._earlier:
            if arm.probes_as(credit.scores.probed_with):
                yield credit.folder

    def _stored_groups(self, arm: Arm, source: RunFolder, step: int) -> list[Group]:
        credit = arm.config.method.credit_method
        if arm.phase.prober and not (credit.columns or credit.reads_anything):
            raise _NotStored
        needed = [column.name for column in credit.columns if not column.optional]
        groups = self._batches[step - 1]
        rollouts = []
        for rollout, record in zip(rollouts_of(groups), self._records(source, step), strict=True):
            if rollout.reward is not None and any(record.get(name) is None for name in needed):
                raise _NotStored
            stored = Stored(str(source.rollouts(step)), partial(self._value, rollout, record), _needs_model)
            rollouts.append(STORED.put(with_columns(rollout, record, credit.columns), stored))
        return regrouped(groups, rollouts)

    def _value(self, rollout: Rollout, record: Record, name: str) -> Any:
        if name == "pieces" and self._vocabulary:
            return decode_tokens(rollout.tokens.tolist(), self._vocabulary)
        return record.get(name)

    @cached_property
    def _vocabulary(self) -> Vocabulary | None:
        return read_vocabulary(self._folder.vocabulary(POLICY))


def _needs_model(name: str) -> str:
    raise _NotStored(f"The saved audit has no '{name}'.")
