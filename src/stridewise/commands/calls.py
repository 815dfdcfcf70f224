"""The boundary between a script and a command: messages name Python's arguments, and Ctrl-C needs no traceback."""

import inspect
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from functools import wraps
from typing import Any

from stridewise.commands import options
from stridewise.utils import console
from stridewise.utils.errors import InputError, Interrupted, RunError, others_words
from stridewise.utils.python_wording import PythonWording

_MESSAGE_FIELDS = ("warnings", "faults", "failures")
"""The fields of a result that hold messages."""
_OPTIONS = (options.TrainOptions, options.SftOptions, options.EvalOptions, options.AuditOptions)

_on_command_line = False
_running: list[object] = []


class InterruptedCell(Interrupted):
    """An interrupt in a notebook or at Python's prompt, where the interpreter goes on."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows these lines in place of a traceback."""
        return ["KeyboardInterrupt"]


class InterruptedScript(Interrupted, SystemExit):
    """An interrupt in a script. If nothing catches it, Python exits with its status and prints no traceback."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.code = self.exit_code


@contextmanager
def on_command_line() -> Iterator[None]:
    """Let the calls in the block keep their flags."""
    global _on_command_line
    _on_command_line = True
    try:
        yield
    finally:
        _on_command_line = False


def python_call(command: Callable[..., Any], calls: Collection[str]) -> Callable[..., Any]:
    """Return a command as a script calls it. `calls` has the names of all commands."""
    wording = wording_of(command, calls)

    @wraps(command)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if _on_command_line:
            return command(*arguments, **keywords)
        texts = [str(one) for one in (*arguments, *keywords.values()) if isinstance(one, str | os.PathLike)]
        texts = [text for text in texts if " --" in text]

        def reword(message: str) -> str:
            return wording.reworded(message, verbatim=[*texts, *others_words])

        with _boundary(reword):
            result = command(*arguments, **keywords)
        return _each(result, reword) if inspect.isgenerator(result) else _with_messages(result, reword)

    return call


def wording_of(command: Callable[..., Any], calls: Collection[str]) -> PythonWording:
    """A message may also name an argument of another call, as when `export` says to train with `keep_best`."""
    taken: dict[str, Any] = {}
    for parameter in inspect.signature(command).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            taken |= parameter.annotation.__args__[0].__annotations__
        else:
            taken[parameter.name] = parameter.annotation

    known: dict[str, Any] = {"out": str, "from_checkpoint": str}
    for kind in _OPTIONS:
        known |= kind.__annotations__
    switches = {name: hint in (bool, bool | None) for name, hint in (known | taken).items()}
    in_settings = options.TaskOptions.__annotations__.keys() - taken.keys() if "settings" in taken else ()
    return PythonWording(calls, switches, in_settings)


@contextmanager
def _boundary(reword: Callable[[str], str]) -> Iterator[None]:
    is_outermost = not _running
    _running.append(reword)
    try:
        with console.reworded(reword):
            yield
    except (InputError, RunError) as error:
        if len(error.args) == 1:
            error.args = (reword(str(error)),)
        raise
    except KeyboardInterrupt as interrupt:
        is_ours = type(interrupt) is KeyboardInterrupt or isinstance(interrupt, Interrupted)
        if not (is_outermost and is_ours):  # An outer call has yet to save its work.
            raise
        kind = InterruptedCell if hasattr(sys, "ps1") or sys.flags.inspect else InterruptedScript
        raise kind(getattr(interrupt, "exit_code", 130) - 128) from None
    finally:
        _running.remove(reword)


def _each(results: Iterator[Any], reword: Callable[[str], str]) -> Iterator[Any]:
    """A generator does its work as it is read."""
    while True:
        with _boundary(reword):
            try:
                result = next(results)
            except StopIteration:
                return
        yield result


def _with_messages(result: Any, reword: Callable[[str], str]) -> Any:
    """Reword the messages of a result, and of the results that it holds."""
    if not is_dataclass(result) or isinstance(result, type):
        return result
    changes = {}
    for field in fields(result):
        value = getattr(result, field.name)
        new = _messages(value, reword) if field.name in _MESSAGE_FIELDS else _with_messages(value, reword)
        if new is not value:
            changes[field.name] = new
    return replace(result, **changes) if changes else result


def _messages(value: Any, reword: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {name: _messages(one, reword) for name, one in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_messages(one, reword) for one in value)
    return reword(value) if isinstance(value, str) else value
