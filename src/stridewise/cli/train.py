from typing import Annotated, Any

from typer import Option

import stridewise
from stridewise.cli import options as o
from stridewise.cli.output import print_run
from stridewise.commands.options import TrainOptions

From = Annotated[
    str | None,
    Option("--from", metavar="CHECKPOINT", help="A checkpoint to fork. Its run's settings are the defaults."),
]


@o.taking(*TrainOptions.__annotations__)
def train(
    recipe: o.Recipe = None, out: o.Out = None, parent: From = None, as_json: o.Json = False, **flags: Any
) -> None:
    """Train a model by reinforcement learning. The same command again resumes, and so does --out alone."""
    print_run(stridewise.train(recipe, out=out, from_checkpoint=parent, **o.keywords(flags)), as_json)
