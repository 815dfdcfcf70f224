import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny
import tooling
from runs_helpers import assert_same_run, metrics
from scale.standin import serving
from scipy import stats

import stridewise
from stridewise.core.verdicts import Reason, Verdict
from stridewise.trainer.curriculum import Curriculum
from stridewise.trainer.data_order import Order
from stridewise.utils import console


def problems(count, subjects=(None,)):
    return [replace(tiny.PROBLEM, id=str(n), subject=subjects[n % len(subjects)]) for n in range(count)]


def group(problem, rewards):
    return replace(tiny.group(tiny.rollout([3], reward) for reward in rewards), problem=problem)


def test_the_weights_are_the_posterior_variance_of_an_outcome():
    a, b, c, d, e = own = problems(5, ["x", "x", "x", "x", "y"])
    order = Curriculum(own, 2, 0)
    part_credit = group(c, [0, 0]).with_rollouts([replace(tiny.rollout([3]), verdict=Verdict(Reason.WRONG, 0.9))] * 2)
    order.observe(1, [group(a, [1, 1, 1, 1]), group(b, [1, 0, None, None]), group(e, [None])])
    shown = order.observe(2, [group(a, [1, 0, 0, 0]), part_credit])
    right, wrong = (np.dot(counts, 0.95 ** np.arange(4)[::-1]) for counts in ([4, 1, 1, 0], [0, 1, 3, 2]))
    m = (right + 1) / (right + wrong + 2)
    shapes = [(3 + m, 4 - m), (1 + m, 2 - m), (m, 3 - m), (m, 1 - m), (0.5, 0.5)]
    weights = np.array([stats.beta(*shape).mean() - stats.beta(*shape).moment(2) for shape in shapes])
    assert order.chances() == pytest.approx(weights / weights.sum())
    kinds = ("unseen", "hard", "mixed", "easy")
    assert [shown[f"curriculum/problems/{kind}"] for kind in kinds] == [0.4, 0.2, 0.4, 0]
    assert shown["curriculum/draws/unseen"] == pytest.approx(weights[3:].sum() / weights.sum())
    drawn = Counter(order.extra_draws(1, step, "a test")[0].id for step in range(1000))
    assert stats.chisquare([drawn[p.id] for p in (a, b, c, d, e)], 1000 * order.chances()).pvalue > 0.001
    with console.collected() as warnings:
        order.observe(3, [group(a, [0.3, 1])])
    assert "reward_threshold" in warnings[0]


@pytest.mark.parametrize(("count", "subjects"), [(30, [None]), (3000, ["never", "half", "always"])])
def test_fewer_groups_are_uniform_and_no_problem_is_shut_out(count, subjects):
    """A third of the problems is never solved, and a third always. Too many to be seen twice are told by subject."""
    shares = []
    for order in (kind(problems(count, subjects), 4, 0) for kind in (Order, Curriculum)):
        rng, uniform = np.random.default_rng(0), []
        for step in range(1, 61):
            batch = order.batch(step)
            assert len({p.id for p in batch}) == 4 or type(order) is Order
            groups = [group(p, (rng.random(8) < int(p.id) % 3 / 2) * 1.0) for p in batch]
            order.observe(step, groups)
            uniform += [g.uniform for g in groups]
        shares.append(np.mean(uniform[80:]))
    assert shares[1] < 0.4 < 0.6 < shares[0]
    assert order.chances().min() > 0.01 * order.chances().max()


def test_earlier_batches_stay_as_they_were_drawn(tmp_path):
    own = problems(20)
    order, again, batches = Curriculum(own, 3, 0), Curriculum(own, 3, 0), []
    order.save(tmp_path)
    order.load(tmp_path)
    for step in range(1, 6):
        batches.append(order.batch(step))
        order.observe(step, [group(p, [0] * 8) for p in batches[-1]])
    order.save(tmp_path)
    again.load(tmp_path)
    assert [again.batch(step) for step in range(1, 7)] == [*batches, order.batch(6)]
    with console.collected() as warnings:
        Curriculum(own[1:], 3, 0).load(tmp_path)
    assert "afresh" in warnings[0]


@pytest.fixture
def options(tiny_model, tiny_data):
    small = {"prompts": 3, "group_size": 3, "max_new_tokens": 6, "lr": 1e-2, "steps": 4, "save_every": 2}
    return small | {"model": tiny_model, "data": tiny_data, "curriculum": True}


def test_refills_count_and_a_fork_goes_on_alike(options, tmp_path):
    whole = stridewise.train(**options, method="dapo", out=tmp_path / "whole").folder
    first = metrics(whole)[0]
    kept = pq.read_table(whole / "rollouts" / "step-000001.parquet")["problem"].unique()
    assert first["refilled_groups"]
    assert round(10 * (1 - first["curriculum/problems/unseen"])) > len(kept)
    checkpoint = whole / "checkpoints" / "step-000002"
    assert_same_run(stridewise.train(from_checkpoint=checkpoint, out=tmp_path / "fork").folder, whole)
    other = tiny.save_problems(tmp_path / "other.jsonl", 7)
    fork = stridewise.train(from_checkpoint=checkpoint, data=other, steps=3, out=tmp_path / "other")
    assert "The fork's 'curriculum' starts afresh, since data changed." in fork.warnings


def test_a_killed_run_with_tools_resumes_exactly(options, tmp_path):
    """The folder is copied after step 3, as a kill would leave it: its last checkpoint is that of step 2."""
    model = tooling.save_model(tmp_path / "model", tooling.call("calculator", expression="1+2"))
    options |= {"model": model, "tools": ["calculator"], "settings": {"dapo.refills": 1}}
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    stridewise.train(**options, out=whole, on_step=lambda line: line["step"] == 3 and shutil.copytree(whole, killed))
    assert (len(metrics(killed)), [path.name for path in killed.glob("checkpoints/*")]) == (3, ["step-000002"])
    assert_same_run(stridewise.train(**options, out=killed).folder, whole)
    assert all(sum(line[key] for line in metrics(whole)[2:]) for key in ("tools/calls", "curriculum/repeats"))


def test_sampling_ahead_draws_by_all_earlier_steps(options, tiny_model, tmp_path):
    """A curriculum that is told the stored rollouts draws the stored problems."""
    with serving(tiny_model) as server:
        settings = {"sample_ahead": True, "max_gap": 9}
        run = stridewise.train(**options, sampler=server.url, settings=settings, out=tmp_path)
    rows, own = pq.read_table(run.folder / "rollouts").to_pylist(), problems(10)
    order = Curriculum(own, 3, 0)
    for step in range(1, 5):
        stored = [[row for row in rows if row["group"] == f"{step}-{number}"] for number in range(3)]
        assert stored[0][0]["weights_step"] == max(step - 2, 0)
        batch = order.batch(step)
        assert [int(p.id) + 1 for p in batch] == [int(members[0]["problem"].split()[-1]) for members in stored]
        order.observe(step, [group(p, [row["reward"] for row in g]) for p, g in zip(batch, stored, strict=True)])
