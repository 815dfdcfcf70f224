"""Lists the named benchmarks, with a function for each whose records are not a plain question and answer.

Minerva states no tolerance, so it is graded exactly. OlympiadBench's `error` and `unit` count where a file has them.
TableBench's charts and essays are left out, so its accuracy is not the published overall score. LiveCodeBench's hub
copy has all releases, whose tests are held in memory. GPQA's is gated.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stridewise.core.problems import Message, Problem, with_question
from stridewise.tasks.data import choices, programs
from stridewise.tasks.data.fields import LeftOut, Unusable, nested, optional, required
from stridewise.tasks.data.golds import golds_in, is_words
from stridewise.tasks.data.images import image_columns, images_in
from stridewise.tasks.data.readers.cells import Row, cell_text, find_column
from stridewise.utils.console import note
from stridewise.utils.errors import InputError, quoted, suggest


@dataclass(frozen=True)
class Benchmark:
    name: str
    hub: str
    """The hub copy, as `owner/name` or `owner/name:config`, or empty if there is none."""
    grader: str
    instruction: str
    """The text after each question and an empty line. Where `build` finds options, a letter is asked for instead."""
    build: Callable[[Row], Problem] | None = None
    """A function that makes a row's problem, where the usual layouts do not."""
    finish: Callable[[Problem], Problem] | None = None
    """A function that adds to a problem what the usual layouts leave out."""
    split: str | None = None
    """Evaluation uses this split, where it is not `test`."""

    def instructed(self, problem: Problem) -> Problem:
        if _INSTRUCTED.search(problem.question):
            return problem
        instruction = _LETTER if problem.grader == "choice" and self.build else self.instruction
        return replace(problem, messages=with_question(problem.messages, f"{problem.question}\n\n{instruction}"))


_INSTRUCTED = re.compile(r'\\boxed\{\}|after "####"|# YOUR CODE HERE\n|following starter code')
"""A converted copy that already says how to answer is left as it is."""
_MMMU_ID = re.compile(r"(?:^|[/\\])(?:dev|validation|test)_([A-Za-z_]+)_\d")
_TRUTH = {"true": "yes", "yes": "yes", "1": "yes", "false": "no", "no": "no", "0": "no"}


def _problem(row: Row, question: str, answer: str, grader: str, grading: Mapping[str, Any]) -> Problem:
    return Problem(row.where, (Message("user", question),), answer, grader, grading, row.columns)


def _olympiad(problem: Problem) -> Problem:
    context, unit, error = (cell_text(optional(problem.columns, name)) for name in ("context", "unit", "error"))
    question = "\n\n".join(filter(None, ["" if context in problem.question else context, problem.question]))
    grading: dict[str, Any] = {}
    if cell_text(optional(problem.columns, "is_multiple_answer")).lower() == "true":
        question += "\n\nThere are several answers: give them all, separated by commas."
    if unit:
        grading["unit"] = unit
    try:  # Several answers may each have their own tolerance. The tightest holds for all.
        if tolerances := [float(part) for part in error.split(",") if part.strip()]:
            grading["tolerance"] = min(tolerances)
    except ValueError:
        raise Unusable(f"its tolerance, {quoted(error)}, is no number. Fix the column 'error'.") from None
    return replace(problem, messages=with_question(problem.messages, question), grading=grading)


def _yes_or_no(problem: Problem) -> Problem:
    if problem.answer.lower() not in _TRUTH:
        raise Unusable(f"its answer, {quoted(problem.answer)}, is neither true nor false, nor yes or no. Fix it.")
    return replace(problem, answer=_TRUTH[problem.answer.lower()])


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
    """Return CRUXEval's function, arguments and result. A function may take no arguments."""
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


def _exam(row: Row) -> Problem:
    """Read a multiple-choice or open question. MMMU-Pro's `vision` config has its question in the picture alone."""
    columns = row.columns
    context, question = (cell_text(optional(columns, name)) for name in ("context", "question"))
    if not question and optional(columns, "image"):
        question = "Answer the question in the picture."
    question = "\n\n".join(filter(None, [context, question or required(columns, "question")]))
    golds = golds_in(required(columns, "answer"), worked=False)
    if golds in ([], ["?"]):
        raise Unusable("its answer is withheld. Take a split that has answers, with --set split=validation.")
    subject = cell_text(optional(columns, "subject"))
    if not subject and (named := _MMMU_ID.search(cell_text(optional(columns, "id", "image_1"))[:500])):
        subject = named[1]
    problem = _problem(row, question, golds[0], "math", {})
    if options := choices.read_options(optional(columns, "options")):
        letter = choices.letter_of(golds[0], options, "letter")
        problem = _problem(row, choices.lettered(question, options), letter, "choice", {"options": options})
    elif len(golds) > 1 or is_words(golds[0]):  # A list holds spellings of one answer.
        problem = _problem(row, question, golds[0], "text", {"aliases": golds[1:]})
    return replace(problem, subject=subject.replace("_", " ") or None)


def _nlvr(row: Row) -> Problem:
    """Show the first of a record's six renderings, which differ only in the order of their boxes."""
    problem = _statement(row, "The picture shows three boxes of shapes.")
    if image_columns(tuple(row.columns)):
        return problem
    identifier = cell_text(required(row.columns, "identifier"))
    names = [f"{split}-{identifier}-0.png" for split in ("train", "dev", "test")]
    return replace(problem, images=_beside(row, names, ["images"]))


def _nlvr2(row: Row) -> Problem:
    """Read a record as its makers publish it, or as either hub copy has it."""
    if optional(row.columns, "options"):
        return _exam(row)
    problem = _statement(row, "The first image is the left one, and the second the right.")
    if image_columns(tuple(row.columns)):
        return problem
    pair = cell_text(required(row.columns, "identifier")).rpartition("-")[0]
    split = pair.partition("-")[0]
    folders = ["images", split, f"images/{split}", f"../{split}", f"../images/{split}"]
    left, right = (_beside(row, [f"{pair}-img{side}.png"], folders) for side in (0, 1))
    return replace(problem, images=left + right)


def _statement(row: Row, setting: str) -> Problem:
    sentence = cell_text(required(row.columns, "sentence", "question"))
    label = cell_text(required(row.columns, "label", "answer"))
    return _yes_or_no(_problem(row, f"{setting} Is this statement true?\n\n{sentence}", label, "text", {}))


def _beside(row: Row, names: list[str], folders: Iterable[str]) -> tuple[bytes, ...]:
    """Read the first of the files that is in one of the folders, or in the record's numbered folder within one."""
    inner = cell_text(optional(row.columns, "directory"))
    for path in (Path(folder, part, name) for folder in folders for part in (inner, "") for name in names):
        if (row.folder / path).is_file():
            return tuple(images_in(str(path), row.folder))
    raise Unusable(f"its image, {' or '.join(names)}, is not in {row.folder / 'images' / inner}. Put it there.")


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
    Benchmark("tablebench", "Multilingual-Multimodal-NLP/TableBench", "table", _CELLS, _table),
    Benchmark("cruxeval", "cruxeval-org/cruxeval", "code-output", _VALUE, _predict_output),
    Benchmark("cruxeval-input", "cruxeval-org/cruxeval", "code-input", _ARGUMENTS, _predict_input),
    Benchmark("livecodebench", "livecodebench/code_generation_lite", "code", _PROGRAM, _contest),
    Benchmark("mmmu", "MMMU/MMMU", "math", _BOX, _exam, split="validation"),
    Benchmark("mmmu-pro", "MMMU/MMMU_Pro:standard (10 options)", "choice", _LETTER, _exam),
    Benchmark("emma", "luckychao/EMMA", "math", _BOX, _exam),
    Benchmark("nlvr", "", "text", _YES_NO, _nlvr),
    Benchmark("nlvr2", "TIGER-Lab/NLVR2", "text", _YES_NO, _nlvr2),
)
HUB_FILES = {
    "tablebench": "TableBench.jsonl",
    "livecodebench": "test*.jsonl",
    "mmmu": "*/validation-*.parquet",
    "emma": "*/test-*.parquet",
}
"""`datasets` cannot load these hub copies whole, so the files that match are read instead."""
_SIGNATURES = {
    "tablebench": ("qtype", "qsubtype", "table"),
    "cruxeval": ("code", "input", "output"),
    "livecodebench": ("question_content", "public_test_cases"),
    "emma": ("pid", "context", "type", "image_1"),
    "nlvr": ("sentence", "identifier", "structured_rep"),
    "nlvr2": ("sentence", "identifier", "left_url"),
}
"""A file with these columns can be in no other benchmark's layout."""
_ALSO = {
    "cruxevalo": "cruxeval",
    "cruxevaloutput": "cruxeval",
    "cruxevali": "cruxevalinput",
    "gpqadiamond": "gpqa",
    "minervamath": "minerva",
}


def _key(name: str) -> str:
    """Normalize a name: `MATH-500` becomes `math500`, and `AIME 2024` becomes `aime24`."""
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
    """Return the benchmark whose hub copy this is, with whichever config."""
    repository = source.partition(":")[0].lower()
    return next((b for b in BENCHMARKS if b.hub and b.hub.partition(":")[0].lower() == repository), None)


def benchmark_of(row: Row) -> Benchmark | None:
    """Return the benchmark that the row's columns identify, if any."""
    for name, columns in _SIGNATURES.items():
        if all(find_column(row.columns, column) for column in columns):
            note(f"{row.where} has the columns of {name}, so the data is read as that benchmark.")
            return benchmark_named(name)
    return None
