"""raft, maxrl and vineppo, which use nothing but the method spec and the step context."""

from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny
from released import golden_runs
from runs_helpers import assert_same_run, metrics

import stridewise
from stridewise.analysis.truth import TRUE_ADVANTAGES, with_truth
from stridewise.config.resolve import resolve
from stridewise.core.arrays import as_tokens
from stridewise.core.env import Env
from stridewise.core.protocols import Actor
from stridewise.core.samples import Sample
from stridewise.core.verdicts import Reason, Verdict
from stridewise.methods.registry import MethodSettings
from stridewise.trainer.context import RolloutContext, StepContext
from stridewise.trainer.data_order import Order
from stridewise.trainer.plan import with_bonuses, with_credit
from stridewise.trainer.play import Sampling


def advantages(method, rewards):
    phase = resolve(MethodSettings, {"method": method}).plan().phase(1)
    [group], _ = with_credit([tiny.group([tiny.rollout([3, 4], reward) for reward in rewards])], phase)
    assert all(r.advantage[0] == r.advantage[1] for r in group.rollouts)
    return [r.advantage[0] for r in group.rollouts]


@pytest.mark.parametrize(
    ("method", "rewards", "expected"),
    [
        ("raft", [1, 0, None, -0.5], [1, 0, 0, -0.5]),
        ("raft", [1, 1], [1, 1]),
        ("maxrl", [1, 0, 0, 0], [3, -1, -1, -1]),
        ("maxrl", [1, None, 0], [1, 0, -1]),
        ("maxrl", [0, 0], [0, 0]),
        ("maxrl", [0.1, 0.1, 0.1], [0, 0, 0]),
        ("maxrl", [None, None], [0, 0]),
    ],
)
def test_advantages_by_hand(method, rewards, expected):
    assert advantages(method, rewards) == pytest.approx(expected, rel=1e-5, abs=0)


def test_maxrl_refuses_rewards_whose_mean_could_turn_its_sign():
    with pytest.raises(stridewise.InputError, match="rewards of 0 or more"):
        advantages("maxrl", [1, -1, -1])


class Coins(Env):
    """A tokenizer, a sampler and an environment. A response is three sentences, and is right if two are heads."""

    until = None
    stop_ids, context = frozenset(), 100

    def __init__(self, unjudged=lambda text: False):
        self.unjudged, self.requests = unjudged, []

    def decode(self, tokens):
        return "".join(["tails", "heads", "."][token] for token in tokens)

    def sample(self, requests):
        """Eight continuations hold every possible ending equally often, so their mean is the exact value."""
        self.requests += requests
        endings = [list(product([0, 1], repeat=r.max_new_tokens // 2)) for r in requests]
        return [[self._sample(own[member % len(own)]) for member in range(8)] for own in endings]

    def _sample(self, flips):
        tokens = as_tokens([token for flip in flips for token in (flip, 2)])
        return Sample(tokens, np.zeros(len(tokens)), np.zeros(len(tokens)), False)

    def has_turns(self, problem):
        return False

    def respond(self, attempts):
        texts = [attempt.rollout.text for attempt in attempts]
        reasons = [Reason.RIGHT if text.count("heads") >= 2 else Reason.WRONG for text in texts]
        return [Verdict.of(Reason.GRADER_ERROR if self.unjudged(t) else r) for t, r in zip(texts, reasons, strict=True)]


def vine(coins):
    phase = resolve(MethodSettings, {"method": "vineppo", "vineppo.continuations": 8}).plan().phase(1)
    context = StepContext(
        RolloutContext(coins, coins, Order([None], 1, 0), Sampling(3, 6, 1.0), 0),
        {"policy": Actor(coins, None, None)},
        1,
    )
    rollouts = [
        tiny.rollout([1, 2, 0, 2, 1, 2], 1.0),
        tiny.rollout([0, 2, 0, 2, 1, 2], 0.0),
        tiny.rollout([0, 2], None),
    ]
    [group], _ = with_credit(phase.prober.probe([tiny.group(rollouts)], context)[0], phase)
    return [r.advantage.tolist() for r in group.rollouts], context


def test_vineppo_gives_each_step_its_exact_advantage_and_counts_its_tokens():
    coins = Coins()
    found, context = vine(coins)
    assert found == [[0.25, 0.25, -0.25, -0.25, 0.5, 0.5], [-0.25, -0.25, -0.25, -0.25, 0, 0], [0, 0]]
    assert len(coins.requests) == 5  # the empty prefix is continued once
    assert context.sampled_tokens == 8 * (6 + 4 + 4 + 2 + 2)


def test_a_continuations_value_has_the_bonuses_of_its_whole_episode():
    """Every episode has six tokens, and so pays the same penalty. A prefix's phrase is paid in its continuations."""
    settings = {"method": "vineppo", "vineppo.continuations": 8, "dapo.overlong": 0.5, "max_new_tokens": 6}
    phase = resolve(MethodSettings, settings).plan().phase(1)
    phase = replace(phase, bonuses=(*phase.bonuses, lambda rollout: 10.0 * bool(rollout.phrases)))
    coins, finder = Coins(), SimpleNamespace(find=lambda rollout: ("heads first",) * int(rollout.tokens[0]))
    rollouts = RolloutContext(coins, coins, Order([None], 1, 0), Sampling(3, 6, 1.0), 0, finder)
    context = StepContext(rollouts, {"policy": Actor(coins, None, None)}, 1, bonuses=phase.bonuses)
    groups = with_bonuses([tiny.group([tiny.rollout([1, 2, 0, 2, 1, 2], 1.0, phrases=("heads first",))])], phase)
    [group], _ = with_credit(phase.prober.probe(groups, context)[0], phase)
    assert group.rollouts[0].extras["values"].tolist() == [0.5 - 1 + 5, 0.75 - 1 + 10, 0.5 - 1 + 10]
    assert group.rollouts[0].advantage[::2].tolist() == [5.25, -0.25, 0.5]
    [audited] = with_truth(groups, context, 4, phase)
    assert TRUE_ADVANTAGES.of(audited.rollouts[0]).tolist() == [5.25, -0.25, 0.5]


def test_a_step_whose_continuations_cannot_be_judged_passes_its_credit_to_the_one_before():
    found, _ = vine(Coins(unjudged=lambda text: text.startswith("heads.tails.")))
    assert found[0][::2] == pytest.approx([1 - 0.5, 0, 0])


@pytest.mark.parametrize("method", ["raft", "maxrl", "vineppo"])
def test_a_run_resumes_replays_and_reports(method, tmp_path, monkeypatch):
    golden_runs.copy_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)
    for out, steps in (("whole", 2), ("resumed", 1), ("resumed", 2)):
        stridewise.train(method=method, out=out, steps=steps, **golden_runs.BASE)
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")
    rows = pq.read_table("whole/rollouts").to_pylist()
    for row, replayed in zip(rows, stridewise.credit("whole"), strict=True):
        assert replayed.advantage == pytest.approx(row["advantage"], abs=1e-5)
    assert all(line["grad_norm"] > 0 for line in metrics(tmp_path / "whole"))
    assert method != "vineppo" or max(len(row["values"]) for row in rows) > 1
    assert method in stridewise.report("whole").read_text()
