"""Finds where JSON values start and end, and parses one: as strict JSON or, where that fails, as JSON5."""

import json
import re
from collections.abc import Iterator
from typing import Any

import json5

from stridewise.tasks.data.readers.cells import MAX_DEPTH, LongFloat
from stridewise.utils.text import DAMAGED, damaged

MAX_JSON5 = 2**22
"""At most this many characters of a file go to the json5 library, which is hundreds of times slower than json."""

_STRING = r'"(?:[^"\\]++|\\.)*+"'
_COMMENT = r"//[^\n]*+|/\*(?:[^*]++|\*(?!/))*+(?:\*/)?"
_TO_BRACKET = re.compile(rf"(?:[^\"'\[\]{{}}/]++|{_STRING}|'[^'\n]*+'|{_COMMENT}|['/])*+([\[\]{{}}])", re.DOTALL)
_FILLER = re.compile(rf"(?:[\s,\ufeff\x1a]++|{_COMMENT}|#[^\n]*+|```[^\n]*+)*+")
_SCALAR = re.compile(rf"{_STRING}|[^\s,\]}}]++", re.DOTALL)
_KEY = re.compile(rf"({_STRING})\s*+:\s*+", re.DOTALL)
_NO_ESCAPE = re.compile(r'(?<!\\)(?:\\\\)*+(\\(?!["/bfnrt]|u[\da-fA-F]{4})\w*)')
_UNCLOSED = "a bracket or quote that opens here is never closed. The file may be cut short: fix or export it again."


class BadJson(ValueError):
    def __init__(self, reason: str, position: int = 0) -> None:
        super().__init__(reason)
        self.position = position


def _float(spelling: str) -> float:
    return float(spelling) if len(spelling) < 17 else LongFloat(spelling)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    made = dict(pairs)
    if len(made) < len(pairs):
        for key, value in pairs:
            if made[key] != value:
                raise BadJson(f"the key {key[:60]!r} is given twice, with different values. Keep one.")
    return made


_OPTIONS: dict[str, Any] = {"parse_float": _float, "object_pairs_hook": _object, "strict": False}
_DECODER = json.JSONDecoder(**_OPTIONS)


class Parser:
    """Parses the values of one file, and keeps that file within `MAX_JSON5`."""

    def __init__(self) -> None:
        self._json5_left = MAX_JSON5

    def parse(self, text: str) -> Any:
        if damaged(text):
            raise BadJson(DAMAGED)
        if text.count("[") + text.count("{") > MAX_DEPTH:
            end_of(text, skip(text, 0))
        try:
            return _DECODER.decode(text)
        except json.JSONDecodeError as error:
            return self._parse_json5(text, error)
        except BadJson:
            raise
        except ValueError:
            raise BadJson("a number has too many digits. Put it in quotes.") from None

    def _parse_json5(self, text: str, strict: json.JSONDecodeError) -> Any:
        if found := _NO_ESCAPE.search(text):  # JSON5 would read \sqrt as sqrt.
            raise BadJson(f"this is not valid JSON ({found[1][:20]}). Write each backslash twice.", found.start(1))
        self._json5_left -= len(text)
        if self._json5_left < 0:
            limit = f"a file may have at most {MAX_JSON5:,} characters in such records"
            raise BadJson(f"this is not strict JSON ({strict.msg}), and {limit}. Save it as strict JSON.", strict.pos)
        try:
            value, error, position = json5.parse(text, **_OPTIONS)
        except RecursionError:
            value, error, position = None, strict.msg, strict.pos
        if error:
            raise BadJson(f"this is not valid JSON ({re.sub(r'^<string>:[0-9]+ ', '', error)}). Fix it.", position)
        return value


def skip(text: str, position: int) -> int:
    """Return where the next value starts, past spaces, commas, comments and code fences."""
    filler = _FILLER.match(text, position)
    return filler.end() if filler else position


def end_of(text: str, start: int, max_depth: int = MAX_DEPTH) -> int:
    """Return where the value at `start` ends, without building it."""
    if text[start : start + 1] not in ("[", "{"):
        scalar = _SCALAR.match(text, start)
        if scalar is None:
            raise BadJson("this is not valid JSON (a value is missing). Fix it.", start)
        return scalar.end()
    depth, position = 0, start
    while found := _TO_BRACKET.match(text, position):
        position = found.end()
        depth += 1 if found[1] in "[{" else -1
        if depth == 0:
            return position
        if depth > max_depth:
            raise BadJson(f"the record is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it.", position)
    raise BadJson(_UNCLOSED, start)


def members(text: str, start: int, max_depth: int = MAX_DEPTH) -> Iterator[tuple[str, int, int]]:
    """Yield the key, start and end of each value in the object or array at `start`. An array's keys are empty."""
    closer = "]" if text[start] == "[" else "}"
    position = skip(text, start + 1)
    while text[position : position + 1] != closer:
        if position == len(text):
            raise BadJson(_UNCLOSED, start)
        key = ""
        if closer == "}":
            found = _KEY.match(text, position)
            if found is None:
                raise BadJson("this is not valid JSON (a key in double quotes is missing). Fix it.", position)
            key, position = Parser().parse(found[1]), found.end()
        end = end_of(text, position, max_depth)
        yield key, position, end
        position = skip(text, end)
