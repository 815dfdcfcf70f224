"""An audit writes its groups as a run does, and reads them back as they were sampled."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from stridewise.analysis.report.stored import read_table
from stridewise.analysis.truth import TRUTH_COLUMNS
from stridewise.core.arrays import as_tokens
from stridewise.core.columns import Column
from stridewise.core.problems import Message, Problem
from stridewise.core.rollouts import Group, Rollout
from stridewise.core.verdicts import Reason, Verdict
from stridewise.methods.registry import COLUMNS
from stridewise.runs.folder import RunFolder
from stridewise.runs.rollouts import write_rollouts
from stridewise.utils.errors import InputError

Batches = list[list[Group]]
"""An audit's groups, in batches the size of a training step, since some credits look across a step."""
Record = Mapping[str, Any]

_EPISODE_SEED: Column[str] = Column("episode_seed", str, lambda value, _: value)
"""The seed from which an environment replays the episode. Parquet's integers here are too short for it."""
_PROBLEM_RECORD = next(column for column in COLUMNS if column.name == "columns")
_AUDIT_COLUMNS = (*TRUTH_COLUMNS, _EPISODE_SEED)


def write_batch(folder: RunFolder, step: int, groups: Sequence[Group]) -> None:
    """Write the groups with their problems' records, since a later credit may read those."""

    def whole(group: Group, rollout: Rollout) -> Rollout:
        with suppress(TypeError, ValueError):  # A record that JSON cannot hold is read from the data again.
            rollout = _PROBLEM_RECORD.put(rollout, json.dumps(dict(group.problem.columns)))
        return _EPISODE_SEED.put(rollout, None if group.seed is None else str(group.seed))

    groups = [group.with_rollouts(whole(group, r) for r in group.rollouts) for group in groups]
    write_rollouts(folder, step, groups, columns=(*COLUMNS, *_AUDIT_COLUMNS))


def write_credited(folder: RunFolder, batches: Batches) -> None:
    """The images stay in the audit's own folder."""
    for step, groups in enumerate(batches, 1):
        plain = [replace(group, problem=replace(group.problem, images=())) for group in groups]
        write_rollouts(folder, step, plain, columns=(*COLUMNS, *_AUDIT_COLUMNS))


def read_records(folder: RunFolder, step: int) -> list[Record]:
    return read_table(folder.rollouts(step)).to_pylist()


def read_batch(folder: RunFolder, step: int, problems: Sequence[Problem] | None = None) -> list[Group]:
    """Without the `problems` themselves, each has only its id, its question and its answer."""
    records = read_records(folder, step)
    try:
        groups = [_group(list(members)) for _, members in groupby(records, key=itemgetter("group"))]
        if problems is None:
            return groups
        return [replace(group, problem=problem) for group, problem in zip(groups, problems, strict=True)]
    except (LookupError, TypeError, ValueError):
        raise InputError(f"{folder.rollouts(step)} is not as the audit wrote it. Restore it from a copy.") from None


def with_columns(rollout: Rollout, record: Record, columns: Sequence[Column[Any]]) -> Rollout:
    for column in columns:
        if (value := record.get(column.name)) is not None:
            rollout = column.put(rollout, column.read(value, rollout))
    return rollout


def _group(records: Sequence[Record]) -> Group:
    first = records[0]
    problem = Problem(first["problem"], (Message("user", first["question"]),), first["answer"])
    seed = first[_EPISODE_SEED.name]
    return Group(problem, as_tokens(first["prompt"]), tuple(map(_rollout, records)), seed and int(seed))


def _rollout(record: Record) -> Rollout:
    tokens = as_tokens(record["tokens"])
    entropy = [np.nan] * len(tokens) if record["entropy"] is None else record["entropy"]
    verdict = Verdict(
        Reason(record["reason"]),
        record["reward"],
        record["extracted"],
        logged=json.loads(record["logged"] or "{}"),
        turn_rewards=tuple(record["turn_rewards"] or ()),
    )
    rollout = Rollout(
        tokens,
        np.array(record["mask"], bool),
        np.array(record["logprobs"], np.float32),
        np.array(entropy, np.float32),
        cut_off=record["cut_off"],
        text=record["text"],
        verdict=verdict,
        weights_version=record["weights_step"],
        row_starts=tuple(record["row_starts"] or ()),
    )
    return with_columns(rollout, record, _AUDIT_COLUMNS)
