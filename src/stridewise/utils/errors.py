"""A job fails with one of two errors. Each message names the cause and the fix."""

import difflib
import importlib
from collections import deque
from collections.abc import Iterable
from types import ModuleType

from stridewise.utils.secrets import redacted

others_words: deque[str] = deque(maxlen=100)
"""The latest errors of users' functions and of other programs that name a flag. No message rewords them."""


class InputError(ValueError):
    """A file, a setting or a model cannot be used as given. The command exits with 2."""


class RunError(RuntimeError):
    """A job that started well cannot go on. What it had saved is intact. The command exits with 1."""


class WriteError(RunError):
    """An output cannot be written, as on a full disk."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the job. The command exits with 128 plus the signal's number."""

    def __init__(self, number: int) -> None:
        self.exit_code = 128 + number


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that gives the name nearest to a misspelt one, or else all the names."""
    names = list(known)
    nearest = difflib.get_close_matches(word.lower(), names, n=1, cutoff=0.6)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(names)}."


def brief(error: BaseException) -> str:
    """Return the first line of another library's error, without the secrets that it may quote."""
    lines = str(error).strip().splitlines()
    line = redacted(lines[0])[:300] if lines else type(error).__name__
    return line if isinstance(error, InputError | RunError) else verbatim(line)


def verbatim(text: str) -> str:
    """Return another program's words, which a message is about to quote, and see that they are not reworded."""
    if "--" in text:
        others_words.append(text.rstrip(".:!"))
    return text


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import a library that only an extra installs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        from importlib.metadata import requires

        # Name the libraries themselves, so that the command works however Stridewise was installed.
        lines = (line.replace('"', "'").partition(";") for line in requires("stridewise") or ())
        wanted = " ".join(f'"{library.strip()}"' for library, _, marker in lines if f"'{extra}'" in marker)
        raise InputError(f"{purpose} needs the '{extra}' extra. Run: python -m pip install {wanted}") from None


def quoted(text: str, limit: int = 60) -> str:
    """Shorten and quote a user's text for a message."""
    return repr(text if len(text) <= limit else text[: limit - 3] + "...")
