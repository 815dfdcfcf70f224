"""These AttentionLayouts write to the KV cache and attend to its pages. All rows' tokens lie end to end."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, scaled_dot_product_attention

from stridewise.core.types import Tokens, as_tokens
from stridewise.engine.model.packing import Packing
from stridewise.engine.sampler.kv_cache import PAGE, KVCache, Page, pages_for
from stridewise.engine.sampler.token_sampling import places_within

BLAS_PRODUCTS = 400
"""With fewer products in each matrix, torch.bmm leaves BLAS for a loop that is several times slower."""


def page_table(sequences: Sequence[Sequence[Page]]) -> Tokens:
    """Return the slots as [rows, pages]. The padding is slot 0, which the causal mask hides."""
    table = np.zeros((len(sequences), max(map(len, sequences))), np.int64)
    for row, pages in enumerate(sequences):
        table[row, : len(pages)] = [page.slot for page in pages]
    return table


def addresses(table: Tokens, rows: Tokens, positions: Tokens) -> Tokens:
    """Stack the tokens' positions, their pages' slots, and their offsets within those pages."""
    return np.stack([positions, table[rows, positions // PAGE], positions % PAGE])


class PrefillLayout(Packing):
    """Whole sequences attend to themselves as in the learner, and their keys and values are stored."""

    def __init__(self, kv_cache: KVCache, sequences: Sequence[Tokens], pages: Sequence[Sequence[Page]]) -> None:
        super().__init__([(sequence, []) for sequence in sequences], kv_cache.device)
        rows = np.repeat(np.arange(len(sequences)), [len(sequence) for sequence in sequences])
        where = addresses(page_table(pages), rows, places_within(rows))
        self._cache, (_, self._slots, self._offsets) = kv_cache, torch.from_numpy(where).to(kv_cache.device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        self._cache.write(layer, self._slots, self._offsets, key, value)
        return super().attend(layer, query, key, value, scale, window)


class PagedLayout:
    """Rows append tokens to their pages. One layout serves many passes, and `advance` begins each."""

    def __init__(self, kv_cache: KVCache, table: Tokens) -> None:
        self._cache, self.table = kv_cache, table
        self._biases: dict[tuple[int, int | None], Tensor] = {}
        self._keys = torch.arange(table.shape[1] * PAGE, device=kv_cache.device)

    def advance(self, where: Tensor, lengths: Tokens) -> None:
        """Take the `addresses` of the pass's tokens, and each row's length with them."""
        (self._positions, self._slots, self._offsets), self._lengths = where, lengths
        self._biases.clear()

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        kv = self._cache.write(layer, self._slots, self._offsets, key, value)
        grouped = query[0].transpose(0, 1).unflatten(1, (self._cache.heads, -1))
        return self._attend(grouped, kv, scale, window).flatten(1, 2)[None]

    def _attend(self, query: Tensor, kv: Tensor, scale: float, window: int | None) -> Tensor:
        """The query and the result are [tokens, KV heads, query heads of each, dim]."""
        raise NotImplementedError

    def _bias(self, tokens: slice, pages: int, window: int | None, dtype: torch.dtype) -> Tensor:
        """Return the causal mask as [tokens, keys]. All layers with one window share it."""
        if (tokens.start, window) not in self._biases:
            keys, queries = self._keys[: pages * PAGE], self._positions[tokens, None]
            hidden = (keys > queries) | (keys <= queries - window) if window else keys > queries
            self._biases[tokens.start, window] = torch.where(hidden, -torch.inf, 0.0).to(dtype)
        return self._biases[tokens.start, window]


class GatheredLayout(PagedLayout):
    """It copies the rows' pages side by side for one fused attention kernel, which suits a GPU and prefills."""

    def __init__(self, kv_cache: KVCache, table: Tokens, counts: Sequence[int]) -> None:
        """Each row has `counts` tokens in a pass. Neighbours with equal counts are batched."""
        super().__init__(kv_cache, table)
        heads = kv_cache.heads
        index = torch.from_numpy(table[:, None, :] * heads + np.arange(heads)[:, None]).to(kv_cache.device)
        self._index = cache(lambda start, stop, pages: index[start:stop, :, :pages].flatten())
        # A block's copy fits a CPU's own cache. Elsewhere it is no larger than one layer of the KV cache.
        most = max(1, (256 if kv_cache.device.type == "cpu" else max(kv_cache.capacity, 4096)) // table.shape[1])
        ends = [0, *accumulate(counts)]
        self._blocks: list[tuple[slice, slice]] = []
        for _, same in groupby(range(len(counts)), counts.__getitem__):
            rows = list(same)
            for start in rows[::most]:
                stop = min(start + most, rows[-1] + 1)
                self._blocks.append((slice(start, stop), slice(ends[start], ends[stop])))

    def _attend(self, query: Tensor, kv: Tensor, scale: float, window: int | None) -> Tensor:
        _, heads, group, dim = query.shape
        dtype = torch.float32 if kv.device.type == "cpu" else kv.dtype  # A CPU's attention is slower in bfloat16.
        outputs = []
        for rows, tokens in self._blocks:
            count, pages = rows.stop - rows.start, pages_for(int(self._lengths[rows].max()))
            gathered = kv.flatten(1, 2).index_select(1, self._index(rows.start, rows.stop, pages))
            keys, values = gathered.to(dtype)
            keys, values = self._cache.keys(keys).reshape(count, heads, -1, dim), values.view(count, heads, -1, dim)
            # The query heads of one KV head count as further queries.
            queries = query[tokens].unflatten(0, (count, -1)).transpose(1, 2).flatten(2, 3).to(dtype)
            bias = self._bias(tokens, pages, window, dtype).unflatten(0, (count, 1, -1))
            bias = bias if bias.shape[2] == 1 else bias.repeat_interleave(group, dim=2)
            output = scaled_dot_product_attention(queries, keys, values, bias, scale=scale)
            outputs.append(output.unflatten(2, (-1, group)).transpose(1, 2).flatten(0, 1))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


class InPlaceLayout(PagedLayout):
    """Each row has one token, and each page is multiplied where it lies by the queries of all rows that have it.

    A CPU decodes this way, since a copy of the pages would take it longer than the attention itself. A read is one
    row's use of one head of a page.
    """

    def __init__(self, kv_cache: KVCache, sequences: Sequence[Sequence[Page]]) -> None:
        readers = Counter(page for pages in sequences for page in pages)
        # Pages with up to 1, 4, 16 and so on readers make a batched matmul each, padded to the most readers.
        alike: dict[int, list[Page]] = {}
        for page, count in readers.items():
            alike.setdefault(((count - 1).bit_length() + 1) // 2, []).append(page)
        groups = [alike[size] for size in sorted(alike, reverse=True)]
        kv_cache.arrange(groups)
        super().__init__(kv_cache, page_table(sequences))

        heads, fewest = kv_cache.heads, -(-BLAS_PRODUCTS // (PAGE * kv_cache.dim))
        widths = [max(fewest, *(readers[page] for page in group)) for group in groups]
        self._batches = [len(group) * heads for group in groups]
        self._reads = [batch * width for batch, width in zip(self._batches, widths, strict=True)]
        lengths = as_tokens([len(pages) for pages in sequences])
        used = np.arange(self.table.shape[1]) < lengths[:, None]
        places = np.zeros_like(self.table)
        places[used] = places_within(self.table[used])
        width = np.repeat(widths, [len(group) for group in groups])
        first = (np.cumsum(width) - width) * heads
        reads = (first[self.table] + places)[:, None] + width[self.table][:, None] * np.arange(heads)[:, None]
        self._dense = torch.from_numpy(reads).flatten(0, 1)
        """This has the reads as [rows and heads, pages], with padding."""
        self._owners, self._columns = torch.from_numpy(used.repeat(heads, axis=0)).nonzero().T
        self._real = self._dense[self._owners, self._columns]
        self._starts = (self._columns == 0).nonzero()[:, 0]
        self._queries = torch.zeros(sum(self._reads), dtype=torch.int64).index_copy_(0, self._real, self._owners)
        self._maps: tuple[Tensor, Tensor] | None = None

    def _attend(self, query: Tensor, kv: Tensor, scale: float, window: int | None) -> Tensor:
        rows, _, group, dim = query.shape
        to_rows, to_reads = self._maps = self._maps or self._score_maps(group)
        keys, values = kv.flatten(1, 2)[:, : sum(self._batches)].float()
        queries = (query.float() * scale).reshape(-1, group * dim).index_select(0, self._queries)
        scores = self._by_page(queries, self._cache.keys(keys).mT).view(-1, PAGE).index_select(0, to_rows)
        scores = scores.view(rows, -1, self.table.shape[1] * PAGE)
        scores += self._bias(slice(0, rows), self.table.shape[1], window, scores.dtype)[:, None]
        weights = scores.softmax(dim=-1).view(-1, PAGE).index_select(0, to_reads).view(-1, group * PAGE)
        return embedding_bag(self._real, self._by_page(weights, values), self._starts, mode="sum").view(query.shape)

    def _by_page(self, per_read: Tensor, per_page: Tensor) -> Tensor:
        """Multiply each read's [group, a] by its page's [a, b]. The inputs and the result have a row for each read."""
        _, a, b = per_page.shape
        result = per_read.new_empty(len(per_read), per_read.shape[1] // a * b)
        parts = per_read.split(self._reads), per_page.split(self._batches), result.split(self._reads)
        for left, right, out in zip(*parts, strict=True):
            torch.bmm(left.view(len(right), -1, a), right, out=out.view(len(right), -1, b))
        return result

    def _score_maps(self, group: int) -> tuple[Tensor, Tensor]:
        """Return the maps between a page's scores as [reads, group] and as [rows and heads, group, pages]."""
        heads, pages = torch.arange(group), self.table.shape[1]
        to_reads = torch.zeros(len(self._queries), group, dtype=torch.int64)
        to_reads[self._real] = (self._owners[:, None] * group + heads) * pages + self._columns[:, None]
        return (self._dense[:, None] * group + heads[:, None]).flatten(), to_reads.flatten()
