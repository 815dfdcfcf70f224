"""The `stridewise` command, and how errors become exit codes."""

import io
import os
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Annotated, Any

import typer

from stridewise.cli.audit import audit
from stridewise.cli.check import check
from stridewise.cli.compare import compare
from stridewise.cli.credit import credit
from stridewise.cli.evaluate import evaluate
from stridewise.cli.export import export
from stridewise.cli.grade import grade
from stridewise.cli.ground import ground
from stridewise.cli.report import report
from stridewise.cli.sft import sft
from stridewise.cli.study import study
from stridewise.cli.train import train
from stridewise.cli.verify import verify
from stridewise.utils import console
from stridewise.utils.errors import InputError, RunError

COMMANDS: dict[str, Callable[..., None]] = {
    "train": train,
    "eval": evaluate,
    "ground": ground,
    "sft": sft,
    "study": study,
    "compare": compare,
    "report": report,
    "check": check,
    "grade": grade,
    "credit": credit,
    "audit": audit,
    "verify": verify,
    "export": export,
}


def _reporting(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def run(**arguments: Any) -> None:
        try:
            command(**arguments)
        except BrokenPipeError:  # the reader has what it wanted, as with `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except (InputError, RunError, OSError) as error:
            console.note(f"error: {error}")
            sys.exit(2 if isinstance(error, InputError) else 1)
        except KeyboardInterrupt as interrupt:
            sys.exit(getattr(interrupt, "exit_code", 130))

    return run


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"stridewise {version('stridewise')}")
        raise typer.Exit


def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """Train language models to reason, and see which tokens got the credit."""


def application() -> Any:
    app = typer.Typer(
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    for name, command in COMMANDS.items():
        app.command(name, short_help=(command.__doc__ or "").partition(". ")[0])(_reporting(command))
    return typer.main.get_command(app)


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model's text must not crash a terminal that lacks UTF-8
    application()(arguments, prog_name="stridewise")
