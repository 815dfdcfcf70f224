"""Call vLLM servers over HTTP, many calls at once. Retries are bounded, and nothing waits for a server that is gone."""

import functools
import json
import os
import socket
import ssl
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus
from queue import Empty, SimpleQueue
from threading import Event, Thread
from typing import Any, TypeVar
from urllib.parse import urlsplit

from stridewise.utils.errors import InputError, RunError, brief, verbatim

T = TypeVar("T")

KEY_VARIABLE = "VLLM_API_KEY"
PAUSES = (0.5, 1.0, 2.0)
"""The seconds to wait before each retry."""
LONGEST_STALL = 3600.0
"""The seconds for which a server may pass its health checks and yet do no work. A call may queue for any time."""
_TRANSIENT = (HTTPStatus.TOO_MANY_REQUESTS, *range(500, 600))
_system_certificates = functools.cache(ssl.create_default_context)


class ServerError(RunError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Server:
    def __init__(self, address: str, patience: float) -> None:
        if any(sign in address for sign in "@?#"):  # the message must not repeat such an address
            raise InputError(f"A server's address must not hold a password or a key. Put the key in {KEY_VARIABLE}.")
        try:
            parts = urlsplit(address if "://" in address else f"http://{address}")
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise InputError(f"'{address}' is no server's address. Write it as http://HOST:PORT.") from None
        self.address = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
        self.patience = patience
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} holds a character that no key has. Set it again.")
        self._sockets: dict[object, socket.socket] = {}
        self._given_up = Event()

    def call(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        """Send a GET, or a POST if there is a body. Return the answer's JSON, or None if it has none."""
        given_up = self._given_up
        status: int | None
        for pause in (*PAUSES, None):
            try:
                status, answer = self._request(path, body, None, given_up)
            except OSError as error:
                status = None
                cause = brief(error)
                retry = not isinstance(error, TimeoutError)
            else:
                if status == HTTPStatus.OK:
                    with suppress(ValueError):
                        return json.loads(answer)
                    return None
                cause = f"status {status}, {_error_message(answer)}"
                retry = status in _TRANSIENT
            if not retry or pause is None or given_up.wait(pause):
                break
        cause = " ".join((cause.replace(self._key, "[the key]") if self._key else cause).split())[:300].rstrip(".")
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN) and path.startswith("/v1/"):
            cause += f". Put its key in {KEY_VARIABLE}"
        fix = "" if status else " Start it, or fix the address."
        raise ServerError(f"The server {self.address} failed on {path}: {verbatim(cause)}.{fix}", status)

    def is_alive(self) -> bool:
        with suppress(OSError):
            return self._request("/health", None, self.patience / 4, self._given_up)[0] not in _TRANSIENT
        return False

    def tokens_counted(self) -> list[bytes]:
        """Return its counters of the tokens that it has generated for anyone. They change while it works."""
        with suppress(OSError):
            lines = self._request("/metrics", None, self.patience / 4, self._given_up)[1].splitlines()
            return [line for line in lines if line.startswith(b"vllm:generation_tokens_total")]
        return []

    def give_up(self) -> None:
        """Break off all calls that are under way, which makes the server drop their work."""
        self._given_up.set()
        self._given_up = Event()
        for connection in list(self._sockets.values()):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _request(
        self, path: str, body: Mapping[str, Any] | None, seconds: float | None, given_up: Event
    ) -> tuple[int, bytes]:
        """Each request has a client of its own, since a shared pool scans all its connections for every request."""
        import httpx

        def keep_socket(event: str, details: Mapping[str, Any]) -> None:
            """Only a shutdown of its socket wakes a thread that is waiting for an answer."""
            if event in ("connection.connect_tcp.complete", "connection.start_tls.complete"):
                self._sockets[client] = details["return_value"].get_extra_info("socket")
                if given_up.is_set():
                    self._sockets[client].shutdown(socket.SHUT_RDWR)

        method = "GET" if body is None else "POST"
        content = None if body is None else json.dumps(body)
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        timeout = httpx.Timeout(seconds, connect=seconds or self.patience)
        with httpx.Client(headers=headers, timeout=timeout, verify=_system_certificates(), trust_env=False) as client:
            try:
                answer = client.request(method, self.address + path, content=content, extensions={"trace": keep_socket})
            except httpx.TimeoutException:
                raise TimeoutError("timed out") from None
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                raise ConnectionError(brief(error)) from None
            finally:
                self._sockets.pop(client, None)
        return answer.status_code, answer.content


def _error_message(answer: bytes) -> str:
    with suppress(ValueError, LookupError, TypeError):
        return str(json.loads(answer)["error"]["message"])
    return answer[:10_000].decode(errors="replace")


def run_calls(servers: Sequence[Server], calls: Sequence[Callable[[], T]], at_once: int) -> list[T]:
    """Return the calls' results in order. The first failure ends all, as does a server that stays silent too long."""
    waiting: SimpleQueue[int] = SimpleQueue()
    done: SimpleQueue[tuple[int, T] | Exception] = SimpleQueue()
    results: dict[int, T] = {}
    over = Event()

    def work() -> None:
        with suppress(Empty):
            while not over.is_set():
                place = waiting.get_nowait()
                try:
                    done.put((place, calls[place]()))
                except Exception as error:
                    done.put(error)

    def watch(server: Server) -> None:
        heard = compared = time.monotonic()
        progress: tuple[int, list[bytes]] = 0, []
        while time.monotonic() - heard < server.patience * 3 / 4:  # a last check may take the other quarter
            if over.wait(server.patience / 20):
                return
            heard = time.monotonic() if server.is_alive() else heard
            if heard - compared > LONGEST_STALL:
                before = progress
                progress = len(results), server.tokens_counted()
                compared = heard
                if progress == before:
                    stall = f"has done no work for {LONGEST_STALL / 60:g} minutes"
                    done.put(ServerError(f"The server {server.address} {stall}. Start it again."))
        silence = f"has given no sign of life within patience_seconds={server.patience:g}"
        done.put(ServerError(f"The server {server.address} {silence}. Start it again."))

    for place in range(len(calls)):
        waiting.put(place)
    try:  # the threads are daemons, since one that is still connecting cannot be stopped
        for _ in range(min(at_once, len(calls))):
            Thread(target=work, daemon=True).start()
        for server in servers:
            Thread(target=watch, args=[server], daemon=True).start()
        while len(results) < len(calls):
            if isinstance(result := done.get(), Exception):
                raise result
            results[result[0]] = result[1]
    finally:
        over.set()
        if len(results) < len(calls):
            for server in servers:
                server.give_up()
    return [results[place] for place in range(len(calls))]
