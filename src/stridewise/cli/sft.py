from typing import Annotated

from typer import Option

import stridewise
from stridewise.cli import options as o
from stridewise.cli.output import print_run


def sft(
    recipe: o.Recipe = None,
    model: o.Model = None,
    data: Annotated[
        str | None, Option(help="Prompts with responses, or a run whose right rollouts to imitate.")
    ] = None,
    out: o.Out = None,
    steps: o.Steps = None,
    prompts: Annotated[int | None, Option(help="Records in a step.")] = None,
    lr: o.Lr = None,
    seed: o.Seed = None,
    lora: o.Lora = None,
    eval_data: o.EvalData = None,
    max_new_tokens: o.MaxNewTokens = None,
    temperature: o.Temperature = None,
    system_prompt: o.SystemPrompt = None,
    save_every: o.SaveEvery = None,
    question_column: o.QuestionColumn = None,
    answer_column: Annotated[str | None, Option(help="The column of the responses.")] = None,
    teach: Annotated[
        str | None, Option(help="From worked solutions: steps (the <step> format), critiques (for a verifier) or both.")
    ] = None,
    assignments: o.Set = None,
    as_json: o.Json = False,
) -> None:
    """Warm a model up on worked responses. The same command again resumes."""
    print_run(stridewise.sft(**o.keywords(locals())), as_json)
