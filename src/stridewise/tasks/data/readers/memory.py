"""Reads records that a script holds: a list of dicts, a Dataset, a DataFrame or an Arrow table."""

import io
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from stridewise.tasks.data.readers.arrow import BATCH, batch_rows
from stridewise.tasks.data.readers.cells import Reading, Row, RowError
from stridewise.utils.errors import InputError


def read_records(records: Any, name: str, reading: Reading) -> Iterator[Row | RowError]:
    library = type(records).__module__.partition(".")[0]
    if library == "datasets" and records.format["type"] != "custom":  # a transform is applied only to its rows
        yield from batch_rows(records.with_format("arrow").iter(BATCH), name, reading)
    elif library in ("pyarrow", "polars"):
        yield from batch_rows((records.to_arrow() if library == "polars" else records).to_batches(BATCH), name, reading)
    else:
        if library == "pandas" and hasattr(records, "columns"):
            records = records.astype(object).where(records.notna(), None).to_dict("records")
        for number, record in enumerate(islice(records, len(records)), 1):
            if not isinstance(record, Mapping):
                raise InputError(
                    f"{name}, row {number} is a {type(record).__name__}. "
                    'Each record must be a dict, such as {"prompt": ..., "answer": ...}.'
                )
            yield Row(f"{name}, row {number}", {str(key): _plain(value) for key, value in record.items()})


def _plain(value: Any) -> Any:
    """Return a copy in the types that a file's records have, so that the script's own records are never changed."""
    if isinstance(value, np.floating):
        return float(str(value))  # a float32 of 0.1 stays 0.1
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return {key: _plain(own) for key, own in value.items()}
    if isinstance(value, list | np.ndarray):
        return [_plain(own) for own in value]
    if hasattr(value, "getexif"):  # a PIL image
        value.save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue()}
    return value
