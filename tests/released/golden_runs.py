"""The golden runs: three steps of every method on a tiny model, as commit 0d9a3de made them.

golden/NAME.json holds a run's sampled ids, its advantages and a digest of its weights. golden/NAME/ is the same run
stopped after two steps. This file uses only the public interface, so it records with any version on the path:

    PYTHONPATH=OLD_CHECKOUT/src python tests/released/golden_runs.py

It records the runs that are missing, and never changes one that is there.
"""

import json
import os
import shutil
import tempfile
import tomllib
from contextlib import chdir
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from safetensors.numpy import load_file

import stridewise

HERE = Path(__file__).resolve().parent
FOLDER = HERE / "golden"

PROMPTS = tomllib.loads((HERE / "format-1" / "feedback.toml").read_text())["feedback"]
BASE = {"model": "model", "data": "problems.jsonl", "prompts": 6, "group_size": 4, "max_new_tokens": 24, "lr": 1e-3}
RUNS = {
    "grpo": {"method": "grpo"},
    "grpo-lora": {"method": "grpo", "lora": 2, "loss": {"kl": 0.05, "updates": 2, "mean": "sequence"}},
    "dapo": {"method": "dapo"},
    "het": {"method": "het"},
    "stride-ngram": {"method": "stride-ngram", "ngram": {"n": 2}},
    "shape": {"method": "shape", "shape": {"segments": 3, "cuts": "equal", "potential": "likelihood"}},
    "mrt": {"method": "mrt", "shape": {"segments": 2}},
    "ctrl-r": {"method": "ctrl-r", "patterns": "phrases.toml", "ctrl_r": {"states": 2, "fit_tokens": 200}},
    "ctrl-r-learned": {"method": "ctrl-r-learned", "patterns": "phrases.toml"},
    "stride-feedback": {"method": "stride-feedback", "prompts": 10, "feedback": PROMPTS},
    "tango": {"method": "tango", "feedback": PROMPTS},
}


def copy_inputs(folder):
    shutil.copytree(HERE / "format-1" / "model", folder / "model")
    for name in ("problems.jsonl", "phrases.toml"):
        shutil.copy(HERE / "format-1" / name, folder)


def train(name, steps, settings=None):
    """Train in the working directory, which holds the inputs."""
    stridewise.train(out=name, steps=steps, settings=BASE | RUNS[name] | (settings or {}))
    return Path(name)


def summary(run):
    rows = [row for file in sorted((run / "rollouts").iterdir()) for row in pq.read_table(file).to_pylist()]
    return {
        "tokens": [row["tokens"] for row in rows],
        "advantages": [np.round(np.multiply(row["advantage"], row["weight"] or 1), 5).tolist() for row in rows],
        "weights": {model.parent.name: digest(model) for model in sorted(run.glob("*/model.safetensors"))},
    }


def digest(file):
    """Project the change in the weights on eight fixed directions. A hash would differ with each CPU's rounding."""
    start, end = load_file("model/model.safetensors"), load_file(file)
    change = np.concatenate([(end[name] - start[name]).ravel() for name in sorted(start)]).astype(np.float64)
    return (np.sin(np.outer(np.arange(1, 9), np.arange(len(change)) ** 2)) @ change).tolist()


def record(name):
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        copy_inputs(Path())
        (FOLDER / f"{name}.json").write_text(json.dumps(summary(train(name, 3)), separators=(",", ":")) + "\n")
        shutil.rmtree(name)
        manifest = train(name, 2) / "run.json"
        manifest.write_text(manifest.read_text().replace(f"{Path.cwd()}{os.sep}", ""))
        # Without its exported models, the folder is as a killed run leaves it.
        exported = [model.parent for model in Path(name).glob("*/model.safetensors")]
        for folder in exported:
            shutil.rmtree(folder)
        shutil.copytree(name, FOLDER / name, ignore=shutil.ignore_patterns(".lock"))


if __name__ == "__main__":
    for name in RUNS:
        if not (FOLDER / name).exists():
            record(name)
