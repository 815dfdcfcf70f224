"""Run a study's runs side by side, each in a worker process with its own cores or GPU. As a script, this is a worker.

A worker serves one run after another, which saves importing torch for each. It saves and stops when its channel
closes, so no worker outlives its study.
"""

import math
import os
import pickle
import pkgutil
import signal
import sys
import threading
import traceback
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

from stridewise.config.resolve import flatten
from stridewise.utils import console, files
from stridewise.utils.errors import InputError, RunError, brief
from stridewise.utils.machine import cores
from stridewise.utils.pickling import pickled
from stridewise.utils.processes import Child, module_command, parent_channel
from stridewise.utils.secrets import REDACTED, redacted, without_secrets

T = TypeVar("T")
_SHORTEST_SECRET = 6
"""A shorter value would be found in ordinary text."""


@dataclass(frozen=True)
class StudyRun:
    out: Path
    settings: Mapping[str, Any]

    @property
    def log(self) -> Path:
        return self.out.with_name(f"{self.out.name}.log")


class Refusal(str):
    """The reason for a failure that was an `InputError`, which the same settings and inputs would meet again."""


class Workers:
    def __init__(self, function: str, count: int | None, runs: int, device: str) -> None:
        """The workers call `function`, named as `module:name`, with each run's `out` and `settings`.

        A worker's number of threads depends only on these arguments, so resuming a study changes no result.
        """
        self._command = module_command(__name__, function)
        self._gpus = _gpus() if device in ("auto", "cuda") else []
        self._count = min(count or len(self._gpus) or cores(), runs)
        self._children: dict[int, Child] = {}
        self._free_slots: SimpleQueue[int] = SimpleQueue()
        for slot in range(self._count):
            self._free_slots.put(slot)
        self._threads, self._closed = ThreadPoolExecutor(self._count), threading.Event()

    def run(self, runs: Sequence[StudyRun]) -> Iterator[tuple[StudyRun, str | None]]:
        """Yield each run as it ends, with the reason if it failed."""
        futures = {self._threads.submit(self._run, run): run for run in runs}
        return ((futures[future], future.result()) for future in as_completed(futures))

    def close(self) -> None:
        """Stop the workers. Runs that are under way save a checkpoint first."""
        self._closed.set()
        self._threads.shutdown(cancel_futures=True)
        for child in self._children.values():
            child.close(grace=math.inf)

    def _run(self, run: StudyRun) -> str | None:
        run.log.parent.mkdir(parents=True, exist_ok=True)
        request = [str(run.out), str(run.log), sys.path, b64encode(pickled(run.settings)).decode()]
        slot = self._free_slots.get()
        try:
            child = self._child(slot)
            failure, refused = child.ask(request, cancelled=self._closed)
            reason = failure and _redacted(failure, run)
            return Refusal(reason) if refused else reason
        except (ConnectionError, CancelledError):
            child.close(grace=math.inf)
            return "the study was stopped" if self._closed.is_set() else f"its process died with status {child.status}"
        finally:
            self._free_slots.put(slot)
            _redact_log(run)

    def _child(self, slot: int) -> Child:
        if slot in self._children and self._children[slot].status is not None:
            self._children.pop(slot).close()
        if slot not in self._children:
            env = {"OMP_NUM_THREADS": str(max(1, cores() // self._count))} | os.environ
            if self._gpus:
                env["CUDA_VISIBLE_DEVICES"] = self._gpus[slot % len(self._gpus)]
            self._children[slot] = Child(self._command, env, capture=False, detach=False)
        return self._children[slot]


def as_workers_get(value: T) -> T:
    """Return a copy made as the workers' is, so that what cannot be sent to them is found before any run starts."""
    try:
        return pickle.loads(pickled(value))
    except Exception as error:
        raise InputError(
            f"A function or the data cannot be sent to the study's workers: {brief(error)}. "
            "Let the function open its files and clients when it is called, or give it as file.py:function."
        ) from None


def _redact_log(run: StudyRun) -> None:
    """A user's function or a library may have printed a secret, which only our own messages leave out."""
    written = run.log.read_bytes().decode(errors="surrogateescape") if run.log.is_file() else ""
    if (cleaned := _redacted(written, run)) != written:
        with files.atomic_write(run.log) as scratch:
            scratch.write_bytes(cleaned.encode(errors="surrogateescape"))


def _redacted(text: str, run: StudyRun) -> str:
    """Replace what looks like a secret, and the run's own secret settings wherever they stand."""
    for name, value in flatten(run.settings):
        if isinstance(value, str) and len(value) >= _SHORTEST_SECRET and without_secrets(value, name) == REDACTED:
            text = text.replace(value, REDACTED)
    return redacted(text)


def _gpus() -> list[str]:
    import torch

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [visible.split(",")[n] if visible else str(n) for n in range(torch.cuda.device_count())]


def _serve(function: str) -> None:
    parent, requests = parent_channel(), SimpleQueue[list[Any]]()

    def listen() -> None:
        for request in parent:
            requests.put(request)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=listen, daemon=True).start()
    train = pkgutil.resolve_name(function)
    while True:
        out, log, sys.path[:], settings = requests.get()
        with Path(log).open("a") as stream:
            os.dup2(stream.fileno(), 1)
            os.dup2(stream.fileno(), 2)
        failure = None
        refused = False
        try:
            train(out=out, settings=pickle.loads(b64decode(settings)))
        except (InputError, RunError) as error:
            failure = str(error)
            refused = isinstance(error, InputError)
        except Exception as error:
            console.note(traceback.format_exc())
            failure = f"{type(error).__name__}: {brief(error)}"
        sys.stdout.flush()
        parent.send([failure, refused])


if __name__ == "__main__":
    with suppress(KeyboardInterrupt, ConnectionError):
        _serve(sys.argv[1])
