import csv
import datetime
import io
import pickle

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stridewise.tasks.data.problems import DataSettings, load_problems
from stridewise.tasks.data.readers.rows import read_rows
from stridewise.utils.errors import InputError

HEADER = ["question", "answer"]
ROWS = [['Say "a; b", then\nstop.', "007"], ["Half of café?", "1/2"], ["A thousand?", "1e3"], ["Zero?", "0"]]
CLEAN = [tuple(row) for row in ROWS]
GRIDS = {
    "plain": [HEADER, *ROWS],
    "title": [["Questions", ""], ["", ""], HEADER, *ROWS],
    "details": [["# Exported: today"], ["Source", "a class"], HEADER, *ROWS],
    "header case": [[" Question", "ANSWER "], *ROWS],
    "empty rows": [HEADER, ROWS[0], [], ["", ""], *ROWS[1:], ["", ""]],
    "offset": [[], *(["", *row, ""] for row in [HEADER, *ROWS])],
    "reversed": [row[::-1] for row in [HEADER, *ROWS]],
    "totals": [HEADER, *ROWS, ["Total", "1007.5"]],
    "joined": [HEADER, *ROWS[:2], HEADER, *ROWS[2:]],
}


def delimited(grid, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(grid)
    return text.getvalue()


def workbook(path, formats=None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, grid in sheets.items():
        sheet = book.create_sheet(title)
        for row in grid:
            sheet.append(row)
    for cell, shape in (formats or {}).items():
        sheet[cell].number_format = shape
    book.save(path)
    return path


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("grid", GRIDS)
def test_csv_as_people_save_it(save, pairs, grid, separator):
    assert pairs(save("a.csv", delimited(GRIDS[grid], delimiter=separator))) == CLEAN


@pytest.mark.parametrize("grid", GRIDS)
def test_workbooks_as_people_save_them(tmp_path, pairs, grid):
    assert pairs(workbook(tmp_path / "a.xlsx", notes=[["Made by", "me"]], data=GRIDS[grid])) == CLEAN


def test_every_format_has_the_same_digest(save, tmp_path):
    dicts = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
    pq.write_table(pa.Table.from_pylist(dicts), tmp_path / "a.parquet")
    sources = [
        save("a.jsonl", dicts),
        save("a.txt", delimited(GRIDS["title"], delimiter="\t").encode("utf-16")),
        save("a.csv", "sep=;\n" + delimited(GRIDS["plain"], delimiter=";", quoting=csv.QUOTE_ALL)),
        workbook(tmp_path / "a.xlsx", data=GRIDS["plain"]),
        tmp_path / "a.parquet",
        save("other.jsonl", [*dicts[:-1], {"question": "Zero?", "answer": "1"}]),
    ]
    *same, other = [load_problems(str(source), DataSettings(), False).digest for source in sources]
    assert len(set(same)) == 1 and other not in same


CELLS = st.text('ab1 ,;\t|"\n.é', max_size=8).map(lambda text: f"x{text}".strip())


@settings(derandomize=True, max_examples=80, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_csv_is_read_as_the_standard_library_wrote_it(save, rows, separator):
    source = save("a.csv", delimited([HEADER, *rows], delimiter=separator))
    assert [tuple(row.columns.values()) for row in read_rows(source)] == rows


def test_unusual_names_under_a_title(save, pairs):
    source = save("a.csv", "Aufgaben\n\nFrage;Lösung\nEins, oder?;1\nZwei?;2\n")
    with pytest.raises(InputError, match=r"among 'Frage', 'Lösung'\. Name it with --question-column"):
        pairs(source)
    assert pairs(source, question_column="frage", answer_column="Lösung") == [("Eins, oder?", "1"), ("Zwei?", "2")]


def test_quotes_as_people_type_them(save, pairs):
    assert pairs(save("a.csv", 'question, answer\n"a, b" , 1\n5" or so?, "2"\n')) == [("a, b", "1"), ('5" or so?', "2")]
    assert pairs(save("a.tsv", 'question\tanswer\n"Up" has how many?\t2\n')) == [('"Up" has how many?', "2")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("question,answer\nOne?,1\nOf 1, 2 and 3?,6\n", "line 3: it has 3 cells"),
        ('question,answer\n"One\nor so?",1\n"Two?,2\nThree?,3\n', "line 4: a quote is not closed"),
        ("question,answer,Answer\nOne?,1,2\n", "line 1: two columns are called 'Answer'"),
        ("question,answer\nOne?,1\nTwo?,#DIV/0!\n", "line 3: .* spreadsheet error"),
        ("question,answer\nOne?,1\nTwo?,n/a\n", "line 3: .* missing value"),
        ("question,answer\nOne?,1\nHalf?,2-Jan\n", "line 3: .* is a date"),
        ("question,answer\nOne?,(7)\n", "line 2: .* Write it as -7 or as 7"),
        ("question;answer\nOne?;1.234\n", "line 2: '1.234' may be 1.234 or 1234"),
        ('question,answer\nOne?,"2,5"\n', "line 2: '2,5' may be a list of two numbers or 2.5"),
        ("question;answer\nOne?;2.5\nTwo?;2,5\n", "both decimal points and commas"),
        ("question,answer\n", "has no problems"),
        ("", "has no problems"),
    ],
)
def test_a_doubtful_table_is_refused(save, load, text, message):
    with pytest.raises(InputError, match=message):
        load(save("a.csv", text))


@pytest.mark.parametrize(
    ("separator", "cells", "mark", "golds"),
    [
        (";", ["1.234", "-2,5", "1.250,75", "12,5 %"], None, ["1234", "-2.5", "1250.75", "12.5%"]),
        (";", ["1\xa0234", "1\u202f250,75", "0,125"], None, ["1234", "1250.75", "0.125"]),
        (";", ["1.234", "2.5"], None, ["1.234", "2.5"]),
        (";", ["1.234"], "comma", ["1234"]),
        (";", ["1.234"], "point", ["1.234"]),
        ("\t", ["2,5", "7"], None, ["2.5", "7"]),
        (",", ["1,234", "3.142"], None, ["1,234", "3.142"]),
        (",", ["1,3", "1,3,5"], None, ["1,3", "1,3,5"]),
        (",", ["2,5"], "comma", ["2.5"]),
        (",", ["１２", "−7", "2²"], None, ["12", "-7", "2²"]),
    ],
)
def test_decimal_marks(save, load, separator, cells, mark, golds):
    source = save("a.csv", delimited([HEADER, *(["How much?", cell] for cell in cells)], delimiter=separator))
    problems = load(source, decimal_mark=mark)
    assert [problem.answer for problem in problems] == golds
    assert [pickle.loads(pickle.dumps(problem.columns))["answer"] for problem in problems] == cells


def test_a_workbooks_numbers_are_what_was_typed(tmp_path, load):
    cells = [0.1 + 0.2, 7, 0.28, 1 / 3, 1.234, 12.0, "2,5", datetime.datetime(2024, 3, 1)]
    formats = {"B3": "000", "B4": "0%", "B5": "# ?/?", "B9": "dd/mm/yyyy"}
    source = workbook(tmp_path / "a.xlsx", formats, data=[HEADER, *(["How much?", cell] for cell in cells)])
    golds = [problem.answer for problem in load(source, decimal_mark="comma")]
    assert golds == ["0.3", "007", "28%", "1/3", "1.234", "12", "2.5", "2024-03-01"]


def test_a_fraction_that_excel_made_a_date_is_refused(tmp_path, load):
    grid = [HEADER, ["Half?", datetime.datetime(2024, 1, 2)]]
    with pytest.raises(InputError, match=r"a\.xlsx, row 2: .* entries such as 1/2"):
        load(workbook(tmp_path / "a.xlsx", {"B2": "d-mmm"}, data=grid))


def test_several_sheets_of_problems_are_not_guessed_between(tmp_path, pairs):
    source = workbook(tmp_path / "a.xlsx", easy=[HEADER, ROWS[0]], hard=[HEADER, ROWS[1]])
    with pytest.raises(InputError, match="'easy', 'hard'"):
        pairs(source)
    assert pairs(source, split="Hard") == [CLEAN[1]]


def test_parquets_float32_keeps_its_spelling(tmp_path, pairs):
    gold = pa.array([{"ground_truth": 0.1}], pa.struct([("ground_truth", pa.float32())]))
    pq.write_table(pa.table({"prompt": ["A tenth?"], "reward_model": gold}), tmp_path / "a.parquet")
    assert pairs(tmp_path / "a.parquet") == [("A tenth?", "0.1")]
