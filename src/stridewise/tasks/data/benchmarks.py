"""The named benchmarks: one table, and a function for each whose records are not a plain question and answer."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from stridewise.core.types import Message, Problem
from stridewise.tasks.data import programs, visual
from stridewise.tasks.data.fields import LeftOut, Unusable, nested, optional, required
from stridewise.tasks.data.readers.cells import Row, cell_text
from stridewise.utils.errors import InputError, quoted, suggest


@dataclass(frozen=True)
class Benchmark:
    name: str
    hub: str
    """`owner/name` or `owner/name:config`; empty if there is no hub copy."""
    grader: str
    instruction: str
    """Follows each question, after an empty line. Where `build` finds options, a letter is asked for instead."""
    build: Callable[[Row], Problem] | None = None
    """Makes a row's problem, where the usual layouts do not."""
    finish: Callable[[Problem], Problem] | None = None
    """Adds what the usual layouts leave out."""
    files: str | None = None
    """The hub's files to read, where `datasets` cannot load it whole."""
    signature: tuple[str, ...] = ()
    """Columns by which a file is known to be in this layout, and can be in no other."""
    split: str | None = None
    """The one to evaluate on, where that is not `test`."""

    def instructed(self, problem: Problem) -> Problem:
        if self.finish:
            problem = self.finish(problem)
        if _INSTRUCTED.search(problem.question):
            return problem
        instruction = _LETTER if problem.grader == "choice" and self.build else self.instruction
        asked = replace(problem.messages[-1], content=f"{problem.question}\n\n{instruction}")
        return replace(problem, messages=(*problem.messages[:-1], asked))


_INSTRUCTED = re.compile(r'\\boxed\{\}|after "####"|# YOUR CODE HERE\n|following starter code')
"""A converted copy that already says how to answer is left as it is."""


def _problem(row: Row, question: str, answer: str, grader: str, grading: Mapping[str, Any]) -> Problem:
    return Problem(row.where, (Message("user", question),), answer, grader, grading, row.columns)


def _olympiad(problem: Problem) -> Problem:
    context, unit, error = (cell_text(optional(problem.columns, name)) for name in ("context", "unit", "error"))
    question = "\n\n".join(filter(None, [context, problem.question]))
    grading: dict[str, Any] = {}
    if cell_text(optional(problem.columns, "is_multiple_answer")).lower() == "true":
        question += "\n\nThere are several answers: give them all, separated by commas."
    if unit:
        grading["unit"] = unit
    try:  # several answers may each have their own; the tightest holds for all
        if tolerances := [float(part) for part in error.split(",") if part.strip()]:
            grading["tolerance"] = min(tolerances)
    except ValueError:
        raise Unusable(f"its tolerance, {quoted(error)}, is no number. Mend the column 'error'.") from None
    return replace(problem, messages=(*problem.messages[:-1], Message("user", question)), grading=grading)


def _yes_or_no(problem: Problem) -> Problem:
    for answer, alias, digit in ("yes", "true", "1"), ("no", "false", "0"):
        if problem.answer.lower() in (answer, alias, digit):
            return replace(problem, answer=answer)
    raise Unusable(f"its answer, {quoted(problem.answer)}, is neither yes nor no. Mend it.")


def _table(row: Row) -> Problem:
    kind, subkind = (cell_text(required(row.columns, name)) for name in ("qtype", "qsubtype"))
    if kind == "Visualization" or subkind in ("DescriptiveAnalysis", "AnomalyDetection", "CausalAnalysis"):
        raise LeftOut(subkind)
    table = nested(required(row.columns, "table"))
    if isinstance(table, Mapping) and all(isinstance(table.get(part), list) for part in ("columns", "data")):
        lines = [json.dumps(line, ensure_ascii=False, default=str) for line in [table["columns"], *table["data"]]]
    else:
        raise Unusable('its table cannot be read. Write it as {"columns": [...], "data": [[...], ...]}.')
    question = "\n".join(["A table, with its header first:", *lines, "", cell_text(required(row.columns, "question"))])
    answer = cell_text(required(row.columns, "answer"))
    return _problem(row, question, answer, "table", {"qtype": kind, "qsubtype": subkind})


def _call(row: Row) -> tuple[str, str, str]:
    """CRUXEval's function, arguments and result. A function may take no arguments."""
    code, result = (str(required(row.columns, name)) for name in ("code", "output"))
    given = optional(row.columns, "input")
    return code, "" if given is None else str(given), result


def _predict_output(row: Row) -> Problem:
    code, given, result = _call(row)
    question = f"```python\n{code}\n```\n\nWhat does `f({given})` return?"
    return _problem(row, question, result, "code-output", {"code": code, "input": given})


def _predict_input(row: Row) -> Problem:
    code, given, result = _call(row)
    question = f"```python\n{code}\n```\n\nFind arguments for which `f` returns `{result}`."
    return _problem(row, question, given, "code-input", {"code": code, "output": result})


def _contest(row: Row) -> Problem:
    question = str(required(row.columns, "question_content", "prompt", "question"))
    if starter := optional(row.columns, "starter_code"):
        question += f"\n\nComplete this code:\n```python\n{starter}\n```"
    elif optional(row.columns, "question_content"):
        question += "\n\nThe program reads standard input and writes standard output."
    parts = [programs.unpacked(optional(row.columns, f"{kind}_test_cases")) for kind in ("public", "private")]
    return _problem(row, question, "", "code", programs.grading_of(parts[0] + parts[1], row.columns))


_BOX = "Work it out step by step, and put the final answer in \\boxed{}."
_LETTER = "Work it out step by step, and put the letter of the right option in \\boxed{}."
_VERDICT = "Work it out step by step, and put proved, disproved or unknown in \\boxed{}."
_YES_NO = "Work it out step by step, and put yes or no in \\boxed{}."
_CELLS = (
    'Work it out step by step. End with a line "Final Answer: " and the answer alone, as short as it can be, '
    "with commas between its parts."
)
_VALUE = "Work it out step by step, and put the value, as a Python literal, between <answer> and </answer>."
_ARGUMENTS = "Work it out step by step, and put the call, such as f(1, 'a'), between <answer> and </answer>."
_PROGRAM = "Solve it in Python, and end with the whole program in one ```python block."

BENCHMARKS = (
    Benchmark("gsm8k", "openai/gsm8k:main", "math", _BOX),
    Benchmark("math", "DigitalLearningGmbH/MATH-lighteval:default", "math", _BOX),
    Benchmark("math500", "HuggingFaceH4/MATH-500", "math", _BOX),
    Benchmark("aime24", "Maxwell-Jia/AIME_2024", "math", _BOX),
    Benchmark("aime25", "yentinglin/aime_2025:default", "math", _BOX),
    Benchmark("amc23", "math-ai/amc23", "math", _BOX),
    Benchmark("minerva", "math-ai/minervamath", "math", _BOX),
    Benchmark("olympiadbench", "knoveleng/OlympiadBench", "math", _BOX, finish=_olympiad),
    Benchmark("gpqa", "Idavidrein/gpqa:gpqa_diamond", "choice", _LETTER),
    Benchmark("boardgameqa", "tasksource/Boardgame-QA", "text", _VERDICT),
    Benchmark("strategyqa", "ChilleD/StrategyQA", "text", _YES_NO, finish=_yes_or_no),
    Benchmark(
        "tablebench",
        "Multilingual-Multimodal-NLP/TableBench",
        "table",
        _CELLS,
        build=_table,
        files="TableBench.jsonl",
        signature=("qtype", "qsubtype", "table"),
    ),
    Benchmark(
        "cruxeval",
        "cruxeval-org/cruxeval",
        "code-output",
        _VALUE,
        build=_predict_output,
        signature=("code", "input", "output"),
    ),
    Benchmark("cruxeval-input", "cruxeval-org/cruxeval", "code-input", _ARGUMENTS, build=_predict_input),
    Benchmark(
        "livecodebench",
        "livecodebench/code_generation_lite",
        "code",
        _PROGRAM,
        build=_contest,
        files="test*.jsonl",
        signature=("question_content", "public_test_cases"),
    ),
    Benchmark(
        "mmmu",
        "MMMU/MMMU",
        "math",
        _BOX,
        build=visual.exam_question,
        files="*/validation-*.parquet",
        split="validation",
    ),
    Benchmark("mmmu-pro", "MMMU/MMMU_Pro:standard (10 options)", "choice", _LETTER, build=visual.exam_question),
    Benchmark(
        "emma",
        "luckychao/EMMA",
        "math",
        _BOX,
        build=visual.exam_question,
        files="*/test-*.parquet",
        signature=("pid", "context", "type", "image_1"),
    ),
    Benchmark("nlvr", "", "text", _YES_NO, build=visual.nlvr, signature=("sentence", "identifier", "structured_rep")),
    Benchmark(
        "nlvr2",
        "TIGER-Lab/NLVR2",
        "text",
        _YES_NO,
        build=visual.nlvr2,
        signature=("sentence", "identifier", "left_url"),
    ),
)
_ALSO = {
    "cruxevalo": "cruxeval",
    "cruxevaloutput": "cruxeval",
    "cruxevali": "cruxevalinput",
    "gpqadiamond": "gpqa",
    "minervamath": "minerva",
}


def _key(name: str) -> str:
    """`MATH-500` is `math500`, and `AIME 2024` is `aime24`."""
    key = re.sub(r"20(?=\d\d$)", "", re.sub(r"[\s_-]", "", name.lower()))
    return _ALSO.get(key, key)


def find_benchmark(name: str) -> Benchmark | None:
    return next((benchmark for benchmark in BENCHMARKS if _key(benchmark.name) == _key(name)), None)


def benchmark_named(name: str) -> Benchmark:
    found = find_benchmark(name)
    if found is None:
        raise InputError(f"There is no benchmark {quoted(name)}. {suggest(name, (b.name for b in BENCHMARKS))}")
    return found


def benchmark_at(source: str) -> Benchmark | None:
    """The benchmark whose hub copy this is, with whichever config."""
    repository = source.partition(":")[0].lower()
    return next((b for b in BENCHMARKS if b.hub and b.hub.partition(":")[0].lower() == repository), None)
