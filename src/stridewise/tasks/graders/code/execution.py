"""Run a program's tests. Outputs are compared here, where the program cannot reach."""

import ast
import json
import math
import re
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from stridewise.core.verdicts import Reason, Verdict
from stridewise.tasks.graders.code.asserts import withhold_expected
from stridewise.tasks.graders.code.sandbox import Sandbox, ask
from stridewise.tasks.graders.work import CodeJob

_CLOSE = 1e-6
_DECIMAL = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?")
Check = Callable[[dict[str, Any]], bool]


def run_tests(job: CodeJob, sandbox: Sandbox, cancelled: threading.Event) -> Verdict:
    """Stop at the first test that fails. Raise OSError if the runner cannot start."""
    with sandbox.runner(cancelled) as runner:
        for number, (request, check) in enumerate(_requests(job), start=1):
            request |= {"preamble": job.preamble, "program": job.program}
            reply = ask(runner, request, sandbox.seconds, cancelled)
            if "limit" in reply:
                return Verdict.of(Reason.TIME_OUT, detail=f"test {number}: out of {reply['limit']}")
            if "error" in reply or not check(reply):
                return Verdict.of(Reason.WRONG, detail=f"test {number}: {reply.get('error', 'wrong output')}")
    return Verdict.of(Reason.RIGHT)


def _requests(job: CodeJob) -> Iterator[tuple[dict[str, Any], Check]]:
    for test in job.tests:
        if job.function:
            arguments, expected = call_of(test["input"], test["output"])
            accepted = [expected, _value(test["or_output"])] if "or_output" in test else [expected]
            yield {"function": job.function, "arguments": arguments}, partial(_returned, accepted)
        else:
            yield {"stdin": test["input"]}, partial(_printed, test["output"])
    if job.asserts:
        token = secrets.token_hex(8)
        asserts, withheld = withhold_expected(tuple(job.asserts))
        yield {"asserts": asserts, "token": token}, partial(_passed, token, withheld)


def call_of(arguments: str, expected: str) -> tuple[list[Any], Any]:
    """A call-style test has one argument on each line. Raise ValueError if a value cannot be read."""
    return [_value(line) for line in arguments.split("\n") if line.strip()], _value(expected)


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        try:
            return json.loads(json.dumps(ast.literal_eval(text.strip())))
        except (ValueError, SyntaxError, TypeError):
            raise ValueError(f"{text[:40]!r} is neither JSON nor a Python literal") from None


def _passed(token: str, withheld: Sequence[str], reply: dict[str, Any]) -> bool:
    expected = [[place, text] for place, text in enumerate(withheld)]
    return reply.get("passed") == token and reply.get("observed") == expected


def _returned(accepted: Sequence[Any], reply: dict[str, Any]) -> bool:
    return "returned" in reply and any(_same_value(expected, reply["returned"]) for expected in accepted)


def _same_value(expected: Any, value: Any) -> bool:
    if isinstance(expected, list) and isinstance(value, list):
        return len(expected) == len(value) and all(map(_same_value, expected, value))
    if isinstance(expected, float) and isinstance(value, int | float) and abs(value) < 1e300:
        return math.isclose(expected, value, rel_tol=_CLOSE, abs_tol=_CLOSE)
    return bool(expected == value)


def _printed(expected: str, reply: dict[str, Any]) -> bool:
    wanted, lines = ([line.split() for line in text.strip().split("\n")] for text in (expected, reply["printed"]))
    return len(wanted) == len(lines) and all(
        len(left) == len(right) and all(map(_same_word, left, right)) for left, right in zip(wanted, lines, strict=True)
    )


def _same_word(expected: str, word: str) -> bool:
    """Only an expected number with a decimal point may be matched approximately."""
    if expected == word:
        return True
    numeric = "." in expected and _DECIMAL.fullmatch(expected) and _DECIMAL.fullmatch(word)
    return bool(numeric) and _same_value(float(expected), float(word))
