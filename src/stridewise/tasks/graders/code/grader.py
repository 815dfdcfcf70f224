"""Grade programs, and predictions of a function's output or input."""

import ast
import re
import textwrap
import warnings
from collections.abc import Mapping
from typing import Any

from stridewise.core.problems import Problem
from stridewise.tasks.graders.code.execution import call_of
from stridewise.tasks.graders.markers import AnswerText, marked_answer, tagged
from stridewise.tasks.graders.work import CodeJob

_LONGEST_SOURCE = 200_000
_FENCE = re.compile(r"^[^`\n]{0,200}?```+[ \t]*([\w+-]*)[ \t\r]*$", re.MULTILINE)
_DEFINED = re.compile(r"(?:\b(?:def|class) +|^(?=\w+ *= *lambda))(\w+)", re.MULTILINE)
_TESTING = re.compile(r"\b(?:unittest|pytest|subprocess|def (?:run_)?test)|sys\.stdin *= *(?:io\.)?StringIO")
_NO_VALUE = object()
_CHECKING_NOTHING = ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom | ast.Assign


def _parse(source: str, mode: str = "eval") -> Any:
    """Return the syntax tree, or None. Parsing runs nothing."""
    if len(source) > _LONGEST_SOURCE:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source, mode=mode)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _blocks(reply: AnswerText) -> list[str]:
    """Return the fenced blocks that may be Python, in order. If the last was cut off, none counts."""
    blocks, fences = [], list(_FENCE.finditer(reply.text))
    if len(fences) % 2 and reply.cut_off:
        return []
    for place in range(0, len(fences), 2):
        end = reply.text.index("```", fences[place + 1].start()) if place + 1 < len(fences) else len(reply.text)
        if fences[place][1].lower() in ("", "py", "python", "python3"):
            blocks.append(textwrap.dedent(reply.text[fences[place].end() : end]).strip("\r\n"))
    return [block for block in blocks if block.strip()]


def find_program(reply: AnswerText) -> str | None:
    """Return the last block that is a program, and not just its tests or an example of its use or output."""
    inside = tagged(reply.text)
    if blocks := _blocks(AnswerText(inside) if inside else reply):
        programs = [block for block in blocks if re.search(r"\b(?:def|class|lambda)\b|input\(|stdin|open\(0", block)]
        programs = _solutions(programs, reply.problem.grading if reply.problem else {}) or programs
        return (programs or [block for block in blocks if "print" in block] or blocks)[-1]
    if inside:
        return inside
    bare = textwrap.dedent(reply.text).strip()
    return bare if not (reply.strict or reply.cut_off) and "(" in bare and _parse(bare, "exec") else None


def _solutions(programs: list[str], grading: Mapping[str, Any]) -> list[str]:
    """Return the programs that define a name which the tests need, or else those that are not tests themselves."""
    asserts = "\n".join(map(str, grading.get("asserts") or ()))
    needed = {grading.get("function"), *re.findall(r"\w+", asserts)} - set(_DEFINED.findall(asserts))
    defining = [program for program in programs if needed & set(_DEFINED.findall(program))]
    return defining or [program for program in programs if not _TESTING.search(program)]


def compare_program(problem: Problem, program: str) -> CodeJob:
    grading = problem.grading
    return CodeJob(
        program,
        tests=grading.get("tests") or (),
        function=grading.get("function"),
        asserts=grading.get("asserts") or (),
        preamble=grading.get("preamble") or "",
    )


def program_fault(problem: Problem) -> str | None:
    tests, asserts = problem.grading.get("tests") or (), problem.grading.get("asserts") or ()
    if not tests and not asserts:
        return "it has no tests"
    for number, test in enumerate(tests, start=1):
        if not isinstance(test, Mapping) or not all(isinstance(test.get(key), str) for key in ("input", "output")):
            return f"test {number} needs an input and an output, both as text"
        if problem.grading.get("function"):
            try:
                call_of(test["input"], test["output"])
                call_of("", test.get("or_output", "null"))
            except ValueError as error:
                return f"test {number}: {error}"
    if isinstance(asserts, str) or not all(isinstance(check, str) and _parse(check, "exec") for check in asserts):
        return "its asserts are not a list of Python statements"
    statements = [statement for check in asserts for statement in _parse(check, "exec").body]
    if not tests and all(isinstance(statement, _CHECKING_NOTHING) for statement in statements):
        return "its tests are defined but never called"
    return None


def _prediction(reply: AnswerText) -> str | None:
    """Return the text that holds a prediction. CRUXEval's own prompts ask for an assertion between [ANSWER] tags."""
    _, opened, rest = reply.text.rpartition("[ANSWER]")
    if opened:
        text, closed, _ = rest.partition("[/ANSWER]")
        text = text if closed or not reply.cut_off else ""
    elif marked := marked_answer(reply):
        fenced = _blocks(AnswerText(reply.text, reply.cut_off)) if reply.text.endswith(marked.following) else []
        text = fenced[-1] if fenced and not marked.enclosed and marked.text in fenced[-1] else marked.text
    elif reply.cut_off or reply.strict:
        return None
    else:
        text = reply.text.partition("[/ANSWER]")[0]
        assertions = re.findall(r"assert f\(.*", text)
        text = assertions[-1] if assertions else text
    text = (_blocks(AnswerText(text)) or [text])[-1].strip()
    for candidate in (text, text.removesuffix(".").strip("*$`"), _without_latex(text)):
        if _parse(candidate, "exec"):
            return candidate or None
    return text or None


def _without_latex(text: str) -> str:
    text = re.sub(r"\\(?:text|texttt|mathrm)\{([^{}]*)\}", r"\1", text)
    return re.sub(r"\\([{}_%#&$ ])", r"\1", text).strip("$")


def _sides(text: str) -> tuple[str | None, str]:
    """Return the call and the value of `assert f(...) == value`, or no call and the whole text."""
    tree = _parse(text, "exec")
    statement = tree.body[-1] if tree and tree.body else None
    test = statement.test if isinstance(statement, ast.Assert) else getattr(statement, "value", None)
    if isinstance(test, ast.Compare) and len(test.ops) == 1 and isinstance(test.ops[0], ast.Eq) and _calls_f(test.left):
        call, value = (ast.get_source_segment(text, side) or "" for side in (test.left, test.comparators[0]))
        return call, value
    return None, text


def _calls_f(node: Any) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "f"


def _literal(source: str) -> Any:
    try:
        return ast.literal_eval(tree) if (tree := _parse(source)) else _NO_VALUE
    except (ValueError, TypeError, RecursionError, OverflowError):
        return _NO_VALUE


def find_output(reply: AnswerText) -> str | None:
    text = _prediction(reply)
    return text and _sides(text)[1]


def compare_output(problem: Problem, answer: str) -> bool | CodeJob:
    """An expression such as `'ab' * 3` is evaluated without the function, which would give the answer away."""
    gold, value = _literal(problem.answer.strip()), _literal(answer)
    if gold is not _NO_VALUE and value is not _NO_VALUE:
        return bool(gold == value)
    tree = _parse(answer)
    if tree is None or any(isinstance(node, ast.Lambda | ast.BoolOp) or _calls_f(node) for node in ast.walk(tree)):
        return False
    return CodeJob("", asserts=[f"assert ({problem.answer}\n) == ({answer}\n)"])


def output_fault(problem: Problem) -> str | None:
    return None if _parse(problem.answer.strip()) else "it is not a Python value"


def find_input(reply: AnswerText) -> str | None:
    """Return the arguments, whether they are given alone, in a call or in an assertion."""
    text = _prediction(reply)
    if text is None:
        return None
    call = _sides(text)[0] or text
    tree = _parse(call)
    return (call[call.index("(") + 1 : call.rindex(")")].strip() or "f()") if tree and _calls_f(tree.body) else text


def compare_input(problem: Problem, answer: str) -> bool | CodeJob:
    call = "f()" if answer == "f()" else f"f({answer}\n)"
    tree = _parse(call)
    if tree is None or not _calls_f(tree.body):  # an answer such as `1) or (True` escapes from the call
        return False
    return CodeJob(problem.grading["code"], asserts=[f"assert {call} == ({problem.grading['output']}\n)"])


def input_fault(problem: Problem) -> str | None:
    missing = [key for key in ("code", "output") if not isinstance(problem.grading.get(key), str)]
    return f"it has no {missing[0]}" if missing else None
