"""Reads the tests of a programming problem into the form that the `code` grader takes.

The published forms are the parallel lists of APPS and TACO, tests as the gold (Eurus, Code-R1, Skywork-OR1), the nested
tests of Open R1 and NeMo Gym, the three lists of CodeContests, LeetCodeDataset's keyword inputs, and BigCodeBench's
`unittest.TestCase`. Only the tests that a file states are run: MBPP+'s `plus_input` has no outputs, so its `assertion`
column counts alone.
"""

import base64
import json
import pickletools
import re
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from stridewise.tasks.data.fields import Unusable, nested, optional
from stridewise.tasks.data.python_source import are_asserts, keyword_arguments, missing_calls, undefined_functions
from stridewise.tasks.data.readers.cells import cell_text
from stridewise.tasks.data.readers.names import TESTS
from stridewise.utils.errors import quoted

MAX_TESTS = 2**29
"""One problem's tests may have at most this many bytes, packed or not."""
_STRING_OPS = {"UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"}
_FRAMING_OPS = {"PROTO", "FRAME", "MEMOIZE", "PUT", "BINPUT", "STOP"}
_HOLDERS = (*TESTS, "assert_case", "functional", "pytest")
"""An object may have its tests under one of these keys."""
_OUTPUTS = ("output", "expected_output", "expected")
_UNREADABLE = (
    'its tests cannot be read. Give a list of {"input": "...", "output": "..."}, or a list of assert statements.'
)


def grading_of(tests: Any, columns: Mapping[str, Any]) -> dict[str, Any]:
    """Read tests from a list of inputs and outputs, two parallel lists of them, or assert statements."""
    tests = _parsed(tests)
    if isinstance(tests, Mapping):
        return _grading_of_object(tests, columns)
    if isinstance(tests, str) and "assert" in tests:
        tests = [tests]
    if not tests:
        return {"tests": [], "function": None}
    function = _function(columns)
    if isinstance(tests, list) and all(isinstance(test, str) for test in tests):
        return {"asserts": [*_setup(columns), *tests, *missing_calls("\n".join(tests), function)]}
    if isinstance(tests, list) and all(map(_is_test, tests)):
        return _grading_of_pairs(tests, function, columns)
    raise Unusable(_UNREADABLE)


def tests_in_gold(gold: Any) -> Any:
    """Return the tests that a gold holds, as in the code sets for verl, or None if it is an ordinary answer."""
    if isinstance(gold, str) and gold[:1].isalnum() and "assert" not in gold:
        return None
    gold = _parsed(gold)
    if isinstance(gold, str):
        return gold if are_asserts([gold]) else None
    if isinstance(gold, Mapping):
        if gold.get("ground_truth") is not None:
            return tests_in_gold(gold["ground_truth"])
        has_pairs = isinstance(gold.get("inputs"), list) and isinstance(gold.get("outputs"), list)
        return gold if has_pairs or any(gold.get(key) for key in _HOLDERS) else None
    if isinstance(gold, list) and len(gold) == 1 and isinstance(gold[0], str):
        return tests_in_gold(gold[0])
    if isinstance(gold, list) and gold and all(map(_is_test, gold)):
        return gold
    return gold if isinstance(gold, list) and are_asserts(gold) else None


def is_by_keyword(tests: Any) -> bool:
    """Return whether the inputs are written as keyword arguments, such as `nums = [1, 2], k = 3`."""
    tests = _parsed(tests)
    return isinstance(tests, list) and any(_is_test(test) and keyword_arguments(test["input"]) for test in tests[:5])


def joined(gradings: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Join a problem's public, private and generated tests."""
    if len(gradings) == 1:
        return gradings[0]
    return {"tests": [test for grading in gradings for test in grading.get("tests", ())], "function": None}


def _parsed(value: Any) -> Any:
    """Parse JSON text, which some sets have encoded twice."""
    if isinstance(value, str) and value.startswith(('"{', '"[')):
        with suppress(ValueError):
            value = json.loads(value)
    return nested(value)


def _is_test(value: Any) -> bool:
    return isinstance(value, Mapping) and "input" in value and not value.keys().isdisjoint(_OUTPUTS)


def _function(columns: Mapping[str, Any]) -> str:
    """Return the name of the tested function, from a record or from one of its tests."""
    metadata = nested(optional(columns, "metadata"))
    function = optional(columns, "function", "fn_name", "func_name", "entry_point")
    return cell_text(function or (metadata.get("func_name") if isinstance(metadata, Mapping) else None))


def _grading_of_object(suite: Mapping[str, Any], columns: Mapping[str, Any]) -> dict[str, Any]:
    """Read an object with parallel lists of inputs and outputs, or with its tests under one of the usual keys."""
    if not cell_text(suite.get("language") or "python").lower().startswith("py"):
        raise Unusable(f"its tests are for {quoted(cell_text(suite['language']))}, and only Python is run.")
    if function := suite.get("fn_name") or suite.get("entry_point"):
        columns = {**columns, "function": function}
    parts = (suite.get(key) for key in _HOLDERS)
    if held := next((part for part in parts if isinstance(part, str | list | dict) and any(part)), None):
        preamble = suite.get("import_prefix")
        return grading_of(held, columns) | ({"preamble": preamble} if preamble else {})
    inputs = suite.get("inputs", suite.get("input"))
    outputs = suite.get("outputs", suite.get("output"))
    if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
        raise Unusable(_UNREADABLE)
    pairs = zip(inputs, outputs, strict=True)
    return grading_of([{"input": i, "output": o, "fn_name": suite.get("fn_name")} for i, o in pairs], columns)


def _grading_of_pairs(tests: list[Any], function: str, columns: Mapping[str, Any]) -> dict[str, Any]:
    function = function or _function(tests[0])
    inputs = [test["input"] for test in tests]
    outputs = [next(test[key] for key in _OUTPUTS if key in test) for test in tests]
    pairs = zip(inputs, outputs, strict=True)
    if function and is_by_keyword(tests):
        function = function.removeprefix("Solution().")
        starter = cell_text(optional(columns, "starter_code"))
        return {"tests": [_keyword_test(*pair, starter) for pair in pairs], "function": function}
    # APPS and TACO put most returned values in a list of one, and accept the value or the list.
    if tests[0].get("fn_name") and all(isinstance(output, list) and len(output) == 1 for output in outputs):
        either = [
            _test(arguments, output, call=True) | {"output": json.dumps(output[0]), "or_output": json.dumps(output)}
            for arguments, output in pairs
        ]
        return {"tests": either, "function": function}
    return {"tests": [_test(*pair, call=bool(function)) for pair in pairs], "function": function or None}


def _keyword_test(arguments: Any, output: Any, starter: str) -> dict[str, str]:
    """Return a test whose arguments are in the order of the starter code. Its output may be a text with no quotes."""
    keywords = keyword_arguments(arguments)
    if not keywords:
        raise Unusable(f"a test's input, {quoted(cell_text(arguments))}, is no list of keyword arguments. Fix it.")
    signature = starter.rpartition("def ")[2].partition("(")[2]
    parameters = re.findall(r"\w+", signature)
    names = sorted(keywords, key=parameters.index) if keywords.keys() <= set(parameters) else list(keywords)
    is_literal = isinstance(output, str) and re.match(r"""[-\d\[({]|(?i:true|false|none|null)$""", output)
    is_quoted = isinstance(output, str) and re.fullmatch(r"""(["']).*\1""", output)
    if not (is_quoted or (is_literal and not re.search(r"-> ?str\b", signature))):
        output = json.dumps(output)
    return {"input": "\n".join(keywords[name] for name in names), "output": output}


def _setup(columns: Mapping[str, Any]) -> list[str]:
    """Return the code that the asserts rely on. It runs after the program, whose classes it may use."""
    values = [nested(optional(columns, name)) for name in ("test_imports", "test_setup_code", "setup_code")]
    parts = [part for value in values for part in (value if isinstance(value, list) else [value])]
    return [str(part) for part in parts if isinstance(part, str) and part.strip()]


def with_interface(question: str, grading: Mapping[str, Any], columns: Mapping[str, Any]) -> str:
    """Append the starter code, and the name of the tested function if the question does not give it."""
    if (starter := cell_text(optional(columns, "starter_code"))) and starter not in question:
        question += f"\n\nComplete this code:\n```python\n{starter}\n```"
    asserts = grading.get("asserts", ())
    function = grading.get("function") or (asserts and cell_text(optional(columns, "entry_point")))
    names = [function] if function else undefined_functions("\n".join([grading.get("preamble", ""), *asserts]))
    missing = [name for name in names if not _mentions(question, name)]
    if not missing:
        return question
    lines = [line for test in asserts for line in test.splitlines() if line.startswith("assert")]
    examples = [line for line in lines if f"{missing[0]}(" in line]
    example = f" One test is:\n{examples[0]}" if len(examples) > 1 else ""  # A sole test would give itself away.
    return f"{question}\n\nThe tests call {', '.join(f'`{name}`' for name in missing)}.{example}"


def _mentions(question: str, name: str) -> bool:
    """A name that is a plain word, such as `add`, counts only where it is written as code or as a name."""
    if not (name.isalpha() and name.islower()):
        return name in question
    return bool(re.search(rf"\b{name}\(|(?:[`'\"*]|\b(?:function|called|named|[Dd]efine|[Ww]rite) ){name}\b", question))


def _test(arguments: Any, expected: Any, call: bool) -> dict[str, str]:
    """Return a test as text. A call's input is its arguments in JSON, one to a line."""
    write = json.dumps if call else str
    if not isinstance(arguments, str):
        arguments = "\n".join(map(write, arguments if isinstance(arguments, list) else [arguments]))
        if call:
            expected = json.dumps(expected)
    if not isinstance(expected, str):
        expected = "\n".join(map(str, expected)) if isinstance(expected, list) and not call else write(expected)
    return {"input": arguments, "output": expected}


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
