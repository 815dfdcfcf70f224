"""The sampler of the fast path: continuous batching over a paged KV cache.

The scheduler decides which rows are in the batch and gives them pages. The runner calls the model on them.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from stridewise.core.guidance import GuideState
from stridewise.core.samples import Request, Sample
from stridewise.engine.cpu.memory import catch_oom
from stridewise.engine.model.model import Model
from stridewise.engine.model.packing import without_cudnn
from stridewise.engine.sampler.generation import Generation, sample_with
from stridewise.engine.sampler.kv_cache import KVCache, VarlenCache
from stridewise.engine.sampler.runner import ModelRunner
from stridewise.engine.sampler.scheduler import Scheduler


class FastSampler:
    def __init__(self, model: Model, cache_bytes: float, keep_graphs: bool = False) -> None:
        """With `keep_graphs`, the graphs outlast calls and updates, and so do the pool and the casts that they read."""
        self._runner = ModelRunner(model)
        self._vision = model.vision
        self._device = model.device
        self._cache_bytes = cache_bytes
        self._may_keep_graphs = keep_graphs
        self._fixed_cache: VarlenCache | None = None
        """The cache of all calls, while the graphs are kept. A call that needs more pages than any before moves it."""
        self._kept_cache: KVCache | None = None
        """The cache of earlier calls, if one of their requests asked to keep its responses."""

    @property
    def keeps_graphs(self) -> bool:
        return self._fixed_cache is not None

    def refresh(self) -> None:
        """Let later samples come from the present weights."""
        if self.keeps_graphs:
            self._kept_cache = None
            self._runner.refresh()
        else:
            self.release()

    def release(self) -> None:
        """Free the KV cache, the graphs and the cast weights. Graphs that were being kept are not kept again."""
        if self.keeps_graphs:
            self._may_keep_graphs = False
        self._runner.release()
        self._fixed_cache = None
        self._kept_cache = None

    @torch.inference_mode()
    @catch_oom("sample", "Lower cache_gb or --max-new-tokens.")
    def sample(self, requests: Sequence[Request]) -> list[list[Sample]]:
        requests = [self._with_usable_parent(request) for request in requests]
        keep = self._kept_cache is not None or any(request.keep for request in requests)
        self._runner.load_adapters()
        cache = self._kept_cache or self._empty_cache()
        self._kept_cache = None  # A call that is interrupted leaves pages held, so its sequences are not used again.
        with without_cudnn():
            samples = sample_with(partial(self._generate, cache), requests, self._device)
        if keep:
            self._kept_cache = cache
        elif not self.keeps_graphs:
            self._runner.drop_graphs()
        return samples

    def _empty_cache(self) -> KVCache:
        if self._fixed_cache:
            self._fixed_cache.clear()
            return self._fixed_cache
        cache = self._runner.new_cache(self._cache_bytes)
        if self._may_keep_graphs and isinstance(cache, VarlenCache):
            self._fixed_cache = cache
        return cache

    def _generate(self, cache: KVCache, generations: Sequence[Generation], guide: GuideState | None) -> None:
        scheduler = Scheduler(cache, generations, guided=guide is not None)
        while scheduler.has_work:
            prefixes, rows = scheduler.admit()
            self._runner.prefill(cache, prefixes)
            suffixes = scheduler.attach(rows)
            self._runner.extend(cache, suffixes)
            most_passes = scheduler.reserve()
            passes = self._runner.decode(cache, scheduler.running, most_passes, guide)
            scheduler.advance(passes)

    def _with_usable_parent(self, request: Request) -> Request:
        """Only a prefix can hold images, so drop a parent unless it agrees with the prompt past them."""
        if not (self._vision and request.images) or request.parent is None:
            return request
        end = self._vision.places(request.prompt, request.images)[-1] + 2
        if np.array_equal(request.parent[:end], request.prompt[:end]):
            return request
        return replace(request, parent=None)
