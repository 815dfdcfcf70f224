import threading
from functools import partial

import pytest
import tooling
from scripted import Script, assert_every_turn_goes_on_as_it_did, continued, played, problems_of
from tooling import call, tool_env

import stridewise
from stridewise.core.rollouts import rollouts_of
from stridewise.trainer.play import Sampling
from stridewise.trainer.rollout import roll_out
from stridewise.utils.errors import InputError


def episodes(source, scripts, **settings):
    problems = problems_of(source, **settings)
    with tool_env(tooling.tokenizer("qwen2_5"), **settings) as env:
        return [played(env, problems, turns)[0].rollouts[0] for turns in scripts]


SPARSE = [["0", "1 stop"], ["0", "0 stop"], ["0", "0"]]


def test_an_environment_that_pays_only_a_final_0_or_1_thereby_says_which_episodes_are_won(worlds, capfd):
    found = episodes(f"{worlds}:Coins", SPARSE, max_turns=2)
    assert [episode.correct for episode in found] == [True, False, False]
    assert "self.won" not in capfd.readouterr().err


@pytest.mark.parametrize("dense", [["0.5", "0.5 stop"], ["1", "0 stop"], ["0", "1"], ["0", "-1 stop"]])
def test_no_episode_is_won_or_lost_once_an_environment_has_paid_anything_else(worlds, capfd, dense):
    found = episodes(f"{worlds}:Coins", [dense, *SPARSE], max_turns=2)
    assert [episode.correct for episode in found] == [None] * 4
    assert [episode.reward for episode in found[1:]] == [1, 0, 0]
    assert found[0].turn_rewards == [float(turn.split()[0]) for turn in dense]
    assert capfd.readouterr().err.count("self.won") == 1


def test_that_holds_for_the_episodes_of_a_batch_that_had_already_ended(worlds):
    actions = iter(["1 stop", "0 stop", "5 stop"])

    class OneActionEach(Script):
        def turn_after(self, prompt):
            return self._tokenizer.complete(next(actions))[0]

    problems = problems_of(f"{worlds}:Coins") * 3
    with tool_env(tooling.tokenizer("qwen2_5"), world_episodes=1) as env:
        groups = roll_out(
            problems, range(3), OneActionEach(env.tokenizer, []), env, env.tokenizer, Sampling(1, 20, 1.0)
        )
    assert [(r.reward, r.correct) for r in rollouts_of(groups)] == [(1, None), (0, None), (5, None)]


def test_an_environment_or_a_threshold_says_which_episodes_are_won(worlds):
    scripts = [["3", "-2 lose"], ["0.25", "0 win"]]
    assert [episode.correct for episode in episodes(f"{worlds}:Judged", scripts)] == [False, True]
    assert [episode.correct for episode in episodes(f"{worlds}:Coins", scripts, reward_threshold=1)] == [True, False]
    with pytest.raises(InputError, match="reward_threshold applies to"):
        problems_of([{"question": "1 + 1?", "answer": "2"}], reward_threshold=1)


def test_reward_functions_and_tools_work_beside_an_environment(worlds):
    seen = []

    def length(prompts, completions, completion_messages, problem, **kwargs):
        seen.append((prompts[0][:4], completions, [message["role"] for message in completion_messages[0]], problem))
        return list(map(len, completion_messages))

    turns = ["2", call("calculator", expression="6 * 7"), "1 win"]
    settings = {"reward": [(length, -0.25)], "tools": "calculator"}
    with tool_env(tooling.tokenizer("qwen2_5"), **settings) as env:
        [group] = played(env, problems_of(f"{worlds}:Judged", **settings), turns)
        assert "calculator" in env.tokenizer.decode(group.prompt)
        assert seen == [("dice", ["1 win"], ["assistant", "user", "assistant", "tool", "assistant", "user"], [0])]
        [episode] = group.rollouts
        assert "<tool_response>\n42\n" in episode.text and "step 2" not in episode.text
        assert (episode.reward, episode.correct, episode.verdict.turn_rewards) == (1.5, True, (2, 0, -0.5))
        assert [episode.verdict.metrics[name] for name in ("reward/environment", "tools/calls")] == [3, 1]
        assert_every_turn_goes_on_as_it_did(env, group, turns)


@pytest.mark.parametrize(("keep", "steps"), [(True, 2), (False, 6)])
def test_a_snapshot_gives_what_a_replay_gives_without_its_side_effects(worlds, tmp_path, monkeypatch, keep, steps):
    monkeypatch.setenv("MARK", str(log := tmp_path / "steps"))
    turns = ["0.5", "0.25", "1 stop"]
    with tool_env(tooling.tokenizer()) as env:
        [group] = played(env, problems_of(f"{worlds}:Saved"), turns, keep=keep)
        assert_every_turn_goes_on_as_it_did(env, group, turns)
        log.write_text("")
        continued(env, group, 2, turns)
    assert len(log.read_text().split()) == steps


def test_babyai_goes_on_from_a_snapshot_as_it_did():
    pytest.importorskip("minigrid")
    turns = ["go forward", "turn left", "fly", "go forward", "pick up", "turn right"]
    with tool_env(tooling.tokenizer(), max_turns=6) as env:
        for group in played(env, problems_of("babyai:GoToLocal,PickupLoc#0-1"), turns, keep=True):
            assert len(group.rollouts[0].verdict.snapshots) == group.rollouts[0].turns
            assert_every_turn_goes_on_as_it_did(env, group, turns)


def test_a_class_from_a_script_is_data(tiny_model, tmp_path):
    class Dense:
        def __init__(self, pay):
            self.pay = pay

        def problems(self, held_out):
            return [0]

        def reset(self, problem):
            return "say 1 ?"

        def step(self, action):
            return "now", self.pay, False

        def expert(self):
            return "1"

    given = {"model": tiny_model, "data": partial(Dense, 0.125), "max_new_tokens": 2, "settings": {"max_turns": 2}}
    [result] = stridewise.evaluate(**given)
    assert (result.data, result.reward, result.accuracy) == ("Dense", 0.25, None)
    run = stridewise.sft(steps=1, prompts=1, out=tmp_path / "sft", **given)
    assert '"trained_tokens": 4' in (run.folder / "metrics.jsonl").read_text()
    with pytest.raises(InputError, match="cannot be sent"):
        problems_of(partial(Dense, threading.Lock()))
