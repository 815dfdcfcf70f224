"""A client for AgentGym's servers. Only an environment's own processes import this.

All have `/create`, `/reset` and `/step`, but name their fields differently, and most report errors with status 200.
An episode is won at full marks.
"""

import contextlib
import json
import ssl
import time
from collections.abc import Mapping
from typing import Any

import httpx

from stridewise.tasks.envs.agentgym_dialects import DIALECTS
from stridewise.utils.errors import InputError, brief

TRIES_WHEN_BUSY = 5
_HTTP = httpx.Client(
    headers={"Content-Type": "application/json"},
    timeout=None,  # world_seconds limits each call
    limits=httpx.Limits(max_keepalive_connections=0),  # a server may drop an idle connection while the policy samples
    verify=ssl.create_default_context(),
    trust_env=False,
)
"""The one HTTP client, built before the workers are forked so that none of them pays for it."""


class AgentGymError(Exception):
    """The server refused a call, or answered outside the protocol."""


class AgentGym:
    """One instance on the server serves episode after episode, since WebShop's cannot be closed."""

    def __init__(self, name: str, address: str) -> None:
        self._dialect = DIALECTS[name]
        self._instance: dict[str, Any] = {}
        try:
            self._url = httpx.URL(address)
            if not self._url.host or (self._url.port or 0) not in range(2**16):
                raise ValueError("its host or port is not valid")
            _HTTP.get(self._url.join("/"))
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            raise InputError(
                f"No server answers at {address}: {brief(error)}. Start AgentGym's {name} server, or fix the address."
            ) from None

    def reset(self, number: int) -> str:
        dialect = self._dialect
        if not self._instance:
            created = self._call("create", dialect.create)
            self._instance = {dialect.handle: created[dialect.handle] if isinstance(created, dict) else created}
        reply = self._call("reset", {**self._instance, dialect.number: number, **dialect.reset})
        self._score = 0.0
        self.won = False
        observation = _observation(reply)
        if observation == "TimeoutError":  # WebArena reports every error in this way
            raise AgentGymError("/reset failed on the server")
        task = reply.get("task_description") if isinstance(reply, dict) else None
        return "\n\n".join(filter(None, [dialect.rules, task, observation]))

    def step(self, turn: str) -> tuple[str, float, bool]:
        """The rewards add up to the last score, which is what AgentGym reports."""
        reply = self._call("step", {**self._instance, "action": self._dialect.action(turn)})
        before, self._score = self._score, reply[self._dialect.score] / self._dialect.full_marks
        self.won = self._score >= 1 - 1e-9
        return _observation(reply), self._score - before, reply["terminated" if "terminated" in reply else "done"]

    def close(self) -> None:
        if self._instance:
            with contextlib.suppress(AgentGymError):  # many servers have no such call
                self._call("close", self._instance)

    def _call(self, name: str, fields: Mapping[str, Any]) -> Any:
        for attempt in range(TRIES_WHEN_BUSY):
            response = _HTTP.post(self._url.join(f"{self._url.path.rstrip('/')}/{name}"), content=json.dumps(fields))
            if response.status_code != httpx.codes.SERVICE_UNAVAILABLE:
                break
            time.sleep(0.1 * 2**attempt)
        if response.status_code != httpx.codes.OK:
            raise AgentGymError(f"/{name} gave status {response.status_code}: {response.text[:200]}")
        reply = response.json()
        if isinstance(reply, dict) and "error" in reply:
            raise AgentGymError(f"/{name} gave an error: {reply['error']}")
        return reply


def _observation(reply: Any) -> str:
    """A reply is the text itself, a pair that begins with it, or has it as `observation` or `state`."""
    if not isinstance(reply, dict):
        return reply[0] if isinstance(reply, list) else reply
    text = reply["state" if "state" in reply else "observation"]
    actions = reply.get("available_actions")
    return f"{text}\nYou can: {', '.join(actions)}." if actions else text
