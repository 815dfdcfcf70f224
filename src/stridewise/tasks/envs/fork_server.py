"""A child process that loads an environment's class once, and forks a worker for each episode that is under way.

A worker keeps one instance of the class, and answers `[method, *arguments]` with `{"value": ...}` or `{"error": ...}`.
"""

import base64
import contextlib
import gc
import os
import pickle
import pkgutil
import socket
import sys
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import wait
from typing import Any

from stridewise.tasks.envs.failures import UnusableEnvironment, describe
from stridewise.tasks.envs.instances import as_reward, as_text, global_state, seed_globals, set_global_state, stated_win
from stridewise.utils.errors import InputError
from stridewise.utils.processes import Channel, kill_group, parent_channel
from stridewise.utils.user_code import load_function

GRACE_SECONDS = 5.0
"""The environments have this long to close, once the job is over."""
_METHODS = ("problems", "reset", "step", "expert", "snapshot", "restore")


class Worker:
    """Calls one instance of an environment, and checks what it returns."""

    def __init__(self, construct: Callable[[], Any]) -> None:
        self._env = construct()

    def methods(self) -> list[str]:
        return [name for name in _METHODS if callable(getattr(self._env, name, None))]

    def problems(self, held_out: bool) -> list[Any]:
        seed_globals(int(held_out))
        return list(self._env.problems(held_out))

    def reset(self, problem: Any, seed: int) -> str:
        seed_globals(seed)
        return as_text(self._env.reset(problem), "what reset returns")

    def step(self, action: str) -> tuple[str, float, bool, bool | None]:
        result = self._env.step(action)
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise TypeError(f"step must return (observation, reward, done), not {result!r:.80}")
        observation, reward, done = result
        return as_text(observation, "the observation"), as_reward(reward), bool(done), stated_win(self._env)

    def expert(self) -> str:
        return as_text(self._env.expert(), "what expert returns")

    def open_session(self, is_needed: bool) -> bool:
        return self._env.open_session(is_needed)

    def snapshot(self) -> str:
        """Only workers read a snapshot. To the trainer it is text."""
        return base64.b64encode(pickle.dumps((self._env.snapshot(), global_state()))).decode()

    def restore(self, snapshot: str) -> None:
        state, random_state = pickle.loads(base64.b64decode(snapshot))
        self._env.restore(state)
        set_global_state(random_state)

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()


def _serve(channel: Channel, construct: Callable[[], Any]) -> None:
    """Construct the environment in the first call, so that the call's time limit and error report cover it."""
    worker = None
    with contextlib.suppress(OSError):
        for method, *arguments in channel:
            try:
                worker = worker or Worker(construct)
                channel.send({"value": getattr(worker, method)(*arguments)})
            except UnusableEnvironment as error:
                channel.send({"error": str(error), "ends_job": True})
            except InputError as error:
                channel.send({"error": str(error), "for_user": True})
            except BaseException as error:  # No signal reaches this session, so even an interrupt is the environment's.
                channel.send({"error": describe(error)})
    if worker:
        worker.close()


def _constructor(name: str, arguments: list[str], pickled: str, path: list[str]) -> Callable[[], Any]:
    """Load the class. If that fails, return a function that raises the error, so that each worker reports it."""
    try:
        if pickled:
            return _unpickled(name, pickled, path)
        loaded = load_function(name) if name.rpartition(":")[0].endswith(".py") else pkgutil.resolve_name(name)
    except InputError as error:
        return partial(_raise, error)
    return partial(loaded, *arguments)


def _unpickled(name: str, pickled: str, path: list[str]) -> Callable[[], Any]:
    sys.path[:] = path  # the script's, from which its class may import
    try:
        return pickle.loads(base64.b64decode(pickled))
    except Exception as error:
        raise InputError(
            f"{name} cannot be loaded in another process: {describe(error)}. Give it as file.py:Class."
        ) from None


def _raise(error: InputError) -> None:
    raise error


def _fork(parent: Channel, construct: Callable[[], Any]) -> int:
    descriptor = parent.descriptors.pop(0)
    if pid := os.fork():
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)  # both processes do this, so that the group exists whichever runs first
        os.close(descriptor)
        return pid
    try:
        os.setpgid(0, 0)
        os.set_inheritable(descriptor, False)
        parent.close()
        _serve(Channel(socket.socket(fileno=descriptor)), construct)
    finally:
        os._exit(0)


def _kill(pid: int) -> None:
    """Kill a worker and all that it has started. Until it is waited for, no other process can have its id."""
    kill_group(pid)
    os.waitpid(pid, 0)


def main() -> None:
    """Load the class that the first message gives. Then serve `["fork", id]`, which brings the worker's socket, and
    `["kill", id]`, until the job ends in any way.
    """
    parent = parent_channel()
    sys.stdout = sys.stderr
    construct = _constructor(*parent.receive())
    gc.freeze()  # or each worker's first collection would copy all the pages that it shares
    pids: dict[int, int] = {}
    all_exited, held_by_workers = os.pipe()
    try:
        parent.send("ready")
        for order, worker in parent:
            if order == "fork":
                pids[worker] = _fork(parent, construct)
            elif worker in pids:
                _kill(pids.pop(worker))
    finally:
        os.close(held_by_workers)
        wait([all_exited], GRACE_SECONDS)
        for pid in pids.values():
            _kill(pid)


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        main()
