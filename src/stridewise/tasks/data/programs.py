"""Reads the tests of a programming problem into the form that the `code` grader takes."""

import ast
import base64
import builtins
import json
import pickletools
import re
import warnings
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
        return {"asserts": [*_setup(columns), *tests, *_calls("\n".join(tests), cell_text(function))]}
    if isinstance(tests, list) and all(isinstance(t, Mapping) and {"input", "output"} <= t.keys() for t in tests):
        return {"tests": [_test(test, bool(function)) for test in tests], "function": cell_text(function) or None}
    raise Unusable(_UNREADABLE)


def _setup(columns: Mapping[str, Any]) -> list[str]:
    """Return the code that the asserts rely on. It runs after the program, whose classes it may use."""
    values = [nested(optional(columns, name)) for name in ("test_imports", "test_setup_code", "setup_code")]
    parts = [part for value in values for part in (value if isinstance(value, list) else [value])]
    return [str(part) for part in parts if isinstance(part, str) and part.strip()]


def _calls(source: str, function: str) -> list[str]:
    """Return a call of each test that is only defined: HumanEval's `check(candidate)`, or pytest's `test_x()`."""
    calls = []
    for name, parameter in re.findall(r"(?m)^def (check|test\w*)\((\w*)\)", source):
        if len(re.findall(rf"\b{name}\(", source)) == 1 and (function or not parameter):
            calls.append(f"{name}({function if parameter else ''})")
    return calls


def with_interface(question: str, grading: Mapping[str, Any], columns: Mapping[str, Any]) -> str:
    """Append the starter code, and the name of the tested function if the question does not give it."""
    if (starter := cell_text(optional(columns, "starter_code"))) and starter not in question:
        question += f"\n\nComplete this code:\n```python\n{starter}\n```"
    asserts = grading.get("asserts", ())
    function = grading.get("function") or (asserts and cell_text(optional(columns, "entry_point")))
    names = [function] if function else _undefined("\n".join(asserts))
    missing = [name for name in names if not _mentions(question, name)]
    if not missing:
        return question
    lines = [line for test in asserts for line in test.splitlines() if line.startswith("assert")]
    examples = [line for line in lines if f"{missing[0]}(" in line]
    example = f" One test is:\n{examples[0]}" if len(examples) > 1 else ""  # A sole test would give itself away.
    return f"{question}\n\nThe tests call {', '.join(f'`{name}`' for name in missing)}.{example}"


def _undefined(source: str) -> list[str]:
    """Return the functions that the tests call and that only the program can define."""
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []  # The grader reports it.
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    own |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module != "solution"]
    own |= {alias.asname or alias.name for node in imports for alias in node.names}
    called = [node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)]
    return [name for name in dict.fromkeys(called) if name not in own and not hasattr(builtins, name)]


def _mentions(question: str, name: str) -> bool:
    """A name that is a plain word, such as `add`, counts only where it is written as code or as a name."""
    if not (name.isalpha() and name.islower()):
        return name in question
    return bool(re.search(rf"\b{name}\(|(?:[`'\"*]|\b(?:function|called|named|[Dd]efine|[Ww]rite) ){name}\b", question))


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
