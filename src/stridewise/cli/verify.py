from typing import Any

import stridewise
from stridewise.cli import options as o
from stridewise.cli.output import estimate, print_json, print_table
from stridewise.commands.options import VerifyOptions


@o.taking(
    *VerifyOptions.__annotations__,
    model=o.FLAGS["verifier"],
    data=o.flag(str, "Records with problem, steps and label, as in ProcessBench."),
    limit=o.flag(int, "Take a fixed random sample of so many solutions."),
    max_new_tokens=o.flag(int, "The length limit of a critique."),
    temperature=o.flag(float, "Of sampling; greedy by default."),
)
def verify(as_json: o.Json = False, **flags: Any) -> None:
    """Score a verifier on solutions whose first wrong step is labelled."""
    result = stridewise.verify(**o.keywords(flags))
    if as_json:
        print_json(result)
        return
    print_table(
        [
            [result.data, f"{result.solutions:,} solutions"],
            ["F1", estimate(result.f1, None)],
            ["first error placed", estimate(result.errors_placed, result.errors_placed_interval)],
            ["flawless solution passed", estimate(result.flawless_passed, result.flawless_passed_interval)],
            ["final verdict on right answers", estimate(result.accuracy_right, None)],
            ["final verdict on wrong answers", estimate(result.accuracy_wrong, None)],
            ["malformed critiques", estimate(result.malformed, None)],
            ["too long for the verifier", f"{result.skipped:,}"],
        ]
    )
