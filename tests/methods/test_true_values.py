"""Values and rollout potentials by replay, against an environment whose true values can be enumerated."""

from dataclasses import replace

import numpy as np
import pytest
import tiny

from stridewise.core.arrays import as_tokens
from stridewise.core.env import Env, Observation
from stridewise.core.protocols import Actor
from stridewise.core.samples import Sample
from stridewise.core.verdicts import Reason, Verdict
from stridewise.engine.model.source import ModelSource
from stridewise.engine.settings import ModelSettings
from stridewise.methods.shape.credit import MrtCredit, ShapeCredit
from stridewise.methods.shape.potentials import PotentialProber
from stridewise.methods.shape.settings import ShapeSettings
from stridewise.methods.vineppo import VinePpo, VineSettings
from stridewise.trainer.context import RolloutContext, StepContext
from stridewise.trainer.data_order import Order
from stridewise.trainer.notes import with_hint
from stridewise.trainer.play import Sampling

LOW, HIGH = 3, 4
TURNS = 3
CONTINUATIONS = 200


def chance_of_high(last_seen):
    return {LOW: 0.2, HIGH: 0.7}.get(last_seen, 0.5)


def payment(position, turn):
    return 4.0 * (position % 3) - 5 - turn


class Policy:
    """One token a turn, whose chances depend on the last token that it saw."""

    def sample(self, requests):
        def drawn(request):
            high = np.random.default_rng(request.seed).random(request.count) < chance_of_high(request.prompt[-1])
            return [Sample(as_tokens([HIGH if h else LOW]), np.zeros(1), np.ones(1), False) for h in high]

        return list(map(drawn, requests))


class Walk(Env):
    """The position is hidden, and begins where the seed says. Each reply echoes the move, the second in a new row."""

    def __init__(self):
        self.states = {}

    def has_turns(self, problem):
        return True

    def has_state(self, problem):
        return True

    def begin(self, episodes):
        self.states |= {episode: (episode.seed % 3, ()) for episode in episodes}
        return [Observation(as_tokens([tiny.BOS]))] * len(episodes)

    def respond(self, attempts):
        return [self._reply(attempt.episode, int(attempt.turn[0])) for attempt in attempts]

    def _reply(self, episode, move):
        position, rewards = self.states[episode]
        position += move == HIGH
        rewards += (payment(position, len(rewards)),)
        self.states[episode] = position, rewards
        if len(rewards) == TURNS:
            return Verdict(Reason.SCORED, sum(rewards), turn_rewards=rewards)
        return Observation(as_tokens([move]), new_row=len(rewards) == 2)


def moments(start, moves):
    """The mean and the mean square of the whole episode's reward, after these moves."""
    if len(moves) == TURNS:
        positions = start + np.cumsum(np.array(moves) == HIGH)
        return sum(map(payment, positions, range(TURNS))) ** np.array([1, 2])
    high = chance_of_high(moves[-1] if moves else None)
    return high * moments(start, [*moves, HIGH]) + (1 - high) * moments(start, [*moves, LOW])


@pytest.fixture(scope="module")
def played(tiny_model):
    """A step's context, which pays every episode a bonus of 100, and two groups with that bonus."""
    tokenizer = ModelSource(ModelSettings(model=tiny_model)).tokenizer
    run = RolloutContext(Walk(), tokenizer, Order([tiny.PROBLEM], 1, 0), Sampling(3, 1, 1.0), seed=0)
    context = StepContext(run, {"policy": Actor(Policy(), None)}, 1, bonuses=[lambda _: 100.0])
    groups = context.roll_out([tiny.PROBLEM] * 2, "rollout")
    return context, [group.with_rollouts(replace(r, bonus=100.0) for r in group.rollouts) for group in groups]


@pytest.mark.parametrize(
    ("prober", "column", "bonus"),
    [
        (VinePpo(VineSettings(continuations=CONTINUATIONS)), "values", 100),
        (PotentialProber(ShapeSettings(probes=CONTINUATIONS)), "potentials", 0),
    ],
)
def test_replayed_values_are_the_true_ones(played, prober, column, bonus):
    context, groups = played
    for group in prober.probe(groups, context)[0]:
        for rollout in group.rollouts:
            moves = rollout.tokens[rollout.mask].tolist()
            mean, square = np.array([moments(group.seed % 3, moves[:turn]) for turn in range(TURNS)]).T
            error = np.sqrt((square - mean**2) / CONTINUATIONS)
            assert (np.abs(rollout.extras[column] - bonus - mean) <= 4 * error).all()


def test_a_hint_is_not_added_to_a_prompt_that_has_it(played):
    tokenizer = played[0].tokenizer
    hinted = with_hint(Observation(tokenizer.encode("say 1")), "so and", tokenizer)
    assert tokenizer.decode(with_hint(hinted, "so and", tokenizer).tokens) == "say 1 so and"


def credited(credit, potentials, reward):
    extras = {"cuts": as_tokens([0, 1]), "potentials": np.array(potentials, float), "last_potential": reward}
    return credit.assign([tiny.group([tiny.rollout([3, 4, 5], reward, None, extras=extras)])]).advantages[0]


def test_rollout_potentials_keep_the_rewards_units():
    settings = ShapeSettings(segments=2)
    gamma = [0.95, 0.9, 0.9]
    progress = np.multiply(gamma, [30, 50, 50]) - [20, 30, 30]
    assert credited(ShapeCredit(settings, 4), [20, 30], 50.0) == pytest.approx(50 + 0.3 * progress)
    assert credited(MrtCredit(settings), [20, 30], 50.0) == pytest.approx(50 + 0.3 * np.array([30, 20, 20]))


def test_the_discount_never_pays_for_length_under_negative_rewards():
    discounted = credited(ShapeCredit(ShapeSettings(segments=2), 4), [-8, -5], -3.0)
    plain = credited(ShapeCredit(ShapeSettings(segments=2, gamma_min=1), 4), [-8, -5], -3.0)
    assert plain == pytest.approx(-3 + 0.3 * np.array([3, 2, 2])) and (discounted < plain).all()
