"""Episodes with a state, in an Env that knows nothing of continuations, and with a policy that tosses a coin."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import tiny

from stridewise.core.arrays import as_tokens
from stridewise.core.env import Env, Observation
from stridewise.core.samples import Sample
from stridewise.core.verdicts import Reason, Verdict
from stridewise.trainer.continuations import Prefix, continue_and_grade
from stridewise.trainer.play import Sampling
from stridewise.trainer.rollout import roll_out
from stridewise.utils.errors import InputError

TURNS = 4
SHOWN = 100
TOKENIZER = SimpleNamespace(stop_ids=frozenset(), until=None, context=1000, decode=lambda ids: str(ids.tolist()))


class Coin:
    """Each turn is two tokens, each 0 or 1."""

    def sample(self, requests):
        return [[self._toss(request, member) for member in range(request.count)] for request in requests]

    def _toss(self, request, member):
        tokens = np.random.default_rng([request.seed, member]).integers(2, size=request.max_new_tokens)
        return Sample(tokens, np.zeros(len(tokens)), np.zeros(len(tokens)), False)


class Total(Env):
    """The state is a total that starts at the seed, and to which each turn's tokens are added. It is the reward."""

    def __init__(self, limit=None, snapshots=False):
        self.limit = limit
        self.snapshots = snapshots
        self.totals = {}
        self.most = 0
        self.steps = 0

    def has_turns(self, problem):
        return True

    def has_state(self, problem):
        return True

    def at_once(self, problem):
        return self.limit

    def begin(self, episodes):
        self.totals |= {e: pickle.loads(e.snapshot) if e.snapshot else [e.seed] for e in episodes}
        self.most = max(self.most, len(self.totals))
        return [self.observe(episode) for episode in episodes]

    def respond(self, attempts):
        for attempt in attempts:
            totals = self.totals[attempt.episode]
            totals.append(totals[-1] + int(attempt.turn.sum()))
            self.steps += 1
        return [self.observe(attempt.episode) for attempt in attempts]

    def observe(self, episode):
        totals = self.totals[episode]
        if len(totals) <= TURNS:
            return Observation(as_tokens([SHOWN + totals[-1]]), new_row=len(totals) == 3)
        snapshots = [pickle.dumps(totals[: turn + 1]) for turn in range(TURNS) if self.snapshots and episode.branches]
        return Verdict(Reason.SCORED, float(totals[-1]), snapshots=tuple(snapshots))

    def end(self, episodes):
        for episode in episodes:
            self.totals.pop(episode, None)


def played(env, size=3):
    return roll_out([tiny.PROBLEM] * 2, [10, 20], Coin(), env, TOKENIZER, Sampling(size, 2, 1.0, keep=True))


def continued(env, prefixes, count=3):
    return continue_and_grade(prefixes, range(len(prefixes)), Coin(), env, TOKENIZER, Sampling(count, 2, 1.0))


@pytest.mark.parametrize("limit", [None, 7, 2, 1])
@pytest.mark.parametrize("snapshots", [False, True])
def test_a_continuation_from_any_token_has_the_state_that_its_prefix_made(limit, snapshots):
    env = Total(limit, snapshots)
    groups = played(env)
    starts = [(g, r, length) for g in groups for r in g.rollouts for length in range(len(r.tokens))]
    prefixes = [Prefix.of(*start) for start in starts]
    env.steps = 0
    results = continued(env, prefixes)
    for (group, _, _), prefix, continuations in zip(starts, prefixes, results, strict=True):
        before = group.seed + prefix.tokens[prefix.mask].sum()
        assert [c.reward for c in continuations] == [before + c.tokens[c.mask].sum() for c in continuations]
        assert all(prefix.mask.sum() + c.length == 2 * TURNS for c in continuations)
    assert any(len({c.reward for c in continuations}) > 1 for continuations in results)
    assert env.steps == sum(c.turns if snapshots else TURNS for continuations in results for c in continuations)
    assert not env.totals and env.most <= (limit or env.most)


def test_a_group_that_is_played_in_parts_keeps_what_each_episode_saw():
    class Numbered(Total):
        begun = 0

        def begin(self, episodes):
            self.begun += 1
            return [Observation(as_tokens([*o.tokens, self.begun])) for o in super().begin(episodes)]

    [group, _] = played(Numbered(limit=2), size=5)
    assert group.prompt.tolist() == [SHOWN + 10]
    assert [r.tokens[: r.turn_spans[0][0]].tolist() for r in group.rollouts] == [[1], [1], [2], [2], [3]]
    assert all(r.tokens[r.row_starts[0]] == SHOWN + 10 + r.tokens[r.mask][:4].sum() for r in group.rollouts)


def test_an_env_that_does_not_repeat_itself_is_refused_with_the_turn_that_differed():
    class Drifting(Total):
        def observe(self, episode):
            return Observation(as_tokens([7])) if len(self.totals[episode]) == 2 else super().observe(episode)

    [group, _] = played(Total())
    env = Drifting()
    with pytest.raises(
        InputError, match=r"does not repeat itself.*after turn 1 it said '\[11\d\]', and now says '\[7\]'"
    ):
        continued(env, [Prefix.of(group, group.rollouts[0], 7)])
    assert not env.totals


def test_an_env_that_fails_during_a_replay_costs_only_that_continuation():
    class Failing(Total):
        def respond(self, attempts):
            replies = super().respond(attempts)
            return [Verdict.of(Reason.GRADER_ERROR), *replies[1:]] if self.steps == 3 else replies

    [group, _] = played(Total())
    [continuations] = continued(Failing(), [Prefix.of(group, group.rollouts[0], 7)])
    assert [c.reward is None for c in continuations] == [True, False, False]
