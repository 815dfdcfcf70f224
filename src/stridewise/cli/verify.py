from typing import Annotated

from typer import Option

import stridewise
from stridewise.cli import options as o
from stridewise.cli.output import estimate, print_json, print_table


def verify(
    model: o.Verifier = None,
    data: Annotated[str | None, Option(help="Records with problem, steps and label, as in ProcessBench.")] = None,
    limit: Annotated[int | None, Option(help="Take a fixed random sample of so many solutions.")] = None,
    max_new_tokens: Annotated[int | None, Option(help="The length limit of a critique.")] = None,
    temperature: Annotated[float | None, Option(help="Of sampling; greedy by default.")] = None,
    seed: o.Seed = None,
    assignments: o.Set = None,
    as_json: o.Json = False,
) -> None:
    """Score a verifier on solutions whose first wrong step is labelled."""
    result = stridewise.verify(**o.keywords(locals()))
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
