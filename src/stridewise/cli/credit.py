from typing import Annotated

from typer import Argument, Option

import stridewise
from stridewise.cli import options as o
from stridewise.cli.output import print_json


def credit(
    source: Annotated[str, Argument(metavar="FILE", help="A run, or rollouts from any trainer.")],
    method: o.Method = None,
    max_new_tokens: Annotated[int | None, Option(help="The length limit under which they were sampled.")] = None,
    assignments: o.Set = None,
    as_json: Annotated[bool, Option("--json", help="The output is JSON Lines with or without this.")] = False,
) -> None:
    """Replay a credit over stored rollouts, with no model: a JSON line for each."""
    for one in stridewise.credit(**o.keywords(locals())):
        weight = {} if one.weight is None else {"weight": one.weight.tolist()}
        print_json(
            {"group": one.group, "advantage": (one.advantage + 0.0).tolist(), **weight}
        )  # + 0.0 makes -0.0 plain
