import math
from types import SimpleNamespace

import numpy as np
import pytest
import tiny

from stridewise.core.arrays import as_tokens
from stridewise.core.rollouts import rollouts_of
from stridewise.methods.dapo import OverlongPenalty, Refill
from stridewise.methods.grpo import GrpoCredit, GrpoSettings, group_advantages
from stridewise.methods.het import HetCredit, HetSettings
from stridewise.methods.ngram import table as patterns
from stridewise.methods.ngram.credit import NgramCredit, NgramSettings
from stridewise.methods.ngram.table import PatternTable
from stridewise.trainer.data_order import Order
from stridewise.trainer.plan import Phase, with_credit


def advantages(groups, credit):
    return [r.advantage for r in rollouts_of(with_credit(groups, Phase(credit, tiny.loss()))[0])]


def ngram(table=None, **settings):
    return NgramCredit(
        NgramSettings(**settings), GrpoCredit(GrpoSettings()), table or PatternTable(settings.get("n", 3))
    )


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ([1, None, 0], [0.5, 0, -0.5]),
        ([None, None], [0, 0]),
        ([0.1, 0.1, 0.1], [0, 0, 0]),
        ([1], [0]),
        ([1, None], [0, 0]),
    ],
)
def test_missing_and_equal_rewards(rewards, expected):
    assert group_advantages(np.array(rewards, float), GrpoSettings(divide_by_std=False)).tolist() == expected


def obvious_ngram(group, s):
    """The formulas, with dictionaries and loops."""
    base = group_advantages(group.rewards, GrpoSettings())
    result = [np.where(r.mask, a, 0.0) for r, a in zip(group.rollouts, base, strict=True)]
    right = {i for i, r in enumerate(group.rollouts) if r.correct}
    wrong = set(range(len(result))) - right
    found = {}
    for i, r in enumerate(group.rollouts):
        for t in range(len(r.tokens) - s.n + 1):
            if r.mask[t : t + s.n].all():
                found.setdefault(tuple(r.tokens[t : t + s.n]), []).append((i, t))
    if not (right and wrong and found):
        return result
    entropy = {g: np.mean([group.rollouts[i].entropy[t : t + s.n] for i, t in places]) for g, places in found.items()}
    threshold, covering = np.percentile(list(entropy.values()), s.percentile), {}
    for g, places in found.items():
        holders = {i for i, _ in places}
        if (entropy[g] > threshold + 1e-5 or not s.entropy_gate) and len(holders) >= s.min_support:
            score = math.log(
                (len(holders & right) / len(right) + s.smoothing) / (len(holders & wrong) / len(wrong) + s.smoothing)
            )
            for i, t in places:
                for place in range(t, t + s.n):
                    covering.setdefault((i, place), []).append(
                        np.clip(score, -s.clip, s.clip) if s.frequency else np.sign(base[i])
                    )
    for (i, place), scores in covering.items():
        result[i][place] += s.weight * np.mean(scores)
    return result


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"n": 1},
        {"n": 2, "min_support": 2},
        {"frequency": False},
        {"entropy_gate": False},
        {"n": 5, "percentile": 30},
    ],
)
def test_ngram_equals_the_obvious_version(settings):
    for seed in range(30):
        [group] = tiny.random_groups(seed, groups=1, size=2 + seed % 5, longest=2 + seed)
        large_ids = group.with_rollouts(
            tiny.rollout(r.tokens * 30_011, r.reward, entropy=r.entropy, mask=r.mask) for r in group.rollouts
        )
        for ours, theirs in zip(
            advantages([large_ids], ngram(**settings)), obvious_ngram(group, NgramSettings(**settings)), strict=True
        ):
            np.testing.assert_allclose(ours, theirs, atol=1e-9)


def test_flat_entropy_makes_nothing_salient():
    group = tiny.group([tiny.rollout([3, 4] * 7 + [n], n % 2, entropy=[0.1] * 15) for n in range(5)])
    assert ngram().assign([group]).metrics == {"salient_patterns": 0, "lone_patterns": None}


@pytest.mark.parametrize("credit", [ngram(), HetCredit(HetSettings(), GrpoSettings())], ids=["ngram", "het"])
def test_rounding_does_not_decide_between_equal_entropies(credit):
    def group(noise):
        entropies = 1 + noise * np.random.default_rng(0).standard_normal((6, 8))
        return tiny.group([tiny.rollout([3, 4, 5, 6, 7, n, n, 9], n % 2, entropy=entropies[n]) for n in range(6)])

    np.testing.assert_array_equal(advantages([group(5e-7)], credit), advantages([group(0)], credit))


def test_without_verdicts_the_sides_are_above_and_below_the_mean():
    def bonuses(rewards, correct):
        group = tiny.group(
            [tiny.rollout([n, n, 3], r, c) for n, (r, c) in enumerate(zip(rewards, correct, strict=True))]
        )
        return np.subtract(advantages([group], ngram(entropy_gate=False)), advantages([group], ngram(weight=0)))

    expected = bonuses([1, 0, None, 0], [True, False, None, False])
    assert expected[:, 0].tolist() == pytest.approx([1, -0.5 * math.log(6), 0, -0.5 * math.log(6)])
    np.testing.assert_allclose(bonuses([0.9, 0.2, None, 0.3], [None] * 4), expected)


def test_the_table_sums_scores_and_stays_bounded(tmp_path):
    class Tokenizer:
        decode = staticmethod(lambda tokens: "-".join(map(str, tokens)))

    table = PatternTable(3)
    group = tiny.group([tiny.rollout([3, 4, 5], 1.0), tiny.rollout([5, 4, 3], 0.0)])
    ngram(table, entropy_gate=False).assign([group, group])
    ngram(table).assign([group])  # with flat entropy, nothing is salient
    many = np.arange(patterns.CAPACITY)
    table.add([(as_tokens(np.stack([many] * 3, axis=1)), np.full(len(many), 0.1), np.zeros(len(many), bool))])
    table.save(tmp_path)
    loaded = PatternTable(3)
    loaded.load(tmp_path)
    assert [(p.text, p.score, p.groups, p.salient_score) for p in loaded.extremes(1, Tokenizer)] == [
        ("3-4-5", 6, 3, 4),
        ("5-4-3", -6, 3, -4),
    ]
    assert len(loaded.extremes(patterns.CAPACITY, Tokenizer)) == patterns.CAPACITY // 2


@pytest.mark.parametrize(("length", "expected"), [(1, 0), (80, 0), (90, -0.5), (100, -1)])
def test_overlong_penalty(length, expected):
    assert OverlongPenalty(100, 0.2)(tiny.rollout([3] * length)) == pytest.approx(expected)


def test_refill_replaces_only_uniform_groups_and_stops_at_its_cap():
    def group(*rewards):
        return tiny.group([tiny.rollout([3], reward) for reward in rewards])

    class StepContext:
        step, rollouts = 1, SimpleNamespace(order=Order([tiny.PROBLEM], 1, 0))

        def __init__(self, supply):
            self.supply = iter(supply)

        def roll_out(self, problems, purpose, reveal):
            return [next(self.supply) for _ in problems]

    mixed, fresh, last = group(0, 1), group(1, 0), group(0, 0)
    groups, metrics = Refill(2).explore([group(1, 1), mixed, group(0, 0)], StepContext([group(0, 0), fresh, last]))
    assert groups == [last, mixed, fresh]
    assert metrics == {"refilled_groups": 3, "unfilled_groups": 1}
