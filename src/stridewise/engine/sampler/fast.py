"""This sampler runs the fast path in the training process.

A prompt is prefilled once however many continue it. Continuations share one row for as long as they agree, and a row
leaves the batch when they end.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from stridewise.core.types import Request, Sample, Tokens, as_tokens
from stridewise.engine.cpu.memory import catch_oom
from stridewise.engine.model.model import Model
from stridewise.engine.model.vision import feature_cache
from stridewise.engine.sampler import decode_linear
from stridewise.engine.sampler.kv_cache import DecodeCache, prefill
from stridewise.engine.sampler.scheduler import DecodeBatch, PrefixKey, SplitRequest, schedule
from stridewise.engine.sampler.token_sampling import TokenSampler, scored

PREFILL_TOKENS = 2048
"""Prompts go through the model in batches of about this many tokens."""


class FastSampler:
    def __init__(self, model: Model, cache_gb: float | None) -> None:
        self._model = decode_linear.for_decoding(model)
        self._features = feature_cache()
        """The features of a tower that trains are valid until the next update. A frozen tower has its own cache."""
        if model.vision and model.vision.cache is None:
            self._model = replace(self._model, vision=replace(model.vision, cache=self._features))
        on_cuda = model.device.type == "cuda"
        default = torch.cuda.get_device_properties(model.device).total_memory / 4 if on_cuda else 2 * 2**30
        self._bytes = cache_gb * 2**30 if cache_gb else default
        self._prefix_cache: LRUCache[PrefixKey, Tensor] = LRUCache(self._bytes, getsizeof=lambda kv: kv.nbytes)
        """This keeps the KV of ended continuations, in as much memory again as a batch gets."""

    def refresh(self) -> None:
        """Drop all that was computed from the previous weights."""
        decode_linear.refresh(self._model)
        self._prefix_cache.clear()
        self._features.clear()

    @torch.inference_mode()
    @catch_oom("sample", "Lower cache_gb or --max-new-tokens.")
    def sample(self, requests: Sequence[Request]) -> list[list[Sample]]:
        kinds = [(request.given is None, id(request.guide)) for request in requests]
        streams = {
            kind: self._run([request for request, its in zip(requests, kinds, strict=True) if its == kind])
            for kind in set(kinds)
        }
        return [[next(streams[kind]) for _ in range(r.count)] for r, kind in zip(requests, kinds, strict=True)]

    def _run(self, alike: Sequence[Request]) -> Iterator[Sample]:
        capacity = int(self._bytes // self._one_token.nbytes)
        for batch in schedule([self._with_usable_parent(request) for request in alike], capacity):
            yield from self._decode(batch) if alike[0].given is None else self._score(batch)

    def _with_usable_parent(self, request: Request) -> Request:
        """Only the prefix KV can hold images, so drop a parent unless it agrees with the prompt past them."""
        vision = self._model.vision
        if not (vision and request.images) or request.parent is None:
            return request
        end = vision.places(request.prompt, request.images)[-1] + 2
        return request if np.array_equal(request.parent[:end], request.prompt[:end]) else replace(request, parent=None)

    def _shift(self, start: SplitRequest) -> int:
        vision = self._model.vision
        moved = vision.displacement(start.prefix, start.request.images) if vision else None
        return 0 if moved is None else int(moved[0, -1])

    def _score(self, batch: DecodeBatch) -> list[Sample]:
        """Score the given tokens in one pass over the suffixes, which end in them."""
        cache, feed = self._open([start for start, _ in batch], most_rows=len(batch), more_tokens=0)
        hidden, requests = cache.forward(self._model, feed), [start.request for start, _ in batch]
        ends = [states[-len(r.given) :] for states, r in zip(hidden, requests, strict=True) if r.given is not None]
        samples: list[Sample] = []
        for start in range(0, len(ends), 64):
            chunk = ends[start : start + 64]
            logits = self._model.head(torch.cat(chunk)).split([len(end) for end in chunk])
            samples += map(scored, logits, requests[start : start + 64])
        return samples

    def _decode(self, batch: DecodeBatch) -> list[Sample]:
        first_rows = {start: row for row, start in enumerate(dict.fromkeys(start for start, _ in batch))}
        longest = max(start.request.max_new_tokens for start in first_rows)
        cache, feed = self._open(list(first_rows), most_rows=len(batch), more_tokens=longest)
        sampler = TokenSampler([(start.request, index) for start, index in batch])
        rows = as_tokens([first_rows[start] for start, _ in batch])
        while True:
            live, hidden = sampler.live, cache.forward(self._model, feed)[:, -1]
            tokens, going = sampler.advance(hidden, partial(self._logits, hidden), rows)
            for ended, row in zip(live[~going].tolist(), rows[~going].tolist(), strict=True):
                if (request := batch[ended][0].request).keep and (kv := cache.sequence(row)).nbytes <= self._bytes:
                    whole = np.concatenate([request.prompt, sampler.samples[ended].tokens[:-1]])
                    self._prefix_cache[whole.tobytes(), request.images] = kv
            if not going.any():
                return [sampler.samples[continuation] for continuation in range(len(batch))]
            # A child is a row and the token sampled in it, so continuations that agree keep sharing a row.
            children, child_of = np.unique(rows[going] << 32 | tokens[going], return_inverse=True)
            child_rows = cache.fork(children >> 32)
            rows, feed = child_rows[child_of], (children & 0xFFFFFFFF)[np.argsort(child_rows), None]

    def _logits(self, hidden: Tensor, rows: slice) -> Tensor:
        return self._model.head(hidden[rows])

    def _open(self, starts: Sequence[SplitRequest], most_rows: int, more_tokens: int) -> tuple[DecodeCache, Tokens]:
        """Return a KV cache with a row for each request, and the suffixes to feed it."""
        prefixes = {start.key: start.prefix for start in starts}
        numbers = {key: number for number, key in enumerate(prefixes)}
        width = max(len(start.suffix) for start in starts)
        padding = as_tokens([width - len(start.suffix) for start in starts])
        cache = DecodeCache(
            self._prefixes(prefixes),
            as_tokens([numbers[start.key] for start in starts]),
            as_tokens([start.cut for start in starts]),
            padding,
            as_tokens([self._shift(start) for start in starts]),
            most_rows,
            width + more_tokens,
        )
        return cache, np.stack([np.pad(start.suffix, (pad, 0)) for start, pad in zip(starts, padding, strict=True)])

    def _prefixes(self, wanted: dict[PrefixKey, Tokens]) -> list[Tensor]:
        found = {key: self._prefix_cache[key] for key in wanted if key in self._prefix_cache}
        found[b"", ()] = self._one_token[:, :, :, :0]
        missing = [key for key in wanted if key not in found]
        batches = np.cumsum([len(wanted[key]) for key in missing]) // PREFILL_TOKENS
        for batch in np.unique(batches):
            keys = [missing[place] for place in np.flatnonzero(batches == batch)]
            filled = prefill(self._model, [wanted[key] for key in keys], [images for _, images in keys])
            found.update(zip(keys, filled, strict=True))
        return [found[key] for key in wanted]

    @cached_property
    def _one_token(self) -> Tensor:
        """The KV of one token shows the shape and size of this model's cache."""
        return prefill(self._model, [as_tokens([0])])[0]
