"""Print results on stdout."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from stridewise.cli import json_stream
from stridewise.core.verdicts import TRACKED_ACCURACY
from stridewise.utils.console import printable

if TYPE_CHECKING:
    from stridewise import Run
    from stridewise.analysis.evaluation import Evaluation, Retrial


def print_json(*results: Any) -> None:
    for result in results:
        print(
            json.dumps(result if isinstance(result, Mapping) else asdict(result), default=str),
            file=json_stream.stream(),
        )


def print_path(name: str, path: object, as_json: bool = False) -> None:
    if as_json:
        print_json({name: str(path)})
    else:
        print(printable(f"The {name} is in {path}"))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """The first row is the heading. Cells are never cut or wrapped, so that the table survives a pipe."""
    from rich.cells import cell_len, set_cell_size

    cells = [[printable(cell).replace("\n", "\\n").replace("\t", "\\t") for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(set_cell_size, row, widths)).rstrip())


def print_records(records: Sequence[Mapping[str, str]]) -> None:
    print_table([list(records[0]), *(list(record.values()) for record in records)])


def estimate(value: float | None, interval: tuple[float, float] | None = None, form: str = ".1%") -> str:
    if value is None:
        return "-"
    return f"{value:{form}}" + (f" ({interval[0]:{form}} to {interval[1]:{form}})" if interval else "")


def print_evaluations(named: Sequence[tuple[str, "Evaluation"]], title: str, with_patterns: bool = False) -> None:
    results = [result for _, result in named]
    first = results[0]
    print_records([{title: name} | _evaluation_row(result, results) for name, result in named])
    for name, result in named:
        if len(result.subjects) > 1:
            rows = [[name, "problems", "accuracy", "mean reward"]] + [
                [subject, f"{s.problems:,}", estimate(s.accuracy, s.accuracy_interval), estimate(s.reward, form=".3f")]
                for subject, s in result.subjects.items()
            ]
            print()
            print_table([row if _has_own_reward(result) else row[:-1] for row in rows])
    used = [pattern for pattern in first.pattern_use if any(r.pattern_use.get(pattern) for r in results)]
    if with_patterns and used:
        uses = (
            [name, *(estimate(r.pattern_use.get(p)) for p in used), estimate(r.verification_tokens, form=".2f")]
            for name, r in named
        )
        print()
        print_table([["pattern use", *used, "verification tokens"], *uses])
    if retrials := [{title: name} | _retrial_row(result.retrial) for name, result in named if result.retrial]:
        print()
        print_records(retrials)
    sampling = f"{first.samples} per problem at temperature {first.temperature:g}" if first.temperature else "greedy"
    sampling += f", at most {first.max_new_tokens} tokens, seed {first.seed}"
    print(f"95% intervals over problems. Responses: {sampling}.")
    if any(result.accuracy is None for result in results):
        print("For an accuracy, return acc from the reward function, add --reward grader, or set reward_threshold.")


def _has_own_reward(result: "Evaluation") -> bool:
    """Say whether the mean reward tells more than the accuracy, as it does with part credit."""
    scored = any(not name.startswith(("tools/", "grader/")) for name in result.metrics)
    return result.accuracy is None or scored or abs((result.reward or 0) - result.accuracy) > 1e-9


def _evaluation_row(result: "Evaluation", results: Sequence["Evaluation"]) -> dict[str, str]:
    """An optional column is included if any of the table's `results` needs it."""
    row = {"problems": f"{result.problems:,}"}
    if has_accuracy := any(other.accuracy is not None for other in results):
        row["accuracy"] = estimate(result.accuracy, result.accuracy_interval)
    if any(map(_has_own_reward, results)):
        row["mean reward"] = estimate(result.reward, result.reward_interval, ".3f")
    if any(TRACKED_ACCURACY in other.metrics for other in results):
        row["grader's accuracy"] = estimate(result.metrics.get(TRACKED_ACCURACY))
    if has_accuracy and (k := results[0].samples) > 1:
        row[f"pass@{k}"] = estimate(result.pass_at_k.get(k), result.pass_at_k_intervals.get(k))
        row["majority"] = estimate(result.majority, result.majority_interval)
    row |= {"tokens": estimate(result.tokens, result.tokens_interval, ".1f"), "cut off": f"{result.cut_off:.1%}"}
    if any(other.turns > 1 for other in results):
        row["turns"] = f"{result.turns:.1f}"
    if any("tools/used" in other.metrics for other in results):
        row["used a tool"] = estimate(result.metrics.get("tools/used"))
    if any(other.unjudged for other in results):
        row["unjudged"] = f"{result.unjudged:,}"
    return row


def _retrial_row(r: "Retrial") -> dict[str, str]:
    return {
        "first try": estimate(r.first_try),
        "retried": estimate(r.retried),
        "after retries": estimate(r.accuracy, r.accuracy_interval),
        "tokens": f"{r.tokens:.1f}",
        "votes": f"{r.votes:.1f}",
        "majority": estimate(r.majority, r.majority_interval),
        "difference": estimate(r.accuracy - r.majority, r.difference_interval, "+.1%"),
    }


def print_run(run: "Run", as_json: bool) -> None:
    from stridewise.analysis.overlap import overlap_note
    from stridewise.jobs.launch import launched
    from stridewise.methods.registry import SKIPPED
    from stridewise.runs.folder import RunFolder
    from stridewise.utils import files

    if launched()[0]:  # Only rank 0 prints.
        return
    if as_json:
        print_json(run)
        return
    patterns = files.read_lines(RunFolder(run.folder).patterns)
    if ends := [p for p in patterns if p["score"] > 0][:5] + [p for p in patterns if p["score"] < 0][-5:]:
        rows = [[repr(p["text"]), f"{p['score']:+.1f}", str(p["groups"]), f"{p['salient_score']:+.1f}"] for p in ends]
        print_table([["pattern", "score", "groups", "when salient"], *rows])
        print()
    if run.before and run.after:
        title = "held-out" if run.after.held_out else "not held out"
        named_patterns = bool(RunFolder(run.folder).manifest().settings["patterns"])
        print_evaluations([("before", run.before), (f"after {run.steps} steps", run.after)], title, named_patterns)
        if run.after.in_training:
            print(overlap_note(run.after.in_training, run.after.held_out))
    skipped: Counter[str] = Counter()
    for line in files.read_lines(RunFolder(run.folder).metrics):
        skipped.update({key: count for key, count in line.items() if key.startswith("skipped_")})
    if skipped:
        print("Skipped: " + ", ".join(f"{SKIPPED.get(key, key)} {count:,}" for key, count in skipped.items()))
    print_path(f"model of step {run.steps}", run.model)
