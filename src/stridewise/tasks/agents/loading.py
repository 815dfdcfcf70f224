"""Load a user's agent, in a process that is ready for it."""

import gc
import inspect
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.request import getproxies_environment

from stridewise.utils.errors import InputError, import_extra
from stridewise.utils.user_code import Spec, load_function

HOST = "127.0.0.1"
MODEL = "policy"
_FILES_PER_EPISODE = 8
"""Both ends of a connection are in this process, and an agent may have an event loop and files of its own."""


@dataclass(frozen=True)
class Endpoint:
    """Where an agent's client reaches the model during one episode."""

    base_url: str
    api_key: str = field(repr=False)
    model: str = MODEL
    seed: int = 0
    """A seed for the agent's own random choices. The episodes of a group have the same, and so has a replay."""


Agent = Callable[[dict[str, Any], Endpoint], Any]


def load_agent(spec: Spec) -> Agent:
    for module in ("starlette", "uvicorn"):
        import_extra(module, "agents", "An agent")
    _bypass_proxies()  # A file may make its client when it loads.
    function = load_function(spec)
    try:
        with suppress(ValueError):  # Some functions written in C have no signature.
            inspect.signature(function).bind("row", "endpoint")
    except TypeError:
        raise InputError(
            f"The agent {spec} cannot be called with a record and an endpoint. Define it as agent(row, endpoint)."
        ) from None
    return function


def _bypass_proxies() -> None:
    """Let clients reach the endpoint directly, so that no proxy sees a key or a prompt.

    A client reads the environment's proxies when it is made, so for one that exists it is too late.
    """
    proxies = getproxies_environment()
    hosts = [host.strip() for host in proxies.get("no", "").split(",") if host.strip()]
    if not proxies.keys() & {"http", "all"} or HOST in hosts or hosts == ["*"]:
        return
    if _has_openai_client():
        raise InputError(
            f"An OpenAI client was made while the environment's proxy applied to {HOST}, so an agent's calls could go "
            f"to that proxy. Add {HOST} to NO_PROXY before Python starts."
        )
    for name in ("no_proxy", "NO_PROXY"):
        os.environ[name] = ",".join([*hosts, HOST])


def _has_openai_client() -> bool:
    openai = sys.modules.get("openai")
    if openai is None:
        return False
    gc.collect()
    return any(issubclass(kind, openai.OpenAI | openai.AsyncOpenAI) for kind in set(map(type, gc.get_objects())))


def allow_open_files(episodes: int) -> None:
    """Raise the soft limit on open files, which is often 256 or 1,024, to what these episodes may need at once."""
    if os.name != "posix":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 1024 + _FILES_PER_EPISODE * episodes
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
