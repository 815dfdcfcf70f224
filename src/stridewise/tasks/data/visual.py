"""The records of MMMU, MMMU-Pro, EMMA, NLVR and NLVR2."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from stridewise.core.types import Message, Problem
from stridewise.tasks.data import choices
from stridewise.tasks.data.fields import Unusable, optional, required
from stridewise.tasks.data.golds import golds_in, is_words
from stridewise.tasks.data.illustrations import image_columns
from stridewise.tasks.data.images import images_in
from stridewise.tasks.data.readers.cells import Row, cell_text
from stridewise.utils.errors import quoted

_MMMU_ID = re.compile(r"(?:^|[/\\])(?:dev|validation|test)_([A-Za-z_]+)_\d")
_TRUTH = {"true": "yes", "yes": "yes", "1": "yes", "false": "no", "no": "no", "0": "no"}


def exam_question(row: Row) -> Problem:
    """Multiple choice or open. MMMU-Pro's `vision` config has its question in the picture alone."""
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
    problem = Problem(row.where, (Message("user", question),), golds[0], columns=columns)
    problem = replace(problem, subject=subject.replace("_", " ") or None)
    if options := choices.read_options(optional(columns, "options")):
        asked, letter = choices.lettered(question, options), choices.letter_of(golds[0], options, "letter")
        grading = {"options": options}
        return replace(problem, messages=(Message("user", asked),), answer=letter, grader="choice", grading=grading)
    if len(golds) > 1 or is_words(golds[0]):  # a list holds spellings of one answer
        return replace(problem, grader="text", grading={"aliases": golds[1:]})
    return problem


def nlvr(row: Row) -> Problem:
    """Of the six renderings of a record, which differ in the order of their boxes, the first is shown."""
    problem = _statement(row, "The picture shows three boxes of shapes.")
    if image_columns(tuple(row.columns)):
        return problem
    identifier = cell_text(required(row.columns, "identifier"))
    names = [f"{split}-{identifier}-0.png" for split in ("train", "dev", "test")]
    return replace(problem, images=_beside(row, names, ["images"]))


def nlvr2(row: Row) -> Problem:
    """As its makers publish it, or as either hub copy has it."""
    if optional(row.columns, "options"):
        return exam_question(row)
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
    if label.lower() not in _TRUTH:
        raise Unusable(f"its label, {quoted(label)}, is neither true nor false. Mend it.")
    question = f"{setting} Is this statement true?\n\n{sentence}"
    return Problem(row.where, (Message("user", question),), _TRUTH[label.lower()], "text", columns=row.columns)


def _beside(row: Row, names: list[str], folders: Iterable[str]) -> tuple[bytes, ...]:
    """The first of the files that is in one of the folders, or in the record's numbered folder within one."""
    inner = cell_text(optional(row.columns, "directory"))
    for path in (Path(folder, part, name) for folder in folders for part in (inner, "") for name in names):
        if (row.folder / path).is_file():
            return tuple(images_in(str(path), row.folder))
    raise Unusable(f"its image, {' or '.join(names)}, is not in {row.folder / 'images' / inner}. Put it there.")
