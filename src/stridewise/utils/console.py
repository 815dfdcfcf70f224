"""Print progress and warnings on stderr. Users' and models' text is never treated as markup or terminal escapes."""

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

from stridewise.utils.secrets import redacted

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape control characters, direction overrides and lone surrogates."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


_silent = False


@contextmanager
def silent() -> Iterator[None]:
    """Suppress all output, on a rank that would only repeat what rank 0 says."""
    global _silent
    _silent = True
    try:
        yield
    finally:
        _silent = False


_rewordings: list[Callable[[str], str]] = []


@contextmanager
def reworded(reword: Callable[[str], str]) -> Iterator[None]:
    """Pass each note and warning of the block through a function before it is printed."""
    _rewordings.append(reword)
    try:
        yield
    finally:
        _rewordings.remove(reword)


def note(text: str) -> None:
    """Print a message of ours."""
    for reword in _rewordings[-1:]:
        text = reword(text)
    show(text)


def show(text: str) -> None:
    """Print text that is never reworded, such as a model's."""
    if not _silent:
        print(printable(redacted(text)), file=sys.stderr, flush=True)


_collectors: dict[int, list[str]] = {}


@contextmanager
def collected() -> Iterator[list[str]]:
    """Yield a list that gets each warning of the block, so that a result can carry them. They are still printed."""
    warnings: list[str] = []
    _collectors[id(warnings)] = warnings
    try:
        yield warnings
    finally:
        del _collectors[id(warnings)]


def warn(text: str) -> None:
    for warnings in list(_collectors.values()):
        warnings.append(redacted(text))
    note(f"warning: {text}")


class Warnings:
    """A printer of warnings that shows the first of each kind, and twenty at most."""

    def __init__(self) -> None:
        self._kinds: set[str] = set()

    def once(self, kind: str, text: str) -> None:
        if kind not in self._kinds and len(self._kinds) < 20:
            self._kinds.add(kind)
            warn(text)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


class Progress:
    """A bar with the time left on a terminal. In a log, it prints a line at most every `log_every` s."""

    def __init__(self, unit: str, total: int, done: int = 0, log_every: float = 0.0) -> None:
        from rich import progress
        from rich.console import Console

        self._unit, self._total, self._first, self._log_every = unit, total, done, log_every
        self._started = self._logged = time.monotonic()
        console = Console(stderr=True)
        self._live = sys.stderr.isatty() and console.is_interactive and not _silent
        columns = progress.BarColumn(bar_width=20), progress.TextColumn("{task.description}", markup=False)
        self._bar = progress.Progress(*columns, console=console, transient=True, redirect_stdout=False)
        self._task = self._bar.add_task(f"{unit} {done}/{total}", total=total, completed=done)

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bar.stop()

    def update(self, done: int, status: str = "", total: int | None = None) -> None:
        """`total` is a new estimate of the whole."""
        self._total = total or self._total
        now = time.monotonic()
        left = (now - self._started) / max(done - self._first, 1) * (self._total - done)
        line = "  ".join(filter(None, [f"{self._unit} {done}/{self._total}", f"{duration(left)} left", status]))
        if self._live:
            self._bar.update(self._task, total=self._total, completed=done, description=printable(line))
        elif now - self._logged >= self._log_every:
            self._logged = now
            show(line)
