"""Print the final figures of the two study-feedback files: python recipes/ground/feedback_figures.py"""

import json
from pathlib import Path

import numpy as np

import stridewise

STUDIES, GROUND = (Path("runs/study-feedback-grpo"), Path("runs/study-feedback")), Path("runs/ground-feedback")
FINAL = Path("runs/study-feedback-final")


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def row(*cells):
    print("|", " | ".join(cells), "|")


def spread(values, scale=100, form=".1f"):
    values = scale * np.array(values)
    return f"{values.mean():{form}}" + (f" ± {values.std(ddof=1):{form}}" if len(values) > 1 else "")


def final_accuracy(run, out):
    """Evaluate the final model as its run did. The arms end at different steps, so their runs cannot be compared."""
    settings = json.loads((run / "run.json").read_text())["settings"]
    problems = {"data": settings["eval_data"], "limit": settings["eval_limit"]}
    sampling = {name: settings[name] for name in ("max_new_tokens", "temperature", "seed")}
    [result] = stridewise.evaluate(model=run / "model", out=out, **problems, **sampling)
    return result.accuracy


def policies(arms):
    baseline = next(iter(arms))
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
        accuracies = [final_accuracy(run, FINAL / arm / run.name) for run in runs]
        comparison = arm != baseline and stridewise.compare(FINAL / baseline, FINAL / arm)
        gain = comparison and comparison.equal_steps[1].accuracy_difference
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
            spread(accuracies),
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
