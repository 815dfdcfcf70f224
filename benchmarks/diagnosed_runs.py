"""Replay the runs of experiment.py, and print which warnings the terminal gave, and when.

A gamed reward or a collapse "shows" at the first step at which the mean accuracy of the last three steps is under
half of the starting model's, held out. A rate that is too low shows at the first evaluation after the start.
"""

import sys
from pathlib import Path
from statistics import fmean

from stridewise.analysis.diagnosis.watch import Watch, diagnose_run
from stridewise.runs.folder import RunFolder
from stridewise.utils import files


def runs(folder):
    paths = sorted(folder.glob("*/model"), key=lambda path: path.parent.name.rpartition("-")[2])
    return [RunFolder(path.parent) for path in paths]


def accuracy(metrics, otherwise):
    return metrics.get("grader/accuracy", otherwise)


def held_out(run, step):
    replies = [reply for line in files.read_lines(run.evaluation(step)) for reply in line["responses"]]
    return fmean(accuracy(reply["metrics"], reply["correct"]) for reply in replies)


def shows_at(run):
    if run.path.name.startswith("low-rate"):
        return run.steps("evals")[1]
    curve = [accuracy(line, line["accuracy"]) for line in files.read_lines(run.metrics)]
    half = held_out(run, 0) / 2
    return next((step for step in range(3, len(curve) + 1) if fmean(curve[step - 3 : step]) < half), "never")


def warnings(run):
    """Return each warning's title with the step at which it was printed."""
    printed = {found.title: step for step, found in Watch(run).found.values()}
    at_end = {found.title: "the end" for found in diagnose_run(run) if found.title not in printed}
    return "; ".join(f"{title} ({step})" for title, step in (printed | at_end).items())


def scores(run):
    last = run.steps("evals")[-1]
    return f"{held_out(run, 0):.0%} to {held_out(run, last):.0%} in {last} steps"


def main(out):
    print("# The diagnoses on the plain ground\n")
    print("Made by [experiment.py](experiment.py) and [diagnosed_runs.py](../../benchmarks/diagnosed_runs.py).")
    print("\n## Faulty runs\n\n| Run | Held-out accuracy | Shows at step | Warnings (step) |\n|---|---|---|---|")
    faulty = runs(out / "faulty")
    for run in faulty:
        print(f"| {run.path.name} | {scores(run)} | {shows_at(run)} | {warnings(run)} |")
    print("\nThe first warning of each at its end:\n")
    for run in faulty:
        print(f"- **{run.path.name}:** {next(iter(diagnose_run(run)), 'none')}")

    healthy = {run: warnings(run) for run in runs(out / "healthy")}
    print(f"\n## Healthy runs\n\nOf {len(healthy)}, {sum(map(bool, healthy.values()))} got a warning.\n")
    print("| Run | Held-out accuracy | Warnings (step) |\n|---|---|---|")
    for run, found in healthy.items():
        print(f"| {run.path.name} | {scores(run)} | {found} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
