from dataclasses import replace

import numpy as np
import pytest
import tiny
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from stridewise.core.rollouts import rollouts_of
from stridewise.methods.registry import MethodSettings
from stridewise.methods.shape.potentials import cut
from stridewise.methods.shape.settings import ShapeSettings
from stridewise.tasks.envs.question import QuestionEnv
from stridewise.trainer.plan import with_credit

quick = settings(max_examples=150, derandomize=True, deadline=None)
NO_CALLS = QuestionEnv(None, None)


def credited(credit, rollouts, **shape):
    phase = MethodSettings(credit=credit, shape=ShapeSettings(**shape), max_new_tokens=64).plan().phase(1)
    return with_credit([tiny.group(rollouts)], phase)[0][0].rollouts


def with_extras(rollout, cuts, potentials, **fields):
    return replace(rollout, extras={"cuts": cuts, "potentials": potentials}, **fields)


def probed(seed, reward, probes=8, mask=None):
    rng = np.random.default_rng(seed)
    length = len(mask) if mask else rng.integers(1, 64)
    rollout = tiny.rollout([3] * length, reward, entropy=rng.exponential(size=length) ** 2, mask=mask)
    cuts = cut(rollout, ShapeSettings(), str, NO_CALLS)
    return with_extras(
        rollout, cuts=cuts, potentials=rng.choice([0, 0, 1, probes - 1, probes, probes], len(cuts)) / probes
    )


@quick
@given(
    st.integers(0, 10**6),
    st.floats(0, 0.6),
    st.floats(0, 1),
    st.sampled_from([0, 0.2, 2]),
    st.sampled_from(["none", "group"]),
)
def test_without_a_warning_every_right_token_outranks_every_wrong_one(seed, alpha, gamma, beta, baseline):
    shape = {"alpha": alpha, "gamma_min": gamma, "token_weight": beta, "baseline": baseline}
    assume(not any("outrank" in warning for warning in ShapeSettings(**shape).voided_guarantees()))
    right, *wrong = credited("shape", [probed(seed + n, float(n == 0)) for n in range(4)], **shape)
    assert right.advantage.min() > max(r.advantage.max() for r in wrong)


@quick
@given(st.integers(0, 10**6), st.floats(0.5, 1), st.integers(2, 10), st.booleans())
def test_without_a_warning_every_rise_earns_a_bonus(seed, gamma, probes, right):
    shape = {"gamma_min": gamma, "probes": probes, "token_weight": 0}
    assume(not ShapeSettings(**shape).voided_guarantees())
    [r] = credited("shape", [probed(seed, float(right), probes)], **shape)
    rises = np.diff([*r.extras["potentials"], right]) > 0
    assert (r.advantage[r.extras["cuts"]][rises] > r.reward).all()


@pytest.mark.parametrize(
    ("alpha", "beta", "said"), [(0.51, 0, "a segment of a wrong"), (0.36, 2, "a token of a wrong")]
)
def test_a_warning_about_rank_is_earned(alpha, beta, said):
    shape = {"alpha": alpha, "token_weight": beta, "gamma_min": 1}
    [warning] = MethodSettings(credit="shape", shape=ShapeSettings(**shape)).warnings()
    assert said in warning
    fall, rise = (
        {"entropy": [0, 1, 0, 1], "extras": {"cuts": np.array([0, 2]), "potentials": np.array(p)}}
        for p in ([1.0, 0], [0.0, 1])
    )
    right, wrong = credited("shape", [tiny.rollout([3] * 4, 1.0, **fall), tiny.rollout([3] * 4, 0.0, **rise)], **shape)
    assert right.advantage.min() < wrong.advantage.max()


def test_the_defaults_draw_no_warning_and_a_low_discount_does():
    assert not ShapeSettings().voided_guarantees()
    assert "above 0.875" in ShapeSettings(gamma_min=0.875).voided_guarantees()[0]


@quick
@given(st.integers(0, 10**6), st.integers(1, 200), st.integers(1, 16))
def test_segments_share_the_candidates_equally(seed, length, segments):
    entropy = np.random.default_rng(seed).exponential(size=length)
    cuts = cut(tiny.rollout([3] * length, entropy=entropy), ShapeSettings(segments=segments), str, NO_CALLS)
    candidates = entropy > np.percentile(entropy, 80)
    assert cuts[0] == 0 and candidates[cuts[1:]].all()
    assert len(cuts) == max(1, min(segments, candidates.sum()))
    assert np.ptp(np.add.reduceat(candidates.astype(int), cuts)) <= 1


def test_the_ablations():
    rollout = tiny.rollout([3, 4, 9, 3, 9, 4, 4, 9], 1.0)
    assert cut(rollout, ShapeSettings(cuts="equal", segments=4), str, NO_CALLS).tolist() == [0, 2, 4, 6]
    assert cut(rollout, ShapeSettings(cuts="newline", separator="9"), str, NO_CALLS).tolist() == [0, 3, 5]
    rollout = with_extras(rollout, cuts=np.array([0, 2]), potentials=np.array([0.25, 0.5]), entropy=np.arange(8.0))
    [fixed] = credited("shape", [rollout], length_discount=False, token_weight=0, baseline="group")
    assert fixed.advantage == pytest.approx([0.3 * (0.45 - 0.25)] * 2 + [0.3 * (0.9 - 0.5)] * 6)


@pytest.mark.parametrize("credit", ["shape", "shape-ngram", "mrt", "het", "stride-ngram"])
@pytest.mark.parametrize("cuts", ["entropy", "equal", "newline"])
def test_odd_responses_get_finite_credit_on_the_policys_tokens(credit, cuts):
    turns = [1, 1, 1, 0, 0, 0, 0, 1, 1, 1]
    odd = [
        tiny.rollout([2], 1.0),
        tiny.rollout([3] * 64, 0.0, cut_off=True),
        tiny.rollout(range(10), 1.0, entropy=[0.1, 2, 0.3, 9, 9, 9, 9, 3, 0.2, 0.5], mask=turns),
        tiny.rollout([3, 4], None),
    ]
    places = [cut(r, ShapeSettings(cuts=cuts), str, NO_CALLS) for r in odd]
    assert all(r.mask[own].all() for r, own in zip(odd, places, strict=True))
    results = credited(
        credit,
        [with_extras(r, cuts=own, potentials=np.full(len(own), 0.5)) for r, own in zip(odd, places, strict=True)],
    )
    assert all(np.isfinite(r.advantage).all() and not r.advantage[~r.mask].any() for r in results)
    assert results[2].advantage.any() and not results[3].advantage.any()


def test_shape_ngram_is_the_segments_credit_and_the_patterns_bonus():
    rollouts = [
        replace(r, tokens=r.tokens + np.arange(len(r.tokens)) % (2 + n)) for n in range(4) for r in [probed(n, n % 2)]
    ]
    both, ngram, grpo = (credited(name, rollouts) for name in ("shape-ngram", "stride-ngram", "grpo"))
    bonuses = [a.advantage - b.advantage for a, b in zip(ngram, grpo, strict=True)]
    assert any(bonus.any() for bonus in bonuses)
    for ours, segments, bonus in zip(both, credited("shape", rollouts, token_weight=0), bonuses, strict=True):
        np.testing.assert_allclose(ours.advantage, segments.advantage + bonus, atol=1e-9)


def test_het_averages_over_the_steps_most_uncertain_fifth():
    groups = tiny.random_groups(0, groups=6, longest=30)
    het, grpo = (
        list(rollouts_of(with_credit(groups, MethodSettings(credit=c, max_new_tokens=64).plan().phase(1))[0]))
        for c in ("het", "grpo")
    )
    entropy, plain, weighted = (
        np.concatenate([values(r)[r.mask] for r in rollouts])
        for values, rollouts in (
            (lambda r: r.entropy, grpo),
            (lambda r: r.advantage, grpo),
            (lambda r: r.advantage * r.weight, het),
        )
    )
    top = np.argsort(-entropy)[: int(np.ceil(0.2 * len(entropy)))]
    assert not np.delete(weighted, top).any()
    assert weighted.mean() == pytest.approx(plain[top].mean())


@pytest.mark.parametrize("credit", ["shape", "shape-ngram", "mrt"])
def test_the_share_of_drops_counts_the_fall_to_a_wrong_answer(credit):
    dips = with_extras(tiny.rollout([3] * 6, 1.0), cuts=np.array([0, 2, 4]), potentials=np.array([0.5, 0.25, 0.25]))
    fails = with_extras(tiny.rollout([3] * 6, 0.0), cuts=np.array([0, 3]), potentials=np.array([0.5, 0.75]))
    group = tiny.random_groups(0, groups=1)[0].with_rollouts([dips, fails, tiny.rollout([3], None)])
    _, metrics = with_credit([group], MethodSettings(credit=credit).plan().phase(1))
    assert metrics["potential_drops"] == 2 / 5


@pytest.mark.parametrize("method", ["shape", "mrt"])
def test_a_penalty_lowers_every_segment_alike(method):
    rollout = tiny.rollout([3, 4, 5, 6], 0.8, extras={"cuts": np.array([0, 2]), "potentials": np.array([0.2, 0.5])})
    [plain], [penalised] = (credited(method, [replace(rollout, bonus=bonus)]) for bonus in (0.0, -0.5))
    assert penalised.advantage == pytest.approx(plain.advantage - 0.5)
