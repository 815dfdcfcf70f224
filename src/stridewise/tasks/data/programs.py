"""Reads the tests of a programming problem into the form that the `code` grader takes."""

import base64
import json
import pickletools
import zlib
from collections.abc import Mapping
from typing import Any

from stridewise.tasks.data.fields import Unusable, nested, optional
from stridewise.tasks.data.readers.cells import cell_text

MAX_TESTS = 2**29
"""One problem's tests may have at most this many bytes, packed or not."""
_STRING_OPS = {"UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"}
_FRAMING_OPS = {"PROTO", "FRAME", "MEMOIZE", "PUT", "BINPUT", "STOP"}
_UNREADABLE = (
    'its tests cannot be read. Give a list of {"input": "...", "output": "..."}, or a list of assert statements.'
)


def grading_of(tests: Any, columns: Mapping[str, Any]) -> dict[str, Any]:
    """Read tests from a list of inputs and outputs, two parallel lists of them, or assert statements."""
    tests = nested(tests)
    metadata = nested(optional(columns, "metadata"))
    function = optional(columns, "function", "fn_name", "func_name", "entry_point")
    function = function or (metadata.get("func_name") if isinstance(metadata, Mapping) else None)
    if isinstance(tests, Mapping):
        function = tests.get("fn_name") or function
        inputs, outputs = tests.get("inputs"), tests.get("outputs")
        if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
            raise Unusable(_UNREADABLE)
        tests = [{"input": given, "output": due} for given, due in zip(inputs, outputs, strict=True)]
    if isinstance(tests, str) and "assert" in tests:
        tests = [tests]
    if not tests:
        return {"tests": [], "function": None}
    if isinstance(tests, list) and all(isinstance(test, str) for test in tests):
        return {"asserts": tests}
    if isinstance(tests, list) and all(isinstance(t, Mapping) and {"input", "output"} <= t.keys() for t in tests):
        return {"tests": [_test(test, bool(function)) for test in tests], "function": cell_text(function) or None}
    raise Unusable(_UNREADABLE)


def _test(test: Mapping[str, Any], call: bool) -> dict[str, str]:
    """Return a test as text. A call's input is its arguments in JSON, one to a line."""
    given, due = test["input"], test["output"]
    write = json.dumps if call else str
    if not isinstance(given, str):
        given = "\n".join(map(write, given if isinstance(given, list) else [given]))
        if call:
            due = json.dumps(due)
    if not isinstance(due, str):
        due = "\n".join(map(str, due)) if isinstance(due, list) and not call else write(due)
    return {"input": given, "output": due}


def unpacked(value: Any) -> list[Any]:
    """Read LiveCodeBench's tests: JSON, or base64 of zlib of a pickle of JSON. The pickle is parsed and never run."""
    tests = nested(value) or []
    if isinstance(tests, str):
        try:
            data = zlib.decompressobj().decompress(base64.b64decode(tests), MAX_TESTS)
            tests = nested(_pickled_string(data))
        except (ValueError, zlib.error) as error:
            raise Unusable(f"its packed tests cannot be read ({error}). Download the file again.") from None
    if not isinstance(tests, list):
        raise Unusable(_UNREADABLE)
    return tests


def _pickled_string(data: bytes) -> str:
    strings: list[str] = []
    for op, argument, _ in pickletools.genops(data):
        if op.name in _STRING_OPS and not strings:
            strings.append(str(argument))
        elif op.name not in _FRAMING_OPS:
            raise ValueError(f"the pickle holds more than one string: {op.name}")
    return "".join(strings)
