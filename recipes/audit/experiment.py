"""Which of an audit's two measures says better how a credit will train: the agreement, or the forecast?

    stridewise ground runs/ground
    stridewise ground runs/ground-long --variant long --chain 3 5
    python recipes/audit/experiment.py train runs/ground runs/ground-long
    python recipes/audit/experiment.py audit runs/ground runs/ground-long
    python recipes/audit/summary.py > recipes/audit/results.md

The credits, seeds, budget and rule were fixed before any run. Every credit trains under grpo's loss. A credit's outcome
is its mean held-out accuracy over the seeds. The forecast beats the agreement if its Pearson correlation with that
outcome, over the credits, is the higher on both grounds. Each result is appended to results.jsonl as it ends, and is
not made again.
"""

import argparse
import json
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import stridewise

HERE = Path(__file__).parent
RESULTS = HERE / "results.jsonl"
FUNCTIONS = ("truth", "truth_centred", "truth_shuffled", "times_entropy", "low_entropy", "weak_blame", "blame_only")
CREDITS = {
    **{name: {"credit": name} for name in ("grpo", "raft", "maxrl", "het", "stride-ngram")},
    "shape": {"credit": "shape", "shape.segments": 4, "shape.potential": "likelihood"},
    **{name: {"credit": f"{HERE / 'credits.py'}:{name}"} for name in FUNCTIONS},
}
LENGTH_LIMITS = {"plain": 112, "long": 160}
SEEDS = (0, 1, 2)
BATCHES = {"prompts": 4, "group_size": 8}
TRAINING = {"steps": 20, "lr": 3e-4, "target_kl": 0.001}
HELD_OUT = 300
AUDIT = {"limit": 64, "continuations": 2, "seed": 100}


def results(kind):
    lines = RESULTS.read_text().splitlines() if RESULTS.exists() else []
    return [record for record in map(json.loads, lines) if record["kind"] == kind]


def record(kind, **values):
    with RESULTS.open("a") as stream:
        print(json.dumps({"kind": kind, **values}), file=stream)


def task(ground, folder):
    return {"model": folder / "model", "max_new_tokens": LENGTH_LIMITS[ground]}


def train(folders):
    done = {(run["ground"], run["credit"], run["seed"]) for run in results("run")}
    runs = [(ground, name, seed) for seed in SEEDS for ground in folders for name in CREDITS]
    for ground, name, seed in (run for run in runs if run not in done):
        folder = folders[ground]
        started = time.process_time()
        with tempfile.TemporaryDirectory() as out:
            settings = CREDITS[name] | TRAINING | BATCHES | {"grading_workers": 1}
            run = stridewise.train(
                **task(ground, folder), data=folder / "train.jsonl", seed=seed, out=out, settings=settings
            )
            [held_out] = stridewise.evaluate(
                **task(ground, folder) | {"model": run.model},
                data=folder / "test.jsonl",
                limit=HELD_OUT,
                temperature=1.0,
                seed=seed,
                settings={"grading_workers": 1},
            )
        seconds = round(time.process_time() - started, 1)
        record("run", ground=ground, credit=name, seed=seed, accuracy=held_out.accuracy, cpu_seconds=seconds)


def audit(folders):
    methods = {
        name: ",".join(["grpo", *(f"{key}={value}" for key, value in settings.items())])
        for name, settings in CREDITS.items()
    }
    done = {found["ground"] for found in results("audit")}
    for ground, folder in folders.items():
        if ground in done:
            continue
        found = stridewise.audit(
            **task(ground, folder),
            data=folder / "train.jsonl",
            methods=list(methods.values()),
            out=f"runs/audit-{ground}",
            forecast=True,
            **BATCHES,
            **AUDIT,
        )
        record(
            "audit",
            ground=ground,
            ceiling=asdict(found.ceiling),
            agreement={name: asdict(found.agreement[method]) for name, method in methods.items()},
            forecast={name: asdict(found.forecast[method]) for name, method in methods.items()},
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("stage", choices=["train", "audit"])
    parser.add_argument("folders", nargs=2, type=Path, help="The plain ground, and then the long one.")
    arguments = parser.parse_args()
    {"train": train, "audit": audit}[arguments.stage](dict(zip(LENGTH_LIMITS, arguments.folders, strict=True)))
