"""The far side of a world. The host loads its class once, and forks a player for each episode that is under way.

A player keeps one instance of the class, and answers `[method, *arguments]` with `{"value": ...}` or `{"error": ...}`.
"""

import contextlib
import gc
import importlib
import json
import math
import os
import random
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from functools import cache, partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from stridewise.utils.errors import InputError, brief
from stridewise.utils.user_code import load_function

FORK, KILL = 0, 1
GRACE_SECONDS = 5.0
"""For the worlds to close, once the job is over."""


class Player:
    def __init__(self, make: Callable[[], Any]) -> None:
        self._world = make()

    def describe(self) -> list[str]:
        """The methods that the world has."""
        return [name for name in ("problems", "reset", "step", "expert") if callable(getattr(self._world, name, None))]

    def problems(self, held_out: bool) -> list[Any]:
        _seed(int(held_out))
        return list(self._world.problems(held_out))

    def reset(self, problem: Any, seed: int) -> str:
        _seed(seed)
        return _text(self._world.reset(problem), "what reset returns")

    def step(self, action: str) -> tuple[str, float, bool]:
        result = self._world.step(action)
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise TypeError(f"step must return (observation, reward, done), not {result!r:.80}")
        observation, reward, done = result
        if not hasattr(reward, "__float__") or not math.isfinite(reward):
            raise TypeError(f"the reward must be a finite number, not {reward!r:.80}")
        return _text(observation, "the observation"), float(reward), bool(done)

    def expert(self) -> str:
        return _text(self._world.expert(), "what expert returns")

    def close(self) -> None:
        if hasattr(self._world, "close"):
            self._world.close()


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


def _text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {value!r:.80}")
    return value.encode(errors="replace").decode()  # no tokenizer takes a lone surrogate


def _play(line: Connection, make: Callable[[], Any]) -> None:
    player = cache(partial(Player, make))
    with contextlib.suppress(EOFError, OSError):
        while True:
            method, *arguments = json.loads(line.recv_bytes())
            try:
                reply = json.dumps({"value": getattr(player(), method)(*arguments)})
            except InputError as error:
                reply = json.dumps({"error": str(error), "advice": True})
            except (Exception, SystemExit) as error:
                reply = json.dumps({"error": _account(error)})
            line.send_bytes(reply.encode())
    if player.cache_info().currsize:
        player().close()


def _account(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    place = f" at line {frames[0].lineno} of {os.path.basename(frames[0].filename)}" if frames else ""  # noqa: PTH119
    return f"{type(error).__name__}{place}: {brief(error)}"


def _maker(name: str, arguments: list[Any]) -> Callable[[], Any]:
    """If the class cannot be loaded, each player says why."""
    module, _, kind = name.rpartition(":")
    try:
        loaded = load_function(name) if module.endswith(".py") else getattr(importlib.import_module(module), kind)
    except InputError as error:
        return partial(_refuse, error)
    return partial(loaded, *arguments)


def _refuse(error: InputError) -> None:
    raise error


def _fork(control: socket.socket, descriptor: int, make: Callable[[], Any]) -> int:
    if pid := os.fork():
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)  # on both sides, so that the group exists whichever runs first
        os.close(descriptor)
        return pid
    try:
        os.setpgid(0, 0)
        os.set_inheritable(descriptor, False)
        control.close()
        _play(Connection(descriptor), make)
    finally:
        os._exit(0)


def _kill(pid: int) -> None:
    """With all that it has started. Until it is waited for, no other process can have its id."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


def main(control: socket.socket, name: str, arguments: list[Any]) -> None:
    """Orders are 8 bytes each: twice the player's number, plus FORK or KILL. They end with the job, however it ends."""
    sys.stdout = sys.stderr
    make = _maker(name, arguments)
    gc.freeze()  # or each player's first collection would copy all the pages that it shares
    players: dict[int, int] = {}
    living, alive = os.pipe()
    try:
        control.sendall(b"!")
        while True:
            order, descriptors, _, _ = socket.recv_fds(control, 8, 1)
            if not order:
                break
            number, kind = divmod(int.from_bytes(order), 2)
            if kind == FORK:
                players[number] = _fork(control, descriptors[0], make)
            else:
                _kill(players.pop(number))
    except ConnectionError:
        pass
    finally:
        os.close(alive)  # the players hold its other copies
        Connection(living, writable=False).poll(GRACE_SECONDS)
        for pid in players.values():
            _kill(pid)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), sys.argv[2], json.loads(sys.argv[3]))
