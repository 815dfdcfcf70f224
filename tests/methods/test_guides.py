"""The guides are exact: every response of a tiny vocabulary is enumerated."""

import pickle
import tracemalloc
from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import second_device
import tiny
import torch

from stridewise.core.arrays import as_tokens
from stridewise.core.guidance import Guidance, History
from stridewise.core.rollouts import Assignment, rollouts_of
from stridewise.core.samples import Request
from stridewise.core.seeds import derive
from stridewise.engine.actors import actor_for, sampler_for
from stridewise.engine.model.source import ModelSource
from stridewise.engine.settings import LearnerSettings, ModelSettings
from stridewise.methods.built_in_phrases import BUILT_IN, FOR_TEXT
from stridewise.methods.ctrl_r import chances
from stridewise.methods.ctrl_r.automaton import compile_library
from stridewise.methods.ctrl_r.hmm import Hmm, fit_hmm
from stridewise.methods.ctrl_r.learned import LearnedGuide
from stridewise.methods.ctrl_r.settings import CtrlRSettings
from stridewise.methods.ctrl_r.tractable import HmmGuide
from stridewise.methods.ctrl_r.weights import ImportanceWeighted, scaled_weights
from stridewise.methods.phrases import usual_tokens
from stridewise.trainer.plan import Phase, with_credit
from stridewise.utils import console
from stridewise.utils.errors import InputError

V, LIMIT, PROMPT = len(tiny.WORDS), 3, as_tokens([tiny.BOS, 7, 4])
CPU = torch.device("cpu")
LIBRARY = {"p": ("so and", "now")}
TEXT_LIBRARY = {name: BUILT_IN[name] for name in FOR_TEXT}
PLAIN = CtrlRSettings(exponent=1, deadline=1, sentence_start=False)
EXACT = CtrlRSettings(beta=1, clamp=60, cap=None, normalise=False)
PADDED = np.array(
    sorted(
        {
            (*ids, *[tiny.EOS] * LIMIT)[:LIMIT]
            for ids in (x[: x.index(tiny.EOS) + 1] if tiny.EOS in x else x for x in product(range(V), repeat=LIMIT))
        }
    )
)
OWN = np.cumsum(PADDED == tiny.EOS, axis=1) - (PADDED == tiny.EOS) == 0
"""Every response, padded with stop tokens, and which of its places are its own."""
TEXTS = [" ".join(["", *(tiny.WORDS[token] for token in row), ""]) for row in PADDED]
HOLDS = np.array([" so and " in text or " now " in text for text in TEXTS])
REWARD = np.random.default_rng(0).random(len(PADDED))


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return ModelSource(ModelSettings(model=tiny_model)).tokenizer


@pytest.fixture(scope="module")
def policy(tiny_model):
    """Of every response, by a plain forward pass: the model, [responses, turns, V] log-probs, and hidden states."""
    model = tiny.plain_model(tiny_model)
    out = model(torch.from_numpy(np.hstack([np.tile(PROMPT, (len(PADDED), 1)), PADDED])), output_hidden_states=True)
    turns = slice(len(PROMPT) - 1, -1)
    return model, out.logits[:, turns].double().log_softmax(-1), out.hidden_states[-1][:, turns].detach()


def chosen(logprobs):
    return logprobs.gather(2, torch.from_numpy(PADDED)[..., None])[..., 0].where(torch.from_numpy(OWN), 0.0)


def random_hmm(states=3, size=V):
    rng = np.random.default_rng(1)
    rows = (rng.dirichlet(np.ones(n), count) for n, count in ((states, 1), (states, states), (size, states)))
    initial, transitions, emissions = rows
    return Hmm(initial[0], transitions, emissions.T, np.arange(size))


def hmm_guide(tokenizer, hmm=None, another_turn=0.0, **changes):
    settings = PLAIN.model_copy(update=changes)
    automaton = compile_library(LIBRARY, tokenizer.token_bytes, tokenizer.stop_ids, settings.sentence_start)
    return HmmGuide(hmm or random_hmm(), automaton, settings, another_turn)


def hasty_guide(tokenizer):
    return hmm_guide(tokenizer, exponent=2, deadline=0.6, sentence_start=True)


def patient_guide(tokenizer):
    """A guide that expects another turn to follow."""
    return hmm_guide(tokenizer, another_turn=0.4)


def learned_guide(tokenizer, settings=EXACT):
    automaton = compile_library({**LIBRARY, "q": ("say 1",)}, tokenizer.token_bytes, tokenizer.stop_ids)
    usual = [tokens for phrase in ("so and", "now", "say 1") for tokens in usual_tokens(phrase, tokenizer)]
    guide = LearnedGuide(settings.model_copy(update={"bound": 4.0}), automaton, usual, tokenizer.token_bytes, 32)
    torch.manual_seed(0)
    for head in guide.heads.values():
        head.data.normal_()
    return guide


def trail_of(guide, guidance):
    return guide._trails[guidance.trail[1]]


def steer(guide, policy, seed):
    """Lead the guide along every response. Returns its [responses, turns, V] biases, and its accounts."""
    _, logprobs, hidden = policy
    steering = guide.begin([seed] * len(PADDED), np.full(len(PADDED), LIMIT), CPU, [History()] * len(PADDED))
    biases = torch.zeros_like(logprobs)
    for turn in range(LIMIT):
        members = torch.from_numpy(np.flatnonzero(OWN[:, turn]))
        if (bias := steering.logit_bias(members, hidden[members, turn])) is not None:
            biases[members, turn] = bias.double()
        steering.advance(members, torch.from_numpy(PADDED)[members, turn])
    log_mu = chosen((logprobs.detach() + biases).log_softmax(-1)).nan_to_num(-np.inf, neginf=-np.inf)
    ratios = (chosen(logprobs.detach()) - log_mu).numpy()
    accounts = [steering.finish(n, ratios[n, own]) for n, own in enumerate(OWN)]
    return biases, log_mu.sum(dim=1).exp().numpy(), accounts


class Reward:
    def assign(self, groups):
        return Assignment([np.full(len(r.tokens), r.reward) for r in rollouts_of(groups)])


def credited(mu, accounts, settings):
    """The responses that μ can draw, with A = R and the guide's weights."""
    drawn = np.flatnonzero(mu)
    rollouts = [tiny.rollout(PADDED[n, OWN[n]], REWARD[n], guidance=accounts[n]) for n in drawn]
    [group], _ = with_credit([tiny.group(rollouts, PROMPT)], Phase(ImportanceWeighted(Reward(), settings), tiny.loss()))
    return mu[drawn], group


OPENS = np.array([text.startswith((" so and ", " now ")) or "? now " in text or "? so and " in text for text in TEXTS])
EARLY = np.array([text.startswith(" now ") for text in TEXTS])
"""With a deadline of two tokens, the second must show that the phrase's word has ended."""
CASES = [
    ({}, HOLDS),
    ({"exponent": 2}, HOLDS),
    ({"exponent": 0.5, "sentence_start": True}, OPENS),
    ({"exponent": 2, "deadline": 0.6}, EARLY),
    ({"exponent": 2, "deadline": 0.1, "sentence_start": True}, EARLY),
    (
        {"exponent": 2, "deadline": 0.9},
        np.array([" now " in t[: t.rindex(" ", 0, -1) + 1] or t.startswith(" so and ") for t in TEXTS]),
    ),
]


@pytest.mark.parametrize(("floor", "changes", "holds"), [(0.2, *CASES[0]), *((0, *case) for case in CASES)])
def test_g_is_the_hmms_chance_of_the_pattern_by_brute_force(tokenizer, policy, floor, changes, holds):
    hmm = random_hmm().with_floor(as_tokens([8, 9]), floor)
    emissions = hmm.emissions[hmm.columns]
    assert emissions.sum(axis=0) == pytest.approx(1)
    chance = np.zeros(len(PADDED))
    for n, own in enumerate(OWN):
        belief = hmm.initial
        for token in PADDED[n, own]:
            belief = (belief * emissions[token]) @ hmm.transitions
        chance[n] = belief.sum()
    biases, mu, _ = steer(hmm_guide(tokenizer, hmm, **changes), policy, 0)
    for n in np.flatnonzero(mu)[::17]:
        for turn in np.flatnonzero(OWN[n]):
            for token in range(V):
                alike = (PADDED[:, : turn + 1] == [*PADDED[n, :turn], token]).all(axis=1)
                g = (chance[alike & holds].sum() / chance[alike].sum()) ** changes.get("exponent", 1)
                assert biases[n, turn, token].exp().item() == pytest.approx(g, abs=1e-6)


@pytest.mark.parametrize(("changes", "holds"), CASES)
def test_the_hmms_weights_give_the_policys_expectation_where_the_pattern_holds(tokenizer, policy, changes, holds):
    _, mu, accounts = steer(hmm_guide(tokenizer, **changes), policy, 0)
    assert np.array_equal(mu > 0, holds)
    assert mu.sum() == pytest.approx(1)
    exact = (chosen(policy[1]).sum(dim=1).exp().detach().numpy() * REWARD)[holds].sum()

    def estimate(settings):
        shares, group = credited(mu, accounts, settings)
        return sum(share * r.weight[0] * r.reward for share, r in zip(shares, group.rollouts, strict=True))

    assert estimate(EXACT) == pytest.approx(exact, rel=1e-6)
    assert estimate(EXACT.model_copy(update={"beta": 0})) > 2 * exact


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_learned_guide_at_power_one_gives_the_on_policy_gradient(tiny_model, tokenizer, policy, seed):
    model, logprobs, _ = policy
    value = (chosen(logprobs).sum(dim=1).exp() * torch.from_numpy(REWARD)).sum()
    exact = torch.cat([g.flatten() for g in torch.autograd.grad(value, list(model.parameters()), retain_graph=True)])
    guide = learned_guide(tokenizer)
    guide.heads["preference"].data[-1] = -2
    _, mu, accounts = steer(guide, policy, seed)
    assert mu.min() > 0

    def error(settings):
        shares, group = credited(mu, accounts, settings)
        group = group.with_rollouts(
            replace(r, weight=r.weight * share) for share, r in zip(shares, group.rollouts, strict=True)
        )
        network = tiny.network(tiny_model)
        actor_for(network, LearnerSettings(), 1.0, None, False).learner.accumulate([group], tiny.loss())
        ours = -torch.cat([weight.grad.flatten() for weight in network.module.parameters()]) * OWN.sum()
        return ((ours - exact).norm() / exact.norm()).item()

    assert error(EXACT) < 1e-3
    assert error(EXACT.model_copy(update={"beta": 0})) > 0.5


@pytest.mark.parametrize("make", [hasty_guide, learned_guide])
@pytest.mark.parametrize("path", ["fast", "plain"])
def test_the_sampler_draws_from_mu_and_records_both_probabilities(tiny_model, tokenizer, policy, make, path):
    guide, network = make(tokenizer), tiny.network(tiny_model)
    if make is learned_guide:  # always the first pattern, so that all seeds share one μ
        guide.heads["preference"].data[0] = 50
    if path == "plain":
        network = replace(network, module=tiny.plain_model(tiny_model), fast=False)
    _, mu, accounts = steer(guide, policy, 0)
    request = Request(PROMPT, 3000, LIMIT, 1.0, 0, tokenizer.stop_ids, guide=guide)
    plain = replace(request, count=5, guide=None)
    guided, unguided = sampler_for(network).sample([request, plain])
    assert [s.tokens.tolist() for s in unguided] == [s.tokens.tolist() for s in sampler_for(network).sample([plain])[0]]
    numbers, log_pi = (
        {tuple(row[own]): n for n, (row, own) in enumerate(zip(PADDED, OWN, strict=True))},
        chosen(policy[1]),
    )
    for sample in guided[:200]:
        n = numbers[tuple(sample.tokens)]
        assert sample.guidance.logratios == pytest.approx(accounts[n].logratios, abs=1e-4)
        assert sample.logprobs == pytest.approx(log_pi[n, OWN[n]].detach().numpy(), abs=1e-4)
    for turn in range(2):
        counts = Counter(int(PADDED[numbers[tuple(s.tokens)], turn]) for s in guided)
        assert [counts[v] / 3000 for v in range(V)] == pytest.approx(np.bincount(PADDED[:, turn], mu), abs=0.03)


def test_the_controllers_gradient_is_that_of_the_reward_under_mu(tokenizer, policy):
    guide = learned_guide(tokenizer, EXACT.model_copy(update={"beta": 0, "kl": 0.0, "selector_entropy": 0.0}))
    guide.heads["preference"].data[0] = 50
    _, mu, accounts = steer(guide, policy, 0)
    for share, rollout in zip(*(lambda s, g: (s, g.rollouts))(*credited(mu, accounts, guide.settings)), strict=True):
        (share * guide.loss(rollout, trail_of(guide, rollout.guidance))).backward()
    offsets = guide.heads["offsets"]
    direction = torch.randn_like(offsets)
    values = []
    for step in (0.01, -0.02):
        offsets.data += step * direction
        values.append(steer(guide, policy, 0)[1] @ REWARD)
    assert -(offsets.grad @ direction).item() == pytest.approx((values[0] - values[1]) / 0.02, rel=0.02)


def test_the_selector_comes_to_prefer_the_pattern_that_pays(tiny_model, tokenizer):
    guide, sampler = learned_guide(tokenizer, CtrlRSettings(lr=0.1)), sampler_for(tiny.network(tiny_model))
    guide.heads["preference"].data[:] = 0
    for step in range(30):
        [samples] = sampler.sample([Request(PROMPT, 32, LIMIT, 1.0, step, tokenizer.stop_ids, guide=guide)])
        rollouts = [tiny.rollout(s.tokens, float(7 in s.tokens) - 0.5, guidance=s.guidance) for s in samples]
        phase = Phase(ImportanceWeighted(Reward(), guide.settings), tiny.loss())
        shares = guide.learn(with_credit([tiny.group(rollouts)], phase)[0])
    assert shares["choice/q"] > 0.7 > 0.2 > shares["choice/p"]


def test_weights_by_hand_and_on_the_longest_responses():
    assert scaled_weights(np.array([-30.0, 0, 5]), CtrlRSettings(normalise=False)) == pytest.approx([np.exp(-4), 1, 2])
    rollouts = [tiny.rollout([3] * 8000, 1.0, guidance=Guidance((), np.full(8000, v, np.float32))) for v in (-9, 0, 9)]
    for settings in (CtrlRSettings(), EXACT):
        found = ImportanceWeighted(Reward(), settings).assign([tiny.group(rollouts)])
        assert all(np.isfinite(weight.astype(np.float32)).all() and weight.min() > 0 for weight in found.weights)
        assert 1 <= found.metrics["effective_sample_size"] <= 3
    assert np.mean(
        ImportanceWeighted(Reward(), CtrlRSettings()).assign([tiny.group(rollouts)]).weights
    ) == pytest.approx(1)


def test_em_raises_the_likelihood_and_leaves_nothing_impossible():
    rng, seen = np.random.default_rng(0), []
    responses = [np.array([3 * (t % 2) + rng.integers(2) for t in range(rng.integers(1, 30))]) for _ in range(60)]
    hmm = fit_hmm(responses, 1000, 4, derive(0), lambda _, likelihood: seen.append(likelihood))
    assert np.diff(seen).min() > -1e-3
    assert seen[-1] == pytest.approx(-np.log(2), abs=0.04)
    assert hmm.emissions[hmm.columns].sum(axis=0) == pytest.approx(1)
    assert hmm.emissions.min() > 0


def test_chances_far_from_the_limit_are_close_to_the_recursion_and_the_same_after_growing(tokenizer):
    hmm, automaton = random_hmm(), hmm_guide(tokenizer).automaton
    rare = hmm.emissions * np.where(np.isin(np.arange(V), [tiny.EOS, 8, 9]), 1e-3, 1)[:, None]
    hmm = replace(hmm, emissions=rare / rare.sum(axis=0))
    exact = [np.repeat(automaton.complete[:, None], 3, axis=1).astype(float)]
    for _ in range(1999):
        exact.append((exact[-1][automaton.moves[:, automaton.classes]] * hmm.emissions).sum(axis=1) @ hmm.transitions.T)

    def found(*limits):
        table = chances.Chances(hmm, automaton, CPU)
        for limit in limits:
            table.extend(limit)
        scaled, log_scales = table.within(torch.arange(2000), torch.arange(len(exact[0])).expand(2000, -1))
        return (scaled * log_scales.exp()[..., None]).numpy()

    whole = found(2000)
    np.testing.assert_allclose(whole[:129], exact[:129], rtol=1e-5)
    np.testing.assert_allclose(whole, exact, rtol=1e-3)
    assert np.array_equal(found(3, 500, 20, 4000), whole)


def test_tables_that_would_be_too_large_are_refused(tokenizer):
    automaton = compile_library(TEXT_LIBRARY, tokenizer.token_bytes, tokenizer.stop_ids)
    chances.check_size(automaton, 4096, 32_768)
    with pytest.raises(InputError, match=r"Lower ctrl_r\.states"):
        chances.check_size(automaton, 16_384, 32_768)


def lead(guide, responses, hidden, limits, order, device=CPU):
    """Advance the members that `order` names at each step. Returns each one's biases, and the guide's state."""
    state, biases = (
        guide.begin(range(len(responses)), limits, device, [History()] * len(responses)),
        [[] for _ in responses],
    )
    for members in order:
        turns, there = [len(biases[member]) for member in members], torch.tensor(members).to(device)
        bias = state.logit_bias(there, hidden[members, turns].to(device))
        state.advance(there, responses[members, turns].to(device))
        for member, row in zip(members, torch.zeros(len(members), V) if bias is None else bias.cpu(), strict=True):
            biases[member].append(row)
    return [torch.stack(own) for own in biases], state


@pytest.mark.parametrize("make", [hmm_guide, hasty_guide, patient_guide, learned_guide])
@second_device.forked
def test_members_may_join_late_pause_and_run_past_their_end_on_any_device(tokenizer, make):
    guide, rng, limits = make(tokenizer), np.random.default_rng(0), np.array([1, 2, 5, 9, 40, 40])
    responses, hidden = torch.from_numpy(rng.choice([3, 4, 7, 9, 11, 11], (6, 60))), torch.randn(6, 60, 32)
    responses[4, 20], responses[5, 30:32] = tiny.EOS, torch.tensor([9, 10])
    lengths = np.minimum(limits, [60, 60, 60, 60, 21, 60])
    alone = [[member] for member, length in enumerate(lengths) for _ in range(length)]
    mixed = [rng.permutation(6)[:5].tolist() for _ in range(60)]
    expected, state = lead(guide, responses, hidden, limits, alone)
    accounts = [state.finish(member, np.zeros(length)) for member, length in enumerate(lengths)]
    for device in (CPU, second_device.DEVICE):
        found, its_state = lead(guide, responses, hidden, limits, mixed, device)
        for member, length in enumerate(lengths):
            assert found[member].softmax(dim=-1).isfinite().all()
            torch.testing.assert_close(found[member][:length], expected[member])
            ours, theirs = its_state.finish(member, np.zeros(length)), accounts[member]
            assert ours.patterns == theirs.patterns
            if make is learned_guide:
                torch.testing.assert_close(vars(trail_of(guide, ours)), vars(trail_of(guide, theirs)))
    assert sum(own.any() for own in expected) > 2


@pytest.mark.parametrize("make", [hasty_guide, learned_guide])
def test_a_guided_token_takes_no_upload_and_few_downloads(tiny_model, tokenizer, make):
    @second_device.forked
    def transfers():
        guide, sampler = make(tokenizer), sampler_for(tiny.network(tiny_model, "bfloat16", second_device.DEVICE))
        totals = []
        for limit in (48, 16, 48):  # The first call uploads the weights and the tables.
            with second_device.counting() as counts:
                [samples] = sampler.sample([Request(PROMPT, 4, limit, 1.0, 0, guide=guide)])
            totals.append(np.array([counts.uploads, counts.downloads]))
        assert any(sample.guidance.logratios.any() for sample in samples)
        return (totals[2] - totals[1]) / 32

    uploads, downloads = transfers()
    assert uploads == 0
    assert downloads <= 1 / 8


def test_what_a_rollout_of_the_learned_guide_takes_to_other_ranks_has_no_hidden_states(tiny_model, tokenizer):
    request = Request(PROMPT, 1, 40, 1.0, 0, guide=learned_guide(tokenizer))
    [[sample]] = sampler_for(tiny.network(tiny_model)).sample([request])
    assert len(trail_of(request.guide, sample.guidance).features) > 1
    assert len(pickle.dumps(sample.guidance)) < len(pickle.dumps(replace(sample.guidance, trail=None))) + 32


def test_a_large_vocabulary_and_long_responses_fit_in_memory():
    rng = np.random.default_rng(0)
    words = {b" " + word.encode() for phrases in TEXT_LIBRARY.values() for phrase in phrases for word in phrase.split()}
    pieces = [b"", *sorted(words), *(b" %d" % n for n in range(150_000))][:150_000]
    hmm = replace(random_hmm(32, 5000), columns=rng.integers(5000, size=len(pieces))).with_floor(as_tokens([1]), 1e-4)
    tracemalloc.start()
    guide = HmmGuide(hmm, compile_library(TEXT_LIBRARY, pieces, frozenset({0})), PLAIN)
    bias = guide.begin(range(8), np.full(8, 8000), CPU, [History()] * 8).logit_bias(torch.arange(8), None)
    peak = tracemalloc.get_traced_memory()[1] + guide._on(CPU).chances._values.nbytes  # It does not trace torch.
    tracemalloc.stop()
    assert peak < 2**27
    assert bias[:, 1:].isfinite().all()
    assert (bias[:, 0] == -np.inf).all()


def test_a_learned_guide_of_other_phrases_keeps_the_heads_that_fit(tmp_path):
    def guide(phrase):
        pieces = [b"", b"a", b"b"]
        return LearnedGuide(PLAIN, compile_library({"p": (phrase,)}, pieces, frozenset({0})), [], pieces, 4)

    old, new = guide("abab"), guide("ab")
    for head in old.heads.values():
        head.data += 1
    old.save(tmp_path)
    with console.collected() as warnings:
        new.load(tmp_path)
    assert [bool(new.heads[name].all()) for name in ("selector", "controller", "offsets")] == [True, True, False]
    assert ["offsets" in warning for warning in warnings] == [True]
