"""Runs side by side, each worker a process with its own cores or GPU. Run as a module, this is one worker.

A worker serves one run after another, which saves importing torch for each. It reads orders on stdin and answers on
stdout, a JSON line each, and it saves and stops when its stdin closes: so no worker outlives its study.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from stridewise.utils.errors import InputError, RunError, brief
from stridewise.utils.machine import cores


@dataclass(frozen=True)
class StudyRun:
    out: Path
    settings: Mapping[str, Any]

    @property
    def log(self) -> Path:
        return self.out.with_name(f"{self.out.name}.log")


class _Worker:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment, self._closed = environment, False
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()

    def run(self, trial: StudyRun) -> str | None:
        """Why the run failed, if it did."""
        trial.log.parent.mkdir(parents=True, exist_ok=True)
        with self._lock, suppress(BrokenPipeError):
            if self._closed:
                return "the study was stopped"
            if self._process is None or self._process.poll() is not None:
                command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
                self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=self._environment)
            print(
                json.dumps([str(trial.out), str(trial.log), trial.settings], default=str),
                file=self._process.stdin,
                flush=True,
            )
        assert self._process and self._process.stdout
        answer = self._process.stdout.readline()
        return json.loads(answer) if answer else f"its process died with status {self._process.wait()}"

    def stop(self) -> None:
        with self._lock, suppress(BrokenPipeError):
            self._closed = True
            if self._process and self._process.stdin:
                self._process.stdin.close()

    def wait(self) -> None:
        if self._process:
            self._process.wait()


class Workers:
    def __init__(self, count: int | None, most: int, device: str) -> None:
        """`most` is the number of runs. Each worker's threads depend on these alone, so resuming changes no result."""
        gpus = _gpus() if device in ("auto", "cuda") else []
        count = min(count or len(gpus) or cores(), most)
        threads = {"OMP_NUM_THREADS": str(max(1, cores() // count))}
        self._all = [
            _Worker(threads | os.environ | ({"CUDA_VISIBLE_DEVICES": gpus[n % len(gpus)]} if gpus else {}))
            for n in range(count)
        ]
        self._idle: SimpleQueue[_Worker] = SimpleQueue()
        for worker in self._all:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(count)

    def run(self, trials: Sequence[StudyRun]) -> Iterator[tuple[StudyRun, str | None]]:
        """Each trial as it ends, with the reason if it failed."""
        futures = {self._threads.submit(self._run, trial): trial for trial in trials}
        return ((futures[future], future.result()) for future in as_completed(futures))

    def close(self) -> None:
        """Runs under way save a checkpoint first."""
        for worker in self._all:
            worker.stop()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._all:
            worker.wait()

    def _run(self, trial: StudyRun) -> str | None:
        worker = self._idle.get()
        try:
            return worker.run(trial)
        finally:
            self._idle.put(worker)


def _gpus() -> list[str]:
    import torch

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [visible.split(",")[n] if visible else str(n) for n in range(torch.cuda.device_count())]


def _serve() -> None:
    orders: SimpleQueue[str] = SimpleQueue()
    answers = os.fdopen(os.dup(1), "w")

    def listen() -> None:
        for line in os.fdopen(os.dup(0)):
            orders.put(line)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=listen, daemon=True).start()
    from stridewise.commands.train import train

    while True:
        out, log, settings = json.loads(orders.get())
        with Path(log).open("a") as stream:
            os.dup2(stream.fileno(), 1)
            os.dup2(stream.fileno(), 2)
        failure = None
        try:
            train(out=out, settings=settings)
        except (InputError, RunError) as error:
            failure = str(error)
        except Exception as error:
            traceback.print_exc()
            failure = f"{type(error).__name__}: {brief(error)}"
        sys.stdout.flush()
        print(json.dumps(failure), file=answers, flush=True)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        _serve()
