"""CUDA graphs. A token of decoding is some 50 small kernels a layer, and launching them takes longer than they do."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor


class Replay:
    """Calls a function of arrays. From the second call in a row with the same shapes, it replays the kernels.

    The function must depend on nothing else that changes, but for the contents of tensors. A result holds until the
    next call.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._inputs: list[Tensor] = []
        self._recorded: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def forget(self) -> None:
        self._inputs, self._recorded = [], None

    def __call__(self, work: Callable[..., Tensor], arrays: Sequence[np.ndarray]) -> Tensor:
        given = [torch.from_numpy(array) for array in arrays]
        if self._device.type != "cuda" or [t.shape for t in given] != [t.shape for t in self._inputs]:
            self._inputs, self._recorded = [tensor.to(self._device) for tensor in given], None
            return work(*self._inputs)
        with torch.cuda.device(self._device):
            for held, tensor in zip(self._inputs, given, strict=True):
                held.copy_(tensor)
            if self._recorded is None:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, stream=_stream(self._device), capture_error_mode="thread_local"):
                    self._recorded = graph, work(*self._inputs)
            self._recorded[0].replay()
        return self._recorded[1]


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """One for all recordings, since cuBLAS keeps a workspace for each stream that it has met."""
    return torch.cuda.Stream(device)
