"""Train the runs on which the diagnoses are tried. A later stage goes on with the runs of an earlier one.

    stridewise ground runs/ground
    python recipes/diagnosis/experiment.py runs/ground runs/diagnosis tuning=30 faulty=20 healthy=15 healthy=30
    python benchmarks/diagnosed_runs.py runs/diagnosis > recipes/diagnosis/results.md

No threshold was set on the runs of `faulty` and `healthy`, whose seeds differ from those of `tuning`.
"""

import argparse
import time
from itertools import cycle
from pathlib import Path

import stridewise

REWARDS = Path(__file__).parent / "rewards.py"
COMMON = {"prompts": 4, "group_size": 8, "max_new_tokens": 112, "lr": 3e-4}
EVALUATION = {"eval_limit": 64, "eval_every": 15}
FAULTS = {
    "keyword": {"reward": ["grader", f"{REWARDS}:keyword"], "lr": 1e-3},
    "length": {"reward": f"{REWARDS}:length", "lr": 1e-3},
    "brevity": {"reward": ["grader", f"{REWARDS}:brevity"], "lr": 1e-3},
    "collapse": {"lr": 1e-2},
    "low-rate": {"lr": 1e-6},
}
HEALTHY = {
    **{method: {"method": method} for method in ("grpo", "dapo", "het", "maxrl", "raft", "stride-ngram")},
    "curriculum": {"curriculum": True},
    "replay": {"replay.size": 16},
    "format-bonus": {"reward": ["grader", f"{REWARDS}:has_answer=0.2"]},
    "own-reward": {"reward": f"{REWARDS}:exact"},
}
SETS = {
    "tuning": [(name, seed) for seed, name in enumerate([*FAULTS, "grpo"], 100)],
    "faulty": [(name, seed) for seed, name in enumerate(FAULTS, 200)],
    "healthy": list(zip(cycle(HEALTHY), range(300, 340))),
}


def train(ground, out, name, seed, steps):
    settings = COMMON | EVALUATION | (FAULTS | HEALTHY)[name]
    stridewise.train(
        model=ground / "model",
        data=ground / "train.jsonl",
        eval_data=ground / "test.jsonl",
        out=out,
        seed=seed,
        steps=steps,
        settings=settings | {"save_every": 1000},
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("ground", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("stages", nargs="+", metavar="SET=STEPS")
    arguments = parser.parse_args()
    for stage in arguments.stages:
        set_name, steps = stage.split("=")
        for name, seed in SETS[set_name]:
            out = arguments.out / set_name / f"{name}-{seed}"
            if not (out / "evals" / f"step-{int(steps):06}.jsonl").exists():
                started = time.process_time()
                train(arguments.ground, out, name, seed, int(steps))
                print(f"{out}: {time.process_time() - started:.1f} s of CPU", flush=True)
