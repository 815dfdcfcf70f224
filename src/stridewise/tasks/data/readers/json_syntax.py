"""JSON as people save it, with comments and trailing commas, within the limit of nesting."""

import json
import re
from collections.abc import Iterator
from typing import Any

from stridewise.tasks.data.readers.cells import MAX_DEPTH, LongFloat
from stridewise.utils.text import DAMAGED, damaged

_STRING = r'"(?:[^"\\]++|\\.)*+"'
_COMMENT = r"//[^\n]*+|/\*(?:[^*]++|\*(?!/))*+(?:\*/)?"
_TO_BRACKET = re.compile(rf'(?:[^"\[\]{{}}/]++|{_STRING}|{_COMMENT}|/)*+([\[\]{{}}])', re.DOTALL)
_FILLER = re.compile(rf"(?:[\s,\ufeff\x1a]++|{_COMMENT}|#[^\n]*+|```[^\n]*+)*+")
_SCALAR = re.compile(rf"{_STRING}|[^\s,\]}}]++", re.DOTALL)
_KEY = re.compile(rf"({_STRING})\s*+:\s*+", re.DOTALL)
_EXTRAS = re.compile(rf'("(?:[^"\\]++|\\.)*+"?)|{_COMMENT}|,(?=(?:\s++|{_COMMENT})*+(?:[\]}}]|\Z))', re.DOTALL)
_UNCLOSED = "a bracket or quote that opens here is never closed. The file may be cut short: mend or export it again."


class BadJson(ValueError):
    def __init__(self, reason: str, position: int = 0) -> None:
        super().__init__(reason)
        self.position = position


def _float(spelling: str) -> float:
    if len(spelling) < 17:
        return float(spelling)
    number = LongFloat(spelling)
    number.spelling = spelling
    return number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    made = dict(pairs)
    if len(made) < len(pairs):
        for key, value in pairs:
            if made[key] != value:
                raise BadJson(f"the key {key[:60]!r} is given twice, with different values. Keep one.")
    return made


_DECODER = json.JSONDecoder(parse_float=_float, object_pairs_hook=_object, strict=False)


def parse(text: str) -> Any:
    """One JSON value."""
    if damaged(text):
        raise BadJson(DAMAGED)
    if text.count("[") + text.count("{") > MAX_DEPTH:
        end_of(text, skip(text, 0))
    try:
        try:
            return _DECODER.decode(text)
        except json.JSONDecodeError:
            return _DECODER.decode(_EXTRAS.sub(lambda found: found[1] or " " * len(found[0]), text))
    except json.JSONDecodeError as error:
        mend = "Write each backslash twice." if "escape" in error.msg else "Mend it or delete it."
        what = error.msg.removesuffix(" at")
        raise BadJson(f"this is not valid JSON ({what} at column {error.colno}). {mend}", error.pos) from None
    except BadJson:
        raise
    except ValueError:
        raise BadJson("a number has too many digits. Put it in quotes.") from None


def skip(text: str, position: int) -> int:
    """Where the next value starts."""
    filler = _FILLER.match(text, position)
    return filler.end() if filler else position


def end_of(text: str, start: int, max_depth: int = MAX_DEPTH) -> int:
    """Where the value at `start` ends, found without building it."""
    if text[start : start + 1] not in ("[", "{"):
        scalar = _SCALAR.match(text, start)
        if scalar is None:
            raise BadJson("this is not valid JSON (a value is missing). Mend it.", start)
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
    """The key, start and end of each value in the object or array at `start`. An array's keys are empty."""
    closer = "]" if text[start] == "[" else "}"
    position = skip(text, start + 1)
    while text[position : position + 1] != closer:
        if position == len(text):
            raise BadJson(_UNCLOSED, start)
        key = ""
        if closer == "}":
            found = _KEY.match(text, position)
            if found is None:
                raise BadJson("this is not valid JSON (a key in double quotes is missing). Mend it.", position)
            key, position = parse(found[1]), found.end()
        end = end_of(text, position, max_depth)
        yield key, position, end
        position = skip(text, end)
