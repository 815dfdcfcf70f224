"""The flags that commands share. One that is not given is None, and leaves its setting to the recipe or the default."""

from collections.abc import Mapping
from typing import Annotated, Any

from typer import Argument, Option

from stridewise.errors import InputError

Recipe = Annotated[str | None, Argument(metavar="[RECIPE.toml]", help="Settings in TOML; flags override them.")]
Model = Annotated[str | None, Option(help="A Hugging Face id or folder.")]
Data = Annotated[
    str | None, Option(help="A file, a folder, a hub id, a benchmark's name, a generated task or a world.")
]
EvalData = Annotated[str | None, Option(help="Held-out problems.")]
Out = Annotated[str | None, Option(help="The folder to write; the same command again resumes it.")]
Method = Annotated[
    str | None,
    Option(
        help="grpo (the default), dapo, het, stride-ngram, shape, mrt, ctrl-r, ctrl-r-learned, stride-feedback, "
        "tango, or FILE.py:FUNCTION."
    ),
]
Steps = Annotated[int | None, Option(help="The last step.")]
Prompts = Annotated[int | None, Option(help="Problems in a step.")]
GroupSize = Annotated[int | None, Option(help="Responses to each problem.")]
MaxNewTokens = Annotated[int | None, Option(help="The length limit of a response.")]
Temperature = Annotated[float | None, Option(help="Of sampling; 1 by default.")]
Lr = Annotated[float | None, Option(help="The learning rate.")]
Seed = Annotated[int | None, Option(help="Every random draw derives from it.")]
Lora = Annotated[int | None, Option(metavar="RANK", help="Train a LoRA adapter, not all weights.")]
SystemPrompt = Annotated[str | None, Option(help="Goes before every problem.")]
SaveEvery = Annotated[int | None, Option(help="Steps between checkpoints.")]
KeepUniform = Annotated[bool | None, Option("--keep-uniform", help="Skip no group for having no advantage.")]
Benchmark = Annotated[str | None, Option(help="Read the data as this benchmark, with its prompt and grader.")]
QuestionColumn = Annotated[str | None, Option(help="The column of the questions.")]
AnswerColumn = Annotated[str | None, Option(help="The column of the gold answers.")]
Grader = Annotated[str | None, Option(help="math, choice, text, table, code, code-input or code-output.")]
Strict = Annotated[bool | None, Option("--strict", help="Take marked answers only.")]
Reward = Annotated[
    list[str] | None, Option(metavar="FILE.py:FUNCTION[=WEIGHT]", help="In place of the grader; repeatable.")
]
Patterns = Annotated[
    list[str] | None, Option(help="A built-in pattern, a TOML library or a stride-ngram run; repeatable.")
]
Verifier = Annotated[str | None, Option(help="The verifier's model: a Hugging Face id or folder.")]
Sampler = Annotated[list[str] | None, Option(metavar="URL", help="A vLLM server to sample on; repeatable.")]
Set = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any other setting; repeatable.")]
Markdown = Annotated[bool, Option("--markdown", help="Print the result as Markdown.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def keywords(flags: Mapping[str, Any]) -> dict[str, Any]:
    """A command's arguments (its `locals()`) as those of its Python call: `assignments` (--set) becomes `settings`."""
    given = {name: value for name, value in flags.items() if value not in (None, []) and name != "as_json"}
    settings = {}
    for assignment in given.pop("assignments", []):
        key, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--set {assignment} has no value. Write it as --set {assignment}=VALUE.")
        settings[key.strip()] = value
    return {**given, "settings": settings}
