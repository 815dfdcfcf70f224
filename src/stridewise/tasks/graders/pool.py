"""Run grading jobs in processes that can be killed, several at once, and cache recent results.

A time limit is in wall-clock time, so a program near it may pass or fail with the machine's load. The limit on memory
may not be enforced outside Linux.
"""

import dataclasses
import hashlib
import json
import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent import futures
from contextlib import ExitStack, suppress

from cachetools import LRUCache

from stridewise.core.verdicts import Reason, Verdict
from stridewise.tasks.graders import gym
from stridewise.tasks.graders.code.execution import run_tests
from stridewise.tasks.graders.code.sandbox import Sandbox
from stridewise.tasks.graders.settings import GradingSettings
from stridewise.tasks.graders.work import GymJob, MathJob, Work
from stridewise.utils.machine import cores
from stridewise.utils.processes import REPRODUCIBLE, Child, module_command

CACHE_SIZE = 50_000


class Pool:
    """Each thread drives one process at a time, and a time limit starts only when that process is ready."""

    def __init__(self, settings: GradingSettings) -> None:
        self._seconds, self._memory = settings.grading_seconds, int(settings.grading_memory_gb * 2**30)
        self.sandbox = Sandbox.of(settings, settings.grading_seconds)
        self._size = settings.grading_workers or min(cores(), 8)
        self._threads: futures.ThreadPoolExecutor | None = None
        self._idle: deque[Child] = deque()
        self._scorers: deque[tuple[Child, ExitStack]] = deque()
        """The idle sandboxes that have imported reasoning-gym. Closing a stack ends its sandbox."""
        self._calls: set[threading.Event] = set()
        self._cache: LRUCache[bytes, Verdict] = LRUCache(CACHE_SIZE)
        self._lock = threading.Lock()

    def run(self, jobs: Sequence[Work]) -> list[Verdict]:
        keys, cancelled = _keys(jobs), threading.Event()
        started: dict[bytes, futures.Future[Verdict]] = {}
        try:
            with self._lock:
                self._calls.add(cancelled)
                results = {key: self._cache[key] for key in keys if key in self._cache}
                self._threads = self._threads or futures.ThreadPoolExecutor(self._size, "grader")
                for key, job in zip(keys, jobs, strict=True):
                    if key not in results and key not in started:
                        started[key] = self._threads.submit(self._run_job, job, cancelled)
            results |= {key: future.result() for key, future in started.items()}
        except BaseException:
            cancelled.set()
            futures.wait([future for future in started.values() if not future.cancel()])
            self._close_idle()
            raise
        finally:
            with self._lock:
                self._calls.discard(cancelled)
        with self._lock:
            self._cache.update((key, v) for key, v in results.items() if v.reason is not Reason.GRADER_ERROR)
        return [results[key] for key in keys]

    def close(self) -> None:
        with self._lock:
            threads, self._threads = self._threads, None
            for cancelled in self._calls:
                cancelled.set()
        if threads:
            threads.shutdown(cancel_futures=True)
        self._close_idle()

    def _take_idle(self) -> Iterator[Child]:
        with suppress(IndexError):
            while True:
                yield self._idle.popleft()

    def _close_idle(self) -> None:
        for worker in self._take_idle():
            worker.close()
        with suppress(IndexError):
            while True:
                self._scorers.pop()[1].close()

    def _run_job(self, job: Work, cancelled: threading.Event) -> Verdict:
        try:
            if isinstance(job, MathJob):
                return self._compare(job, cancelled)
            if isinstance(job, GymJob):
                return self._score(job, cancelled)
            return run_tests(job, self.sandbox, cancelled)
        except OSError as error:
            return Verdict.of(Reason.GRADER_ERROR, detail=f"a grading process failed: {error}")

    def _compare(self, job: MathJob, cancelled: threading.Event) -> Verdict:
        worker, equal = self._ready_worker(cancelled), None
        try:
            equal = worker.ask(dataclasses.astuple(job), self._seconds, cancelled)
        except TimeoutError:
            return Verdict.of(Reason.TIME_OUT, detail=f"not compared within {self._seconds:g} s")
        finally:
            if equal is None:
                worker.close()
            else:
                self._idle.append(worker)
        if equal is None:
            return Verdict.of(Reason.TIME_OUT, detail="the comparison ran out of memory")
        return Verdict.of(Reason.RIGHT if equal else Reason.WRONG)

    def _score(self, job: GymJob, cancelled: threading.Event) -> Verdict:
        try:
            runner, stack = self._scorers.pop()
        except IndexError:
            runner, stack = None, ExitStack()
        with stack:
            runner = runner or stack.enter_context(self.sandbox.runner(cancelled))
            verdict = gym.score(runner, job, self._seconds, cancelled)
            self._scorers.append((runner, stack.pop_all()))
            return verdict

    def _ready_worker(self, cancelled: threading.Event) -> Child:
        for worker in self._take_idle():
            if worker.status is None:
                return worker
            worker.close()
        command = module_command("stridewise.tasks.graders.maths.worker", self._seconds, self._memory)
        return Child(command, os.environ | REPRODUCIBLE).ready(cancelled=cancelled)


def _keys(jobs: Sequence[Work]) -> list[bytes]:
    """Return digests, so that the cache holds no programs or tests. A group's shared tests are digested once."""
    digests: dict[int, bytes] = {}

    def digest(value: object) -> bytes:
        if id(value) not in digests:
            digests[id(value)] = hashlib.sha256(json.dumps(value, default=repr).encode()).digest()
        return digests[id(value)]

    return [
        hashlib.sha256(b"".join(digest(getattr(job, field.name)) for field in dataclasses.fields(job))).digest()
        for job in jobs
    ]
