"""AttentionLayouts that write to the KV cache and attend to its pages. All rows' tokens lie end to end.

In shapes, `heads` are the KV heads, and `group` is the number of query heads that each of them serves.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from stridewise.core.arrays import Tokens
from stridewise.engine.model.packing import Packing
from stridewise.engine.sampler.kv_cache import PAGE, KVCache, Page, pages_for

CPU_BLOCK_PAGES = 256
"""A CPU gathers this many pages at once, so that their copy fits its own cache."""

FEWEST_BLOCK_PAGES = 4096
"""Any other device gathers as many pages at once as the KV cache holds, and at least this many."""


def page_table(sequences: Sequence[Sequence[Page]]) -> Tokens:
    """Return the slots as [rows, pages]. The padding is slot 0, which the causal mask hides."""
    table = np.zeros((len(sequences), max(map(len, sequences))), np.int64)
    for row, pages in enumerate(sequences):
        table[row, : len(pages)] = [page.slot for page in pages]
    return table


def addresses(table: Tokens, rows: Tokens, positions: Tokens, page_size: int) -> Tokens:
    """Return the tokens' positions, their pages' slots and their offsets within those pages, as [3, ...]."""
    slots = table[rows, positions // page_size]
    offsets = positions % page_size
    return np.stack([positions, slots, offsets])


class PrefillLayout(Packing):
    """Whole sequences that attend to themselves as in the learner, and store their keys and values."""

    def __init__(
        self, cache: KVCache, sequences: Sequence[Tokens], pages: Sequence[Sequence[Page]], has_images: bool
    ) -> None:
        super().__init__([(sequence, []) for sequence in sequences], cache.device, has_images)
        self._cache = cache
        lengths = [len(sequence) for sequence in sequences]
        row_of_token = np.repeat(np.arange(len(sequences)), lengths)
        positions = np.concatenate([np.arange(length) for length in lengths])
        _, slots, offsets = addresses(page_table(pages), row_of_token, positions, cache.page_size)
        where = np.stack([np.concatenate(self.prompts), slots, offsets])
        self._places, self._slots, self._offsets = torch.from_numpy(where).to(cache.device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        every_key = key.index_select(2, self._places)  # Each sequence's pages get the tokens that it shares too.
        every_value = value.index_select(2, self._places)
        self._cache.write(layer, self._slots, self._offsets, every_key, every_value)
        return super().attend(layer, query, key, value, scale, window)


class PagedLayout:
    """Rows that append tokens to their pages. One layout serves many passes."""

    def __init__(self, cache: KVCache, table: Tokens) -> None:
        self.table = table
        self._cache = cache
        self._key_positions = torch.arange(table.shape[1] * PAGE, device=cache.device)
        self._masks: dict[tuple[int, int | None], Tensor] = {}
        """The present pass's masks, by their first token and their window."""

    def begin_pass(self, where: Tensor, lengths: Tokens) -> None:
        """Take the `addresses` of the pass's tokens as [3, tokens], and each row's length with those tokens."""
        self._positions, self._slots, self._offsets = where
        self._lengths = lengths
        self._masks.clear()

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        pool = self._cache.write(layer, self._slots, self._offsets, key, value)
        grouped_query = query[0].transpose(0, 1).unflatten(1, (self._cache.heads, -1))
        output = self._attend(grouped_query, pool, scale, window)
        return output.flatten(1, 2)[None]

    def _attend(self, query: Tensor, pool: Tensor, scale: float, window: int | None) -> Tensor:
        """Map queries of [tokens, heads, group, dim] to outputs of that shape. `pool` is one layer of the cache."""
        raise NotImplementedError

    def _mask(self, tokens: slice, pages: int, window: int | None, dtype: torch.dtype) -> Tensor:
        """Return the additive causal mask as [tokens, keys]. All layers with one window share it."""
        if (tokens.start, window) not in self._masks:
            key_positions = self._key_positions[: pages * PAGE]
            query_positions = self._positions[tokens, None]
            masked = key_positions > query_positions
            if window:
                masked |= key_positions <= query_positions - window
            self._masks[tokens.start, window] = torch.where(masked, -torch.inf, 0.0).to(dtype)
        return self._masks[tokens.start, window]


@dataclass(frozen=True)
class _Block:
    """Neighbouring rows with equally many tokens in a pass, which attend in one kernel."""

    rows: slice
    tokens: slice


class GatheredLayout(PagedLayout):
    """A layout that copies the rows' pages side by side for SDPA, where `varlen_attn` cannot serve."""

    def __init__(self, cache: KVCache, table: Tokens, counts: Sequence[int]) -> None:
        """`counts` has each row's number of tokens in a pass."""
        super().__init__(cache, table)
        index = table[:, None, :] * cache.heads + np.arange(cache.heads)[:, None]
        self._index = torch.from_numpy(index).to(cache.device)
        """The place of each head of each page among the pool's slots × heads, as [rows, heads, pages]."""
        self._flat_indices: dict[tuple[int, int], Tensor] = {}
        """The parts of the index that have been used, by a block's first row and its number of pages."""
        block_pages = CPU_BLOCK_PAGES if cache.device.type == "cpu" else max(cache.capacity, FEWEST_BLOCK_PAGES)
        self._blocks = list(_blocks(counts, most_rows=max(1, block_pages // table.shape[1])))

    def _attend(self, query: Tensor, pool: Tensor, scale: float, window: int | None) -> Tensor:
        outputs = [self._attend_block(block, query, pool, scale, window) for block in self._blocks]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _attend_block(self, block: _Block, query: Tensor, pool: Tensor, scale: float, window: int | None) -> Tensor:
        _, heads, group, dim = query.shape
        rows = block.rows.stop - block.rows.start
        pages = pages_for(int(self._lengths[block.rows].max()))
        dtype = torch.float32 if pool.device.type == "cpu" else pool.dtype  # A CPU's attention is slower in bfloat16.

        keys, values = pool.flatten(1, 2).index_select(1, self._flat_index(block.rows, pages)).to(dtype)
        keys = self._cache.keys(keys).reshape(rows, heads, -1, dim)  # [rows, heads, keys, dim]
        values = values.view(rows, heads, -1, dim)

        # The query heads of one KV head count as further queries.
        queries = query[block.tokens].unflatten(0, (rows, -1))  # [rows, tokens, heads, group, dim]
        queries = queries.transpose(1, 2).flatten(2, 3).to(dtype)  # [rows, heads, tokens × group, dim]
        mask = self._mask(block.tokens, pages, window, dtype).unflatten(0, (rows, 1, -1))  # [rows, 1, tokens, keys]
        if mask.shape[2] > 1:
            mask = mask.repeat_interleave(group, dim=2)

        output = scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
        return output.unflatten(2, (-1, group)).transpose(1, 2).flatten(0, 1)

    def _flat_index(self, rows: slice, pages: int) -> Tensor:
        if (rows.start, pages) not in self._flat_indices:
            self._flat_indices[rows.start, pages] = self._index[rows, :, :pages].flatten()
        return self._flat_indices[rows.start, pages]


def _blocks(counts: Sequence[int], most_rows: int) -> Iterator[_Block]:
    first_tokens = [0, *accumulate(counts)]
    for _, neighbours in groupby(range(len(counts)), key=lambda row: counts[row]):
        rows = list(neighbours)
        for start in rows[::most_rows]:
            stop = min(start + most_rows, rows[-1] + 1)
            yield _Block(rows=slice(start, stop), tokens=slice(first_tokens[start], first_tokens[stop]))
