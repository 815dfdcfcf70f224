"""Episodes of three turns, in which the first token of the second turn alone decides the reward."""

import numpy as np
import pytest
import tiny

import stridewise
from stridewise.core.arrays import as_tokens
from stridewise.core.env import Observation
from stridewise.core.verdicts import Reason, Verdict
from stridewise.tasks.tools.env import ToolEnv

WORLD = """
class Second:
    def problems(self, held_out):
        return [0, 1, 2]

    def reset(self, problem):
        self.actions = []
        return "say"

    def step(self, action):
        self.actions.append(action)
        done = len(self.actions) == 3
        return "now", float(done and self.actions[1] in ("0", "1", "2", "3")), done
"""
DIGITS = [tiny.WORDS.index(digit) for digit in "0123"]


def credit_turn(number):
    def credit(group):
        return [(r.reward - 0.4) * (np.arange(len(r.tokens)) == np.flatnonzero(r.mask)[number]) for r in group]

    credit.__name__ = f"turn {number + 1}"
    return credit


def assert_ranks_the_second_turn_first(**task):
    methods = [credit_turn(number) for number in range(3)]
    found = stridewise.audit(
        methods=methods, max_new_tokens=1, limit=3, group_size=4, continuations=8, forecast=False, **task
    )
    first, second, third = (found.agreement[method.__name__].value for method in methods)
    assert (found.responses, found.steps) == (12, 36)
    assert second > 0.7 and max(first, third) < 0


def test_the_turns_of_an_environment_are_ranked_by_replay(tmp_path):
    (tmp_path / "world.py").write_text(WORLD)
    template = (
        "{% for m in messages %}<s> {{ m.content }} </s> {% endfor %}{% if add_generation_prompt %}<s>{% endif %}"
    )
    model = tiny.save_model(tmp_path / "model", template=template)
    assert_ranks_the_second_turn_first(model=model, data=f"{tmp_path}/world.py:Second")


@pytest.fixture
def rewriting(monkeypatch):
    """Every reply takes the place of the whole context, so each turn is a row."""

    def reply(rollout):
        if rollout.turns < 3:
            return Observation(as_tokens([tiny.BOS, 7, 3 + rollout.turns]), new_row=True)
        return Verdict.of(Reason.RIGHT if rollout.tokens[rollout.mask][1] in DIGITS else Reason.WRONG)

    monkeypatch.setattr(ToolEnv, "has_turns", lambda self, problem: True)
    monkeypatch.setattr(ToolEnv, "call_start", lambda self, turn: 0)
    monkeypatch.setattr(ToolEnv, "respond", lambda self, attempts: [reply(attempt.rollout) for attempt in attempts])


def test_the_turns_of_an_episode_of_several_rows_are_ranked(rewriting, tiny_model, tiny_data):
    assert_ranks_the_second_turn_first(model=tiny_model, data=tiny_data)
