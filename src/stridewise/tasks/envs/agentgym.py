"""A client for AgentGym's servers, after its source at commit 3ef9235.

All have `/create`, `/reset` and `/step`, but name their fields differently, and most report errors with status 200.
"""

import contextlib
import json
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from stridewise.tasks.envs.actions import action_in
from stridewise.utils.errors import InputError, brief, suggest

TRIES_WHEN_BUSY = 5


class AgentGymError(Exception):
    """The server refused a call, or answered outside the protocol."""


@dataclass(frozen=True)
class Dialect:
    rules: str
    """Goes before the first observation. AgentGym keeps such text in its clients, and the servers do not send it."""
    handle: str
    """The field that names an instance on the server."""
    number: str
    """The field of `/reset` that names a problem."""
    action: Callable[[str], str] = action_in
    """What to send of a turn. Some servers read the whole turn themselves."""
    score: str = "reward"
    """The field of `/step` whose last value is the episode's score."""
    full_marks: float = 1.0
    create: Mapping[str, Any] = field(default_factory=dict)
    reset: Mapping[str, Any] = field(default_factory=dict)
    """Further fields of these two calls."""


def _query_in(turn: str) -> str:
    return turn.rpartition("```sql")[2].partition("```")[0].strip()


_ONE_ACTION = "In each turn, end with one line: Action: followed by your action."
_TOOLS = Dialect(
    "Use tools to reach the goal. In each turn write Action: TOOL with Action Input: ARGUMENTS AS JSON.",
    "env_idx",
    "id",
    str,
    create={"id": 0},
)
DIALECTS: Mapping[str, Dialect] = {
    "webshop": Dialect(
        f"You are shopping. An action is search[keywords] or click[what the page shows]. {_ONE_ACTION}",
        "env_idx",
        "session_id",
    ),
    "alfworld": Dialect(f"Do a task in a household. {_ONE_ACTION}", "id", "game", reset={"world_type": "Text"}),
    "babyai": Dialect(f"Reach a goal in a grid of rooms. {_ONE_ACTION}", "id", "data_idx", score="score"),
    "sciworld": Dialect(f"Do a science task. {_ONE_ACTION}", "id", "data_idx", score="score", full_marks=100),
    "textcraft": Dialect(
        f"Craft an item. An action is get COUNT ITEM, inventory, or one of the crafting commands. {_ONE_ACTION}",
        "id",
        "data_idx",
    ),
    "maze": Dialect(f"Reach the goal by move left, move right, move up or move down. {_ONE_ACTION}", "id", "game"),
    "wordle": Dialect(
        "Guess a word of five letters, spelt with spaces, as in s h i r e. For each letter you get g (right), "
        f"y (elsewhere) or b (absent). {_ONE_ACTION}",
        "id",
        "seed",
    ),
    "sqlgym": Dialect("Answer with one SQLite query in a ```sql block.", "env_idx", "item_id", _query_in),
    "searchqa": Dialect("", "env_idx", "id", str, create={"id": 0}),
    "webarena": Dialect(
        "You use a web browser. In each turn, give one action between triple backticks, as in ```click [12]```.",
        "env_idx",
        "idx",
        str,
        reset={"seed": 0},
    ),
    **dict.fromkeys(("academia", "movie", "sheet", "todo", "weather"), _TOOLS),
}


def dialect_named(name: str) -> str:
    if name.lower() not in DIALECTS:
        raise InputError(f"AgentGym has no world '{name}'. {suggest(name, DIALECTS)}")
    return name.lower()


class AgentGym:
    """One instance on the server serves episode after episode, since WebShop's cannot be closed.

    It has no time limit of its own: the limit on every world's calls holds.
    """

    def __init__(self, name: str, address: str) -> None:
        self._dialect = DIALECTS[name]
        self._instance: dict[str, Any] = {}
        try:
            self._address = urlsplit(address)
            if not self._address.hostname:
                raise ValueError("it has no host")
            self._exchange("GET", "/")
        except (OSError, HTTPException, ValueError) as error:
            raise InputError(
                f"No server answers at {address}: {brief(error)}. Start AgentGym's {name} server, or mend the address."
            ) from None

    def reset(self, number: int) -> str:
        dialect = self._dialect
        if not self._instance:
            made = self._call("create", dialect.create)
            self._instance = {dialect.handle: made[dialect.handle] if isinstance(made, dict) else made}
        reply = self._call("reset", {**self._instance, dialect.number: number, **dialect.reset})
        self._score = 0.0
        observation = _observation(reply)
        if observation == "TimeoutError":  # how WebArena reports any error
            raise AgentGymError("/reset failed on the server")
        task = reply.get("task_description") if isinstance(reply, dict) else None
        return "\n\n".join(filter(None, [dialect.rules, task, observation]))

    def step(self, turn: str) -> tuple[str, float, bool]:
        """The rewards add up to the last score, which is what AgentGym reports."""
        reply = self._call("step", {**self._instance, "action": self._dialect.action(turn)})
        before, self._score = self._score, reply[self._dialect.score] / self._dialect.full_marks
        return _observation(reply), self._score - before, reply["terminated" if "terminated" in reply else "done"]

    def close(self) -> None:
        if self._instance:
            with contextlib.suppress(AgentGymError):  # many servers have no such call
                self._call("close", self._instance)

    def _call(self, name: str, fields: Mapping[str, Any]) -> Any:
        for attempt in range(TRIES_WHEN_BUSY):
            status, body = self._exchange("POST", f"{self._address.path.rstrip('/')}/{name}", json.dumps(fields))
            if status != HTTPStatus.SERVICE_UNAVAILABLE:
                break
            time.sleep(0.1 * 2**attempt)
        if status != HTTPStatus.OK:
            raise AgentGymError(f"/{name} gave status {status}: {body[:200].decode(errors='replace')}")
        reply = json.loads(body)
        if isinstance(reply, dict) and "error" in reply:
            raise AgentGymError(f"/{name} gave an error: {reply['error']}")
        return reply

    def _exchange(self, method: str, path: str, body: str | None = None) -> tuple[int, bytes]:
        kind = HTTPSConnection if self._address.scheme == "https" else HTTPConnection
        with contextlib.closing(kind(self._address.hostname or "", self._address.port)) as connection:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read()


def _observation(reply: Any) -> str:
    """A reply is the text itself, a pair that begins with it, or has it as `observation` or `state`."""
    if not isinstance(reply, dict):
        return reply[0] if isinstance(reply, list) else reply
    text = reply["state" if "state" in reply else "observation"]
    actions = reply.get("available_actions")
    return f"{text}\nYou can: {', '.join(actions)}." if actions else text
