"""The near side of a world: its processes, and calls to them that nothing waits for without a limit."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from multiprocessing.connection import Connection, wait
from typing import Any

from stridewise.tasks.envs.fork_server import FORK, GRACE_SECONDS, KILL
from stridewise.utils.errors import InputError, RunError
from stridewise.utils.machine import cores

LOADING_SECONDS = 120.0
"""A world's file has at least this long for its imports."""


@dataclass(frozen=True)
class EnvSpec:
    """How to make a world: a class, as `module:Class` or `file.py:Class`, and its arguments."""

    name: str
    arguments: tuple[str, ...] = ()


@dataclass(frozen=True)
class Failure:
    cause: str
    advice: bool = False
    """The cause is a whole message for the user."""


class EnvWorkers:
    """Each player is a process with one instance of the world. One that fails is ended, and the others go on."""

    def __init__(self, maker: EnvSpec, seconds: float) -> None:
        self._seconds = seconds
        self._lines: dict[int, Connection] = {}
        self._busy: dict[int, float] = {}
        """The players that owe a reply, with their deadlines."""
        self._failed: list[int] = []
        self._numbers = count()
        self._most_busy = max(cores(), 8)
        self._control, far = socket.socketpair()
        module = [sys.executable, "-P", "-m", "stridewise.tasks.envs.fork_server"]
        with far:
            self._host = subprocess.Popen(
                [*module, str(far.fileno()), maker.name, json.dumps(maker.arguments)],
                stdin=subprocess.DEVNULL,
                stdout=2,  # what a world prints must not pass for a result
                pass_fds=[far.fileno()],
                env={**os.environ, "PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,
            )
        try:
            self._await_host(maker.name, max(seconds, LOADING_SECONDS))
        except BaseException:
            self._kill_host()
            raise

    def take(self, wanted: int) -> list[int]:
        """So many players, whatever they were doing. They are used again, since a world may be slow to make."""
        self._drop_busy()
        for player in [player for player, line in self._lines.items() if line.poll()]:
            self._drop(player)  # it has died since its last episode
        while len(self._lines) < wanted:
            player = next(self._numbers)
            try:
                near, far = socket.socketpair()
                self._lines[player] = Connection(near.detach())
                with far:
                    socket.send_fds(self._control, [(2 * player + FORK).to_bytes(8)], [far.fileno()])
            except OSError as error:
                raise RunError(
                    f"No process could be started for an episode: {error.strerror}. "
                    "Lower world_episodes or --group-size, or raise the limits on open files and processes."
                ) from None
        return list(self._lines)[:wanted]

    def ask(self, calls: Sequence[tuple[int, Sequence[Any]]]) -> list[Any]:
        """Each player's value, or a Failure. A few work at a time, and waiting for one's turn does not count."""
        queue, results = deque(calls), dict[int, Any]()
        while queue or self._busy:
            while queue and len(self._busy) < self._most_busy:
                player, call = queue.popleft()
                self._busy[player] = time.monotonic() + self._seconds
                with contextlib.suppress(OSError):  # reading will tell
                    self._lines[player].send_bytes(json.dumps(call).encode())
            ready = wait([self._lines[player] for player in self._busy], min(self._busy.values()) - time.monotonic())
            now = time.monotonic()
            for player, deadline in list(self._busy.items()):
                if self._lines[player] in ready:
                    results[player] = _received(self._lines[player])
                    del self._busy[player]
                elif deadline <= now:
                    results[player] = Failure(f"no answer within world_seconds={self._seconds:g}")
                    self._drop(player)
        for player, result in results.items():
            if isinstance(result, Failure) and player in self._lines:
                self._lines.pop(player).close()  # it may still close its world; the next `take` ends it
                self._failed.append(player)
        return [results[player] for player, _ in calls]

    def close(self) -> None:
        self._drop_busy()
        for line in self._lines.values():
            line.close()
        self._control.close()
        try:
            self._host.wait(2 * GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            self._kill_host()

    def _await_host(self, name: str, seconds: float) -> None:
        if not wait([self._control], seconds):
            raise InputError(f"{name} was not loaded after {seconds:g} s. Mend its file, or raise world_seconds.")
        if not self._control.recv(1):
            raise InputError(f"{name} ended its process while it was loaded. Mend its file.")

    def _kill_host(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._host.pid, signal.SIGKILL)
        self._host.wait()
        self._control.close()

    def _drop_busy(self) -> None:
        for player in [*self._busy, *self._failed]:
            self._drop(player)
        self._failed.clear()

    def _drop(self, player: int) -> None:
        self._busy.pop(player, None)
        if line := self._lines.pop(player, None):
            line.close()
        with contextlib.suppress(OSError):
            self._control.sendall((2 * player + KILL).to_bytes(8))


def _received(line: Connection) -> Any:
    try:
        reply = json.loads(line.recv_bytes())
    except (EOFError, OSError):
        return Failure("its process died")
    return Failure(reply["error"], "advice" in reply) if "error" in reply else reply["value"]
