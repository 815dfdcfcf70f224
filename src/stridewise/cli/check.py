from typing import Annotated, Any

from typer import Option

import stridewise
from stridewise.cli import options as o
from stridewise.cli.output import print_json, print_table
from stridewise.commands.options import TrainOptions
from stridewise.utils import console
from stridewise.utils.errors import InputError

_Out = Annotated[str | None, Option(help="This is ignored, so that any train command can be checked.")]


@o.taking(*TrainOptions.__annotations__)
def check(recipe: o.Recipe = None, out: _Out = None, as_json: o.Json = False, **flags: Any) -> None:
    """Find faults in data and reward before any training. With --model, try one step too."""
    with console.collected() as printed:
        report = stridewise.check(recipe, **o.keywords(flags))
    if as_json:
        print_json(report)
    else:
        _print_report(report)
    for warning in report.warnings:
        if warning not in printed:
            console.warn(warning)
    if not report.ok:
        fix = " Fix the records, or leave them out with --set skip_bad_rows=true." if report.problems else ""
        raise InputError(f"Training would refuse this data. {report.faults[0]}{fix}")


def _print_report(report: "stridewise.CheckReport") -> None:
    counts = {
        "unreadable rows": report.unreadable,
        "ungradable answers": report.ungradable,
        "prompts too long": report.too_long,
        "duplicates": report.duplicates,
        "held-out problems": report.eval_problems,
        "also in training": report.overlap,
    }
    rows = [["problems", f"{report.problems:,}"]]
    rows += [[f"  graded as {grader}", f"{count:,}"] for grader, count in report.graders.items()]
    rows += [[name, f"{count:,}"] for name, count in counts.items() if count is not None]
    if report.step_seconds is not None:
        rows += [
            ["stop tokens", " ".join(report.stop_tokens or ["none"])],
            ["groups with signal", f"{report.groups_with_signal} of {report.groups}"],
            ["mean reward", "-" if report.reward is None else f"{report.reward:.3f}"],
            ["a step takes", f"about {console.duration(max(report.step_seconds, 1))}, less when groups are skipped"],
        ]
    print_table(rows)
    if report.prompt is not None:
        prompt = report.prompt if len(report.prompt) < 3000 else f"{report.prompt[:1500]}\n...\n{report.prompt[-1000:]}"
        answer = f"\nIts gold answer: {report.answer}" if report.answer else ""
        print(console.printable(f"\nThe first prompt:\n{prompt}\n{answer}".rstrip()))
    if report.faults:
        print(console.printable("\n".join(["", *report.faults])))
        if (more := report.unreadable + report.ungradable + (report.too_long or 0) - len(report.faults)) > 0:
            print(f"... and {more:,} more")
