"""A client for OpenEnv's servers, by their protocol alone. Only an environment's own processes import this.

A session is one WebSocket at `/ws`, whose messages are `{"type", "data"}`. `/schema` describes the actions.

The protocol is that of openenv 0.10. A server grants one session by default. For more, set
`SUPPORTS_CONCURRENT_SESSIONS = True` in its class, and give its `create_app` a `max_concurrent_envs`.
"""

import contextlib
import json
import ssl
import time
from collections.abc import Mapping
from typing import Any

import httpx

from stridewise.tasks.envs.actions import action_in
from stridewise.tasks.envs.failures import UnusableEnvironment
from stridewise.utils.errors import InputError, brief, import_extra

client = import_extra("websockets.sync.client", "agents", "OpenEnv")
errors = import_extra("websockets.exceptions", "agents", "OpenEnv")

MAX_MESSAGE_BYTES = 2**26
TRIES_WHEN_FULL = 5
"""A server frees a session a moment after it was closed."""
_TLS = ssl.create_default_context()
"""Built before the workers are forked, so that none of them pays for it."""
_PLAIN_TYPES = ("string", "integer", "number", "boolean")


class OpenEnvError(Exception):
    """The server answered with an error."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        super().__init__(f"the server gave {data.get('code')}: {data.get('message')}")
        self.data = data


class OpenEnv:
    """One session serves episode after episode. A problem's number is the seed of its reset."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._base = address.rstrip("/").removesuffix("/ws")
        self._session: Any = None
        try:
            schemas = httpx.get(f"http{self._base.removeprefix('ws')}/schema", verify=_TLS, trust_env=False, timeout=30)
            self._actions = Actions(schemas.raise_for_status().json()["action"])
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError, TypeError, OverflowError) as error:
            raise InputError(
                f"No OpenEnv server answers at {address}: {brief(error)}. Start it, or fix the address."
            ) from None

    def reset(self, number: int) -> str:
        observation = _shown(self._begin(number)["observation"])
        rules = self._actions.rules
        if self._actions.calls_tools:
            tools = self._ask({"type": "step", "data": {"type": "list_tools"}})["observation"]["tools"]
            rules += f"\nThe tools are: {_as_json(tools)}"
        return f"{rules}\n\n{observation}"

    def step(self, turn: str) -> tuple[str, float, bool]:
        """An action that does not fit the schema is the policy's fault, so it is answered within the episode."""
        action = self._actions.read(turn)
        if action is None:
            return f"That is no action. {self._actions.rules}", 0.0, False
        try:
            result = self._ask({"type": "step", "data": action})
        except OpenEnvError as error:
            if error.data.get("code") not in ("VALIDATION_ERROR", "INVALID_JSON"):
                raise
            faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.data.get("errors", ())]
            return f"That is no valid action. {'; '.join(faults)}", 0.0, False
        return _shown(result["observation"]), result.get("reward") or 0.0, bool(result.get("done"))

    def close(self) -> None:
        session, self._session = self._session, None
        if session:
            with contextlib.suppress(errors.ConnectionClosed):
                session.send(json.dumps({"type": "close"}))
            session.close()

    def open_session(self, is_needed: bool) -> bool:
        """Say whether the server grants a session. One that is needed is waited for, and the job ends without it."""
        for attempt in range(TRIES_WHEN_FULL if is_needed else 1):
            time.sleep(0.1 * (2**attempt - 1))
            self.close()
            self._session = client.connect(
                f"{self._base}/ws", proxy=None, max_size=MAX_MESSAGE_BYTES, open_timeout=None, ping_timeout=None
            )
            try:
                self._ask({"type": "state"})
            except OpenEnvError as error:
                if error.data.get("code") == "CAPACITY_REACHED":
                    continue
                if error.data.get("code") in ("FACTORY_ERROR", "SESSION_ERROR"):
                    raise
            return True  # Some environments have no state before their first reset.
        if is_needed:
            raise UnusableEnvironment(
                f"The OpenEnv server at {self._address} has no session left. End its other clients, lower "
                "world_episodes so that all ranks and jobs get some, or raise the server's max_concurrent_envs."
            )
        return False

    def _begin(self, number: int) -> Any:
        reset = {"type": "reset", "data": {"seed": number}}
        if self._session:
            with contextlib.suppress(errors.ConnectionClosed, OpenEnvError):  # a server may end an idle session
                return self._ask(reset)
        self.open_session(is_needed=True)
        return self._ask(reset)

    def _ask(self, message: Mapping[str, Any]) -> Any:
        with contextlib.suppress(errors.ConnectionClosed):  # the server may have said why, before it closed
            self._session.send(json.dumps(message))
        reply = json.loads(self._session.recv())
        if reply["type"] == "error":
            raise OpenEnvError(reply["data"])
        return reply["data"]


class Actions:
    """How the policy writes an action: as JSON, or as the bare value if only one plain field needs a value."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
        needed = schema.get("required") or list(fields)
        self.calls_tools = "tool_name" in fields and fields.get("type", {}).get("const") == "call_tool"
        self._sole_field: str | None = None
        if len(needed) == 1 and not self.calls_tools and fields.get(needed[0], {}).get("type") in _PLAIN_TYPES:
            self._sole_field = needed[0]
        self._fields = fields

        if self._sole_field and len(fields) == 1:
            described = _as_json(_without_titles(fields[self._sole_field]))
            self.rules = f"In each turn, answer with your {self._sole_field} alone, which is: {described}"
        else:
            shown = {"properties": fields, **{key: schema[key] for key in ("required", "$defs") if key in schema}}
            self.rules = f"In each turn, answer with one JSON object of this schema: {_as_json(_without_titles(shown))}"

    def read(self, turn: str) -> dict[str, Any] | None:
        found = _last_object(turn)
        if found is not None and (not self._sole_field or self._sole_field in found):
            return {"type": "call_tool", **found} if self.calls_tools else found
        if not self._sole_field:
            return None
        is_text = self._fields[self._sole_field]["type"] == "string" and "enum" not in self._fields[self._sole_field]
        return {self._sole_field: turn if is_text else action_in(turn)}  # The server converts text to a number.


def _last_object(text: str) -> dict[str, Any] | None:
    """Return the last JSON object in the text that lies inside no other."""
    decoder = json.JSONDecoder()
    found = None
    start = text.find("{")
    while start >= 0:
        try:
            found, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            end = start + 1
        start = text.find("{", end)
    return found


def _without_titles(schema: Any) -> Any:
    """Pydantic repeats each name as a title, which would only lengthen the prompt."""
    if not isinstance(schema, dict):
        return schema
    return {key: _without_titles(part) for key, part in schema.items() if key != "title" or not isinstance(part, str)}


def _shown(observation: Mapping[str, Any]) -> str:
    """An observation's metadata is not meant for the policy, and may hold the solution."""
    fields = {name: value for name, value in observation.items() if name != "metadata"}
    values = list(fields.values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else _as_json(fields)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
