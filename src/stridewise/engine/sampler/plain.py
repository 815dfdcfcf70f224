"""The sampler for architectures off the fast path. The model's own forward pass gives the logits, and we draw.

A batch fits the cache at its full length. Each of its prompts is computed once, and a row leaves it when it ends.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch

from stridewise.core.arrays import as_tokens
from stridewise.core.guidance import GuideState
from stridewise.core.samples import Request, Sample
from stridewise.engine.cpu.memory import catch_oom
from stridewise.engine.model.agreement import agrees
from stridewise.engine.model.model import Model
from stridewise.engine.model.packing import without_cudnn
from stridewise.engine.sampler import decode_linear
from stridewise.engine.sampler.generation import Generation, sample_with
from stridewise.engine.sampler.plain_batch import PlainBatch
from stridewise.engine.sampler.plain_cache import CacheTraits, cache_traits
from stridewise.engine.sampler.scheduler import MOST_ROWS
from stridewise.engine.sampler.token_sampling import TokenSampler

PASSES_PER_UPLOAD = 256
"""The random numbers are uploaded for at most this many passes, since a row that ends makes them useless."""


class PlainSampler:
    keeps_graphs = False

    def __init__(self, model: Model, cache_bytes: float) -> None:
        self._model = model
        self._decoding: Model | None = None
        """The model that samples, from the first call on."""
        self._cache_bytes = cache_bytes
        self._context = getattr(model.module.config.get_text_config(), "max_position_embeddings", None) or np.inf

    def refresh(self) -> None:
        """Let later samples come from the present weights."""
        self.release()

    def release(self) -> None:
        """Free the copies of the trained weights."""
        if self._decoding:
            decode_linear.free_casts(self._decoding)

    @torch.no_grad()
    @catch_oom("sample", "Lower cache_gb or --max-new-tokens.")
    def sample(self, requests: Sequence[Request]) -> list[list[Sample]]:
        return sample_with(self._generate, requests, self._model.device)

    @property
    def _decoder(self) -> Model:
        self._decoding = self._decoding or _for_decoding(self._model)
        return self._decoding

    @cached_property
    def _cache(self) -> CacheTraits:
        return cache_traits(self._decoder)

    def _generate(self, generations: Sequence[Generation], guide: GuideState | None) -> None:
        with self._model.autocast(), without_cudnn():  # Autocast keeps its casts of the weights until it ends.
            for rows in self._batches(generations):
                self._generate_batch(rows, guide)

    def _batches(self, generations: Sequence[Generation]) -> Iterator[list[Generation]]:
        """Yield batches with prompts of similar lengths, the shortest first."""
        batch: list[Generation] = []
        passes = 0
        for generation in sorted(generations, key=_prompt_length):
            passes = max(passes, generation.tokens_left)
            if batch and not self._has_room(batch, _prompt_length(generation), passes):
                yield batch
                batch = []
                passes = generation.tokens_left
            batch.append(generation)
        if batch:
            yield batch

    def _has_room(self, batch: Sequence[Generation], width: int, passes: int) -> bool:
        """Say whether a prompt of `width` tokens can join the batch, if all its rows then run for `passes` passes."""
        if not self._cache.can_batch:
            return False
        if not self._cache.can_pad and width != _prompt_length(batch[0]):
            return False
        rows = len(batch) + 1
        length = width + passes
        size = rows * (self._cache.row_bytes + length * self._cache.token_bytes)
        return rows <= MOST_ROWS and length <= self._context and size <= self._cache_bytes

    def _generate_batch(self, rows: Sequence[Generation], guide: GuideState | None) -> None:
        batch = self._prefill(rows)
        while True:
            tokens = self._decode(batch, rows, guide)
            running = [number for number, row in enumerate(rows) if not row.sample]
            if not running:
                return
            if self._cache.can_select and len(running) < len(rows):
                batch.select(running)
                tokens = tokens[running]
                rows = [rows[number] for number in running]
            batch.advance(tokens)

    def _prefill(self, rows: Sequence[Generation]) -> PlainBatch:
        prompts = [row.request.prompt for row in rows]
        if not self._cache.can_select:
            return PlainBatch(self._decoder, prompts, self._cache.is_usable)
        distinct = {prompt.tobytes(): prompt for prompt in prompts}
        numbers = {key: number for number, key in enumerate(distinct)}
        batch = PlainBatch(self._decoder, list(distinct.values()), self._cache.is_usable)
        batch.select([numbers[prompt.tobytes()] for prompt in prompts])
        return batch

    def _decode(self, batch: PlainBatch, rows: Sequence[Generation], guide: GuideState | None) -> torch.Tensor:
        """Draw until a row ends or the uploaded numbers do. Return the last tokens, which the batch still lacks."""
        device = self._model.device
        passes = min(PASSES_PER_UPLOAD, max(row.tokens_left for row in rows if not row.sample))
        sampler = TokenSampler([[row] for row in rows], passes, guide, device)
        while True:
            with torch.autocast(device.type, enabled=False):
                tokens = sampler.draw([batch.logits], batch.hidden)
                has_ended = sampler.should_record and sampler.record()
            passes -= 1
            if has_ended or not passes:
                return tokens
            batch.advance(tokens)


def _for_decoding(model: Model) -> Model:
    """On a CPU, take the fast sampler's linear layers. A model that reads its layers' weights itself keeps its own."""
    if model.device.type != "cpu":
        return model

    def logits_of(candidate: Model) -> list[torch.Tensor]:
        return [PlainBatch(candidate, [as_tokens([1, 2, 3])], use_cache=False).logits]

    with torch.autocast("cpu", model.dtype, enabled=model.dtype != torch.float32, cache_enabled=False):
        expected = logits_of(model)
    converted = decode_linear.for_decoding(model)
    return converted if agrees(lambda: logits_of(converted), expected, model.dtype) else model


def _prompt_length(generation: Generation) -> int:
    return len(generation.request.prompt)
