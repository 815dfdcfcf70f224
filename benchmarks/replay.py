"""Measure what it costs to reach the middle of a BabyAI episode, by replay and from a snapshot.

Run: python benchmarks/replay.py MODEL
Only the model's tokenizer is used. The times are CPU seconds of this process and of the environment's.
"""

import sys
from contextlib import suppress
from dataclasses import replace

import numpy as np
import psutil

from stridewise.config.parts import TaskSettings
from stridewise.config.resolve import resolve
from stridewise.core.env import Episode
from stridewise.core.samples import Sample
from stridewise.engine.model.source import ModelSource
from stridewise.engine.settings import ModelSettings
from stridewise.jobs.data import gradable_problems, task_for
from stridewise.tasks.graders.manager import RewardManager
from stridewise.trainer.continuations import Prefix
from stridewise.trainer.play import Sampling, under_way
from stridewise.trainer.retracing import retrace
from stridewise.trainer.rollout import roll_out

GROUPS = 8
GROUP_SIZE = 8
REPEATS = 5


class Wanderer:
    """A sampler that walks at random."""

    def __init__(self, tokenizer):
        self._turns = [tokenizer.complete(action)[0] for action in ("turn left", "turn right", "go forward")]
        self._random = np.random.default_rng(0)

    def sample(self, requests):
        return [[self._sample() for _ in range(request.count)] for request in requests]

    def _sample(self):
        tokens = self._turns[self._random.integers(len(self._turns))]
        return Sample(tokens, np.zeros(len(tokens)), np.zeros(len(tokens)), False)


def cpu_seconds():
    total = 0.0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total


def milliseconds(work):
    """Return the CPU time for each episode of the work."""
    start = cpu_seconds()
    for _ in range(REPEATS):
        work()
    return 1000 * (cpu_seconds() - start) / (REPEATS * GROUPS * GROUP_SIZE)


def main(model):
    tokenizer = ModelSource(ModelSettings(model=model)).tokenizer
    task = resolve(TaskSettings, {"max_turns": 16})
    with RewardManager(task.grading) as rewards, task_for(task, tokenizer, rewards) as env:
        problems = gradable_problems("babyai", task, rewards, False, GROUPS).problems
        wanderer = Wanderer(tokenizer)

        def play(keep):
            return roll_out(problems, range(GROUPS), wanderer, env, tokenizer, Sampling(GROUP_SIZE, 8, 1.0, keep))

        def reach(turn, by_snapshot):
            recordings = {}
            for group in groups:
                longest = max(group.rollouts, key=lambda rollout: rollout.turns)
                recording = Prefix.of(group, longest, longest.turn_spans[turn][0]).recording
                recording = recording if by_snapshot else replace(recording, snapshot=None)
                for _ in range(GROUP_SIZE):
                    recordings[Episode(group.problem, recording.seed, snapshot=recording.snapshot)] = recording
            with under_way(env, list(recordings)):
                retrace(recordings, env, tokenizer)

        groups = play(keep=True)
        print("Milliseconds for each episode")
        print(f"play up to 16 turns: {milliseconds(lambda: play(False)):.1f}")
        print(f"the same, with snapshots: {milliseconds(lambda: play(True)):.1f}")
        for turn in (0, 4, 12):
            replayed = milliseconds(lambda turn=turn: reach(turn, False))
            restored = milliseconds(lambda turn=turn: reach(turn, True))
            print(f"reach turn {turn}: {replayed:.1f} by replay, {restored:.1f} from a snapshot")


if __name__ == "__main__":
    main(*sys.argv[1:])
