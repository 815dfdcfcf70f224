"""The rollout loop and the methods over several turns, in a small environment whose episodes can be enumerated."""

from concurrent.futures import Future
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from methods.test_guides import CPU, EXACT, Reward, V, hmm_guide, learned_guide, patient_guide, random_hmm

from stridewise.core.arrays import as_tokens
from stridewise.core.env import Env, Observation
from stridewise.core.guidance import History
from stridewise.core.protocols import Actor
from stridewise.core.samples import Sample
from stridewise.core.verdicts import Reason, Verdict
from stridewise.engine.actors import sampler_for
from stridewise.engine.learner.scorer import TorchScorer
from stridewise.engine.model.source import ModelSource
from stridewise.engine.settings import ModelSettings
from stridewise.methods.ctrl_r.weights import ImportanceWeighted
from stridewise.methods.dapo import OverlongPenalty
from stridewise.methods.shape.potentials import PotentialProber
from stridewise.methods.shape.settings import ShapeSettings
from stridewise.methods.values import episode_cuts
from stridewise.methods.vineppo import VinePpo, VineSettings
from stridewise.tasks.graders.probes import GraderProbe
from stridewise.trainer import play
from stridewise.trainer.context import RolloutContext, StepContext
from stridewise.trainer.continuations import Prefix
from stridewise.trainer.data_order import Order
from stridewise.trainer.plan import Phase, with_credit
from stridewise.trainer.play import Sampling
from stridewise.trainer.rollout import roll_out

ONE, NOW, SO, AND = 4, 8, 9, 10
RESULT = (AND, NOW)
"""If it were the policy's, it would hold the phrase "now", and complete "so and"."""


class Tool(Env):
    """A first turn that has "so" in it gets a result. An episode is right if its last turn begins with 1."""

    def prompt(self, problem):
        return as_tokens([tiny.BOS, 7, int(problem.answer)])

    def respond(self, attempts):
        return [self.reply(attempt.rollout) for attempt in attempts]

    def reply(self, rollout):
        turn = rollout.tokens[rollout.turn_spans[-1][0] :]
        if rollout.mask.all() and SO in turn:
            return Observation(as_tokens(RESULT))
        return Verdict.of(Reason.RIGHT if turn[0] == ONE else Reason.WRONG)

    def has_turns(self, problem):
        return True

    def call_start(self, turn):
        return int(np.argmax(turn == SO))


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return ModelSource(ModelSettings(model=tiny_model)).tokenizer


@pytest.fixture(scope="module")
def sampler(tiny_model):
    return sampler_for(tiny.network(tiny_model))


def context_for(tokenizer, sampler, limit, size=1, scorer=None, **parts):
    run = RolloutContext(Tool(), tokenizer, Order([tiny.PROBLEM], 1, 0), Sampling(size, limit, 1.0, True), 0, **parts)
    return StepContext(run, {"policy": Actor(sampler, scorer)}, 1)


def episode(*parts, **fields):
    """The parts are turns and results, in alternation."""
    mask = [place % 2 == 0 for place, part in enumerate(parts) for _ in part]
    return tiny.rollout([token for part in parts for token in part], mask=mask, **fields)


def test_a_slow_reply_holds_up_no_other_episode_and_changes_no_token(tokenizer, sampler, monkeypatch):
    class Slow(Tool):
        """The first result arrives only when every other episode is over."""

        late, over = None, 0

        def respond(self, attempts):
            futures = [Future() for _ in attempts]
            for future, reply in zip(futures, super().respond(attempts), strict=True):
                self.over += isinstance(reply, Verdict)
                if self.late or isinstance(reply, Verdict):
                    future.set_result(reply)
                else:
                    self.late = future
            if self.over == 15:
                self.late.set_result(Observation(as_tokens(RESULT)))
            return futures

    monkeypatch.setattr(play, "GRACE_SECONDS", 0.001)
    [slow], [quick] = (
        roll_out([tiny.PROBLEM], [0], sampler, e, tokenizer, Sampling(16, 8, 1.0)) for e in (Slow(), Tool())
    )
    assert sum(r.turns == 2 for r in slow.rollouts) > 2
    for ours, theirs in zip(slow.rollouts, quick.rollouts, strict=True):
        assert (ours.tokens.tolist(), ours.verdict) == (theirs.tokens.tolist(), theirs.verdict)
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-5)


def test_a_reply_that_fails_cancels_those_that_wait(tokenizer, sampler, monkeypatch):
    env, futures = Tool(), [Future(), Future()]
    futures[1].set_exception(OSError("no room"))
    env.respond = lambda attempts: futures
    monkeypatch.setattr(play, "GRACE_SECONDS", 0.001)
    with pytest.raises(OSError, match="no room"):
        roll_out([tiny.PROBLEM], [0], sampler, env, tokenizer, Sampling(2, 1, 1.0))
    assert futures[0].cancelled()


@pytest.mark.parametrize("seed", range(50))
def test_segments_start_at_turns_and_never_inside_a_call_or_a_result(seed):
    rng = np.random.default_rng(seed)
    calls = [[*[ONE] * rng.integers(6), SO, *[AND] * rng.integers(4)] for _ in range(rng.integers(5))]
    r = episode(*(part for call in calls for part in (call, RESULT)), [ONE] * rng.integers(1, 9))
    most, candidates = rng.integers(1, 10), np.flatnonzero(r.mask & (rng.random(len(r.mask)) < 0.6))
    cuts, starts = episode_cuts(r, candidates, most, Tool()).tolist(), [start for start, _ in r.turn_spans]
    assert cuts == sorted(set(cuts)) and cuts[0] == 0 and len(cuts) <= most
    assert set(r.tokens[cuts]) <= {ONE, SO} and set(cuts) <= {*starts, *candidates}
    assert len(set(cuts) & set(starts)) == min(most, len(starts))


def test_a_probe_forces_the_answer_in_the_turn_after_a_result(tiny_model, tokenizer, sampler):
    probe = GraderProbe(tokenizer, None, None)
    group = tiny.group([episode([SO, 3, tiny.EOS], RESULT, [ONE, tiny.EOS])])
    prober = PotentialProber(ShapeSettings(potential="likelihood"))
    context = context_for(tokenizer, sampler, 4, scorer=TorchScorer(tiny.network(tiny_model)), answer_probe=probe)
    [probed], _ = prober.probe([group], context)
    forced, extras = probe.prompt(tiny.PROBLEM, group.prompt, as_tokens([])), probed.rollouts[0].extras
    prompt = np.concatenate([group.prompt, [SO, 3, tiny.EOS, *RESULT], forced.cue])
    logprobs = tiny.plain_logprobs(tiny.plain_model(tiny_model), prompt, forced.gold)
    assert extras["cuts"].tolist() == [0, 5]
    assert extras["potentials"][1] == pytest.approx(
        logprobs[range(len(logprobs)), forced.gold].sum().exp().item(), 1e-4
    )


def test_the_cue_closes_only_the_reasoning_of_its_own_turn():
    def encode(text):
        return as_tokens(list(text.encode()))

    def closes(before, turn):
        text = SimpleNamespace(encode=encode, decode=lambda tokens: bytes(tokens.tolist()).decode())
        forced = GraderProbe(text, None, None).prompt(
            tiny.PROBLEM, encode("<think>"), encode(before + turn), len(before)
        )
        return "</think>" in text.decode(forced.cue)

    assert closes("hm</think> call. Result. <think>", "") and closes("call. Result.", "<think>so")
    assert not closes("call. The result has <think> in it. Next:", "") and not closes("call. <think>", "a</think>")


def test_values_are_the_chances_of_a_right_episode_by_enumeration(tiny_model, tokenizer, sampler):
    plain, group = tiny.plain_model(tiny_model), tiny.group([episode([3, SO], RESULT, [ONE, 3], reward=1.0)])

    def chances(*tokens):
        return tiny.plain_logprobs(plain, group.prompt, as_tokens([*tokens, 0]))[-1].exp().detach().numpy()

    def value(*turn):
        if len(turn) < 2 and tiny.EOS not in turn:
            return sum(chance * value(*turn, token) for token, chance in enumerate(chances(*turn)))
        return chances(*turn, *RESULT)[ONE] if SO in turn else float(turn[0] == ONE)

    context = context_for(tokenizer, sampler, 2)
    [probed], _ = VinePpo(VineSettings(continuations=1500)).probe([group], context)
    assert probed.rollouts[0].extras["step_starts"].tolist() == [0, 4]
    assert probed.rollouts[0].extras["values"] == pytest.approx([value(), value(3, SO)], abs=0.025)

    # The limit is each turn's own, and a prefix that ends inside a result takes in the rest of it.
    prefixes = [Prefix.of(group, group.rollouts[0], length) for length in (1, 2, 3, 5)]
    continued = context.continue_and_grade(prefixes, 60, "a test")
    assert [len(g.prompt) - len(group.prompt) for g in continued] == [1, 4, 4, 5]
    assert [max(len(r.tokens) for r in g.rollouts) for g in continued] == [5, 2, 2, 1]


def test_dapo_penalises_the_longest_turn():
    assert OverlongPenalty(4, 0.5)(episode([3] * 2, [3] * 9, [3] * 2)) == 0
    assert OverlongPenalty(4, 0.5)(episode([3] * 3, RESULT, [3] * 2)) == -0.5


SAID = [tiny.EOS, ONE, NOW, SO, AND]
TURNS = [(tiny.EOS,), *product(SAID[1:], SAID)]
EPISODES = [own for first in TURNS for own in ([(first, second) for second in TURNS] if SO in first else [(first,)])]
F = np.random.default_rng(0).random(len(EPISODES))
LOGITS = np.where(np.isin(np.arange(V), SAID), np.random.default_rng(1).normal(size=(V, V)), -np.inf)
LOG_PI, HIDDEN = (
    torch.from_numpy(LOGITS).log_softmax(-1),
    torch.from_numpy(np.random.default_rng(2).normal(size=(V, 32))),
)
"""The policy reads only the token before."""


def holds(turn):
    return NOW in turn or turn == (SO, AND)


def every_episode(guide, tokenizer):
    """Lead the rollout loop along each episode. Returns the rollouts, and their chances under π and under μ."""
    log_pi, log_mu = np.zeros((2, len(EPISODES)))

    def lead(request):
        number, before = request.prompt[0], request.prompt[-1]
        state, member = guide.begin([request.seed], as_tokens([2]), CPU, [request.history]), torch.tensor([0])
        turn, ratios = EPISODES[number][len(request.history.turns)], []
        for token in turn:
            bias = state.logit_bias(member, HIDDEN[before][None])
            pi, mu = LOG_PI[before, token], (LOG_PI[before] + (0 if bias is None else bias[0])).log_softmax(-1)[token]
            state.advance(member, torch.tensor([token]))
            log_pi[number], log_mu[number], before = log_pi[number] + pi, log_mu[number] + mu, token
            ratios.append(float(pi - mu))
        blank = np.zeros(len(turn))
        return [Sample(as_tokens(turn), blank, blank, False, state.finish(0, np.array(ratios)))]

    env, problems = Tool(), [replace(tiny.PROBLEM, id=number) for number in range(len(EPISODES))]
    env.prompt = lambda problem: as_tokens([problem.id, 7])
    leader = SimpleNamespace(sample=lambda requests: list(map(lead, requests)))
    groups = roll_out(problems, [0] * len(problems), leader, env, tokenizer, Sampling(1, 2, 1.0, guide=guide))
    rollouts = [replace(g.rollouts[0], verdict=Verdict(Reason.SCORED, f)) for g, f in zip(groups, F, strict=True)]
    return rollouts, np.exp(log_pi), np.exp(log_mu)


def weighted(rollouts, settings=EXACT):
    return with_credit([tiny.group(rollouts)], Phase(ImportanceWeighted(Reward(), settings), tiny.loss()))[0][0]


def guide_with_a_deadline(tokenizer):
    return hmm_guide(tokenizer, another_turn=0.4, exponent=2, deadline=0.5, sentence_start=True)


@pytest.mark.parametrize("make", [patient_guide, guide_with_a_deadline, learned_guide])
def test_the_weights_of_two_turns_give_the_policys_expectation(tokenizer, make):
    guide = make(tokenizer)
    if make is learned_guide:
        guide.heads["preference"].data[0] = 50
    rollouts, pi, mu = every_episode(guide, tokenizer)
    weights = np.array([r.weight[0] for r in weighted(rollouts).rollouts])
    assert (pi.sum(), mu.sum()) == pytest.approx((1, 1))
    assert mu * weights @ F == pytest.approx(pi @ F, rel=1e-6)
    assert not any(r.guidance.logratios[~r.mask].any() for r in rollouts)
    held = np.array([any(map(holds, turns)) for turns in EPISODES])
    assert mu[held].sum() > pi[held].sum() + 0.1


def test_the_hmm_guide_leaves_a_pattern_to_a_later_turn_with_the_stated_chance(tokenizer):
    """With one hidden state the tokens are independent, so the chance of the pattern in a turn is a short sum."""
    hmm = random_hmm(1)
    b, guide = hmm.emissions[:, 0], hmm_guide(tokenizer, hmm, another_turn=0.4)
    c = b[NOW] + (1 - b[NOW] - b[tiny.EOS]) * b[NOW] + b[SO] * b[AND]
    later = sum(0.4**turns * (1 - c) ** (turns - 1) * c for turns in range(1, 99))
    bias = guide.begin([0], as_tokens([2]), CPU, [History()]).logit_bias(torch.tensor([0]), None)[0].exp()
    assert bias[[tiny.EOS, NOW, ONE]].tolist() == pytest.approx([later, 1, later + (1 - later) * b[NOW]], rel=1e-5)


def test_a_pattern_is_steered_toward_until_one_of_the_policys_own_turns_holds_it(tokenizer, sampler):
    sampling = Sampling(200, 2, 1.0, guide=patient_guide(tokenizer))
    [group] = roll_out([tiny.PROBLEM], [0], sampler, Tool(), tokenizer, sampling)
    found = {(holds(tuple(r.tokens[:2])), r.guidance.logratios[4:].any()) for r in group.rollouts if r.turns == 2}
    assert found == {(True, False), (False, True)}
    assert {r.guidance.patterns for r in group.rollouts} == {("p",)}


def test_the_controller_learns_from_every_turn(tokenizer):
    guide = learned_guide(tokenizer, EXACT.model_copy(update={"beta": 0, "kl": 0.0, "selector_entropy": 0.0}))
    guide.heads["preference"].data[0] = 50
    guide._optimizer = SimpleNamespace(step=lambda: None, zero_grad=lambda **_: None)
    rollouts, _, mu = every_episode(guide, tokenizer)
    group = weighted(rollouts, guide.settings)
    guide.learn(
        [
            group.with_rollouts(
                replace(r, weight=r.weight * m * len(mu)) for r, m in zip(group.rollouts, mu, strict=True)
            )
        ]
    )
    offsets, values = guide.heads["offsets"], []
    direction = torch.randn_like(offsets)
    for step in (0.01, -0.02):
        offsets.data += step * direction
        values.append(every_episode(guide, tokenizer)[2] @ F)
    assert -(offsets.grad @ direction).item() == pytest.approx((values[0] - values[1]) / 0.02, rel=0.02)
