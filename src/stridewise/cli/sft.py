from typing import Any

import stridewise
from stridewise.cli import options as o
from stridewise.cli.output import print_run
from stridewise.commands.options import SftOptions


@o.taking(
    *SftOptions.__annotations__,
    "out",
    data=o.flag(str, "Prompts with responses, or a run whose right rollouts to imitate."),
    prompts=o.flag(int, "Records in a step."),
    answer_column=o.flag(str, "The column of the responses."),
)
def sft(recipe: o.Recipe = None, as_json: o.Json = False, **flags: Any) -> None:
    """Warm a model up on worked responses. The same command again resumes."""
    print_run(stridewise.sft(recipe, **o.keywords(flags)), as_json)
