"""Call users' functions so that a time limit or a signal can end them."""

import asyncio
import concurrent.futures
import ctypes
import functools
import inspect
import math
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

T = TypeVar("T")

_TICK = 0.05
_CLEAN_UP = 1.0
"""A function that has timed out gets this many seconds for its `finally` blocks, and is then interrupted again."""
_LOOP_LOCK = threading.Lock()
_deadline = math.inf
"""The call on the main thread must end by this time."""


@dataclass(frozen=True, eq=False)
class UserCall:
    kind: Literal["reward", "credit", "loss"]
    name: str

    def run(self, work: Callable[[], T]) -> T:
        """Do the work, and list this call in `running` meanwhile. Unlike a `with` block, a signal cannot skip that."""
        thread = threading.current_thread()
        if thread in running:
            return work()
        try:
            running[thread] = self
            return work()
        finally:
            running.pop(thread, None)


running: dict[threading.Thread, UserCall] = {}
"""The outermost call on each thread."""
cut_short = threading.Event()
"""An event set once a call has been ended early, since it may have left threads that keep the process alive."""


def outside_call(work: Callable[[], T]) -> T:
    """Do our own work for a user's function, such as sampling, so that a signal does not take it for a hung call."""
    thread = threading.current_thread()
    call = running.pop(thread, None)
    result = work()
    if call:
        running[thread] = call
    return result


class TimedOut(BaseException):
    """The end of a call's time. As it is no Exception, a function's own `except Exception` lets it pass."""


def within(seconds: float, work: Callable[[], T]) -> T:
    """Return the work's result, or raise TimedOut."""
    on_main_thread = threading.current_thread() is threading.main_thread() and os.name == "posix"
    try:
        return _until_signal(seconds, work) if on_main_thread else _in_thread(seconds, work)
    except TimedOut:
        cut_short.set()
        raise


def _until_signal(seconds: float, work: Callable[[], T]) -> T:
    """The work stays on the main thread and SIGALRM stays free, since libraries such as Math-Verify need both.

    A thread signals work that waits. The kernel's CPU timer signals work that holds the GIL, such as a regex.
    """
    global _deadline
    _watch_deadline(os.getpid())
    end = time.monotonic() + seconds
    try:
        _deadline = end
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _TICK)
        result = work()
    finally:
        _deadline = math.inf
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    if time.monotonic() > end:  # A bare `except` caught TimedOut, so the result is a fallback and not a score.
        raise TimedOut
    return result


@functools.cache
def _watch_deadline(pid: int) -> None:
    """The handler stays for good, since a late signal with no handler would kill the process."""

    def handle(*_: object) -> None:
        global _deadline
        if time.monotonic() > _deadline:
            _deadline = time.monotonic() + _CLEAN_UP
            raise TimedOut

    def watch(main_thread: int) -> None:
        while True:
            time.sleep(_TICK)
            if time.monotonic() > _deadline:
                signal.pthread_kill(main_thread, signal.SIGVTALRM)

    signal.signal(signal.SIGVTALRM, handle)
    threading.Thread(target=watch, args=[threading.get_ident()], daemon=True).start()


def _started(work: Callable[[], T]) -> tuple[threading.Thread, concurrent.futures.Future[T]]:
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread, outcome


def _in_thread(seconds: float, work: Callable[[], T]) -> T:
    thread, outcome = _started(work)
    if concurrent.futures.wait([outcome], seconds).done:
        return outcome.result()
    interrupt(thread)
    raise TimedOut


def interrupt(thread: threading.Thread) -> None:
    """Raise TimedOut in a thread when it next runs Python code, since an endless loop would slow the run."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(TimedOut))


def awaited(values: list[Any], seconds: float | None) -> list[Any]:
    """Await the awaitable values together. One that raises is replaced by its error, and a late one by TimedOut."""
    waiting = {place: value for place, value in enumerate(values) if inspect.isawaitable(value)}
    if not waiting:
        return values
    results = [TimedOut() if place in waiting else value for place, value in enumerate(values)]

    async def keep_result(place: int) -> None:
        try:
            results[place] = await waiting[place]
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            results[place] = error

    async def keep_results() -> None:
        await asyncio.gather(*map(keep_result, waiting), return_exceptions=True)

    loop = event_loop()
    future = asyncio.run_coroutine_threadsafe(keep_results(), loop)
    try:
        in_time = concurrent.futures.wait([future], seconds).done
        ended = list(results)  # What a cancelled function returns is not a score.
    finally:
        future.cancel()
    if not in_time:
        cut_short.set()
        if concurrent.futures.wait([asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop)], _CLEAN_UP).not_done:
            abandon_loop(loop)
    return ended


def event_loop() -> asyncio.AbstractEventLoop:
    """Return the loop of all users' async functions, since an async client is bound to the loop that first used it."""
    with _LOOP_LOCK:
        return _event_loop(os.getpid())


def abandon_loop(loop: asyncio.AbstractEventLoop) -> None:
    """Give later calls another loop, since a function blocks this one."""
    with _LOOP_LOCK:
        if loop is _event_loop(os.getpid()):
            _event_loop.cache_clear()


class _ThreadForEachCall(concurrent.futures.ThreadPoolExecutor):
    """What runs `asyncio.to_thread`. With a pool of fewer threads than episodes, an agent would wait for itself."""

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[T]:
        _, outcome = _started(functools.partial(function, *args, **kwargs))
        return outcome


@functools.cache
def _event_loop(pid: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_ThreadForEachCall())

    def run() -> None:
        while True:
            with suppress(SystemExit):  # A task that exits stops the loop. Whoever awaits the task gets the error.
                loop.run_forever()

    threading.Thread(target=run, daemon=True).start()
    return loop
