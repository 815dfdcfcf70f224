"""Starting ranks, and reading what they left."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from secrets import token_hex

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from runs_helpers import metrics

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


@contextmanager
def started(commands, folder, environment=LOOPBACK):
    """Processes, with their logs in `log`. None outlives the block."""
    processes = []
    try:
        for rank, command in enumerate(commands):
            log = folder / f"{token_hex(4)}.log"
            with log.open("w") as stream:
                env = os.environ | {"LOCAL_RANK": str(rank)} | environment
                processes.append(subprocess.Popen(list(map(str, command)), env=env, stdout=stream, stderr=stream))
            processes[-1].log = log
        yield processes
    finally:
        import psutil

        for process in processes:
            if process.poll() is None:
                for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                    each.kill()
                process.wait()


def ranks(jobs, folder, count=2):
    file, store = folder / f"{token_hex(4)}.json", folder / token_hex(4)
    file.write_text(json.dumps(jobs, default=str))
    script = Path(__file__).with_name("ranked.py")
    return started([[sys.executable, script, store, rank, count, file] for rank in range(count)], folder)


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
