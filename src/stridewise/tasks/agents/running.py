"""Run a user's agent for one episode: a function in a thread of its own, and a coroutine on the users' event loop."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from stridewise.utils import user_calls


class RunningAgent:
    def __init__(self, work: Callable[[], Any]) -> None:
        self.result: Future[Any] = Future()
        """What the function returned or raised."""
        self._lock = threading.Lock()
        self._in_function = False
        self._task: asyncio.Task[Any] | None = None
        self._thread = threading.Thread(target=self._call, args=[work], name="agent", daemon=True)

    def start(self) -> None:
        try:
            self._thread.start()
        except RuntimeError as error:  # The process may have no more threads.
            self.result.set_exception(error)

    @property
    def holds_loop(self) -> bool:
        """Whether its coroutine is running just now, so that no other can."""
        return self._task is not None and asyncio.current_task(self._task.get_loop()) is self._task

    def stop(self) -> None:
        """Cancel the coroutine, or interrupt the thread. One that waits in C code ends only when that returns."""
        if self.result.done():
            return
        user_calls.cut_short.set()
        with self._lock:
            if self._in_function:
                user_calls.interrupt(self._thread)
        if self._task:
            loop = self._task.get_loop()
            loop.call_soon_threadsafe(self._task.cancel)
            if self.holds_loop:
                user_calls.abandon_loop(loop)

    def _call(self, work: Callable[[], Any]) -> None:
        """Off the main thread, even a KeyboardInterrupt or a SystemExit is the function's own error."""
        with suppress(user_calls.TimedOut):  # An interruption may come just after the function has ended.
            try:
                returned = self._interruptibly(work)
            except BaseException as error:
                self.result.set_exception(error)
                return
            if inspect.isawaitable(returned):
                asyncio.run_coroutine_threadsafe(self._await(returned), user_calls.event_loop())
            else:
                self.result.set_result(returned)

    def _interruptibly(self, work: Callable[[], Any]) -> Any:
        try:
            self._in_function = True
            return work()
        finally:
            with self._lock:
                self._in_function = False

    async def _await(self, returned: Awaitable[Any]) -> None:
        self._task = asyncio.current_task()
        try:
            value = await returned
        except BaseException as error:
            self.result.set_exception(error)
        else:
            self.result.set_result(value)
