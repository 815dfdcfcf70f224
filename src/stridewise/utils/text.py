"""Bytes to text, in whichever encoding and with whichever line ends a file was saved."""

import codecs
import gzip
import io
import re
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from stridewise.utils.console import warn
from stridewise.utils.errors import InputError, brief, quoted

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_LATIN = ("cp1252", "mac_roman", "cp1250", "cp850")
_OTHER = ("cp1251", "gb18030", "cp932", "cp949", "big5", "cp1253", "cp1255", "cp1256", "cp874", "koi8_r", "euc_jp")
_STRANGE = {
    "cp1251": r"[а-яё][А-ЯЁ]|[^ -~А-яЁёІіЇїЄє«»—–№…“”’]",
    "euc_kr": r"[\u3040-\u30ff\u4e00-\u9fff\uf900-\ufaff]",
    "gb2312": r"[\u3040-\u30ff]",
    "cp932": r"[\uff61-\uff9f\ue000-\uf8ff]",
}
"""What text in each of these encodings seldom has, and text in another one, read as it, nearly always has."""
_WIDER = {"euc_kr": "cp949", "gb2312": "gb18030"}
_CHUNK = 2**20
_SMALL_FILE = 2**24
_UNDECODED = re.compile("[\udc80-\udcff]")
DAMAGED = "it has bytes that are not text in the file's encoding. Retype the line, or save the file again as UTF-8."


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The file's bytes, unpacked if it is gzipped. A failure to read them is an InputError."""
    try:
        with path.open("rb") as file:
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if file.peek(2)[:2] == b"\x1f\x8b" else file
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise InputError(f"{path} is cut short or damaged ({brief(error)}). Copy or export it again.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or brief(error)}.") from None


class TextFile:
    """A text file that can be read many times over. Every kind of line end reads as `\\n`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.encoding = _encoding(path)

    @contextmanager
    def open(self) -> Iterator[IO[str]]:
        with open_bytes(self.path) as file:
            yield io.TextIOWrapper(file, self.encoding, errors="surrogateescape")

    def lines(self, limit: int) -> Iterator[str | None]:
        """Each line, or None for one of more than `limit` characters, which is never held whole."""
        with self.open() as file:
            while line := file.readline(limit + 1):
                if len(line) <= limit or line[-1] == "\n":
                    yield line
                    continue
                yield None
                while line and line[-1] != "\n":
                    line = file.readline(_CHUNK)


def damaged(text: str) -> bool:
    """Some bytes of this text could not be decoded."""
    return not text.isascii() and _UNDECODED.search(text) is not None


def read_text(path: Path) -> str:
    """A small file's text, without a byte-order mark, or the no-break spaces and code fence of a paste."""
    with TextFile(path).open() as file:
        text = file.read(_SMALL_FILE + 1).replace("\xa0", " ")
    if len(text) > _SMALL_FILE:
        raise InputError(f"{path} is longer than the limit of {_SMALL_FILE:,} characters. Is it the right file?")
    if found := _UNDECODED.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise InputError(f"{path}, line {line}: {DAMAGED}")
    if text.lstrip().startswith("```") and text.rstrip().endswith("\n```"):
        return re.sub("```.*", "", text.rstrip().removesuffix("```"), count=1)
    return text


def _encoding(path: Path) -> str:
    with open_bytes(path) as file:
        head = file.read(4096)
        for mark, marked in _MARKS:
            if head.startswith(mark):
                return marked
        even, odd = head[::2].count(0), head[1::2].count(0)
        if max(even, odd) > len(head) / 16 and min(even, odd) < max(even, odd) / 4:
            return "utf-16-le" if odd > even else "utf-16-be"
        if len(re.findall(rb"[\x00-\x08\x0e-\x1a]", head)) > max(len(head) / 20, 4):
            raise InputError(f"{path} is not a text file. Export it as JSON Lines, CSV, Parquet or xlsx.")
        file.seek(0)
        if _is_utf8(file):
            return "utf-8"
        file.seek(0)
        sample = _non_ascii_lines(file)
    text = sample.decode(errors="surrogateescape")
    broken = len(_UNDECODED.findall(text))
    if sum(not char.isascii() for char in text) - broken >= broken:
        return "utf-8"  # with a few damaged lines, which are refused one by one
    name = _code_page(sample)
    if name is None:
        raise InputError(f"{path} is in an encoding that cannot be told. Save it as UTF-8.")
    word = re.search(r"\w{0,20}[^\x00-\x7f]\S{0,20}", sample.decode(name, errors="replace"))
    warn(
        f"{path.name} is not UTF-8 and was read as {name}, which gives {quoted(word[0] if word else '')}. "
        "If that is wrong, save it as UTF-8."
    )
    return name


def _is_utf8(file: IO[bytes]) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        while chunk := file.read(_CHUNK):
            decoder.decode(chunk)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        return False
    return True


def _non_ascii_lines(file: IO[bytes], enough: int = 2**16) -> bytes:
    sample = bytearray()
    while len(sample) < enough and (line := file.readline(_CHUNK)):
        if not line.isascii():
            sample += line
    return bytes(sample)


def _code_page(sample: bytes) -> str | None:
    """Latin alphabets have a letter beyond ASCII here and there; other scripts have them in long runs."""
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", sample)]
    readings = {name: sample.decode(name, errors="replace") for name in _LATIN}
    latin = min(_LATIN, key=lambda name: _oddness(readings[name]))
    if sum(runs) < 1.5 * len(runs) or (max(runs) < 4 and not _oddness(readings[latin])):
        return latin

    # A few words are too little for statistics, but each script keeps its everyday letters in a small range.
    words = b" ".join(re.findall(rb"(?:[\x80-\xff][\x40-\x7e]?)+", sample))
    if len(words) < 400:
        for name, strange in _STRANGE.items():
            if not re.search(f"\ufffd|{strange}", words.decode(name, errors="replace")):
                return _WIDER.get(name, name)

    from charset_normalizer import from_bytes

    best = from_bytes(words, cp_isolation=list(_OTHER)).best()
    return best.encoding if best else None


def _oddness(text: str) -> int:
    """How many characters no writer would have put where they are."""
    odd = 0
    for found in re.finditer(r"[^\x00-\x7f]", text):
        char, before, after = found[0], text[found.start() - 1 : found.start()], text[found.end() : found.end() + 1]
        if char.isalpha():
            odd += (char.isupper() and before.islower()) or char in "ƒˆªºÐðÞþ"
        elif char not in "’–—…·×\xa0":
            inside_word = before.isalpha() and after.isalpha()
            odd += inside_word or char == "\ufffd" or unicodedata.category(char) in ("Cc", "Sk")
    return odd
