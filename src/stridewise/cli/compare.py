from typing import Annotated

from typer import Argument, Option

import stridewise
from stridewise.cli import options as o
from stridewise.cli.output import print_json
from stridewise.cli.verdicts import print_comparison
from stridewise.utils import console
from stridewise.utils.errors import InputError


def compare(
    folders: Annotated[list[str], Argument(metavar="FOLDER...", help="Studies, runs, evaluations, folders of seeds.")],
    baseline: Annotated[str | None, Option(help="The arm to compare with; the first by default.")] = None,
    markdown: o.Markdown = False,
    as_json: o.Json = False,
    csv: Annotated[bool, Option("--csv", help="Print the numbers as CSV, and the notes on stderr.")] = False,
    latex: Annotated[bool, Option("--latex", help="Print the tables as LaTeX.")] = False,
) -> None:
    """Say whether each arm is better than the baseline, worse, or cannot be distinguished from it."""
    formats = {"--markdown": markdown, "--json": as_json, "--csv": csv, "--latex": latex}
    asked = [flag for flag, is_on in formats.items() if is_on]
    if (csv or latex) and len(asked) > 1:
        raise InputError(f"{' and '.join(asked)} each choose the format. Give one of them.")
    comparison = stridewise.compare(*folders, baseline=baseline)
    if as_json:
        print_json(comparison)
    elif csv or latex:
        print(comparison.to_csv() if csv else comparison.to_latex(), end="")
        for note in comparison.notes:
            console.note(note)
    else:
        print_comparison(comparison, markdown)
