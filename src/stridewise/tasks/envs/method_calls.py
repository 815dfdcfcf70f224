"""Call the methods of instances in this process, each episode with global random generators of its own."""

import inspect
from asyncio import CancelledError
from collections.abc import Awaitable, Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from stridewise.tasks.envs.instances import RandomState, global_state, seed_globals, set_global_state
from stridewise.utils.user_calls import TimedOut, awaited, within


class RandomStream:
    """One episode's draws from `random` and `numpy.random`, which the episodes between its calls do not disturb."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self.state: RandomState | None = None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        outside = global_state()
        try:
            if self.state:
                set_global_state(self.state)
            else:
                seed_globals(self._seed)
            yield
        finally:
            self.state = global_state()
            set_global_state(outside)


class _WithStream:
    """An awaitable that has its stream whenever it runs, and gives it up whenever it waits."""

    def __init__(self, awaitable: Awaitable[Any], stream: RandomStream) -> None:
        self._awaitable = awaitable
        self._stream = stream

    def __await__(self) -> Generator[Any, Any, Any]:
        steps = self._awaitable.__await__()
        resume: Callable[[Any], Any] = steps.send
        received: Any = None
        while True:
            try:
                with self._stream.in_use():
                    waits_for = resume(received)
            except StopIteration as end:
                return end.value
            try:
                received = yield waits_for
                resume = steps.send
            except BaseException as error:
                received = error
                resume = steps.throw


def call_all(calls: Sequence[tuple[RandomStream, Callable[[], Any]]], seconds: float) -> list[Any]:
    """Return each call's value or error. As in TRL, plain calls run in turn, and then the async ones together."""
    values: list[Any] = []
    for stream, work in calls:
        try:
            with stream.in_use():
                value = within(seconds, work)
        except (Exception, SystemExit, TimedOut, CancelledError) as error:
            value = error
        values.append(_WithStream(value, stream) if inspect.isawaitable(value) else value)
    return awaited(values, seconds)
