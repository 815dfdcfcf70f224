import pytest

from stridewise.core.problems import Message, Problem
from stridewise.tasks.data.solutions import before_answer


@pytest.mark.parametrize(
    ("gold", "in_solution"),
    [
        ("42.0", "42"),
        ("4.2E+01", "42"),
        ("1.250E+03", "1,250"),
        ("1200.00", "1200"),
        ("12.50", "12.5"),
        ("12.5", "12.50"),
        (".75", "0.75"),
        ("-3.0", "-3"),
        ("5.0", "5"),
        ("1e3", "1e3"),
    ],
)
def test_a_gold_is_not_revealed_in_another_spelling(gold, in_solution):
    problem = Problem("row", (Message("user", "How much?"),), gold)
    start = "Take 420 and 12.51.\nHalve 12.\n"
    assert before_answer(f"{start}That makes {in_solution}\nSo we are done.", problem) == start
