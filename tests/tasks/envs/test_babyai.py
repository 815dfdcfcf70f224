import json
import runpy
from importlib.util import find_spec
from pathlib import Path

import pytest

import stridewise
from stridewise.tasks.data.readers.cells import Reading
from stridewise.tasks.envs.sources import list_env_problems
from stridewise.utils.errors import InputError

pytestmark = pytest.mark.skipif(not find_spec("minigrid"), reason="needs the babyai extra")
RECIPES = Path(__file__).parents[3] / "recipes" / "babyai"


def test_the_view_tells_where_things_are():
    from minigrid.core.world_object import Ball, Box, Door, Key
    from minigrid.envs import EmptyEnv

    from stridewise.tasks.envs.babyai import view

    room = EmptyEnv(size=8)
    room.reset(seed=0)
    room.grid.set(6, 6, None)
    room.agent_pos, room.agent_dir, room.carrying = (3, 3), 0, Key("green")  # facing east, and y grows southward
    for x, y, thing in [(5, 2, Ball("red")), (3, 4, Box("grey")), (7, 5, Door("blue", is_locked=True)), (1, 3, Key())]:
        room.grid.set(x, y, thing)
    assert view(room.gen_obs()["image"]) == (
        "You see: grey box 1 right, red ball 2 ahead 1 left, locked blue door 4 ahead 2 right, wall 4 ahead. "
        "You carry: green key."
    )


@pytest.mark.parametrize("level", ["GoToLocal", "PickupLoc", "PutNextLocal", "UnlockLocal"])
def test_the_bot_wins_in_words_after_an_invalid_action(level, capsys):
    from stridewise.tasks.envs.babyai import BabyAI

    env = BabyAI(level)
    for seed in range(3):
        opening = env.reset((level, seed))
        assert env.step("fly") == (f"That is no action. {opening.splitlines()[-1]}", 0, False)
        done = False
        while not done:
            _, reward, done = env.step(f"Action: {env.expert().title()}.")
        assert reward == 1
        assert env.reset((level, seed)) == opening
    assert not capsys.readouterr().out


def test_a_misspelt_level_is_named():
    with pytest.raises(InputError, match="Did you mean 'GoToLocal'"):
        list_env_problems("babyai:gotolocal", Reading(), 60)


def test_the_recipes_model_learns_from_the_bot(tmp_path, capfd):
    runpy.run_path(str(RECIPES / "make_model.py"))["make_model"](str(tmp_path / "model"))
    given = {"steps": 4, "prompts": 4, "settings": {"eval_limit": 2, "max_turns": 8}}
    run = stridewise.sft(RECIPES / "sft.toml", model=tmp_path / "model", out=tmp_path / "run", **given)
    losses = [json.loads(line)["loss"] for line in (run.folder / "metrics.jsonl").read_text().splitlines()]
    assert losses[-1] < losses[0]
    assert (run.after.unjudged, run.after.turns) == (0, 8)
    answered = json.loads(min((run.folder / "evals").iterdir()).read_text().splitlines()[0])
    assert answered["problem"] == "BabyAI GoToLocalS6N3 1000000"
    assert not capfd.readouterr().out
