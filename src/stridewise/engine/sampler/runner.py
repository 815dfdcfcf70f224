"""The fast sampler's calls of the model. They write to pages that the scheduler has given, and change no batch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from stridewise.core.arrays import Tokens, as_tokens
from stridewise.core.guidance import GuideState
from stridewise.engine.model import varlen
from stridewise.engine.model.attention import AttentionLayout
from stridewise.engine.model.model import Model
from stridewise.engine.model.vision import feature_cache
from stridewise.engine.sampler import decode_linear
from stridewise.engine.sampler.decoder import decoder_for
from stridewise.engine.sampler.decoding_passes import FixedSteps, plain_passes
from stridewise.engine.sampler.kv_cache import KVCache, VarlenCache
from stridewise.engine.sampler.paged_attention import GatheredLayout, PrefillLayout, addresses, page_table
from stridewise.engine.sampler.scheduler import BatchRow, SharedPrefix, Suffix
from stridewise.engine.sampler.token_sampling import LOGIT_ROWS, TokenSampler
from stridewise.engine.sampler.varlen_attention import VarlenLayout, upload_sequences

PREFILL_TOKENS = 2048
"""Prompts go through the model in batches of about this many tokens."""

PIECE_TOKENS = 512
"""A suffix is computed in pieces of at most this many tokens, which bounds the attention mask."""

T = TypeVar("T", SharedPrefix, Suffix)


class ModelRunner:
    def __init__(self, model: Model) -> None:
        self._model = decode_linear.for_decoding(model)
        self._image_features = feature_cache()
        """The features of a tower that trains, valid until the next update. A frozen tower has its own cache."""
        if model.vision and model.vision.cache is None:
            self._model = replace(self._model, vision=replace(model.vision, cache=self._image_features))
        self._decoder = decoder_for(self._model)
        self._fixed_steps = FixedSteps(self._decoder, model.device)

    def refresh(self) -> None:
        """Take the present weights into the same memory, so that the graphs stay."""
        decode_linear.refresh_casts(self._model)
        self._fixed_steps.check_again()
        self._image_features.clear()

    def release(self) -> None:
        """Free all that was computed from the weights."""
        self.drop_graphs()
        decode_linear.free_casts(self._model)
        self._image_features.clear()

    def drop_graphs(self) -> None:
        self._fixed_steps.clear()

    def load_adapters(self) -> None:
        decode_linear.load_adapters(self._model)

    def new_cache(self, size: float) -> KVCache:
        """Return an empty KV cache for this model, of at most `size` bytes."""
        self.drop_graphs()
        layers, heads, dim = self._kv_shape
        kind = VarlenCache if varlen.serves(self._model.device, self._model.dtype, dim, paged=True) else KVCache
        return kind(layers, heads, dim, self._model.dtype, self._model.device, size)

    def prefill(self, cache: KVCache, prefixes: Sequence[SharedPrefix]) -> None:
        """Compute the keys and values of whole prefixes."""
        for batch in _batches(prefixes):
            cache.flush()
            tokens = [prefix.tokens for prefix in batch]
            pages = [prefix.pages or [] for prefix in batch]
            images = [prefix.images for prefix in batch]
            self._model.packed_hidden(PrefillLayout(cache, tokens, pages, has_images=any(images)), images)

    def extend(self, cache: KVCache, suffixes: Sequence[Suffix]) -> None:
        """Compute the keys and values of the tokens that rows do not share with their prefixes."""
        pieces = [piece for suffix in suffixes for piece in suffix.pieces(PIECE_TOKENS)]
        for batch in _batches(pieces):
            cache.flush()
            batch.sort(key=lambda piece: -len(piece.tokens))  # Neighbours of one length attend together.
            self._extend_batch(cache, batch)

    def decode(self, cache: KVCache, rows: Sequence[BatchRow], most_passes: int, guide: GuideState | None) -> int:
        """Draw one token a row in each pass, until the batch has to change. Return the number of passes.

        All inputs are uploaded before the first pass, and the host waits for the device only in `record`.
        """
        cache.flush()
        lengths = as_tokens([row.cached_length for row in rows])
        tokens_left = as_tokens([row.tokens_left for row in rows])
        # A row that reaches its limit before the others goes on writing to the one place after it.
        positions = lengths + np.minimum(np.arange(most_passes)[:, None], tokens_left)  # [passes, rows]
        rotary_positions = positions + self._rotary_shifts(rows)
        pages = [row.pages for row in rows]
        if isinstance(cache, VarlenCache):
            run_pass = self._fixed_steps.passes(cache, pages, positions, rotary_positions)
        else:
            run_pass = plain_passes(self._decoder, cache, pages, positions, rotary_positions)
        tokens = self._upload(as_tokens([row.last_token for row in rows]))  # [rows]
        sampler = TokenSampler([row.generations for row in rows], most_passes, guide, cache.device)

        for index in range(most_passes):
            hidden = run_pass(index, tokens)  # [rows, width]
            tokens = sampler.draw(self._logit_chunks(hidden), hidden)
            if sampler.should_record:
                batch_changed = sampler.record()
                if batch_changed:
                    return index + 1
        return most_passes

    def _extend_batch(self, cache: KVCache, pieces: Sequence[Suffix]) -> None:
        rows = [piece.row for piece in pieces]
        counts = [len(piece.tokens) for piece in pieces]
        lengths = as_tokens([piece.stop for piece in pieces])
        table = page_table([row.pages for row in rows])

        tokens = np.concatenate([piece.tokens for piece in pieces])
        positions = np.concatenate([np.arange(piece.start, piece.stop) for piece in pieces])
        row_of_token = np.repeat(np.arange(len(rows)), counts)
        rotary_positions = positions + self._rotary_shifts(rows)[row_of_token]
        where = addresses(table, row_of_token, positions, cache.page_size)

        inputs = self._upload(np.vstack([tokens, rotary_positions, where]))  # [5, tokens], in one transfer
        layout: AttentionLayout
        if isinstance(cache, VarlenCache):
            layout = VarlenLayout(cache, inputs[3], inputs[4], upload_sequences(counts, lengths, table, cache.device))
        else:
            layout = GatheredLayout(cache, table, counts)
            layout.begin_pass(inputs[2:], lengths)
        self._decoder(inputs[0:1], inputs[1:2], layout)

    def _logit_chunks(self, hidden: Tensor) -> Iterator[Tensor]:
        """Yield the logits of a few rows at a time, so that those of all rows never exist together."""
        for start in range(0, len(hidden), LOGIT_ROWS):
            yield self._model.head(hidden[start : start + LOGIT_ROWS])

    def _rotary_shifts(self, rows: Sequence[BatchRow]) -> Tokens:
        """Return how far each row's rotary positions are from its indices, after images whose positions form a grid."""
        vision = self._model.vision
        if not vision:
            return np.zeros(len(rows), np.int64)
        shifts: dict[SharedPrefix, int] = {}
        for prefix in {row.prefix for row in rows}:
            displacement = vision.displacement(prefix.tokens, prefix.images)
            shifts[prefix] = 0 if displacement is None else displacement[0, -1]
        return as_tokens([shifts[row.prefix] for row in rows])

    def _upload(self, values: Tokens) -> Tensor:
        return torch.from_numpy(values).to(self._model.device)

    @cached_property
    def _kv_shape(self) -> tuple[int, int, int]:
        """The number of layers, the number of KV heads and the size of a head, as one token's pass shows them."""
        probe = _ShapeProbe()
        zero = self._upload(as_tokens([0]))[None]
        self._decoder(zero, zero, probe)
        return probe.shape


class _ShapeProbe:
    """An AttentionLayout that only notes the sizes of the keys that it is given."""

    shape = 0, 0, 0

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        _, heads, _, dim = key.shape
        self.shape = layer + 1, heads, dim
        return query.transpose(1, 2)


def _batches(items: Sequence[T]) -> Iterator[list[T]]:
    """Yield the items in order, in batches of about PREFILL_TOKENS tokens."""
    batches: dict[int, list[T]] = {}
    total = 0
    for item in items:
        total += len(item.tokens)
        batches.setdefault(total // PREFILL_TOKENS, []).append(item)
    yield from batches.values()
