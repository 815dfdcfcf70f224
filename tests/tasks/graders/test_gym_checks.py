"""Wrong answers that reasoning-gym's own scorers pay in full."""

import pytest

from stridewise.core.problems import Problem
from stridewise.tasks.graders.gym_checks import may_be_scored


@pytest.mark.parametrize(
    ("task", "gold", "right", "wrong"),
    [
        ("game_of_life_halting", "True", ["true"], ["False", "banana"]),
        ("coin_flip", "0.125", ["1/8", "0.12504"], ["0", "0.1", "1/0", "nan"]),
        ("puzzle24", "8/(3-8/3)", ["8 / (3 - 8/3)"], ["3*8*1*1", "3*8+3/8", "8**3**8**3"]),
        ("gsm_symbolic", "18", ["$18", "18 eggs, so 18."], ["18 or 19"]),
        ("number_sorting", "['1.5', '2']", ["[1.5, 2.0]"], ["[1, 2]", "7"]),
        ("n_queens", "Q _\n_ Q", ["Q _\n_ Q", "[['Q', '_'], ['_', 'Q']]"], ["valid_solutions[0]"]),
        ("simple_integration", "x**2 + C", ["x**2 + C", "-cos(x) + 1e-3*exp(x)"], ["integrate(2*x)", "S('x' 'y')"]),
    ],
)
def test_only_answers_that_may_be_right_are_scored(task, gold, right, wrong):
    problem = Problem("p", (), gold, "reasoning-gym", {"task": task}, {"metadata": {"numbers": [3, 8, 3, 8]}})
    assert [answer for answer in right + wrong if may_be_scored(problem, answer)] == right
