"""The flags that commands share. A setting's flag takes its type and help from the setting's field."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar, get_args, get_origin

from typer import Argument, Option

from stridewise.utils.errors import InputError

Command = TypeVar("Command", bound=Callable[..., None])

Recipe = Annotated[str | None, Argument(metavar="RECIPE.toml", help="Settings in TOML; flags override them.")]
Markdown = Annotated[bool, Option("--markdown", help="Print the result as Markdown.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Out = Annotated[str | None, Option(help="The folder to write. The same command again resumes it.")]
_Set = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any other setting. Repeatable.")]

_METAVARS = {
    "agent": "FILE.py:FUNCTION",
    "environment_factory": "FILE.py:CLASS",
    "log_completions": "N",
    "lora": "RANK",
    "optimizer": "adamw|adamw-8bit",
    "prefix_column": "NAME",
    "quantize": "nf4",
    "reward": "FILE.py:FUNCTION[=WEIGHT]",
    "sampler": "vllm|builtin|URL",
    "teacher": "MODEL|self",
    "tools": "calculator|python|FILE.py:FUNCTION",
}
_FLAG_NAMES = {"tools": "tool"}
_LISTED_FIRST = ("model", "data", "method")


def taking(
    *names: str, config: str = "TrainConfig", extra: Callable[[], dict[str, Any]] = dict, **wording: str
) -> Callable[[Command], Command]:
    """Declare that a command's `**flags` are --set and the named settings of a class in `config.configs`.

    `wording` replaces a setting's description, and `extra` returns flags that are not settings. Nothing is imported
    until `add_flags` runs, so that the main --help is quick.
    """

    def declare(command: Command) -> Command:
        vars(command)["flags"] = lambda: extra() | _flags(names, config, wording)
        return command

    return declare


def add_flags(command: Command) -> Command:
    """Replace `**flags` in the signature that Typer reads. A flag that is not given is None, and sets nothing."""
    if "flags" in vars(command):
        *stated, _ = inspect.signature(command).parameters.values()
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        flags = vars(command)["flags"]()
        added = [inspect.Parameter(name, kind, default=None, annotation=hint) for name, hint in flags.items()]
        parameters = sorted([*added, *stated], key=lambda p: p.default is not p.empty)
        vars(command)["__signature__"] = inspect.Signature(parameters)
        command.__annotations__ = {p.name: p.annotation for p in parameters}
    return command


def keywords(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a command's flags to the arguments of its Python call: `assignments` (--set) becomes `settings`."""
    from stridewise.config.resolve import read_assignment

    arguments = {name: value for name, value in flags.items() if value not in (None, [])}
    settings: dict[str, Any] = {}
    for assignment in arguments.pop("assignments", []):
        if "=" not in assignment:
            raise InputError(f"--set {assignment} has no value. Write it as --set {assignment}=VALUE.")
        settings.update([read_assignment(assignment)])
    return {**arguments, "settings": settings}


def _flags(names: tuple[str, ...], config: str, wording: Mapping[str, str]) -> dict[str, Any]:
    from stridewise.config import configs
    from stridewise.config.places import fields_of

    dotted = dict(fields_of(getattr(configs, config)))
    fields = {key.rpartition(".")[2]: field for key, field in dotted.items()} | dotted  # A flag may be in a table.
    flags: dict[str, Any] = {}
    for name in sorted(names, key=lambda name: name not in _LISTED_FIRST):
        field = fields[name]
        kind = _flag_type(field.annotation)
        default = "" if field.is_required() or not field.default else f" Default: {field.default}."
        text = wording.get(name, f"{field.description}{default}") + (" Repeatable." if kind == list[str] else "")
        option = Option(f"--{_FLAG_NAMES.get(name, name).replace('_', '-')}", help=text, metavar=_METAVARS.get(name))
        flags[name] = Annotated[kind | None, option]
    return flags | {"assignments": _Set}


def _flag_type(annotation: Any) -> Any:
    """Return the type that Typer parses. Pydantic checks choices and ranges later, as it does for a recipe."""
    kinds = (annotation, *get_args(annotation))
    if any(get_origin(kind) is tuple for kind in kinds):
        return list[str]
    return next((kind for kind in (bool, int, float) if kind in kinds), str)
