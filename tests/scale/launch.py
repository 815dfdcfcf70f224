"""Starting ranks, and reading what they left."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from secrets import token_hex

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
import torch
from runs_helpers import metrics
from scale import ranked

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
FORKS = sys.platform == "linux" and not torch.cuda.is_available()
PRELOADED = [
    "stridewise.commands.train",
    "stridewise.engine.actors",
    "stridewise.engine.learner.shards",
    "torch.distributed.fsdp",
    "transformers.models.llama.modeling_llama",
    "stridewise.tasks.graders.maths.structures",
    "peft",
]


class Rank:
    """A process with as much of Popen as the tests use."""

    def __init__(self, context, log, *arguments):
        self._process = context.Process(target=_logged, args=(log, *arguments))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, seconds=None):
        self._process.join(seconds)
        assert self.poll() is not None, f"it has not ended in {seconds} s"
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)


def _logged(log, store, rank, count, jobs):
    with log.open("a") as stream:
        os.dup2(stream.fileno(), 1)
        os.dup2(stream.fileno(), 2)
    os.environ.update(LOOPBACK, LOCAL_RANK=str(rank))
    ranked.run_as_rank(store, rank, count, jobs)


@contextmanager
def _running(starters, folder):
    """Processes, with their logs in `log`. None outlives the block."""
    processes = []
    try:
        for start in starters:
            log = folder / f"{token_hex(4)}.log"
            log.touch()
            processes.append(start(log))
            processes[-1].log = log
        yield processes
    finally:
        for process in processes:
            if process.poll() is None:
                with suppress(psutil.NoSuchProcess, ProcessLookupError):  # it may be ending by itself
                    for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                        each.send_signal(signal.SIGKILL)
                process.wait()


def started(commands, folder, environment=LOOPBACK):
    def start(command, log):
        with log.open("w") as stream:
            return subprocess.Popen(list(map(str, command)), env=os.environ | environment, stdout=stream, stderr=stream)

    return _running([partial(start, command) for command in commands], folder)


def ranks(jobs, folder, count=2, fresh=False):
    """Ranks are forked from a server that has done their imports, which take longer than most of these runs.

    Forked ranks hash strings alike, and real ones do not: `fresh` gives each an interpreter of its own.
    """
    store = folder / token_hex(4)
    context = multiprocessing.get_context("forkserver" if FORKS and not fresh else "spawn")
    context.set_forkserver_preload(PRELOADED)

    def start(rank, log):
        return Rank(context, log, store, rank, count, jobs)

    return _running([partial(start, rank) for rank in range(count)], folder)


def finish(processes):
    while any(process.poll() is None for process in processes) and not any(p.poll() for p in processes):
        time.sleep(0.05)
    for process in processes:
        assert not process.poll(), process.log.read_text()[-5000:]


def on_ranks(jobs, folder, count=2):
    with ranks(jobs, folder, count) as processes:
        finish(processes)


def error_of(out, rank=0):
    return json.loads(Path(f"{out}.{rank}.json").read_text())


def gradients_of(out, rank=0):
    assert error_of(out, rank) is None
    return torch.load(f"{out}.{rank}.pt")


def wait_for_step(processes, out, step):
    while not ((out / "metrics.jsonl").exists() and (out / "metrics.jsonl").read_text().count("\n") >= step):
        for process in processes:
            assert process.poll() is None, process.log.read_text()[-5000:]
        time.sleep(0.01)


def assert_alike(run, alone):
    """The same rollouts, and all figures equal up to rounding."""
    ours, theirs = (pq.read_table(folder / "rollouts").to_pylist() for folder in (run, alone))
    for a, b in zip(ours, theirs, strict=True):
        assert [a[key] for key in ("group", "prompt", "tokens", "reward")] == [
            b[key] for key in ("group", "prompt", "tokens", "reward")
        ]
        np.testing.assert_allclose(a["advantage"], b["advantage"], atol=2e-3)
    for a, b in zip(metrics(run), metrics(alone), strict=True):
        assert a == {k: pytest.approx(v, rel=2e-3, abs=1e-4) if isinstance(v, float) else v for k, v in b.items()}
