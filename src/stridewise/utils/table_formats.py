"""Write tables as Markdown, LaTeX or CSV. A user's text stays text in each."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from stridewise.utils.console import printable

Record = dict[str, str | float | None]

_LATEX = {
    **{special: f"\\{special}" for special in "#$%&_{}"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    "[": "{[}",  # At the start of a row, these two would be read as part of the line break before it.
    "*": "{*}",
    "±": r"$\pm$",
    "×": r"$\times$",
}
_ESTIMATE = re.compile(r"[-+][\d.]+ \([-+][\d.]+ to [-+][\d.]+\)")
_FORMULA = re.compile(r"\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
"""The signs with which a spreadsheet begins a formula, also in their wide forms."""


@dataclass(frozen=True)
class Table:
    title: str
    rows: Sequence[Mapping[str, str]]
    """Each row's cells, by their headings."""
    caption: str
    """What a reader needs to know if the table stands alone."""

    @property
    def cells(self) -> list[list[str]]:
        """The headings, and then each row."""
        return [list(self.rows[0]), *(list(row.values()) for row in self.rows)]


def as_markdown(tables: Iterable[Table], notes: Iterable[str]) -> str:
    lines = []
    for table in tables:
        heading, *rows = (" | ".join(["", *map(_in_markdown, row), ""]).strip() for row in table.cells)
        lines += [f"{_in_markdown(table.title)}:", "", heading, "|---" * len(table.rows[0]) + "|", *rows, ""]
    return "\n".join([*lines, *map(_in_markdown, notes), ""])


def as_latex(tables: Iterable[Table], notes: Iterable[str]) -> str:
    """Return a float for each table, as wide as the text. The notes are comments."""
    lines = [r"% These tables need \usepackage{booktabs,graphicx}.", *(f"% {_one_line(note)}" for note in notes)]
    for table in tables:
        heading, *rows = (" & ".join(map(_in_latex, row)) + r" \\" for row in table.cells)
        lines += [
            "",
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_in_latex(table.title)}. {_in_latex(table.caption)}}}",
            r"\resizebox{\linewidth}{!}{%",
            rf"\begin{{tabular}}{{l{'r' * (len(table.rows[0]) - 1)}}}",
            r"\toprule",
            heading,
            r"\midrule",
            *rows,
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table}",
        ]
    return "\n".join([*lines, ""])


def as_csv(columns: Sequence[str], records: Iterable[Record]) -> str:
    """Text is quoted, and gets an apostrophe in front if a spreadsheet would take it for a formula."""
    stream = io.StringIO()
    writer = csv.DictWriter(stream, columns, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writeheader()
    for record in records:
        writer.writerow({key: _in_csv(value) if isinstance(value, str) else value for key, value in record.items()})
    return stream.getvalue()


def _one_line(text: str) -> str:
    return " ".join(printable(text).splitlines())


def _in_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", _one_line(text))


def _in_latex(text: str) -> str:
    if _ESTIMATE.fullmatch(text):
        return re.sub(r"[-+]", r"$\g<0>$", text)
    escaped = _one_line(text).translate(str.maketrans(_LATEX))
    return re.sub(r"([-,])(?=\1)", r"\1{}", escaped)  # Two of these would join into one sign.


def _in_csv(text: str) -> str:
    text = _one_line(text)
    return f"'{text}" if _FORMULA.match(text) else text
