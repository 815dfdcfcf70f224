from typing import Any

import stridewise
from stridewise.cli import options as o
from stridewise.cli.output import print_evaluations, print_json
from stridewise.commands.options import EvalOptions


@o.taking(
    *EvalOptions.__annotations__,
    "out",
    data=o.flag(list[str], "A set of problems, or BENCHMARK=FILE; repeatable."),
    out=o.flag(str, "Keep the responses in this folder; the same command resumes."),
    temperature=o.flag(float, "Of sampling; 1 by default, and 0 is greedy."),
    verifier=o.flag(str, "Also let this verifier critique, and the policy retry."),
)
def evaluate(as_json: o.Json = False, **flags: Any) -> None:
    """Measure accuracy, pass@k and length, with intervals."""
    results = stridewise.evaluate(**o.keywords(flags))
    if as_json:
        for result in results:
            print_json(result)
    else:
        print_evaluations([(result.data, result) for result in results], "data")
