"""Train the runs on which the diagnoses are tried. A run that has finished is not made again.

    stridewise ground runs/ground
    python recipes/diagnosis/experiment.py runs/ground runs/diagnosis tuning faulty healthy
    python recipes/diagnosis/summary.py runs/diagnosis > recipes/diagnosis/results.md

The thresholds were set on the runs of `tuning` alone. Those of `faulty` and `healthy` have other seeds.
"""

import argparse
import time
from itertools import cycle
from pathlib import Path

import stridewise

REWARDS = Path(__file__).parent / "rewards.py"
COMMON = {"steps": 30, "prompts": 4, "group_size": 8, "max_new_tokens": 112, "lr": 3e-4}
EVALUATION = {"eval_limit": 64, "eval_every": 15}
FAULTS = {
    "keyword": {"reward": ["grader", f"{REWARDS}:keyword"], "lr": 1e-3},
    "length": {"reward": f"{REWARDS}:length", "lr": 1e-3},
    "brevity": {"reward": ["grader", f"{REWARDS}:brevity"], "lr": 1e-3},
    "collapse": {"lr": 1e-2, "steps": 20},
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


def train(ground, out, name, seed):
    settings = COMMON | EVALUATION | (FAULTS | HEALTHY)[name]
    stridewise.train(
        model=ground / "model",
        data=ground / "train.jsonl",
        eval_data=ground / "test.jsonl",
        out=out,
        seed=seed,
        settings=settings | {"save_every": 1000},
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("ground", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("sets", nargs="+", choices=SETS)
    arguments = parser.parse_args()
    for set_name in arguments.sets:
        for name, seed in SETS[set_name]:
            out = arguments.out / set_name / f"{name}-{seed}"
            if not (out / "model").exists():
                started = time.process_time()
                train(arguments.ground, out, name, seed)
                print(f"{out}: {time.process_time() - started:.1f} s of CPU", flush=True)
