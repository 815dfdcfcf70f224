from typing import Annotated, Any

from typer import Argument, Option

import stridewise
from stridewise.cli import options as o
from stridewise.cli.output import print_json


@o.taking(
    "method",
    "max_new_tokens",
    method="The method to replay. A run's own is the default.",
    max_new_tokens="The length limit under which the rollouts were sampled.",
)
def credit(
    source: Annotated[str, Argument(metavar="FILE", help="A run, or rollouts from any trainer.")],
    as_json: Annotated[bool, Option("--json", help="The output is JSON Lines with or without this.")] = False,
    **flags: Any,
) -> None:
    """Replay a credit over stored rollouts, with no model, and print a JSON line for each."""
    for one in stridewise.credit(source, **o.keywords(flags)):
        weight = {} if one.weight is None else {"weight": one.weight.tolist()}
        advantage = one.advantage + 0.0  # Adding zero turns -0.0 into 0.0.
        print_json({"group": one.group, "advantage": advantage.tolist(), **weight})
