from typing import TYPE_CHECKING, Any

import stridewise
from stridewise.cli import options as o
from stridewise.cli.output import estimate, print_json, print_table
from stridewise.commands.options import AuditOptions

if TYPE_CHECKING:
    from stridewise.analysis.agreement import Estimate
    from stridewise.commands.audit import Audit


@o.taking(
    *AuditOptions.__annotations__,
    methods=o.flag(
        list[str], "Repeatable; stride-ngram, shape, mrt and het by default.", "--method", metavar="NAME[,KEY=VALUE]"
    ),
)
def audit(recipe: o.Recipe = None, as_json: o.Json = False, **flags: Any) -> None:
    """Measure how well each method's credit agrees with the true advantage of each step."""
    result = stridewise.audit(recipe, **o.keywords(flags))
    if as_json:
        print_json(result)
    else:
        _print(result)


def _print(result: "Audit") -> None:
    def shown(found: "Estimate | None", form: str) -> str:
        return estimate(found.value, found.interval, form) if found else ""

    rows = [
        [name, shown(found, ".2f"), shown(result.over_control.get(name), "+.2f")]
        for name, found in result.agreement.items()
    ]
    print_table([["credit", "agreement", "over the control"], *rows, ["ceiling", shown(result.ceiling, ".2f"), ""]])
    print(
        f"Correlation with the true advantage inside responses, with 95% intervals: {result.steps:,} steps of "
        f"{result.responses:,} responses to {result.problems:,} problems, {result.sampled_tokens:,} tokens sampled.\n"
        "The ceiling is the agreement of two independent estimates of the truth."
    )
    if entropy := result.entropy:
        print(
            f"Mean entropy is {entropy.right:.2f} in right responses and {entropy.wrong:.2f} in wrong ones. "
            f"They overlap by {entropy.token_overlap:.0%} over tokens "
            f"and by {entropy.response_overlap:.0%} over responses."
        )
