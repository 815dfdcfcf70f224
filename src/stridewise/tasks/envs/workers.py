"""The processes that run an environment's episodes, as the trainer sees them. Every call to one has a time limit."""

import base64
import contextlib
import itertools
import os
import socket
import sys
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from threading import Event
from typing import Any

from stridewise.tasks.envs import fork_server
from stridewise.tasks.envs.failures import Failure
from stridewise.utils.errors import InputError, RunError
from stridewise.utils.machine import cores
from stridewise.utils.processes import REPRODUCIBLE, START_SECONDS, Channel, Child, module_command


@dataclass(frozen=True)
class EnvSpec:
    """An environment's class, as `module:Class` or `file.py:Class`, and the arguments of its constructor."""

    name: str
    arguments: tuple[str, ...] = ()
    pickled: bytes = field(default=b"", repr=False)
    """The class itself, if a script gave it as an object. `name` is then only for messages."""
    offers_snapshots: bool = False
    has_sessions: bool = False
    """Whether each instance takes one of a limited number of sessions on a server, by its `open_session`."""


class EnvWorkers:
    """Each worker is a process with one instance of the environment. If one fails, the others go on."""

    def __init__(self, spec: EnvSpec, seconds: float) -> None:
        self._seconds = seconds
        self._channels: dict[int, Channel] = {}
        self._failed: list[int] = []
        self._ids = itertools.count()
        limit = max(seconds, START_SECONDS)
        self._server = Child(module_command(fork_server.__name__, spec.name), os.environ | REPRODUCIBLE, capture=False)
        with contextlib.suppress(ConnectionError):  # `ready` reports it
            path = list(map(str, sys.path))
            self._server.send([spec.name, spec.arguments, base64.b64encode(spec.pickled).decode(), path])
        try:
            self._server.ready(limit)
        except TimeoutError:
            raise InputError(
                f"{spec.name} was not loaded after {limit:g} s. Fix its file, or raise world_seconds."
            ) from None
        except ConnectionError:
            raise InputError(f"{spec.name} ended its process while it was loaded. Fix its file.") from None

    def take(self, count: int, busy: Collection[int] = ()) -> list[int]:
        """Return the ids of `count` free workers. They are reused, since an environment may be slow to construct."""
        died = [worker for worker, channel in self._channels.items() if worker not in busy and channel.readable]
        self._kill(*died, *self._failed)
        self._failed.clear()
        free = [worker for worker in self._channels if worker not in busy]
        while len(free) < count:
            worker = next(self._ids)
            free.append(worker)
            try:
                ours, theirs = socket.socketpair()
                self._channels[worker] = Channel(ours)
                with theirs:
                    self._server.send(["fork", worker], theirs.fileno())
            except OSError as error:
                raise RunError(
                    f"No process could be started for an episode: {error.strerror}. "
                    "Lower world_episodes or --group-size, or raise the limits on open files and processes."
                ) from None
        return free[:count]

    def ask(self, calls: Sequence[tuple[int, Sequence[Any]]]) -> list[Any]:
        """Return each worker's value, or a Failure. A few run at a time, and time in the queue does not count."""
        cancelled = Event()
        with ThreadPoolExecutor(max(cores(), 8)) as threads:
            try:
                return list(threads.map(lambda call: self._ask(call[0], call[1], cancelled), calls))
            finally:
                cancelled.set()

    def open_sessions(self, most: int) -> int:
        """Start workers for as long as the server grants each a session, and return how many it granted."""
        granted: list[int] = []
        while len(granted) < most:
            workers = self.take(min(len(granted) or 1, most - len(granted)), busy=granted)
            answers = self.ask([(worker, ["open_session", not granted]) for worker in workers])
            if not granted and isinstance(answers[0], Failure):
                raise InputError(f"The server gave no session: {answers[0].cause.rstrip('.')}. See its log.")
            granted += [worker for worker, answer in zip(workers, answers, strict=True) if answer is True]
            if refused := [worker for worker in workers if worker not in granted]:
                self._kill(*refused)
                break
        return len(granted)

    def close(self) -> None:
        self._kill(*self._failed)
        for channel in self._channels.values():
            channel.close()
        self._server.close(2 * fork_server.GRACE_SECONDS)

    def _ask(self, worker: int, call: Sequence[Any], cancelled: Event) -> Any:
        if cancelled.is_set():
            return None
        reply = None
        try:
            reply = self._channels[worker].ask(call, self._seconds, cancelled)
        except TimeoutError:
            return Failure(f"no answer within world_seconds={self._seconds:g}")
        except ConnectionError:
            return Failure("its process died")
        finally:
            if reply is None:
                self._kill(worker)
        if "error" not in reply:
            return reply["value"]
        if "ends_job" in reply:
            raise InputError(reply["error"])
        self._channels.pop(worker).close()  # it may still close its environment, until the next `take` kills it
        self._failed.append(worker)
        return Failure(reply["error"], "for_user" in reply)

    def _kill(self, *workers: int) -> None:
        for worker in workers:
            if channel := self._channels.pop(worker, None):
                channel.close()
            with contextlib.suppress(OSError):
                self._server.send(["kill", worker])
