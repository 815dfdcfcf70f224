"""reasoning-gym's problems and scorers. Each load starts a process that imports the library, so loads are few."""

import re
from collections import Counter
from dataclasses import replace
from importlib.util import find_spec

import pytest
import tiny

from stridewise.analysis.answers import Answered, Reply
from stridewise.analysis.evaluation import summarise
from stridewise.config.configs import TrainConfig
from stridewise.config.resolve import read_assignment, resolve
from stridewise.tasks.data.problems import DataSettings, load_problems
from stridewise.tasks.graders.manager import Completion, RewardManager
from stridewise.tasks.graders.probes import cue_for
from stridewise.tasks.graders.settings import GradingSettings
from stridewise.trainer.metrics import describe
from stridewise.trainer.play import Sampling
from stridewise.utils import console
from stridewise.utils.errors import InputError

pytestmark = pytest.mark.skipif(not find_spec("reasoning_gym"), reason="reasoning-gym comes with its extra")

TEN = [
    "chain_sum", "leg_counting", "spell_backward", "prime_factorization", "spiral_matrix", "knights_knaves",
    "mini_sudoku", "tower_of_hanoi", "base_conversion", "fraction_simplification",
]  # fmt: skip


@pytest.fixture(scope="module")
def loaded():
    source = f"reasoning-gym:{','.join(TEN)},coin_flip,graph_color"
    with console.collected() as warnings:
        return load_problems(source, DataSettings(gym_problems=3), held_out=False).problems, list(warnings)


@pytest.fixture(scope="module")
def first(loaded):
    return {problem.subject: problem for problem in loaded[0][:12]}


@pytest.fixture(scope="module")
def manager():
    with RewardManager(GradingSettings(grading_workers=1, grading_memory_gb=1, grading_seconds=2)) as opened:
        yield opened


def judged(manager, problem, *answers):
    return manager.judge([Completion(problem, f"I think.\n<answer>{answer}</answer>") for answer in answers])


def test_ten_tasks_accept_their_golds_and_refuse_changed_ones(loaded, manager):
    problems = [problem for problem in loaded[0] if problem.subject in TEN]
    assert [problem.subject for problem in problems] == TEN * 3
    assert manager.gold_faults(loaded[0]) == [None] * 36
    for problem in problems:
        gold = problem.answer
        changed = re.sub(r"\d", lambda digit: str(int(digit[0]) % 4 + 1), gold, count=1)
        changed = changed if changed != gold else "q" + gold[1:]
        right, wrong = judged(manager, problem, gold, changed)
        assert (right.correct, right.reward, wrong.correct) == (True, 1, False), problem.id
        assert wrong.reward < 1


def test_a_fixed_answer_is_not_paid_where_the_scorer_would_pay_it(first, manager):
    [verdict] = judged(manager, first["coin_flip"], "0")
    assert verdict.reward == 0


def test_part_credit_is_a_reward_and_is_not_right(first, manager):
    problem, other = first["spell_backward"], first["chain_sum"]
    share = 1 - 1 / len(problem.answer)
    verdicts = judged(manager, problem, problem.answer[:-1], problem.answer)
    verdicts += manager.judge([Completion(other, f"The answer is {other.answer}."), Completion(other, "Well\nhm")])
    assert [v.reward for v in verdicts] == [pytest.approx(share), 1, 1, 0]
    assert [v.reason for v in verdicts] == ["wrong", "right", "right", "no answer"]

    pairs = [(problem, verdicts[:2]), (other, verdicts[2:])]
    groups = [replace(tiny.group(replace(tiny.rollout([3]), verdict=v) for v in own), problem=p) for p, own in pairs]
    metrics = describe(groups)
    assert (
        metrics["accuracy"] == metrics["subject/spell_backward/accuracy"] == metrics["subject/chain_sum/reward"] == 0.5
    )
    assert metrics["subject/spell_backward/reward"] == pytest.approx((share + 1) / 2)
    answered = [
        Answered(
            "", "", "", "", None, tuple(Reply("", 1, False, "", v.reason, v.correct, v.reward) for v in own), p.subject
        )
        for p, own in pairs
    ]
    score = summarise("", answered, Sampling(2, 1, 1.0), 0).subjects["spell_backward"]
    assert (score.accuracy, score.reward) == (0.5, pytest.approx((share + 1) / 2))


def test_an_answer_that_is_evaluated_cannot_name_the_gold(first, manager):
    """The scorer of spiral_matrix calls `eval`, as the part credit for a list shows."""
    problem = first["spiral_matrix"]
    listed = f"[{', '.join(problem.answer.split())}]"
    verdicts = judged(manager, problem, "oracle_answer.split()", "[0] * 10**9", "exit()", "1 2", listed)
    assert [verdict.reward for verdict in verdicts] == [0, 0, 0, 0, 0.1]
    [nonsense] = judged(manager, first["prime_factorization"], "two")
    assert (nonsense.reason, nonsense.reward) == ("wrong", 0)


def test_an_answer_that_never_ends_is_a_time_out(first, manager):
    [verdict] = judged(manager, first["spiral_matrix"], "[9**9**9]")
    assert (verdict.reason, verdict.reward) == ("time-out", 0)


def test_a_task_with_no_gold_is_scored_and_cannot_be_probed(first, manager):
    problem = first["graph_color"]
    colouring = str(problem.columns["metadata"]["possible_answer"]).replace("'", '"')
    assert [v.correct for v in judged(manager, problem, colouring, re.sub(r": \d", ": 1", colouring))] == [True, False]
    assert cue_for(problem, None) is None
    cue = cue_for(first["chain_sum"], None)
    assert manager.judge([Completion(first["chain_sum"], cue.text + cue.gold)])[0].correct


def test_held_out_problems_are_disjoint_in_content_even_in_a_small_task():
    """Both splits exhaust the tasks, so different seeds alone would give the same problems."""
    options = ["chain_sum.max_terms=2", "chain_sum.max_digits=1", "simple_equations.max_terms=2"]
    options += ["simple_equations.max_value=1", "simple_equations.operators_weights=[1, 0, 0]"]
    given = dict(read_assignment(f"gym.{option}") for option in options)
    given["prompt_template"] = "{task}: {question}"
    recipe = resolve(TrainConfig, {"model": "m", "data": "reasoning-gym:chain_sum,simple_equations"} | given)
    contents = []
    for held_out in (False, True):
        with console.collected() as warnings:
            problems = load_problems(recipe.batches.data, recipe.task.reading, held_out).problems
        assert sum("distinct" in warning for warning in warnings) == 2
        assert all(p.question == f"{p.subject}: {p.columns['question']}" for p in problems)
        metadata = [problem.columns["metadata"] for problem in problems]
        contents += [own.get("expression") or own["equation"] for own in metadata]
        assert len(Counter(problem.subject for problem in problems)) == 2
    assert len(set(contents)) == len(contents)
    assert 190 <= sum(bool(re.fullmatch(r"\d [-+] \d", content)) for content in contents) <= 200


def test_a_misspelt_option_is_refused():
    with pytest.raises(InputError, match="no option 'max_term'. Did you mean 'max_terms'"):  # noqa: RUF043
        load_problems("reasoning-gym:chain_sum", DataSettings(gym={"chain_sum": {"max_term": 3}}), False)
