"""Confine each program with Landlock, which needs no privileges and no namespaces.

Landlock guards the files, and the memory and environments of other processes. A seccomp filter closes the rest, so that
the oldest version of Landlock is enough. The runner stays outside both, where the program cannot reach it.

A program can still tell whether a path exists, and its size. It cannot change a file's mode, so `shutil.copy` fails
where `shutil.copyfile` works. Before Linux 6.12 it cannot signal its own processes.
"""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from stridewise.tasks.graders.code.confinement import Launch, readable_paths, unconfined

_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
_MACHINE_FACTS = ("/proc/cpuinfo", "/proc/meminfo", "/sys/devices/system/cpu")


@contextlib.contextmanager
def landlock(version: int | None = None) -> Iterator[Launch]:
    """Use all that the kernel has, or only what this version of Landlock's ABI had."""
    if sys.platform != "linux":
        raise OSError("it needs Linux")
    from landlockpy import AccessFS, Ruleset, Scope, abi_version, fs_for_abi, net_for_abi, scope_for_abi

    from stridewise.tasks.graders.code.system_calls import system_call_filter

    version = version or abi_version()
    if not version:
        raise OSError("this kernel lacks it")
    read = AccessFS.READ_FILE | AccessFS.EXECUTE
    write = AccessFS.WRITE_FILE | AccessFS.TRUNCATE
    make = AccessFS.MAKE_REG | AccessFS.MAKE_DIR | AccessFS.MAKE_FIFO | AccessFS.MAKE_SYM
    remove = AccessFS.REMOVE_FILE | AccessFS.REMOVE_DIR | AccessFS.REFER
    scopes = scope_for_abi(version)
    ruleset = Ruleset(handled_fs=fs_for_abi(version), handled_net=net_for_abi(version), scoped=scopes)
    with ruleset, unconfined() as launch:
        for path in map(Path, (*readable_paths(), *_MACHINE_FACTS)):
            if path.exists():
                ruleset.allow_path(path, read | AccessFS.READ_DIR if path.is_dir() else read)
        for device in _DEVICES:
            ruleset.allow_path(device, read | write)
        ruleset.allow_path(launch.folder, read | AccessFS.READ_DIR | write | make | remove)
        instructions = system_call_filter(signals_are_scoped=Scope.SIGNAL in scopes)
        yield Launch(launch.folder, (), [str(ruleset.fileno()), instructions.hex()], [ruleset.fileno()])
