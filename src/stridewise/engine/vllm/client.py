"""HTTP calls to vLLM servers: many at once, with bounded retries, and never a wait for a server that is gone."""

import json
import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any, TypeVar
from urllib.parse import urlsplit

from stridewise.utils.errors import InputError, RunError, brief

T = TypeVar("T")

KEY_VARIABLE = "VLLM_API_KEY"
PAUSES = (0.5, 1.0, 2.0)
"""Seconds before each retry."""
LONGEST_CALL = 3600.0
"""For a server that answers its health check, but not the call."""
_PASSING = (HTTPStatus.TOO_MANY_REQUESTS, *range(500, 600))


class ServerError(RunError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Server:
    def __init__(self, address: str, patience: float) -> None:
        if any(sign in address for sign in "@?#"):  # so the address is not repeated here
            raise InputError(f"A server's address must not hold a password or a key. Put the key in {KEY_VARIABLE}.")
        try:
            parts = urlsplit(address if "://" in address else f"http://{address}")
            self._host, self._port = parts.hostname or "", parts.port
            if parts.scheme not in ("http", "https") or not self._host:
                raise ValueError
        except ValueError:
            raise InputError(f"'{address}' is no server's address. Write it as http://HOST:PORT.") from None
        self._kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        self._prefix = parts.path.rstrip("/").removesuffix("/v1")
        self.address, self.patience = f"{parts.scheme}://{parts.netloc}{self._prefix}", patience
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} holds a character that no key has. Set it again.")
        self._open: set[HTTPConnection] = set()
        self._round = 0
        """Calls that began in an earlier one have been given up."""

    def call(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        """GET, or with a body POST. Returns the answer's JSON, or None if it has none."""
        begun, status = self._round, None
        for pause in (*PAUSES, None):
            try:
                status, answer = self._exchange(path, body, LONGEST_CALL)
                cause = f"status {status}, {_complaint(answer)}"
            except (OSError, HTTPException) as error:
                status, cause = None, brief(error)
                pause = None if isinstance(error, TimeoutError) else pause
            if status == HTTPStatus.OK:
                with suppress(ValueError):
                    return json.loads(answer)
                return None
            if pause is None or status not in (None, *_PASSING):
                break
            time.sleep(pause)
            if begun != self._round:
                break
        cause = " ".join((cause.replace(self._key, "[the key]") if self._key else cause).split())[:300].rstrip(".")
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN) and path.startswith("/v1/"):
            cause += f". Put its key in {KEY_VARIABLE}"
        mend = "" if status else " Start it, or mend the address."
        raise ServerError(f"The server {self.address} failed on {path}: {cause}.{mend}", status)

    def is_alive(self) -> bool:
        with suppress(OSError, HTTPException):
            return self._exchange("/health", None, self.patience / 4)[0] not in _PASSING
        return False

    def give_up(self) -> None:
        """Break off all calls, upon which the server drops their work."""
        self._round += 1
        for connection in list(self._open):
            with suppress(OSError, AttributeError):
                connection.sock.shutdown(socket.SHUT_RDWR)

    def _exchange(self, path: str, body: Mapping[str, Any] | None, timeout: float) -> tuple[int, bytes]:
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        with closing(self._kind(self._host, self._port, timeout=timeout)) as connection:
            self._open.add(connection)
            try:
                method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
                connection.request(method, self._prefix + path, content, headers)
                response = connection.getresponse()
                return response.status, response.read()
            finally:
                self._open.discard(connection)


def _complaint(answer: bytes) -> str:
    with suppress(ValueError, LookupError, TypeError):
        return str(json.loads(answer)["error"]["message"])
    return answer[:10_000].decode(errors="replace")


def run_calls(servers: Sequence[Server], calls: Sequence[Callable[[], T]], at_once: int) -> list[T]:
    """Their results in order. The first failure ends all, as does a server that stays silent for its patience."""
    waiting: SimpleQueue[int] = SimpleQueue()
    done: SimpleQueue[tuple[int, T] | Exception] = SimpleQueue()
    results: dict[int, T] = {}
    over = False

    def work() -> None:
        with suppress(Empty):
            while not over:
                place = waiting.get_nowait()
                try:
                    done.put((place, calls[place]()))
                except Exception as error:
                    done.put(error)

    def watch(server: Server) -> None:
        heard = time.monotonic()
        while time.monotonic() - heard < server.patience * 3 / 4:  # a last check may take the other quarter
            time.sleep(server.patience / 20)
            if over:
                return
            heard = time.monotonic() if server.is_alive() else heard
        silence = f"has given no sign of life within patience_seconds={server.patience:g}"
        done.put(ServerError(f"The server {server.address} {silence}. Start it again."))

    for place in range(len(calls)):
        waiting.put(place)
    try:  # daemons, since a thread that is still connecting cannot be stopped
        for _ in range(min(at_once, len(calls))):
            Thread(target=work, daemon=True).start()
        for server in servers:
            Thread(target=watch, args=[server], daemon=True).start()
        while len(results) < len(calls):
            if isinstance(result := done.get(), Exception):
                raise result
            results[result[0]] = result[1]
    finally:
        over = True
        if len(results) < len(calls):
            for server in servers:
                server.give_up()
    return [results[place] for place in range(len(calls))]
