"""The `stridewise` command, and how errors become exit codes."""

import io
import os
import sys
import threading
from collections.abc import Callable, Container, Sequence
from functools import wraps
from importlib import import_module
from typing import Annotated, Any

import typer

from stridewise.cli import json_stream
from stridewise.cli.options import add_flags
from stridewise.commands.calls import on_command_line
from stridewise.utils import console
from stridewise.utils.errors import InputError, RunError

COMMANDS = "train eval ground sft study compare report check grade credit audit verify export settings".split()  # noqa: SIM905
"""The commands. Each is the function of its name in the module of that name, except that `eval` is spelt `evaluate`."""
_ALWAYS_JSON = ("grade", "credit")
_EXIT_SECONDS = 2.0


def _with_exit_codes(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def run(**arguments: Any) -> None:
        if arguments.get("as_json") or command.__name__ in _ALWAYS_JSON:
            json_stream.reserve()
        try:
            with on_command_line():
                command(**arguments)
            json_stream.stream().flush()
        except BrokenPipeError:  # The reader has what it wanted, as with `| head`.
            os.dup2(os.open(os.devnull, os.O_WRONLY), json_stream.stream().fileno())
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


def application(runnable: Container[str] = COMMANDS) -> Any:
    """Build the command line. Commands that are not `runnable` are only listed, since flags are slow to build."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.callback()(_options)
    for name in COMMANDS:
        module = "evaluate" if name == "eval" else name
        command = _with_exit_codes(getattr(import_module(f"stridewise.cli.{module}"), module))
        register = app.command(name, short_help=(command.__doc__ or "").partition(". ")[0])
        register(add_flags(command) if name in runnable else lambda: None)
    return typer.main.get_command(app)


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model's text must not crash a terminal that lacks UTF-8.
    words = [word for word in (sys.argv[1:] if arguments is None else arguments) if not word.startswith("-")]
    try:
        application(runnable=words[:1])(arguments, prog_name="stridewise")
    except SystemExit as ended:
        if arguments is None:
            _exit_despite_threads(ended.code if isinstance(ended.code, int) else 1)
        raise
    finally:
        if arguments is not None:  # The caller's process goes on.
            json_stream.release()


def _exit_despite_threads(code: int) -> None:
    """A user's function that was cut short may have left a thread that Python would wait for without end."""
    from stridewise.utils.user_calls import cut_short

    def end() -> None:
        if any(not thread.daemon and thread is not threading.main_thread() for thread in threading.enumerate()):
            os._exit(code)

    if cut_short.is_set():
        timer = threading.Timer(_EXIT_SECONDS, end)
        timer.daemon = True
        timer.start()
