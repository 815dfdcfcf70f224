"""The golden runs: a few steps of every method with today's presets, on a tiny model.

NAME.json holds a run's sampled ids, its advantages and a digest of its weights. A change that only moves code must keep
them. After a change that is meant to alter a method, delete its file and record it again, from the repository's root:

    PYTHONPATH=tests python tests/golden/record.py
"""

import json
import tempfile
from contextlib import chdir
from pathlib import Path

from released import golden_runs

import stridewise

FOLDER = Path(__file__).resolve().parent
TEACHER = golden_runs.HERE / "format-1" / "guided" / "model"

BASE = golden_runs.BASE | {"steps": 3}
SHORT_CYCLE = golden_runs.PROMPTS | {"generator_steps": 1, "rounds": 1, "stuck_samples": 4}
RUNS = golden_runs.RUNS | {
    "raft": {"method": "raft"},
    "maxrl": {"method": "maxrl"},
    "vineppo": {"method": "vineppo", "vineppo": {"continuations": 2}},
    "gspo": {"method": "grpo", "loss": {"kind": "gspo", "mini_batches": 2}},
    "curriculum": {"method": "dapo", "curriculum": True},
    "stride-feedback": {"method": "stride-feedback", "prompts": 10, "steps": 4, "feedback": SHORT_CYCLE},
    "frozen-verifier": {"method": "stride-feedback", "prompts": 10, "feedback": SHORT_CYCLE | {"frozen": True}},
    "tango": {"method": "tango", "lora": 2, "feedback": SHORT_CYCLE},
    "distill": {"method": "distill", "teacher": str(TEACHER), "distill": {"reward_weight": 1}},
}


def summary(name):
    """Train in the working directory, which holds the inputs."""
    found = golden_runs.summary(stridewise.train(out=name, settings=BASE | RUNS[name]).folder)
    found["weights"] = {model: digest for model, digest in found["weights"].items() if any(digest)}
    return found


if __name__ == "__main__":
    for name in RUNS:
        if not (file := FOLDER / f"{name}.json").exists():
            with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
                golden_runs.copy_inputs(Path())
                file.write_text(json.dumps(summary(name), separators=(",", ":")) + "\n")
