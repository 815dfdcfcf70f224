"""A step's rollouts are stored as Parquet, with a record for each episode."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stridewise.core.arrays import Floats
from stridewise.core.columns import Column
from stridewise.core.protocols import POLICY
from stridewise.core.rollouts import Group
from stridewise.core.verdicts import Verdict
from stridewise.runs.folder import RunFolder
from stridewise.runs.images import image_name, keep_thumbnail
from stridewise.utils import files
from stridewise.utils.secrets import redacted

_IDS, _VALUES = pa.list_(pa.int32()), pa.list_(pa.float32())
_PHRASE = pa.struct({"pattern": pa.string(), "start": pa.int32(), "stop": pa.int32()})
_TYPES = {int: pa.int32(), float: pa.float32(), bool: pa.bool_(), str: pa.string()}
_SCHEMA = pa.schema(
    {
        "step": pa.int32(),
        "group": pa.string(),
        "problem": pa.string(),
        "question": pa.string(),
        "answer": pa.string(),
        "prompt": _IDS,
        "tokens": _IDS,
        "text": pa.string(),
        "mask": pa.list_(pa.bool_()),
        "logprobs": _VALUES,
        "entropy": _VALUES,
        "cut_off": pa.bool_(),
        "extracted": pa.string(),
        "reason": pa.string(),
        "correct": pa.bool_(),
        "reward": pa.float64(),
        "bonus": pa.float64(),
        "advantage": _VALUES,
        "weight": _VALUES,
        "model": pa.string(),
        "images": pa.list_(pa.string()),
        "pattern": pa.string(),
        "guide_logratio": _VALUES,
        "phrases": pa.list_(_PHRASE),
        "weights_step": pa.int32(),
        "logged": pa.string(),
        "row_starts": _IDS,
        "turn_rewards": pa.list_(pa.float64()),
        "subject": pa.string(),
        "detail": pa.string(),
        "revealed": pa.int32(),
        "replayed": pa.bool_(),
        "scores": pa.string(),
    }
)


def schema(columns: Sequence[Column[Any]]) -> pa.Schema:
    return pa.schema([*_SCHEMA, *((column.name, _arrow_type(column.kind)) for column in columns)])


def write_rollouts(
    folder: RunFolder, step: int, groups: Sequence[Group], model: str = POLICY, columns: Sequence[Column[Any]] = ()
) -> None:
    for image in {image for group in groups for image in group.problem.images}:
        keep_thumbnail(folder.images, image)
    images = [[image_name(image) for image in group.problem.images] for group in groups]
    rows = [
        {
            "step": step,
            "group": f"{step}-{number}",
            "problem": _text(group.problem.id),
            "question": _text(group.problem.question),
            "answer": _text(group.problem.answer),
            "prompt": group.prompt,
            "tokens": r.tokens,
            "text": r.text,
            "mask": r.mask,
            "logprobs": _values(r.logprobs),
            "entropy": _values(r.entropy) if r.has_entropy else None,
            "cut_off": r.cut_off,
            "extracted": r.verdict and r.verdict.extracted,
            "reason": r.verdict and r.verdict.reason.value,
            "correct": r.correct,
            "reward": r.reward,
            "bonus": r.bonus,
            "advantage": _values(r.advantage),
            "weight": _values(r.weight),
            "model": model,
            "images": images[number],
            "pattern": (r.guidance and ", ".join(r.guidance.patterns)) or None,
            "guide_logratio": r.guidance and _values(r.guidance.logratios),
            "phrases": None if r.phrases is None else [asdict(phrase) for phrase in r.phrases],
            "weights_step": r.weights_version,
            "logged": json.dumps(r.verdict.logged) if r.verdict and r.verdict.logged else None,
            "row_starts": r.row_starts or None,
            "turn_rewards": r.turn_rewards if r.verdict and r.verdict.turn_rewards else None,
            "subject": group.problem.subject and _text(group.problem.subject),
            "detail": _detail(r.verdict),
            "revealed": r.revealed or None,
            "replayed": group.replayed,
            "scores": json.dumps(scores) if r.verdict and (scores := r.verdict.scores) else None,
            **{column.name: _stored(column.get(r), column.kind) for column in columns},
        }
        for number, group in enumerate(groups)
        for r in group.rollouts
    ]
    with files.atomic_write(folder.rollouts(step)) as scratch:
        pq.write_table(pa.Table.from_pylist(rows, schema(columns)), scratch, compression="zstd")


def _detail(verdict: Verdict | None) -> str | None:
    return _text(redacted(verdict.detail)) if verdict and verdict.detail else None


def _arrow_type(kind: Any) -> pa.DataType:
    if isinstance(kind, dict):
        return pa.struct({name: _arrow_type(field_kind) for name, field_kind in kind.items()})
    return pa.list_(_arrow_type(kind[0])) if isinstance(kind, list) else _TYPES[kind]


def _stored(value: Any, kind: Any) -> Any:
    if value is not None and isinstance(kind, dict):
        return {name: getattr(value, name) for name in kind}
    return _values(value) if kind == [float] else value


def _values(values: Floats | None) -> Floats | None:
    return None if values is None else values.astype(np.float32)


def _text(text: str) -> str:
    """A file's name need not be valid UTF-8, but Parquet's strings must."""
    return text.encode(errors="replace").decode()
