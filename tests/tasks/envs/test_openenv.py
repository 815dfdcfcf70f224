"""The stand-in follows the source of openenv 0.10."""

import json
import threading
from contextlib import contextmanager

import pytest
import tooling
from scripted import assert_every_turn_goes_on_as_it_did, played, problems_of
from tooling import tool_env

from stridewise.utils.errors import InputError

server = pytest.importorskip("websockets.sync.server")

METADATA = {"metadata": {"type": "object", "title": "Metadata"}}
MOVE = {
    "properties": {**METADATA, "by": {"type": "integer", "title": "By"}, "title": {"type": "string", "title": "Title"}},
    "required": ["by", "title"],
}


def answer(message, state):
    kind = message["type"]
    if kind == "state":
        return "state", {}
    data = message["data"]
    if kind == "reset":
        state["place"] = data["seed"]
    elif not isinstance(data.get("by"), int):
        errors = [{"loc": ["by"], "msg": "Input should be a valid integer"}]
        return "error", {"code": "VALIDATION_ERROR", "message": "Invalid message", "errors": errors}
    elif state["place"] == 2:
        return "error", {"code": "EXECUTION_ERROR", "message": "the floor gave way"}
    else:
        state["place"] += data["by"]
    done = state["place"] == 20
    observation = {"place": state["place"], "metadata": {"goal": 20}}
    return "observation", {"observation": observation, "reward": 1 if done else None, "done": done}


@contextmanager
def serving(sessions, episodes_per_session=99):
    free = threading.Semaphore(sessions)

    def session(socket):
        if not free.acquire(blocking=False):
            socket.send(json.dumps({"type": "error", "data": {"code": "CAPACITY_REACHED", "max_sessions": sessions}}))
            return
        state = {}
        resets = 0
        try:
            for message in map(json.loads, socket):
                resets += message["type"] == "reset"
                if message["type"] == "close" or resets > episodes_per_session:
                    return
                socket.send(json.dumps(dict(zip(("type", "data"), answer(message, state), strict=True))))
        finally:
            free.release()

    def schema(socket, request):
        return socket.respond(200, json.dumps({"action": MOVE})) if request.path == "/schema" else None

    with server.serve(session, "127.0.0.1", 0, process_request=schema) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"openenv=ws://127.0.0.1:{running.socket.getsockname()[1]}"


def test_episodes_are_played_and_replayed_in_sessions_of_their_own():
    turns = ["Hm.", '{"by": "far"}', 'I go {"by": 10, "title": "{"}.', '{"by": 10}']
    with serving(5) as address, tool_env(tooling.tokenizer(), max_turns=4) as env:
        won, lost, broken = played(env, problems_of(f"{address}#0-2"), turns, count=2)
        assert env.at_once(won.problem) == 5
        prompt = env.tokenizer.decode(won.prompt)
        assert '{"by": {"type": "integer"}, "title": {"type": "string"}}' in prompt and '{"place": 0}' in prompt
        text = won.rollouts[0].text
        assert "That is no action." in text and "by: Input should be a valid integer" in text
        assert "goal" not in prompt + text
        assert [[r.correct for r in group.rollouts] for group in (won, lost)] == [[True, True], [False, False]]
        assert all(r.reward is None and "the floor gave way" in r.verdict.detail for r in broken.rollouts)
        assert_every_turn_goes_on_as_it_did(env, won, turns)


def test_a_server_with_one_session_plays_one_episode_at_a_time(capfd):
    with serving(1, episodes_per_session=2) as address:
        problems = problems_of(f"{address}#0-1")
        with tool_env(tooling.tokenizer(), max_turns=1) as env:
            assert [group.rewards.tolist() for group in played(env, problems, ['{"by": 19}'], 2)] == [[0, 0], [1, 1]]
            assert "max_concurrent_envs" in capfd.readouterr().err
            with tool_env(env.tokenizer) as other, pytest.raises(InputError, match="no session left"):
                played(other, problems, ['{"by": 19}'])
    with pytest.raises(InputError, match="No OpenEnv server answers"):
        problems_of(f"{address}#0-1")


@pytest.mark.parametrize(
    ("field", "turn", "action"),
    [
        ({"type": "string"}, "print({})\nx = 1", "print({})\nx = 1"),
        ({"type": "string"}, 'So: {"move": "e4"}', "e4"),
        ({"type": "string", "enum": ["up"]}, "I think.\nAction: up", "up"),
        ({"type": "integer"}, "3", "3"),
    ],
)
def test_an_action_with_one_field_may_be_written_bare(field, turn, action):
    from stridewise.tasks.envs.openenv import Actions

    assert Actions({"properties": {**METADATA, "move": field}, "required": ["move"]}).read(turn) == {"move": action}
