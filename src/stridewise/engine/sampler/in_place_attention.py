"""Decoding attention for a CPU, where a copy of the pages would take longer than the attention itself.

Each page is multiplied, where it lies, by the queries of all rows that have it: its readers. A read is one reader's use
of one head of a page. Pages with similar numbers of readers form a bucket, which is one batched matmul, and each page
of a bucket is padded to the same number of readers. So reads are numbered by page, then by head, then by reader.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from stridewise.core.arrays import Tokens, as_tokens
from stridewise.engine.sampler.kv_cache import PAGE, KVCache, Page
from stridewise.engine.sampler.paged_attention import PagedLayout, page_table

BLAS_PRODUCTS = 400
"""With fewer products in each matrix, torch.bmm leaves BLAS for a loop that is several times slower."""


class InPlaceLayout(PagedLayout):
    """A layout for one token a row. A query is one row's one KV head, with the group of query heads that it serves."""

    def __init__(self, cache: KVCache, sequences: Sequence[Sequence[Page]]) -> None:
        readers = Counter(page for pages in sequences for page in pages)
        buckets = _buckets(readers)
        cache.arrange(buckets)
        super().__init__(cache, page_table(sequences))

        fewest_readers = math.ceil(BLAS_PRODUCTS / (PAGE * cache.dim))
        padded_readers = [max(fewest_readers, *(readers[page] for page in bucket)) for bucket in buckets]
        self._matrices_by_bucket = [len(bucket) * cache.heads for bucket in buckets]
        self._reads_by_bucket = [
            matrices * count for matrices, count in zip(self._matrices_by_bucket, padded_readers, strict=True)
        ]

        page_counts = as_tokens([len(pages) for pages in sequences])
        has_page = np.arange(self.table.shape[1]) < page_counts[:, None]  # [rows, pages]
        readers_by_slot = np.repeat(padded_readers, [len(bucket) for bucket in buckets])
        reads = _number_reads(self.table, has_page, readers_by_slot, cache.heads)
        self._read_table = torch.from_numpy(reads).flatten(0, 1)
        """Each query's reads, as [queries, pages], with padding after its last page."""

        # The real reads are those that are no padding, in the order of their queries.
        is_real = torch.from_numpy(has_page.repeat(cache.heads, axis=0))  # [queries, pages]
        self._real_queries, self._real_pages = is_real.nonzero().T
        self._real_reads = self._read_table[self._real_queries, self._real_pages]
        self._first_real_of_query = (self._real_pages == 0).nonzero()[:, 0]
        self._query_of_read = torch.zeros(sum(self._reads_by_bucket), dtype=torch.int64)
        self._query_of_read.index_copy_(0, self._real_reads, self._real_queries)
        self._score_orders: tuple[Tensor, Tensor] | None = None

    def _attend(self, query: Tensor, pool: Tensor, scale: float, window: int | None) -> Tensor:
        rows, _, group, dim = query.shape
        pages = self.table.shape[1]
        if self._score_orders is None:
            self._score_orders = self._orders_of_scores(group)
        by_query, by_read = self._score_orders
        keys, values = pool.flatten(1, 2)[:, : sum(self._matrices_by_bucket)].float()  # [slots × heads, PAGE, dim]

        queries = (query.float() * scale).reshape(-1, group * dim)  # [queries, group × dim]
        queries = queries.index_select(0, self._query_of_read)  # [reads, group × dim]
        scores = self._multiply(queries, self._cache.keys(keys).mT)  # [reads, group × PAGE]

        scores = scores.view(-1, PAGE).index_select(0, by_query)
        scores = scores.view(rows, -1, pages * PAGE)  # [rows, heads × group, keys]
        scores += self._mask(slice(0, rows), pages, window, scores.dtype)[:, None]
        weights = scores.softmax(dim=-1)

        weights = weights.view(-1, PAGE).index_select(0, by_read).view(-1, group * PAGE)  # [reads, group × PAGE]
        outputs = self._multiply(weights, values)  # [reads, group × dim]
        summed = embedding_bag(self._real_reads, outputs, self._first_real_of_query, mode="sum")
        return summed.view(query.shape)

    def _multiply(self, per_read: Tensor, per_page: Tensor) -> Tensor:
        """Multiply [reads, group × inner] by the pages' [slots × heads, inner, outer], into [reads, group × outer]."""
        _, inner, outer = per_page.shape
        reads, width = per_read.shape
        result = per_read.new_empty(reads, width // inner * outer)
        lefts = per_read.split(self._reads_by_bucket)
        rights = per_page.split(self._matrices_by_bucket)
        outs = result.split(self._reads_by_bucket)
        for left, right, out in zip(lefts, rights, outs, strict=True):
            matrices = len(right)
            torch.bmm(left.view(matrices, -1, inner), right, out=out.view(matrices, -1, outer))
        return result

    def _orders_of_scores(self, group: int) -> tuple[Tensor, Tensor]:
        """Return the indices that reorder pages of scores from [reads, group] to [queries, group, pages], and back."""
        query_heads = torch.arange(group)
        pages = self.table.shape[1]
        by_query = self._read_table[:, None] * group + query_heads[:, None]
        real_heads = self._real_queries[:, None] * group + query_heads
        by_read = torch.zeros(len(self._query_of_read), group, dtype=torch.int64)
        by_read[self._real_reads] = real_heads * pages + self._real_pages[:, None]
        return by_query.flatten(), by_read.flatten()


def _buckets(readers: Mapping[Page, int]) -> list[list[Page]]:
    """Group the pages with up to 1, 4, 16 and so on readers. The most read come first."""
    by_power: dict[int, list[Page]] = {}
    for page, count in readers.items():
        power_of_four = ((count - 1).bit_length() + 1) // 2
        by_power.setdefault(power_of_four, []).append(page)
    return [by_power[power] for power in sorted(by_power, reverse=True)]


def _number_reads(table: Tokens, has_page: np.ndarray, readers_by_slot: Tokens, heads: int) -> Tokens:
    """Return the number of each read, as [rows, heads, pages]."""
    first_read_by_slot = (np.cumsum(readers_by_slot) - readers_by_slot) * heads
    reader = np.zeros_like(table)
    reader[has_page] = _earlier_equals(table[has_page])
    at_first_head = first_read_by_slot[table] + reader  # [rows, pages]
    head_stride = readers_by_slot[table]  # [rows, pages]
    return at_first_head[:, None] + head_stride[:, None] * np.arange(heads)[:, None]


def _earlier_equals(values: Tokens) -> Tokens:
    """Count, for each entry, the earlier entries with the same value."""
    order = np.argsort(values, kind="stable")
    ordered = values[order]
    counts = np.empty_like(values)
    counts[order] = np.arange(len(values)) - np.searchsorted(ordered, ordered)
    return counts
