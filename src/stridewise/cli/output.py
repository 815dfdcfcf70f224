"""Results, on stdout."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from stridewise.utils.console import printable

if TYPE_CHECKING:
    from stridewise.analysis.evaluation import Evaluation, Retrial
    from stridewise.session.session import Run

_SKIPPED = {
    "skipped_no_steps": "solutions with no steps",
    "skipped_too_long": "prompts longer than the context",
    "skipped_no_such_step": "critiques of a step that does not exist",
    "skipped_no_outcome": "solutions judged neither right nor wrong",
}


def print_json(result: Any) -> None:
    print(json.dumps(result if isinstance(result, Mapping) else asdict(result), default=str))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """The first row is the heading. Cells are never cut or wrapped, so that the table survives a pipe."""
    from rich.cells import cell_len

    cells = [[printable(cell).replace("\n", "\\n").replace("\t", "\\t") for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(
            "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)).rstrip()
        )


def estimate(value: float | None, interval: tuple[float, float] | None, form: str = ".1%") -> str:
    if value is None:
        return "-"
    return f"{value:{form}}" + (f" ({interval[0]:{form}} to {interval[1]:{form}})" if interval else "")


def print_evaluations(named: Sequence[tuple[str, "Evaluation"]], title: str) -> None:
    first = named[0][1]
    rows = []
    for name, result in named:
        row = {
            title: name,
            "problems": f"{result.problems:,}",
            "accuracy": estimate(result.accuracy, result.accuracy_interval),
        }
        if any(other.accuracy is None for _, other in named):
            row["reward"] = estimate(result.reward, None, ".3f")
        if first.samples > 1:
            k = first.samples
            row[f"pass@{k}"] = estimate(result.pass_at_k.get(k), result.pass_at_k_intervals.get(k))
            row["majority"] = estimate(result.majority, result.majority_interval)
        row |= {"tokens": estimate(result.tokens, result.tokens_interval, ".1f"), "cut off": f"{result.cut_off:.1%}"}
        if any(other.turns > 1 for _, other in named):
            row["turns"] = f"{result.turns:.1f}"
        if any(other.unjudged for _, other in named):
            row["unjudged"] = f"{result.unjudged:,}"
        rows.append(row)
    print_table([list(rows[0]), *(list(row.values()) for row in rows)])
    for name, result in named:
        if len(result.subjects) > 1:
            scores = result.subjects.items()
            print()
            print_table(
                [
                    [name, "problems", "accuracy"],
                    *([k, f"{s.problems:,}", estimate(s.accuracy, s.accuracy_interval)] for k, s in scores),
                ]
            )
    if used := [pattern for pattern in first.pattern_use if any(r.pattern_use.get(pattern) for _, r in named)]:
        uses = (
            [name, *(estimate(r.pattern_use.get(p), None) for p in used), estimate(r.verification_tokens, None, ".2f")]
            for name, r in named
        )
        print()
        print_table([["pattern use", *used, "verification tokens"], *uses])
    if retrials := [(name, result.retrial) for name, result in named if result.retrial]:
        print()
        print_table([_RETRIAL, *([name, *_retrial(retrial)] for name, retrial in retrials)])
    sampling = f"{first.samples} per problem at temperature {first.temperature:g}" if first.temperature else "greedy"
    print(
        f"95% intervals over problems. Responses: {sampling}, at most {first.max_new_tokens} tokens, seed {first.seed}."
    )


_RETRIAL = ["verifier", "first try", "retried", "after retries", "tokens", "votes", "majority", "difference"]


def _retrial(r: "Retrial") -> list[str]:
    return [
        estimate(r.first_try, None),
        estimate(r.retried, None),
        estimate(r.accuracy, r.accuracy_interval),
        f"{r.tokens:.1f}",
        f"{r.votes:.1f}",
        estimate(r.majority, r.majority_interval),
        estimate(r.accuracy - r.majority, r.difference_interval, "+.1%"),
    ]


def print_run(run: "Run", as_json: bool) -> None:
    from stridewise.runs.folder import RunFolder
    from stridewise.session.launch import launched
    from stridewise.utils import files

    if launched()[0]:
        return
    if as_json:
        print_json(run)
        return
    patterns = files.read_lines(RunFolder(run.folder).patterns)
    up, down = [p for p in patterns if p["score"] > 0][:5], [p for p in patterns if p["score"] < 0][-5:]
    if up or down:
        rows = [
            [repr(p["text"]), f"{p['score']:+.1f}", str(p["groups"]), f"{p['salient_score']:+.1f}"] for p in up + down
        ]
        print_table([["pattern", "score", "groups", "when salient"], *rows])
        print()
    if run.before and run.after:
        print_evaluations([("before", run.before), (f"after {run.steps} steps", run.after)], "held-out")
    skipped: Counter[str] = Counter()
    for line in files.read_lines(RunFolder(run.folder).metrics):
        skipped.update({key: count for key, count in line.items() if key.startswith("skipped_")})
    if skipped:
        print("Skipped: " + ", ".join(f"{_SKIPPED.get(key, key)} {count:,}" for key, count in skipped.items()))
    print(printable(f"The model of step {run.steps} is in {run.model}"))
