"""Size, time and peak memory of `stridewise report` on a large made-up run, in a process of its own.

python benchmarks/report.py                    1,000 steps of 256 rollouts of 1,000 tokens
python benchmarks/report.py --keep runs/large  and leave the run there

Eight distinct Parquet files are hard-linked as the other steps, so they are read from the system's cache. Every
per-token number is random, which is the worst case for the page.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from stridewise.analysis.answers import Answered, Reply
from stridewise.config.configs import TrainConfig
from stridewise.config.places import built, record_of
from stridewise.core.problems import Message, Problem
from stridewise.core.rollouts import Group, Rollout
from stridewise.core.verdicts import Reason, Verdict
from stridewise.runs.folder import RunFolder
from stridewise.runs.manifest import Manifest
from stridewise.runs.rollouts import write_rollouts
from stridewise.utils import files

STEPS, PROMPTS, GROUP, TOKENS, VOCABULARY, DISTINCT = 1000, 32, 8, 1000, 150_000, 8
CASES = {"default": [], "--step": ["--step", "500"], "--problem": ["--problem", "line 7"]}


def rollout(rng, pieces):
    tokens = rng.integers(VOCABULARY, size=TOKENS)
    return Rollout(
        tokens=tokens,
        mask=np.ones(TOKENS, bool),
        logprobs=-rng.exponential(size=TOKENS),
        entropy=rng.exponential(size=TOKENS),
        text=b"".join(pieces[token] for token in tokens).decode(),
        verdict=Verdict.of(Reason.RIGHT if rng.random() < 0.5 else Reason.WRONG, "5"),
        advantage=rng.normal(size=TOKENS),
    )


def group(rng, pieces, number):
    problem = Problem(f"train.jsonl, line {number}", (Message("user", "What is 2 + 3? " * 20),), "5")
    return Group(problem, rng.integers(VOCABULARY, size=200), tuple(rollout(rng, pieces) for _ in range(GROUP)))


def answered(rng, number):
    replies = [Reply("word " * TOKENS, TOKENS, False, "5", "", bool(r), float(r)) for r in rng.integers(2, size=4)]
    return Answered(f"test {number}", f"{number:016x}", "?", "5", 1.0, tuple(replies)).stored()


def make_run(folder):
    rng = np.random.default_rng(0)
    pieces = [f" {token:x}".encode() for token in range(VOCABULARY)]
    settings = {"model": "none", "data": "train.jsonl", "eval_data": "test.jsonl", "eval_samples": 4, "steps": STEPS}
    Manifest("train", record_of(built(TrainConfig, settings)), hashes={}).write(folder.path / folder.MANIFEST)
    folder.write_vocabulary("policy", pieces)
    keys = ["reward", "accuracy", "entropy", "seconds", *(f"other_{number}" for number in range(26))]
    files.write_lines(folder.metrics, ({"step": s, **{k: rng.random() for k in keys}} for s in range(1, STEPS + 1)))
    scores = [{"groups": 1, "salient_groups": 1, "score": s, "salient_score": s} for s in range(-1000, 1000)]
    files.write_lines(folder.patterns, ({"text": "", "tokens": [n, n, n], **s} for n, s in enumerate(scores)))
    files.write_lines(folder.evaluation(0), (answered(rng, number) for number in range(500)))
    for step in range(1, STEPS + 1):
        if step <= DISTINCT:
            write_rollouts(folder, step, [group(rng, pieces, number) for number in range(PROMPTS)])
        else:
            os.link(folder.rollouts(1 + step % DISTINCT), folder.rollouts(step))
        if step % 50 == 0:
            os.link(folder.evaluation(0), folder.evaluation(step))


def measure(folder, page, flags):
    """Wall seconds, CPU seconds and peak megabytes."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "stridewise", "report", folder, "--out", page, *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("report failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, peak / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--keep", type=Path, help="a folder for the run and its pages")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(arguments.keep or Path(scratch))
        if not folder.begun:
            make_run(folder)
        print(f"{'sample':<10} {'page MB':>8} {'wall s':>7} {'CPU s':>6} {'peak MB':>8}")
        for name, flags in CASES.items():
            page = folder.path / f"{name.lstrip('-')}.html"
            wall, cpu, peak = measure(folder.path, page, flags)
            print(f"{name:<10} {page.stat().st_size / 1e6:>8.1f} {wall:>7.1f} {cpu:>6.1f} {peak:>8.0f}", flush=True)


if __name__ == "__main__":
    main()
