"""A subprocess that answers a line of JSON with a line of JSON, and that nothing waits for without a limit."""

import contextlib
import json
import os
import selectors
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

_START_SECONDS = 120.0
_GLANCE_SECONDS = 0.05


class Ended(Exception):
    """The process ended, or never started. The message has its last words."""


class Abandoned(Exception):
    """Nobody wants the reply any more."""


class Child:
    """It has a session of its own, so the terminal's Ctrl-C does not reach it."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], folder: str | None = None) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115  (closed by `end`)
        try:
            self._process = subprocess.Popen(
                command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                env=environment,
                cwd=folder,
                start_new_session=True,
            )
        except OSError as error:
            self._errors.close()
            raise Ended(str(error)) from None
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        os.set_blocking(self._input.fileno(), False)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def await_ready(self, abandoned: threading.Event) -> None:
        try:
            self._exchange(b"", _START_SECONDS, abandoned)
        except TimeoutError:
            raise Ended(f"it was not ready after {_START_SECONDS:.0f} s") from None

    def ask(self, request: object, seconds: float, abandoned: threading.Event) -> dict[str, Any]:
        """The reply, or TimeoutError, Ended or Abandoned, after which the process is of no more use."""
        return self._exchange(json.dumps(request).encode() + b"\n", seconds, abandoned)

    def _exchange(self, request: bytes, seconds: float, abandoned: threading.Event) -> dict[str, Any]:
        deadline, unsent, reply = time.monotonic() + seconds, memoryview(request), bytearray()
        with selectors.DefaultSelector() as selector:
            selector.register(self._output, selectors.EVENT_READ)
            if unsent:
                selector.register(self._input, selectors.EVENT_WRITE)
            while not reply.endswith(b"\n"):
                if abandoned.is_set():
                    raise Abandoned
                left = deadline - time.monotonic()
                events = selector.select(min(left, _GLANCE_SECONDS))
                if not events and left <= 0:
                    raise TimeoutError
                for key, _ in events:
                    if key.fileobj is self._output:
                        reply += (received := os.read(key.fd, 2**16))
                        if not received:
                            raise self._ended()
                        continue
                    try:
                        unsent = unsent[os.write(key.fd, unsent[: 2**16]) :]
                    except BrokenPipeError:
                        raise self._ended() from None
                    if not unsent:
                        selector.unregister(self._input)
        try:
            return json.loads(reply)
        except (ValueError, RecursionError):
            raise Ended(f"it wrote {bytes(reply[:80])!r}") from None

    def _ended(self) -> Ended:
        self._errors.seek(0)
        lines = self._errors.read().decode(errors="replace").strip().splitlines()
        return Ended(lines[-1][:300] if lines else "it ended without a word")

    def end(self, grace: float = 0.0) -> None:
        """Close its input, give it `grace` seconds to tidy up, and kill what is left of its group."""
        self._input.close()
        deadline = time.monotonic() + grace
        with selectors.DefaultSelector() as selector:
            selector.register(self._output, selectors.EVENT_READ)
            while (left := deadline - time.monotonic()) > 0 and selector.select(left) and self._output.read(2**16):
                pass
        if self._process.returncode is None:  # until it is waited for, no other process can have its id
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._output.close()
        self._errors.close()
