"""Record the kernels of a pass in a CUDA graph, which launches them all again with one call from the host.

A graph holds the addresses of the KV cache's pool and of the cast weights. Where the memory plan has room, those stay
during the update and the casts are refreshed in place. Otherwise each step records its graphs again. A graph's first
replay in a step is compared with a plain pass. If they differ, or if the pass cannot be recorded, as when experts make
the host wait, the sampler says so and goes on without graphs.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

from stridewise.utils import console
from stridewise.utils.errors import brief

Work = Callable[[], Tensor]

RECORDED_RUN = 4
"""Work is recorded at its run of this number. Recording costs a few runs, which a short batch would not repay."""

TOLERANCE = 0.02
"""A replay may differ from a plain run by this share of the result's norm, since a library may choose other kernels."""


class GraphRecorder(Protocol):
    def record(self, work: Work) -> Work:
        """Return a function that launches the kernels of `work` again, on the same memory and without its Python.

        `work` may be run meanwhile. A replay's result is valid until the next replay of any of this recorder's graphs.
        """


class CudaRecorder:
    """A recorder whose graphs share the memory of their intermediate results, and free it when the last one goes."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool: Any = torch.cuda.graph_pool_handle()

    def record(self, work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        with _on_side_stream(self._device) as stream:
            # Libraries set up their buffers for a stream at its first use, which must not be in a graph. This run also
            # finds a wait for the device, as some experts have, at which a capture would fail halfway.
            with _refusing_waits():
                work()
            # Other threads, such as NCCL's, go on calling CUDA.
            with torch.cuda.graph(graph, pool=self._pool, stream=stream, capture_error_mode="thread_local"):
                output = work()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


RECORDERS: dict[str, Callable[[torch.device], GraphRecorder]] = {"cuda": CudaRecorder}
"""The types of device that have graphs."""


class Graphs:
    """The graphs of work that repeats. If one cannot be recorded or is wrong, all work runs plainly from then on."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._enabled = device.type in RECORDERS
        self._recorder: GraphRecorder | None = None
        self._runs: Counter[Hashable] = Counter()
        self._replays: dict[Hashable, Work] = {}
        self._checked: set[Hashable] = set()

    def clear(self) -> None:
        self._runs.clear()
        self._replays.clear()
        self._checked.clear()
        self._recorder = None

    def check_again(self) -> None:
        """Compare each graph's next replay with a plain run, which shows if a weight that it reads has moved."""
        self._checked.clear()

    def run(self, key: Hashable, work: Work) -> Tensor:
        """Return the result of `work`. Under one key it must use the same memory, and do no harm if it runs twice."""
        self._runs[key] += 1
        runs = self._runs[key]
        if not self._enabled or runs < RECORDED_RUN:
            return work()
        if runs == RECORDED_RUN:
            self._record(key, work)
            return work()
        replayed = self._replays[key]().clone()  # The caller may keep it past the next replay.
        if key in self._checked:
            return replayed

        # The first replay has other inputs than the recording had, so it shows whether any of those were built in.
        self._checked.add(key)
        result = work()
        agrees = (replayed - result).norm() <= TOLERANCE * result.norm()
        if not agrees and result.isfinite().all():
            self._fall_back("a replay gave other results than a plain pass")
        return result

    def _record(self, key: Hashable, work: Work) -> None:
        try:
            self._recorder = self._recorder or RECORDERS[self._device.type](self._device)
            self._replays[key] = self._recorder.record(work)
        except RuntimeError as error:
            self._fall_back(f"recording one failed with '{brief(error)}'")

    def _fall_back(self, reason: str) -> None:
        console.note(f"The sampler decodes without CUDA graphs, which is slower: {reason}.")
        self._enabled = False
        self.clear()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be captured. One other serves all graphs, since each stream has its own buffers."""
    return torch.cuda.Stream(device)


@contextmanager
def _on_side_stream(device: torch.device) -> Iterator[torch.cuda.Stream]:
    main = torch.cuda.current_stream(device)
    side = _side_stream(device)
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            yield side
    finally:
        main.wait_stream(side)


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """Raise a RuntimeError wherever the host would wait for the device."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # Torch calls this mode a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
