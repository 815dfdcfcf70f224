"""Reads any supported file, folder or hub data set as a stream of rows.

A file's content decides its format, and not its extension. JSON Lines, CSV and Parquet are streamed, and a JSON
document and a workbook's sheet are held whole. Time and memory are linear in the file's size.
"""

import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from stridewise.tasks.data.readers.arrow import is_saved_dataset, read_arrow, read_dataset, read_parquet
from stridewise.tasks.data.readers.cells import Reading, Row, RowError, find_column
from stridewise.tasks.data.readers.delimited import read_delimited
from stridewise.tasks.data.readers.json_files import read_json, skip
from stridewise.tasks.data.readers.memory import read_records
from stridewise.tasks.data.readers.splits import files_of
from stridewise.tasks.data.readers.text_files import TextFile
from stridewise.tasks.data.readers.workbooks import read_workbook
from stridewise.utils.errors import InputError, suggest
from stridewise.utils.text import encoding_of, open_bytes
from stridewise.utils.user_code import ScriptObject, Spec

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(:.+)?")
_FILE_NAME = re.compile(r".*\.(jsonl?|ndjson|[ct]sv|txt|parquet|arrow|feather|xls[xm]?|gz)", re.IGNORECASE)


def read_rows(source: Spec, reading: Reading | None = None) -> Iterator[Row]:
    """Yield every record, whatever its columns are. The first that is unreadable raises InputError."""
    for row in scan_rows(source, reading or Reading()):
        if isinstance(row, RowError):
            raise row
        yield row


def exists(source: str) -> bool:
    try:
        return bool(source) and Path(source).expanduser().exists()
    except (OSError, RuntimeError):
        return False


def scan_rows(source: Spec, reading: Reading) -> Iterator[Row | RowError]:
    """Yield every record, with an error in the place of each that is unreadable."""
    if isinstance(source, ScriptObject):
        yield from read_records(source.value, source.name, reading)
        return
    if not exists(source):
        if not _HUB_ID.fullmatch(source) or _FILE_NAME.fullmatch(source):
            raise _missing(source)
        yield from read_dataset(source, reading)
        return
    path = Path(source).expanduser()
    if path.is_file():
        yield from scan_file(path, path.name, replace(reading, folder=path.parent))
    elif not path.is_dir():
        with tempfile.NamedTemporaryFile() as copy:  # A pipe can be read only once.
            with open_bytes(path) as pipe:
                shutil.copyfileobj(pipe, copy)
            copy.flush()
            yield from scan_file(Path(copy.name), path.name, reading)
    elif is_saved_dataset(path):
        yield from read_dataset(str(path), replace(reading, folder=path))
    else:
        for file in files_of(path, reading, partial(_may_have_columns, reading)):
            yield from scan_file(file, file.relative_to(path).as_posix(), replace(reading, folder=file.parent))


def scan_file(path: Path, name: str, reading: Reading) -> Iterator[Row | RowError]:
    with open_bytes(path) as file:
        start = file.read(64)
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{name} is only a Git LFS pointer. Fetch the file with `git lfs pull`.")
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{name} is an old or password-protected Excel file. Save it as plain xlsx or CSV.")
    if start.startswith(b"PAR1") or suffix == ".parquet":
        return read_parquet(path, name, reading)
    if start.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return read_arrow(path, name, reading)
    if start.startswith(b"PK\x03\x04"):
        return read_workbook(path, name, reading)
    if suffix in (".pkl", ".pickle", ".pt"):
        raise InputError(f"{name} is a pickle, which can run code and is never read. Export it as JSON Lines.")
    text = TextFile(path, encoding_of(path, reading.encoding))
    with text.open() as opened:
        head = opened.read(2**16)
    looks_like_json = re.compile(r'\{\s*"|\[[\s\[]*\{').match(head, skip(head, 0))
    if looks_like_json or suffix in (".json", ".jsonl", ".ndjson"):
        return read_json(text, name, reading)
    return read_delimited(text, name, reading)


def _may_have_columns(reading: Reading, path: Path) -> bool:
    """Return whether the file may have a needed column. A broken file may, so that its fault is reported."""
    try:
        head = list(islice(scan_file(path, path.name, reading), 10))
    except InputError:
        return True
    return not head or any(isinstance(row, RowError) or find_column(row.columns, *reading.needs) for row in head)


def _missing(source: str) -> InputError:
    folder = Path(source).parent
    near = [path.name for path in folder.glob("*") if _FILE_NAME.fullmatch(path.name)] if exists(str(folder)) else []
    hint = suggest(Path(source).name, near) if near else ""
    return InputError(f"'{source}' does not exist. {hint if hint.startswith('Did') else 'Check the path.'}")
