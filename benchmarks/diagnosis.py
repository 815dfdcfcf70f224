"""Measure what watching adds to a step on the plain ground, in CPU time. A larger model's share is smaller.

    python benchmarks/diagnosis.py runs/ground

The reward is a function, so the grader's accuracy is tracked beside it, and a group is printed every ten steps.
"""

import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import stridewise
from stridewise.jobs import loop
from stridewise.jobs.watching import Watcher
from stridewise.tasks.graders.manager import RewardManager
from stridewise.trainer import metrics
from stridewise.trainer.trainer import Trainer

STEPS = 20
STEP = {"collect": (Trainer, "collect"), "learn": (Trainer, "learn")}
WATCHING = {
    "diagnoses and log_completions": (Watcher, "after_step"),
    "the grader's accuracy": (RewardManager, "_with_tracked_accuracy"),
    "repetition": (metrics, "repetition"),
    "the progress line": (loop, "progress_line"),
}
seconds = Counter()


def timed(name, function):
    def call(*arguments):
        started = time.process_time()
        result = function(*arguments)
        seconds[name] += time.process_time() - started
        return result

    return call


def exact(completions, answer, **kwargs):
    return [float(text.split()[-1:] == [gold]) for text, gold in zip(completions, answer, strict=True)]


def main(ground):
    with ExitStack() as stack:
        for name, (owner, attribute) in (STEP | WATCHING).items():
            stack.enter_context(patch.object(owner, attribute, timed(name, getattr(owner, attribute))))
        stridewise.train(
            model=ground / "model",
            data=ground / "train.jsonl",
            out=stack.enter_context(tempfile.TemporaryDirectory()),
            reward=exact,
            steps=STEPS,
            max_new_tokens=112,
            lr=3e-4,
            settings={"log_completions": 10},
        )
    step = sum(seconds[name] for name in STEP)
    print(f"a step: {1000 * step / STEPS:.0f} ms")
    for name in WATCHING:
        print(f"{name}: {1000 * seconds[name] / STEPS:.2f} ms")
    print(f"watching: {sum(seconds[name] for name in WATCHING) / step:.2%} of a step")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
