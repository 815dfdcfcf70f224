from typing import Any

import stridewise
from stridewise.cli import options as o
from stridewise.cli.output import print_run
from stridewise.commands.options import TrainOptions


@o.taking(*TrainOptions.__annotations__)
def train(recipe: o.Recipe = None, out: o.Out = None, as_json: o.Json = False, **flags: Any) -> None:
    """Train a model by reinforcement learning. The same command again resumes."""
    print_run(stridewise.train(recipe, out=out, **o.keywords(flags)), as_json)
