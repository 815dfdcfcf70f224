"""A step's rollouts as Parquet, a row for each."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stridewise.core.protocols import POLICY
from stridewise.core.types import Floats, Group
from stridewise.runs.images import image_name
from stridewise.utils import files

_IDS, _VALUES = pa.list_(pa.int32()), pa.list_(pa.float32())
_PHRASE = pa.struct({"pattern": pa.string(), "start": pa.int32(), "stop": pa.int32()})
_REVIEW = pa.struct(
    {
        "case": pa.string(),
        "steps": pa.list_(pa.string()),
        "ends": _IDS,
        "right": pa.bool_(),
        "critique": pa.string(),
        "analyses": pa.list_(pa.string()),
        "verdicts": pa.list_(pa.bool_()),
        "final": pa.bool_(),
        "anchor": pa.int32(),
    }
)
SCHEMA = pa.schema(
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
        "cuts": _IDS,
        "potentials": _VALUES,
        "advantage": _VALUES,
        "weight": _VALUES,
        "model": pa.string(),
        "images": pa.list_(pa.string()),
        "pattern": pa.string(),
        "guide_logratio": _VALUES,
        "phrases": pa.list_(_PHRASE),
        "review": _REVIEW,
        "weights_step": pa.int32(),
    }
)


def write_rollouts(file: Path, step: int, groups: Sequence[Group], model: str = POLICY) -> None:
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
            "entropy": _values(r.entropy),
            "cut_off": r.cut_off,
            "extracted": r.verdict and r.verdict.extracted,
            "reason": r.verdict and r.verdict.reason.value,
            "correct": r.correct,
            "reward": r.reward,
            "bonus": r.bonus,
            "cuts": r.cuts,
            "potentials": _values(r.potentials),
            "advantage": _values(r.advantage),
            "weight": _values(r.weight),
            "model": model,
            "images": images[number],
            "pattern": (r.guidance and ", ".join(r.guidance.patterns)) or None,
            "guide_logratio": r.guidance and _values(r.guidance.logratios),
            "phrases": None if r.phrases is None else [asdict(phrase) for phrase in r.phrases],
            "review": r.review and {field.name: getattr(r.review, field.name) for field in _REVIEW},
            "weights_step": step - 1 - r.stale,
        }
        for number, group in enumerate(groups)
        for r in group.rollouts
    ]
    with files.atomic_write(file) as scratch:
        pq.write_table(pa.Table.from_pylist(rows, SCHEMA), scratch, compression="zstd")


def _values(values: Floats | None) -> Floats | None:
    return None if values is None else values.astype(np.float32)


def _text(text: str) -> str:
    """A file's name need not be valid UTF-8, but Parquet's strings must."""
    return text.encode(errors="replace").decode()
