import json
from importlib.util import find_spec

import pytest

from stridewise.tasks.data.readers.cells import Reading
from stridewise.tasks.envs.alfworld_games import games_in
from stridewise.tasks.envs.sources import is_environment, list_env_problems
from stridewise.utils.errors import InputError

GAME = {"pddl_domain": "", "pddl_problem": "", "grammar": ""}


def save(folder, name, game=GAME):
    (folder / name).mkdir(parents=True)
    (folder / name / "game.tw-pddl").write_text(json.dumps(game))


@pytest.mark.skipif(not find_spec("fast_downward"), reason="needs the alfworld extra, which compiles for minutes")
def test_a_real_game_is_won_by_a_fixed_list_of_actions(shared, play, byte_codec):
    game = shared / "data/alfworld/valid_unseen/pick_and_place_simple-Pencil-None-Shelf-308"
    actions = ["dance", "go to desk 1", "take pencil 1 from desk 1", "go to shelf 1", "put pencil 1 in/on shelf 1"]
    [group] = play(game, actions)
    [episode] = group.rollouts
    assert (episode.reward, episode.correct, episode.turns) == (1, True, 5)
    assert "Your task is to: put a pencil in shelf." in byte_codec().decode(group.prompt)
    assert "Nothing happens." in episode.text
    assert "_bar_" not in episode.text


def test_games_are_found_by_split(tmp_path):
    save(tmp_path, "train/pick_two-Mug/trial_1")
    save(tmp_path, "train/pick_two-Pen/trial_1", {"solvable": False})
    save(tmp_path, "valid_seen/look_at-Pen/trial_2")
    save(tmp_path, "valid_unseen/look_at-Cup/trial_3")
    assert is_environment(str(tmp_path))
    assert [(g.name, g.kind) for g in games_in(tmp_path, Reading(held_out=False))] == [
        ("pick_two-Mug/trial_1", "pick_two")
    ]
    assert [g.name for g in games_in(tmp_path / "valid_unseen", Reading(held_out=True))] == ["look_at-Cup/trial_3"]
    with pytest.raises(InputError, match="several parts"):
        games_in(tmp_path, Reading(held_out=True))


def test_a_broken_game_is_named(tmp_path):
    save(tmp_path, "a/trial_1", ["no game"])
    with pytest.raises(InputError, match=r"trial_1/game\.tw-pddl is not a game"):
        games_in(tmp_path, Reading())


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    save(tmp_path, "a/trial_1")
    (tmp_path / "fast_downward.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(InputError, match=r"""Run: python -m pip install "textworld\[pddl]>=[\d.]+"$"""):
        list_env_problems(str(tmp_path), Reading(), 60)
