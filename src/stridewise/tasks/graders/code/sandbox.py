"""Run model-written code under the first confinement that holds on this machine, or refuse it.

Bubblewrap needs `bwrap` and user namespaces, which Docker's default profile forbids. Landlock needs Linux 5.13 on
x86-64 or ARM64, and does not work under gVisor. Neither gives a program /dev/shm, which `multiprocessing`'s locks need.
"""

import functools
import threading
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self

from stridewise.tasks.graders.code.bubblewrap import bubblewrap
from stridewise.tasks.graders.code.confinement import Confinement, started_runner, unconfined
from stridewise.tasks.graders.code.landlock import landlock
from stridewise.tasks.graders.code.trial import fault_of
from stridewise.tasks.graders.settings import GradingSettings
from stridewise.utils.errors import InputError
from stridewise.utils.processes import Child

CONFINEMENTS: tuple[tuple[str, Confinement], ...] = (
    ("bubblewrap", bubblewrap),
    ("bubblewrap", functools.partial(bubblewrap, limits_size=False)),
    ("Landlock", landlock),
)
_CLEAN_UP_SECONDS = 5.0
_TRIAL_LOCK = threading.Lock()


@dataclass(frozen=True)
class Sandbox:
    seconds: float
    memory: int
    confined: bool

    @classmethod
    def of(cls, settings: GradingSettings, seconds: float) -> Self:
        return cls(seconds, int(settings.grading_memory_gb * 2**30), settings.sandbox != "none")

    def check(self) -> None:
        """Raise InputError if code would have to run unconfined, and the user has not asked for that."""
        self._confinement()

    def runner(self, cancelled: threading.Event) -> AbstractContextManager[Child]:
        return started_runner(self._confinement(), self.seconds, self.memory, cancelled)

    def _confinement(self) -> Confinement:
        if not self.confined:
            return unconfined
        with _TRIAL_LOCK:
            return _first_that_holds(CONFINEMENTS)


def ask(runner: Child, request: dict[str, Any], seconds: float, cancelled: threading.Event) -> dict[str, Any]:
    """Return the runner's reply, or one that stands for it if none comes."""
    try:
        return runner.ask(request, seconds + _CLEAN_UP_SECONDS, cancelled)
    except TimeoutError:
        return {"limit": "time"}
    except ConnectionError:
        return {"error": "the program ended its runner"}


@functools.cache
def _first_that_holds(confinements: tuple[tuple[str, Confinement], ...]) -> Confinement:
    faults = {}
    for name, confinement in confinements:
        faults[name] = fault_of(confinement)
        if faults[name] is None:
            return confinement
    causes = "; ".join(f"{name}: {fault}" for name, fault in faults.items())
    raise InputError(
        f"Model-written code cannot be confined here ({causes}), so it could read or delete your files. "
        "Install bubblewrap, or use Linux 5.13 or later with Landlock enabled. "
        "On a machine that holds nothing of value, --set sandbox=none runs it unconfined."
    )
