"""Serve a page on loopback, and build it again when its folder changes. The folder is only read."""

import json
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from stridewise.analysis.report.audit import AuditPage
from stridewise.analysis.report.page import render
from stridewise.analysis.report.run import RunPage
from stridewise.analysis.report.study import StudyPage
from stridewise.utils import console
from stridewise.utils.errors import InputError

Page = RunPage | StudyPage | AuditPage

SHORTEST_PAUSE = 2.0
PAUSE_FACTOR = 100
"""After some work, the watcher pauses this many times as long. So it takes about 1% of one core, for any run."""


@dataclass(frozen=True)
class _Edition:
    html: bytes
    status: bytes
    """The JSON that an open page asks for: the edition's version, and the places that a reader can find in it."""


class Watcher:
    def __init__(self, folder: Path, build: Callable[[], Page]) -> None:
        self._folder = folder
        self._build = build
        self._warnings = console.Warnings()
        self._state = _state_of(folder)
        self.edition = _edition(build())
        self.asked = threading.Event()
        """Set when a page asks for anything. With no page open, nothing is built."""

    def follow(self, stop: threading.Event) -> None:
        pause = SHORTEST_PAUSE
        while not stop.wait(pause):
            started = time.thread_time()
            if self.asked.is_set():
                self.asked.clear()
                self._update()
            pause = max(SHORTEST_PAUSE, PAUSE_FACTOR * (time.thread_time() - started))

    def _update(self) -> None:
        """A run that resumes removes some records, perhaps while they are read. The last edition then stays."""
        state = _state_of(self._folder)
        if state == self._state:
            return
        try:
            self.edition = _edition(self._build())
            self._state = state
        except (InputError, OSError) as error:
            self._warnings.once(str(error), f"The page stays as it was, until the run can be read again: {error}")


@contextmanager
def serving(watcher: Watcher) -> Iterator[str]:
    """Yield the page's address. Its path is a secret, which keeps out other users of the machine and other sites."""
    root = f"/{secrets.token_urlsafe(16)}/"

    class Handler(BaseHTTPRequestHandler):
        timeout = 60

        def do_GET(self) -> None:
            edition = watcher.edition
            routes = {root: ("text/html", edition.html), f"{root}status": ("application/json", edition.status)}
            if self.path not in routes:
                self.send_error(HTTPStatus.NOT_FOUND, explain="Open the whole address that report --watch printed")
                return
            watcher.asked.set()
            kind, body = routes[self.path]
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", f"{kind}; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Cache-Control", "no-store")
            with suppress(ConnectionError):  # The reader has closed the page.
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            """Requests are not logged."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}{root}"
        finally:
            server.shutdown()


def watch_until_interrupted(folder: Path, build: Callable[[], Page]) -> None:
    watcher = Watcher(folder, build)
    with serving(watcher) as address, suppress(KeyboardInterrupt):
        console.note(f"Watching {folder} at {address} until Ctrl-C.")
        watcher.follow(threading.Event())


def _state_of(folder: Path) -> dict[Path, tuple[int, int]]:
    """Return what changes with a new record. A study's runs lie two folders down, and a new file changes its folder."""
    state = {}
    for path in [*folder.glob("[!.]*"), *folder.glob("*/seed-*/[!.]*")]:
        with suppress(OSError):
            status = path.stat()
            state[path] = (status.st_mtime_ns, status.st_size)
    return state


def _edition(page: Page) -> _Edition:
    version = secrets.token_hex(8)
    status = {"version": version, "places": _places(page)}
    return _Edition(render(page.name, page, version).encode(), json.dumps(status).encode())


def _places(page: Page) -> list[str]:
    """Name the groups, held-out problems and evaluations that a page holds, as its script does."""
    if isinstance(page, StudyPage):
        return []
    places = [f"group {group.id}" for group in page.sample.groups]
    if isinstance(page, RunPage) and (held_out := page.held_out_responses):
        places += [f"problem {problem.number}" for problem in held_out.problems]
        places += [f"evaluation {evaluation.step}" for evaluation in held_out.evaluations]
    return places
