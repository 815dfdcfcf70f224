"""Load a function from a user's Python file."""

import hashlib
import importlib.util
import inspect
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from stridewise.utils.errors import InputError, brief, suggest

_LOADING = threading.RLock()


def names_function(setting: str) -> bool:
    """Return whether a setting names a user's function, and not something built in."""
    return ".py" in setting


def load_function(spec: str) -> Callable[..., Any]:
    """Return the function that `file.py:function` names. Each file runs once, and may import the files beside it."""
    file, _, name = (part.strip() for part in spec.rpartition(":"))
    if not file or not name.isidentifier():
        raise InputError(f"'{spec}' does not name a function. Write it as file.py:function.")
    path = Path(file).expanduser()
    if not path.is_file():
        beside = sorted(str(other) for other in path.parent.glob("*.py"))
        raise InputError(f"{file}: no such file. {suggest(file, beside) if beside else 'Check the path.'}")
    with _LOADING:
        module = _load(path)
    function = getattr(module, name, None)
    if not callable(function):
        names = [key for key, value in vars(module).items() if inspect.isfunction(value) and not key.startswith("_")]
        raise InputError(f"{file} has no function '{name}'. {suggest(name, names) if names else 'Define it there.'}")
    return function


def _load(path: Path) -> ModuleType:
    resolved = path.resolve()
    try:
        source = resolved.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from None
    # The text is part of the name, so that a notebook that edits the file gets the new function.
    name = f"stridewise_user_{hashlib.sha256(bytes(resolved) + source).hexdigest()[:16]}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, resolved)
    if spec is None:
        raise InputError(f"{path} is not a Python file. Give one whose name ends in .py.")
    if str(resolved.parent) not in sys.path:
        sys.path.append(str(resolved.parent))  # It goes last, so that the user's files hide no package.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        exec(compile(source, resolved, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise InputError(f"{path} failed to load: {type(error).__name__}: {brief(error)}. Fix that file.") from None
    return module
