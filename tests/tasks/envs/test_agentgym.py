"""Against a local server whose fields and replies are those in AgentGym's source, at commit 3ef9235."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from stridewise.core.rollouts import rollouts_of
from stridewise.tasks.envs.agentgym import AgentGym, AgentGymError
from stridewise.tasks.envs.agentgym_dialects import DIALECTS
from stridewise.utils.errors import InputError


def plain(text, reward, done):
    return {"observation": text, "reward": reward, "done": done}


def state(text, reward, done):
    return {"state": text, "reward": reward, "done": done, "info": None}


def observed(text):
    return {"observation": text}


NUMBERED = {"handle": "id", "made": lambda n: {"id": n}, "began": observed, "stepped": plain, "closes": True}
BARE = {"handle": "env_idx", "made": int, "began": lambda text: [text, None], "stepped": state, "closes": False}
TOOL = BARE | {"create": ["id"], "reset": ["id"], "began": str, "stepped": plain}
SERVERS = {
    "webshop": BARE | {"reset": ["session_id"]},
    "sqlgym": BARE | {"reset": ["item_id"]},
    "alfworld": NUMBERED
    | {"reset": ["game", "world_type"], "closes": False}
    | {"stepped": lambda *step: plain(*step) | {"available_actions": ["look", "buy"]}},
    "babyai": NUMBERED | {"reset": ["data_idx"], "stepped": lambda *step: plain(*step) | {"score": step[1]}},
    "sciworld": NUMBERED
    | {"reset": ["data_idx"], "began": lambda text: {"task_description": text, "observation": "A hallway."}}
    | {"stepped": lambda text, reward, done: plain(text, 7, done) | {"score": 100 * reward}},
    "textcraft": NUMBERED | {"reset": ["data_idx"]},
    "maze": NUMBERED | {"reset": ["game"], "closes": False},
    "wordle": NUMBERED | {"reset": ["seed"], "closes": False},
    "searchqa": TOOL | {"closes": True},
    "webarena": NUMBERED
    | {"handle": "env_idx", "made": lambda n: {"env_idx": n}, "reset": ["idx", "seed"]}
    | {"stepped": lambda text, reward, done: {"observation": text, "reward": reward, "terminated": done}},
    **dict.fromkeys(["academia", "movie", "sheet", "todo", "weather"], TOOL),
}


class Handler(BaseHTTPRequestHandler):
    """Problem 1 fails with status 200, 2 with status 500, and 3 hangs. Buying earns full marks, and looking 0.3."""

    def do_GET(self):
        self.answer(200, "ok")

    def do_POST(self):
        server, call = self.server, self.path.removeprefix(self.server.prefix + "/")
        kind, body = server.kind, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        needs = {"create": kind.get("create", []), "reset": [kind["handle"], *kind["reset"]]}
        needs |= {"step": [kind["handle"], "action"]} | ({"close": [kind["handle"]]} if kind["closes"] else {})
        if server.busy:
            server.busy -= 1
            return self.answer(503, "busy")
        if call not in needs:
            return self.answer(404, {"detail": "Not Found"})
        if self.headers["Content-Type"] != "application/json" or not set(needs[call]) <= set(body):
            return self.answer(422, {"detail": "Field required"})
        if call == "create":
            server.problems[instance := next(server.numbers)] = None
            return self.answer(200, kind["made"](instance))
        instance = body[kind["handle"]]
        if call == "close":
            del server.problems[instance]
            return self.answer(200, True)
        if call == "reset":
            server.problems[instance] = body[kind["reset"][0]]
            return self.answer(200, kind["began"](f"Find item {server.problems[instance]}."))
        server.actions.append(body["action"])
        match server.problems[instance]:
            case 1:
                return self.answer(200, {"error": f"The id {instance} is not valid."})
            case 2:
                return self.answer(500, "Internal Server Error")
            case 3:
                return server.over.wait()
        bought = "buy" in body["action"]
        return self.answer(200, kind["stepped"]("A page.", 1.0 if bought else 0.3, bought))

    def answer(self, status, value):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.problems, server.actions, server.numbers = {}, [], iter(range(999))
        server.busy, server.prefix, server.over = 0, "", threading.Event()
        server.address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.over.set()
        server.shutdown()


@pytest.mark.parametrize("name", DIALECTS)
def test_each_environment_is_played_in_its_own_fields(server, name):
    server.kind, server.prefix = SERVERS[name], f"/{name}" if name in ("maze", "wordle") else ""
    env = AgentGym(name, server.address + server.prefix)
    for number in (7, 8):
        assert f"Find item {number}." in env.reset(number)
        (page, first, early), (_, second, done) = env.step("look"), env.step("Thought: yes.\nAction: buy")
        assert page == "A page." + "\nYou can: look, buy." * (name == "alfworld")
        assert (first, first + second, early, done) == (pytest.approx(0.3), pytest.approx(1), False, True)
    assert len(server.problems) == 1, "an instance is used again"
    env.close()
    assert len(server.problems) == (not server.kind["closes"])
    assert (server.actions[-1] == "buy") == (server.kind["handle"] == "id" or name == "webshop")


def test_a_busy_server_is_asked_again_and_a_wrong_name_is_told(server):
    server.kind, server.busy = SERVERS["babyai"], 2
    assert "Find item 0." in AgentGym("babyai", server.address).reset(0)
    with pytest.raises(AgentGymError, match="status 422"):
        AgentGym("maze", server.address).reset(0)


def test_errors_of_any_status_cost_their_episode(server, play):
    server.kind = SERVERS["webshop"]
    turns = ["Action:\nsearch[Red Shoes]", "Action: click[buy now]"]
    won, *lost = rollouts_of(play(f"webshop={server.address}#0-3", turns, world_seconds=1.5))
    assert (won.reward, won.correct, won.turns) == (1, True, 2)
    assert set(server.actions) == {"search[Red Shoes]", "click[buy now]"}
    for rollout, cause in zip(lost, ["is not valid", "status 500", "world_seconds"], strict=True):
        assert rollout.reward is None
        assert cause in rollout.verdict.detail


def test_a_proxy_in_the_environment_variables_is_ignored(server, play, monkeypatch):
    server.kind = SERVERS["webshop"]
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        [won] = rollouts_of(play(f"webshop={server.address}#0", ["buy"]))
    assert won.correct


def test_a_port_out_of_range_does_not_wrap_around(server):
    with pytest.raises(InputError, match="host or port"):
        AgentGym("webshop", f"http://127.0.0.1:{server.server_port + 2**16}")


def test_a_silent_address_is_refused():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="No server answers"):
            AgentGym("webshop", f"http://127.0.0.1:{unused.getsockname()[1]}")
