"""Join the ranks that torchrun started, sum over them, and notice when one is gone.

Each rank holds the whole step's rollouts, at about 33 bytes a token. A run that resumes with another number of ranks
differs by rounding, which in time changes a sampled token.

Replicated gradients are summed once an update, without DDP, so ranks need not run equally many micro-batches. Sharded
ranks must, and make up the number with dummy batches.
"""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from itertools import accumulate, groupby
from threading import Event, Thread
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from stridewise.core.ranks import Ranks
from stridewise.utils.errors import InputError, RunError, brief

T = TypeVar("T")

LONGEST_WAIT = timedelta(days=7)
"""A rank may sample or write for as long as it needs, since its heartbeat shows that it is alive."""
SHORTEST_WAIT = timedelta(minutes=10)
"""Tensors get this time-out, or ten times the patience if that is more, so that a hung NCCL call ends the run.

Ranks meet in `gather` before they exchange tensors, so they then wait for one micro-batch at most.
"""
BUCKET = 2**24
"""About this many numbers are summed in one message."""
_ADVICE = "Its own log may say why. The same command resumes from the last checkpoint."


class TorchRanks(Ranks):
    def __init__(self) -> None:
        self.index, self.count = dist.get_rank(), dist.get_world_size()
        self.objects = dist.new_group(backend="gloo", timeout=LONGEST_WAIT)
        """All long waits are in this group."""

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value, self.objects)
        return values


@contextmanager
def joined(device: str, patience: float) -> Iterator[Ranks]:
    """Yield the launcher's ranks. A process group that the caller has already made is used and left as it is."""
    if device not in ("auto", "cpu", "cuda") or (device == "auto" and torch.backends.mps.is_available()):
        raise InputError(f"With several ranks each takes a device of its own. Set device to cuda or cpu, not {device}.")
    if on_cuda := device != "cpu" and torch.cuda.is_available():
        local = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        if local >= torch.cuda.device_count():
            raise InputError(f"This machine has {torch.cuda.device_count()} GPUs. Lower --nproc-per-node to that.")
        torch.cuda.set_device(local)
    with ExitStack() as stack:
        try:
            if ours := not dist.is_initialized():
                timeout = max(SHORTEST_WAIT, timedelta(seconds=10 * patience))
                dist.init_process_group("cpu:gloo,cuda:nccl" if on_cuda else "gloo", timeout=timeout)
            ranks = TorchRanks()
            stack.callback(Heartbeat(ranks, patience).stop)
            yield ranks
        except RuntimeError as error:
            if isinstance(error, RunError) or not (isinstance(error, dist.DistError) or "gloo" in str(error).lower()):
                raise
            raise RunError(f"Another rank has ended or cannot be reached. {_ADVICE} ({brief(error)})") from None
        if ours:  # After an error this is skipped, since it could wait for a rank that is gone.
            dist.destroy_process_group()


class Heartbeat:
    """Each rank counts up in the launcher's store. If one's count stands still, the others end their processes.

    They must exit, because a process that waits in a collective cannot be interrupted.
    """

    def __init__(self, ranks: Ranks, patience: float) -> None:
        world: Any = dist.group.WORLD
        self._store = world.get_group_store().clone()
        self._keys, self._index = [f"stridewise-heartbeat-{rank}" for rank in range(ranks.count)], ranks.index
        self._patience, self._pause, self._stopped = patience, patience / 30, Event()
        self._store.add(self._keys[ranks.index], 1)
        ranks.gather(None)
        self._last_seen = [time.monotonic()] * ranks.count
        self._threads = [Thread(target=work, daemon=True) for work in (self._beat, self._watch)]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join(1)

    def _beat(self) -> None:
        """Give signs of life, in a thread apart, since a store that is gone may never answer."""
        before = [b""] * len(self._keys)
        while not self._stopped.wait(self._pause):
            with suppress(RuntimeError):
                self._store.add(self._keys[self._index], 1)
                counts, now = self._store.multi_get(self._keys), time.monotonic()
                self._last_seen = [
                    now if a != b else then for a, b, then in zip(counts, before, self._last_seen, strict=True)
                ]
                before = counts

    def _watch(self) -> None:
        while not self._stopped.wait(self._pause):
            silent = [rank for rank, then in enumerate(self._last_seen) if time.monotonic() - then > self._patience]
            if silent:
                who = "The first machine" if self._index in silent else f"Rank {silent[0]}"
                message = f"error: {who} has given no sign of life for patience_seconds={self._patience:g}. {_ADVICE}"
                print(message, file=sys.stderr, flush=True)
                os._exit(1)


def sum_over_ranks(tensors: Sequence[Tensor]) -> None:
    """Sum the tensors in place. Small tensors share a message."""
    ends = accumulate(tensor.numel() for tensor in tensors)
    for _, pairs in groupby(zip(ends, tensors, strict=True), key=lambda pair: pair[0] // BUCKET):
        bucket = [tensor for _, tensor in pairs]
        flat = torch.cat([tensor.flatten() for tensor in bucket])
        dist.all_reduce(flat)
        for tensor, summed in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
            tensor.copy_(summed.view_as(tensor))
