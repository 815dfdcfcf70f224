"""Start the runner of model-written code: in a throwaway folder, and under bubblewrap where that works."""

import contextlib
import functools
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from stridewise.utils.console import warn
from stridewise.utils.processes import REPRODUCIBLE, Child

_RUNNER = Path(__file__).with_name("runner.py")
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
_SCRATCH_BYTES = 256 * 2**20
_PROBE_LOCK = threading.Lock()
_ENVIRONMENT = REPRODUCIBLE | {
    "PATH": "/usr/bin:/bin",
    "LANG": "C.UTF-8",
    "PYTHONDONTWRITEBYTECODE": "1",
    "OMP_NUM_THREADS": "1",
}


@functools.cache
def bubblewrap() -> tuple[str, ...]:
    """Return the prefix that runs a command under bubblewrap, or an empty one if that does not work here."""
    if program := shutil.which("bwrap"):
        for size in ("--size", str(_SCRATCH_BYTES)), ():  # older versions cannot limit the folder's size
            prefix = _wrapper(program, size)
            with contextlib.suppress(OSError, subprocess.SubprocessError):
                probe = [*prefix, sys.executable, "-S", "-c", ""]
                subprocess.run(probe, env=_ENVIRONMENT, capture_output=True, timeout=60, check=True, process_group=0)
                return prefix
    warn(
        f"bubblewrap {'does not work here' if program else 'is not installed'}, so model-written code can reach your"
        " files and the network. Install bubblewrap, or run in a container that holds nothing of value."
    )
    return ()


def _wrapper(program: str, size: tuple[str, ...]) -> tuple[str, ...]:
    prefix = [program, "--unshare-all", "--die-with-parent", "--cap-drop", "ALL", "--proc", "/proc", "--dev", "/dev"]
    prefix += [*size, "--tmpfs", "/tmp", "--chdir", "/tmp"]
    for path in dict.fromkeys([*_SYSTEM, sys.base_prefix, sys.prefix, *_interpreter_links(), str(_RUNNER)]):
        prefix += ["--ro-bind-try", path, path]
    return (*prefix, "--remount-ro", "/", "--remount-ro", "/dev", "--remount-ro", "/proc")


def _interpreter_links() -> list[str]:
    """Return the links through which a virtual environment's `python` leads to the real one."""
    path, links = Path(sys.executable), []
    while path.is_symlink():
        path = path.parent / path.readlink()
        if not any(path.is_relative_to(shown) for shown in (*_SYSTEM, sys.prefix, sys.base_prefix)):
            links.append(str(path))
    return links


@contextlib.contextmanager
def sandboxed_runner(seconds: float, memory: int) -> Iterator[Child]:
    with _PROBE_LOCK:
        wrapper = bubblewrap()
    with contextlib.ExitStack() as stack:
        folder = "/tmp"
        if not wrapper:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="stridewise-", ignore_cleanup_errors=True))
        command = [*wrapper, sys.executable, "-s", "-P", str(_RUNNER), str(seconds), str(memory)]
        runner = Child(command, {**_ENVIRONMENT, "HOME": folder, "TMPDIR": folder}, folder)
        stack.callback(runner.close, grace=2.0)
        yield runner
