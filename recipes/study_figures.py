"""Print two more results of recipes/study.toml: paired intervals of the cost, and the first seed's transfer.

python recipes/study_figures.py gsm8k=gsm8k/test.jsonl strategyqa=strategyqa/dev.json
"""

import json
import sys
from pathlib import Path

import numpy as np
from scipy.stats import ttest_rel

import stridewise

STUDY, SEEDS = Path("runs/study"), range(3)
ARMS = "grpo", "stride-ngram", "shape", "ctrl-r"


def spent(arm, key):
    runs = ((STUDY / arm / f"seed-{seed}" / "metrics.jsonl").read_text().splitlines() for seed in SEEDS)
    return np.array([sum(json.loads(line)[key] for line in lines) for lines in runs])


def transfer(data):
    models = {"start": "HuggingFaceTB/SmolLM2-135M-Instruct"} | {arm: STUDY / arm / "seed-0" / "model" for arm in ARMS}
    folders = {name: Path("runs/transfer", data.partition("=")[0], name) for name in models}
    for name, model in models.items():
        [result] = stridewise.evaluate(
            model=model, data=data, limit=200, max_new_tokens=128, temperature=0.8, out=folders[name]
        )
        print(f"{result.data} {name}: {result.accuracy:.1%}, {result.tokens:.0f} tokens, {result.cut_off:.0%} cut off")
    for standing in stridewise.compare(*folders.values()).equal_steps[1:]:
        change, (low, high) = standing.accuracy_difference.mean, standing.accuracy_difference.interval
        print(f"{standing.arm} minus the start: {change:+.1%} ({low:+.1%} to {high:+.1%})")


if __name__ == "__main__":
    for key in ("sampled_tokens", "seconds"):
        for arm in ARMS[1:]:
            ours, theirs = spent(arm, key), spent(ARMS[0], key)
            low, high = ttest_rel(ours, theirs).confidence_interval()
            print(f"{key}, {arm} minus grpo: {(ours - theirs).mean():+,.0f} ({low:+,.0f} to {high:+,.0f})")
    for source in sys.argv[1:]:
        transfer(source)
