from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import stridewise
from stridewise.cli import options as o
from stridewise.cli.output import estimate, print_json, print_table
from stridewise.commands.options import AuditOptions

if TYPE_CHECKING:
    from stridewise import Audit

_Source = Annotated[
    str | None, Argument(metavar="RECIPE.toml|FOLDER", help="Settings in TOML, which flags override; or a saved audit.")
]
_Out = Annotated[
    str | None, Option(help="The folder that keeps the rollouts and true values, to score further credits on them.")
]
_Forecast = Annotated[
    bool | None,
    Option(
        "--forecast/--no-forecast",
        help="Whether to forecast what each credit teaches, which takes gradients. Default: only in a new audit.",
        show_default=False,
    ),
]


def _methods_flag() -> dict[str, Any]:
    from stridewise.methods.registry import AUDITED

    text = f"The methods to audit. Repeatable. Default: {', '.join(AUDITED)}."
    return {"methods": Annotated[list[str] | None, Option("--method", metavar="NAME[,KEY=VALUE]", help=text)]}


@o.taking(*AuditOptions.__annotations__, config="AuditConfig", extra=_methods_flag)
def audit(
    recipe: _Source = None, out: _Out = None, forecast: _Forecast = None, as_json: o.Json = False, **flags: Any
) -> None:
    """Compare each method's credit with the true advantage of each step, and forecast what it would teach."""
    result = stridewise.audit(recipe, out=out, forecast=forecast, **o.keywords(flags))
    if as_json:
        print_json(result)
        return
    _print_credits(result)
    print(
        f"Agreement is the correlation with the true advantage inside responses: {result.steps:,} steps of "
        f"{result.responses:,} responses to {result.problems:,} problems, {result.sampled_tokens:,} tokens sampled. "
        "Intervals are 95%.\nThe ceiling bounds even a perfect credit, as the truth is estimated. More --continuations "
        "raise it, and a higher --limit tightens it."
    )
    if result.forecast:
        print("The forecast is the change in mean reward after one step along the credit's gradient.")
    if forecast is None and len(result.forecast) < len(result.agreement) and result.forecast:
        print("For a credit's missing forecast, name it again with --forecast, which loads the model.")
    if entropy := result.entropy:
        print(
            f"Mean entropy is {entropy.right:.2f} in right responses and {entropy.wrong:.2f} in wrong ones. They "
            f"overlap by {entropy.token_overlap:.0%} over tokens and by {entropy.response_overlap:.0%} over responses."
        )


def _print_credits(result: "Audit") -> None:
    columns = {"agreement": (result.agreement, ".2f"), "over grpo x entropy": (result.over_control, "+.2f")}
    if result.forecast:
        columns |= {"forecast": (result.forecast, "+.3f"), "over grpo": (result.forecast_over_grpo, "+.3f")}
    rows = [["credit", *columns]]
    for name in result.agreement:
        cells = ((estimates.get(name), form) for estimates, form in columns.values())
        rows.append([name, *(estimate(found.value, found.interval, form) if found else "" for found, form in cells)])
    rows.append(["ceiling", f"at most {result.ceiling.value:.2f}", *[""] * (len(columns) - 1)])
    print_table(rows)
