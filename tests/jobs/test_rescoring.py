"""A resumed run scores stored responses again, so that no change in the scoring shows as learning."""

import os
from pathlib import Path

import pytest

import stridewise

WORLD = """
import random
class World:
    def problems(self, held_out):
        return [7, 8, 9] if held_out else [1, 2, 3]
    def reset(self, number):
        self.number, self.turns = number, 0
        return random.choice(["say 1", "say 2", "say 3"])
    def step(self, action):
        self.turns += 1
        return "now so", (1 if self.number < 7 else 0.5) * (len(action) % 2 + 1), self.turns == 2
"""


@pytest.fixture
def options(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return {"model": tiny_model, "prompts": 3, "group_size": 4, "max_new_tokens": 4, "out": "run"}


def rows(first):
    return [{"question": "now " * number + "say 1 ?"} for number in range(first, first + 3)]


def from_file(completion_ids, **_):
    return [float(Path("scale.txt").read_text()) * sum(ids) for ids in completion_ids]


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [("(1 if", "(2 if", "the reward was"), ("0.5", "0.25", "World [789]"), ("now so", "now and", "after turn 1")],
)
def test_an_edited_environment_is_refused_and_a_comment_is_no_edit(options, old, new, named):
    options |= {"data": "world.py:World", "eval_data": "world.py:World"}
    Path("world.py").write_text(WORLD)
    stridewise.train(**options, steps=1)
    Path("world.py").write_text(WORLD.replace(old, new))
    with pytest.raises(stridewise.InputError, match=named):
        stridewise.train(**options, steps=2)
    Path("world.py").write_text(f"# A comment.\n{WORLD}")
    assert stridewise.train(**options, steps=2).steps == 2


def test_a_changed_file_is_refused_or_begins_the_curve_anew(options):
    options |= {"data": rows(0), "eval_data": rows(3), "reward": from_file}
    Path("scale.txt").write_text("1")
    before = stridewise.train(**options, steps=1).before.reward
    Path("scale.txt").write_text("2")
    with pytest.raises(stridewise.InputError, match="12 of 12 stored responses"):
        stridewise.train(**options, steps=2)

    fork = stridewise.train(**options | {"out": "fork"}, from_checkpoint="run/checkpoints/step-000001", steps=2)
    accepted = stridewise.train(**options, steps=2, settings={"accept_edited_code": True})
    assert fork.before.reward == accepted.before.reward == pytest.approx(2 * before)
    assert stridewise.train(**options, steps=3).steps == 3


def noisy(completions, **_):
    return [float(byte % 2) for byte in os.urandom(len(completions))]


def ranked_in_its_batch(completion_ids, **_):
    return [sum(ids) / max(map(sum, completion_ids)) for ids in completion_ids]


def annealed(completions, trainer_state, **_):
    return [trainer_state.global_step / trainer_state.max_steps] * len(completions)


@pytest.mark.parametrize("reward", [noisy, ranked_in_its_batch, annealed])
def test_an_unchanged_reward_that_depends_on_more_than_the_response_resumes(options, reward):
    options |= {"data": rows(0), "reward": reward, "group_size": 16}
    stridewise.train(**options, steps=2)
    assert stridewise.train(**options, steps=3).steps == 3
