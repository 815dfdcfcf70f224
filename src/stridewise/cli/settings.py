from textwrap import fill
from typing import Annotated

from typer import Argument

from stridewise.utils.errors import InputError


def settings(
    word: Annotated[
        str, Argument(metavar="WORD", help="A part of the settings' names. Without it, all are shown.")
    ] = "",
) -> None:
    """Describe the settings. Each is shown with its default and the commands that take it."""
    from stridewise.commands.setting_entries import Meaning, setting_entries
    from stridewise.config.other_names import explain_unknown

    entries = setting_entries()
    wanted = word.lstrip("-").lower().replace("-", "_")
    found = [entry for entry in entries if wanted in entry.name]
    if not found:
        raise InputError(explain_unknown(wanted, [entry.name for entry in entries]))
    for entry in found:
        commands_by_meaning: dict[Meaning, list[str]] = {}
        for command, meaning in entry.meanings.items():
            commands_by_meaning.setdefault(meaning, []).append(command)
        for meaning, commands in commands_by_meaning.items():
            default = f" = {meaning.default}" if meaning.default else ""
            print(f"{entry.name}{default}  ({', '.join(commands)})")
            print(fill(meaning.description, width=100, initial_indent="    ", subsequent_indent="    "))
