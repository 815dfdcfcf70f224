"""Does work in killable processes, several at once, and remembers recent results."""

import dataclasses
import hashlib
import json
import os
import queue
import sys
import threading
from collections import OrderedDict
from collections.abc import Sequence
from concurrent import futures

from stridewise.core.types import Reason, Verdict
from stridewise.tasks.graders.child import Abandoned, Child, Ended
from stridewise.tasks.graders.code.execution import run_trial
from stridewise.tasks.graders.settings import GradingSettings
from stridewise.tasks.graders.work import MathJob, Work
from stridewise.utils.machine import cores

REMEMBERED = 50_000


class Pool:
    """Each thread drives one process at a time, and a limit's clock starts only when that process is ready."""

    def __init__(self, settings: GradingSettings) -> None:
        self._seconds, self._memory = settings.grading_seconds, int(settings.grading_memory_gb * 2**30)
        self._size = settings.grading_workers or min(cores(), 8)
        self._threads: futures.ThreadPoolExecutor | None = None
        self._idle: queue.SimpleQueue[Child] = queue.SimpleQueue()
        self._calls: set[threading.Event] = set()
        self._results: OrderedDict[bytes, Verdict] = OrderedDict()
        self._lock = threading.Lock()

    def run(self, works: Sequence[Work]) -> list[Verdict]:
        if not works:
            return []
        keys = _keys(works)
        abandoned = threading.Event()
        started: dict[bytes, futures.Future[Verdict]] = {}
        try:
            with self._lock:
                self._calls.add(abandoned)
                results = {key: self._results[key] for key in keys if key in self._results}
                self._threads = self._threads or futures.ThreadPoolExecutor(self._size, "grader")
                for key, work in zip(keys, works, strict=True):
                    if key not in results and key not in started:
                        started[key] = self._threads.submit(self._do, work, abandoned)
            results |= {key: future.result() for key, future in started.items()}
        except BaseException:
            abandoned.set()
            futures.wait([future for future in started.values() if not future.cancel()])
            self._end_idle()
            raise
        finally:
            with self._lock:
                self._calls.discard(abandoned)
        self._remember(results)
        return [results[key] for key in keys]

    def close(self) -> None:
        with self._lock:
            threads, self._threads = self._threads, None
            for abandoned in self._calls:
                abandoned.set()
        if threads:
            threads.shutdown()
        self._end_idle()

    def _end_idle(self) -> None:
        while worker := self._take_idle():
            worker.end()

    def _take_idle(self) -> Child | None:
        try:
            return self._idle.get_nowait()
        except queue.Empty:
            return None

    def _remember(self, results: dict[bytes, Verdict]) -> None:
        with self._lock:
            for key, verdict in results.items():
                if verdict.reason is not Reason.GRADER_ERROR:
                    self._results[key] = verdict
                    self._results.move_to_end(key)
            while len(self._results) > REMEMBERED:
                self._results.popitem(last=False)

    def _do(self, work: Work, abandoned: threading.Event) -> Verdict:
        if abandoned.is_set():
            raise Abandoned
        try:
            if isinstance(work, MathJob):
                return self._compare(work, abandoned)
            return run_trial(work, self._seconds, self._memory, abandoned)
        except (Ended, OSError) as error:
            return Verdict.of(Reason.GRADER_ERROR, detail=f"a grading process failed: {error}")

    def _compare(self, comparison: MathJob, abandoned: threading.Event) -> Verdict:
        while (worker := self._take_idle()) and not worker.alive:
            worker.end()
        is_new, reply = worker is None, {}
        worker = worker or self._start_worker()
        try:
            if is_new:
                worker.await_ready(abandoned)
            reply = worker.ask(dataclasses.astuple(comparison), self._seconds, abandoned)
        except TimeoutError:
            return Verdict.of(Reason.TIME_OUT, detail=f"not compared within {self._seconds:g} s")
        finally:
            if "equal" in reply:
                self._idle.put(worker)
            else:
                worker.end()
        if "equal" not in reply:
            return Verdict.of(Reason.TIME_OUT, detail="the comparison ran out of memory")
        return Verdict.of(Reason.RIGHT if reply["equal"] else Reason.WRONG)

    def _start_worker(self) -> Child:
        command = [
            sys.executable,
            "-P",
            "-m",
            "stridewise.tasks.graders.maths.worker",
            str(self._seconds),
            str(self._memory),
        ]
        return Child(command, {**os.environ, "PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1"})


def _keys(works: Sequence[Work]) -> list[bytes]:
    """Digests, so that the cache holds no programs or tests. A group's shared tests are digested once."""
    digests: dict[int, bytes] = {}

    def digest(value: object) -> bytes:
        if id(value) not in digests:
            digests[id(value)] = hashlib.sha256(json.dumps(value, default=repr).encode()).digest()
        return digests[id(value)]

    return [
        hashlib.sha256(b"".join(digest(getattr(work, field.name)) for field in dataclasses.fields(work))).digest()
        for work in works
    ]
