"""A comparison as CSV and as LaTeX."""

import csv
import io
import shutil
import subprocess

import pytest
from analysis.test_views import edit, with_sets
from analysis.test_views import study as study

import stridewise

NAMES = [
    "=1+1",
    " @SUM(A1)",
    "+a",
    "-a",
    "\t=a",
    'a,"b"\n=c',
    r"[1]\input{x} 50% & $a_b^c$ #1 ~<|>",
    "*a--b",
    "\x1b[31m",
]


@pytest.fixture
def claimed(study):
    claims = {name: {"arm": "taught", "against": "plain", "at": "steps", "named_first": True} for name in NAMES}
    edit(with_sets(study, 6) / "study.json", claims=claims)
    return study


def test_the_csv_has_the_comparisons_numbers(claimed, cli):
    comparison = stridewise.compare(claimed)
    code, printed, said = cli("compare", claimed, "--csv")
    assert (code, printed) == (0, comparison.to_csv()) and "Bonferroni" in said
    rows = list(csv.DictReader(io.StringIO(printed), quoting=csv.QUOTE_NONNUMERIC))
    by_key = {(row["view"], row["set"], row["arm"], row["measure"]): row for row in rows if not row["claim"]}
    assert len(by_key) == len(rows) - len(NAMES) == (3 + 2) * 2 * 3

    standing = comparison.equal_compute[1]
    row = by_key["compute", "", "taught", "accuracy"]
    assert (row["mean"], row["sd"], row["amount"]) == (standing.accuracy, standing.accuracy_sd, comparison.flops)
    assert (row["low"], row["high"]) == standing.accuracy_difference.interval and row["low"] < 0
    assert by_key["steps", "hard", "taught", "accuracy"]["difference"] == pytest.approx(11 / 14)
    assert rows[0]["difference"] == pytest.approx(by_key["steps", "", "taught", "accuracy"]["difference"])


def test_no_name_becomes_a_formula_or_another_cell(claimed):
    rows = list(csv.DictReader(io.StringIO(stridewise.compare(claimed).to_csv())))
    assert [row["claim"] for row in rows if row["claim"]] == [
        *("'=1+1", "' @SUM(A1)", "'+a", "'-a", "'\t=a", 'a,"b" =c', NAMES[6], "*a--b", "\\x1b[31m")
    ]


def test_no_name_becomes_latex(claimed, cli):
    latex = cli("compare", claimed, "--latex")[1]
    assert latex == stridewise.compare(claimed).to_latex()
    assert (
        "\n"
        r"{[}1]\textbackslash{}input\{x\} 50\% \& \$a\_b\textasciicircum{}c\$ \#1 "
        r"\textasciitilde{}\textless{}\textbar{}\textgreater{} & taught against plain"
    ) in latex
    assert "\n{*}a-{}-b & " in latex and "& $+$55.0 ($+$" in latex


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
def test_the_latex_compiles(claimed, tmp_path):
    body = stridewise.compare(claimed).to_latex()
    document = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}" + body + r"\end{document}"
    (tmp_path / "paper.tex").write_text(document, encoding="utf-8")
    done = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper.tex"], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stdout[-2000:]


def test_two_formats_at_once_are_refused(study, cli):
    code, _, said = cli("compare", study, "--csv", "--latex")
    assert code == 2 and "--csv and --latex" in said
