"""The figures of the two study-feedback files, at the end of each run: python recipes/ground/feedback_figures.py"""

import json
from pathlib import Path

import numpy as np

import stridewise
from stridewise.analysis.differences import difference

STUDIES, GROUND = (Path("runs/study-feedback-grpo"), Path("runs/study-feedback")), Path("runs/ground-feedback")


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def row(*cells):
    print("|", " | ".join(cells), "|")


def spread(values, scale=100, form=".1f"):
    values = scale * np.array(values)
    return f"{values.mean():{form}}" + (f" ± {values.std(ddof=1):{form}}" if len(values) > 1 else "")


def policies(arms):
    baseline = None
    row(
        "arm",
        "steps",
        "sampled tokens",
        "accuracy %",
        "difference",
        "entropy",
        "stuck",
        "corrected",
        "by plain retries",
    )
    for arm, runs in arms.items():
        metrics = [lines(run / "metrics.jsonl") for run in runs]
        evaluations = [lines(max((run / "evals").iterdir())) for run in runs]
        right = np.array([[problem["responses"][0]["correct"] for problem in own] for own in evaluations], float)
        baseline = right if baseline is None else baseline
        gain = None if right is baseline else difference(baseline, right)
        generator = [[m["entropy"] for m in own if m.get("phase", "generator") == "generator"] for own in metrics]
        stuck = [m for own in metrics for m in own if m.get("stuck_problems")]
        counts = [
            sum(m["stuck_problems"] * m.get(key, 1) for m in stuck)
            for key in ("", "correction_rate", "correction_control")
        ]
        row(
            arm,
            str(len(metrics[0])),
            f"{np.mean([sum(m['sampled_tokens'] for m in own) for own in metrics]):,.0f}",
            spread(right.mean(axis=1)),
            "{:+.1f} ({:+.1f} to {:+.1f})".format(*100 * np.array([gain.mean, *gain.interval])) if gain else "",
            spread([np.mean(own[-3:]) for own in generator], 1, ".2f"),
            *(f"{count:.0f}" if stuck else "" for count in counts),
        )


def verifiers(named):
    fields = ("accuracy_right", "accuracy_wrong", "errors_placed", "flawless_passed", "f1", "malformed")
    row("verifier", *fields)
    for name, folders in named.items():
        scores = [
            stridewise.verify(model=f, data=GROUND / "steps.jsonl", max_new_tokens=72, temperature=1) for f in folders
        ]
        row(name, *(spread([getattr(score, field) for score in scores]) for field in fields))


if __name__ == "__main__":
    arms = {
        arm: sorted((study / arm).glob("seed-*/"))
        for study in STUDIES
        for arm in json.loads((study / "study.json").read_text())["arms"]
    }
    policies(arms)
    trained = {arm: [run / "verifier" for run in arms[arm]] for arm in ("stride-feedback", "tango", "slow-verifier")}
    verifiers({"after the warm-up": [GROUND / "verifier"], **trained})
