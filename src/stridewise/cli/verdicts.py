"""Print a comparison as tables, for the terminal or in Markdown."""

from typing import TYPE_CHECKING

from stridewise.cli.output import print_table
from stridewise.utils.console import printable

if TYPE_CHECKING:
    from stridewise.analysis.comparison import Comparison


def print_comparison(comparison: "Comparison", markdown: bool) -> None:
    if markdown:
        print(comparison.to_markdown(), end="")
        return
    for table in comparison.tables():
        print(printable(f"{table.title}:"))
        print_table(table.cells)
        print()
    for note in comparison.footnotes():
        print(printable(note))
