"""Ctrl-C and SIGTERM stop a run at once, except while its state is changing or being saved.

Several ranks must stop at one place, so they stop only where they agree on it: before an update, or after a step.
"""

import signal
import threading
from types import FrameType
from typing import Any, Self

from stridewise.core.ranks import ALONE, Ranks


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.exit_code = 128 + number


class Interrupts:
    def __init__(self, ranks: Ranks = ALONE) -> None:
        self._ranks, self._held = ranks, False
        self._pending: int | None = None
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def hold(self) -> None:
        self.release()
        self._held = True

    def release(self) -> None:
        self._held = False
        if number := next(filter(None, self._ranks.gather(self._pending)), None):
            self._stop(number)

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        self._pending = number
        if not self._held and self._ranks.count == 1:
            self._stop(number)

    def _stop(self, number: int) -> None:
        self._held = True  # A second signal must not break the save that follows.
        raise Interrupted(number)
