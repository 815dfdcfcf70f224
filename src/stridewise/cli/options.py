"""The flags that commands share. One that is not given is None, and leaves its setting to the recipe or the default."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

from typer import Argument, Option

from stridewise.utils.errors import InputError

Command = TypeVar("Command", bound=Callable[..., None])


def flag(kind: Any, text: str, *names: str, metavar: str | None = None) -> Any:
    return Annotated[kind | None, Option(*names, help=text, metavar=metavar)]


FLAGS = {
    "model": flag(str, "A Hugging Face id or folder."),
    "data": flag(str, "A file, a folder, a hub id, a benchmark's name, a generated task or a world."),
    "method": flag(
        str,
        "grpo (the default), dapo, het, stride-ngram, shape, mrt, ctrl-r, ctrl-r-learned, stride-feedback, tango, "
        "or FILE.py:FUNCTION.",
    ),
    "out": flag(str, "The folder to write; the same command again resumes it."),
    "steps": flag(int, "The last step."),
    "prompts": flag(int, "Problems in a step."),
    "group_size": flag(int, "Responses to each problem."),
    "samples": flag(int, "Responses to each problem."),
    "limit": flag(int, "Take only the first problems of each set."),
    "continuations": flag(int, "From each end of a step, for each of two estimates."),
    "max_new_tokens": flag(int, "The length limit of a response."),
    "temperature": flag(float, "Of sampling; 1 by default."),
    "lr": flag(float, "The learning rate."),
    "seed": flag(int, "Every random draw derives from it."),
    "lora": flag(int, "Train a LoRA adapter, not all weights.", metavar="RANK"),
    "eval_data": flag(str, "Held-out problems."),
    "system_prompt": flag(str, "Goes before every problem."),
    "save_every": flag(int, "Steps between checkpoints."),
    "keep_uniform": flag(bool, "Skip no group for having no advantage.", "--keep-uniform"),
    "teach": flag(str, "From worked solutions: steps (the <step> format), critiques (for a verifier) or both."),
    "benchmark": flag(str, "Read the data as this benchmark, with its prompt and grader."),
    "question_column": flag(str, "The column of the questions."),
    "answer_column": flag(str, "The column of the gold answers."),
    "grader": flag(str, "math, choice, text, table, code, code-input or code-output."),
    "strict": flag(bool, "Take marked answers only.", "--strict"),
    "reward": flag(list[str], "In place of the grader; repeatable.", metavar="FILE.py:FUNCTION[=WEIGHT]"),
    "patterns": flag(list[str], "A built-in pattern, a TOML library or a stride-ngram run; repeatable."),
    "verifier": flag(str, "The verifier's model: a Hugging Face id or folder."),
    "retries": flag(int, "How often the verifier may send a response back."),
    "sampler": flag(list[str], "A vLLM server to sample on; repeatable.", metavar="URL"),
    "assignments": flag(list[str], "Any other setting; repeatable.", "--set", metavar="KEY=VALUE"),
}
Recipe = Annotated[str | None, Argument(metavar="RECIPE.toml", help="Settings in TOML; flags override them.")]
Markdown = Annotated[bool, Option("--markdown", help="Print the result as Markdown.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def taking(*names: str, **own: Any) -> Callable[[Command], Command]:
    """Give a command these flags and --set, which reach it in its `**flags`. `own` ones take the place of ours."""
    flags = {name: FLAGS[name] for name in sorted({*names, "assignments"}, key=list(FLAGS).index)} | own

    def give(command: Command) -> Command:
        *stated, _ = inspect.signature(command).parameters.values()
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        added = [inspect.Parameter(name, kind, default=None, annotation=hint) for name, hint in flags.items()]
        parameters = sorted([*added, *stated], key=lambda p: p.default is not p.empty)
        vars(command)["__signature__"] = inspect.Signature(parameters)
        command.__annotations__ = {p.name: p.annotation for p in parameters}
        return command

    return give


def keywords(flags: Mapping[str, Any]) -> dict[str, Any]:
    """A command's flags as the arguments of its Python call: `assignments` (--set) becomes `settings`."""
    given = {name: value for name, value in flags.items() if value not in (None, [])}
    settings = {}
    for assignment in given.pop("assignments", []):
        key, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--set {assignment} has no value. Write it as --set {assignment}=VALUE.")
        settings[key.strip()] = value
    return {**given, "settings": settings}
