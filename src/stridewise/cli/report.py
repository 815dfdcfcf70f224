import re
from itertools import chain
from typing import Annotated

from typer import Argument, Option

import stridewise
from stridewise.cli import options as o
from stridewise.cli.output import print_path
from stridewise.utils.errors import InputError


def report(
    folder: Annotated[str, Argument(metavar="RUN", help="A run, a study or a saved audit, finished or not.")],
    out: Annotated[str | None, Option(metavar="FILE.html", help="The page; RUN/report.html by default.")] = None,
    step: Annotated[list[str] | None, Option(metavar="N[-M]", help="The steps to show. Repeatable.")] = None,
    problem: Annotated[
        list[str] | None, Option(metavar="TEXT", help="Text in the id or question of the problems to show. Repeatable.")
    ] = None,
    watch: Annotated[bool, Option("--watch", help="Serve the page on loopback, and keep it up to date.")] = False,
    as_json: o.Json = False,
) -> None:
    """Write one HTML page that shows what a run learned, and which tokens got the credit."""
    ranges = [_range(part) for text in step or [] for part in text.split(",")]
    page = stridewise.report(folder, out=out, steps=chain(*ranges), problems=problem or [], watch=watch)
    print_path("report", page, as_json)


def _range(text: str) -> range:
    found = re.fullmatch(r"\s*(\d{1,12})(?:-(\d{1,12}))?\s*", text)
    if not (found and (steps := range(int(found[1]), int(found[2] or found[1]) + 1))):
        raise InputError(f"--step {text} names no step. Write it as --step 40 or --step 40-45.")
    return steps
