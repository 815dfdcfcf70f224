"""The decoding passes of one batch, which have one token a row. All their inputs but the tokens are uploaded ahead.

With `varlen_attn`, a batch is padded to one of a few sizes and its page table to a power of two, so that the model's
pass can be a CUDA graph. The output layer, the guide and the draw stay outside it, and so do prompts and their images.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from stridewise.core.arrays import Tokens
from stridewise.engine.sampler.decoder import Decoder
from stridewise.engine.sampler.graphs import Graphs
from stridewise.engine.sampler.in_place_attention import InPlaceLayout
from stridewise.engine.sampler.kv_cache import PADDING_SLOT, KVCache, Page
from stridewise.engine.sampler.paged_attention import GatheredLayout, PagedLayout, addresses, page_table
from stridewise.engine.sampler.varlen_attention import VarlenLayout, paged_sequences

Passes = Callable[[int, Tensor], Tensor]
"""A function from a pass's index and its tokens, as [rows], to its hidden states, as [rows, width]."""

FEWEST_ROWS = 8
FEWEST_PAGES = 4
"""The smallest page table of a FixedStep has this many rows, and this many pages for each."""


def plain_passes(
    decoder: Decoder, cache: KVCache, pages: Sequence[Sequence[Page]], positions: Tokens, rotary_positions: Tokens
) -> Passes:
    """Return passes of just the batch's size, for small pages. Both kinds of positions are [passes, rows]."""
    layout: PagedLayout
    if cache.device.type == "cpu":
        layout = InPlaceLayout(cache, pages)
    else:
        layout = GatheredLayout(cache, page_table(pages), counts=[1] * len(pages))
    where = addresses(layout.table, np.arange(len(pages)), positions, cache.page_size)
    inputs = torch.from_numpy(np.concatenate([rotary_positions[None], where])).to(cache.device)
    rotary_by_pass = inputs[:1].transpose(0, 1)  # [passes, 1, rows]
    where_by_pass = inputs[1:].transpose(0, 1)  # [passes, 3, rows]

    def run(index: int, tokens: Tensor) -> Tensor:
        layout.begin_pass(where_by_pass[index], lengths=positions[index] + 1)
        return decoder(tokens[None], rotary_by_pass[index], layout)[0]

    return run


class FixedStep:
    """The inputs of a pass at fixed addresses, so that a graph of it serves every batch that fits them."""

    def __init__(self, rows: int, pages: int, device: torch.device) -> None:
        self.tokens = torch.zeros(rows, dtype=torch.int64, device=device)
        self.places = torch.zeros(4, rows, dtype=torch.int64, device=device)
        """Each token's rotary position, its position, its page's slot and its offset within that page."""
        self.table = torch.zeros(rows, pages, dtype=torch.int32, device=device)
        self._query_starts = torch.arange(rows + 1, dtype=torch.int32, device=device)

    def hidden(self, decoder: Decoder, cache: KVCache) -> Tensor:
        rotary_positions, positions, slots, offsets = self.places
        sequences = paged_sequences(self._query_starts, 1, lengths=positions.int() + 1, table=self.table)
        layout = VarlenLayout(cache, slots, offsets, sequences)
        return decoder(self.tokens[None], rotary_positions[None], layout)[0]


class FixedSteps:
    """Passes on one VarlenCache, with each batch padded to one of a few sizes. Each size gets a graph."""

    def __init__(self, decoder: Decoder, device: torch.device) -> None:
        self._decoder = decoder
        self._graphs = Graphs(device)
        self._steps: dict[tuple[int, int], FixedStep] = {}
        self._allocated = 0
        """The size of the pool whose addresses the graphs hold."""

    def clear(self) -> None:
        """Free the graphs. They hold the addresses of the cache and the cast weights, and must not outlive those."""
        self._graphs.clear()
        self._steps.clear()

    def check_again(self) -> None:
        self._graphs.check_again()

    def passes(
        self, cache: KVCache, pages: Sequence[Sequence[Page]], positions: Tokens, rotary_positions: Tokens
    ) -> Passes:
        """Return a batch's passes, valid until the next call. Both kinds of positions are [passes, rows]."""
        if cache.allocated != self._allocated:
            self.clear()
            self._allocated = cache.allocated
        table = page_table(pages)
        rows, width = table.shape
        size = _padded_rows(rows), max(FEWEST_PAGES, _power_of_two(width))
        if size not in self._steps:
            self._steps[size] = FixedStep(*size, cache.device)
        step = self._steps[size]

        # A row of padding reads the first token of the pool, and writes where no row reads.
        padded_table = np.zeros(size, np.int32)
        padded_table[:rows, :width] = table
        step.table.copy_(torch.from_numpy(padded_table))
        places = np.zeros((len(positions), *step.places.shape), np.int64)
        places[:, 0, :rows] = rotary_positions
        places[:, 1:, :rows] = addresses(table, np.arange(rows), positions, cache.page_size).swapaxes(0, 1)
        places[:, 2, rows:] = PADDING_SLOT
        places_by_pass = torch.from_numpy(places).to(cache.device)

        def run(index: int, tokens: Tensor) -> Tensor:
            step.tokens[:rows] = tokens
            step.places.copy_(places_by_pass[index])
            return self._graphs.run(size, partial(step.hidden, self._decoder, cache))[:rows]

        return run


def _padded_rows(rows: int) -> int:
    """Round up to a power of two, or from 192 on also to halfway between two, since matmuls then cost by the row."""
    power = max(FEWEST_ROWS, _power_of_two(rows))
    halfway = power * 3 // 4
    return halfway if 128 < rows <= halfway else power


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
