"""Read a run's Parquet files and images, whatever its folder is called."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from stridewise.core.token_text import Vocabulary
from stridewise.utils.errors import InputError, brief

StoredRollout = Mapping[str, Any]
"""A record of a step's Parquet file. An older run lacks some columns."""

LARGEST_IMAGE = 500_000

_IMAGE_TYPES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg"}


def read_table(file: Path, columns: Sequence[str] | None = None) -> pa.Table:
    """Columns that the file lacks are left out. pyarrow gets a stream, since it refuses a path that is not UTF-8."""
    try:
        with file.open("rb") as stream:
            return pq.ParquetFile(stream).read(columns, use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{file} cannot be read: {brief(error).rstrip('.')}. Restore it or remove it.") from None


def read_vocabulary(file: Path) -> Vocabulary | None:
    return read_table(file)["piece"].to_pylist() if file.is_file() else None


def data_uri(folder: Path, name: str) -> str | None:
    """Return None unless the name is that of a small PNG or JPEG directly in the folder."""
    file = folder / name
    if file.name != name or not file.is_file() or file.stat().st_size > LARGEST_IMAGE:
        return None
    content = file.read_bytes()
    kind = next((kind for start, kind in _IMAGE_TYPES.items() if content.startswith(start)), None)
    return kind and f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
