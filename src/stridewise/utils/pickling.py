"""Pickle a script's functions and classes for a process that has the script's `sys.path`."""

import sys
import threading
from contextlib import ExitStack
from importlib.machinery import PathFinder
from typing import Any

import cloudpickle

from stridewise.utils.fingerprint import is_users_module

_PICKLING = threading.Lock()


def pickled(value: Any) -> bytes:
    """Code is sent as such if it is a script's, or if the other process could not import its module by name."""
    loaded = [m for name, m in list(sys.modules.items()) if getattr(m, "__name__", None) == name and is_users_module(m)]
    with _PICKLING, ExitStack() as stack:
        for module in loaded:
            if not PathFinder.find_spec(module.__name__.partition(".")[0]):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return cloudpickle.dumps(value)
