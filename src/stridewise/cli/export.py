from typing import Annotated, Literal

from typer import Argument, Option

import stridewise
from stridewise.cli import options as o
from stridewise.cli.output import print_path


def export(
    run: Annotated[str, Argument(metavar="RUN", help="A run folder, finished or not.")],
    out: Annotated[str | None, Argument(metavar="DIR", help="A new folder. With --push it may be left out.")] = None,
    dtype: Annotated[
        Literal["float32", "bfloat16"], Option(help="The weights' dtype. bfloat16 rounds small updates away.")
    ] = "float32",
    model: Annotated[
        str, Option(metavar="NAME", help="The policy, or another model that the method names.")
    ] = "policy",
    step: Annotated[
        str | None, Option(metavar="N|best", help="A saved step, or the best on held-out problems.")
    ] = None,
    adapter: Annotated[bool, Option("--adapter", help="Write the LoRA adapter alone, for PEFT or vLLM.")] = False,
    push: Annotated[
        str | None, Option(metavar="REPO", help="Upload the export to this repository of the Hugging Face Hub.")
    ] = None,
    public: Annotated[bool, Option("--public", help="Let that repository be public. It is private otherwise.")] = False,
    as_json: o.Json = False,
) -> None:
    """Write a run's weights as a Hugging Face folder. By default they are the latest, with any adapter merged in."""
    folder = stridewise.export(run, out, dtype=dtype, model=model, step=step, adapter=adapter, push=push, public=public)
    print_path("model", folder, as_json)
