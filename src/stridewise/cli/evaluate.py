from typing import Any

import stridewise
from stridewise.cli import options as o
from stridewise.cli.output import print_evaluations, print_json
from stridewise.commands.options import EvalOptions
from stridewise.utils.console import printable


@o.taking(
    *EvalOptions.__annotations__,
    config="EvalConfig",
    data="A set of problems, or BENCHMARK=FILE.",
)
def evaluate(out: o.Out = None, as_json: o.Json = False, **flags: Any) -> None:
    """Measure accuracy, pass@k and length, with intervals."""
    from stridewise.analysis.overlap import included_note

    arguments = o.keywords(flags)
    results = stridewise.evaluate(out=out, **arguments)
    if as_json:
        print_json(*results)
    else:
        named_patterns = "patterns" in arguments or "patterns" in arguments["settings"]
        print_evaluations([(result.data, result) for result in results], "data", named_patterns)
        for result in results:
            if result.in_training:
                print(printable(included_note(result.data, result.in_training, result.problems)))
