"""Paged attention through `varlen_attn`, which reads the KV cache where it lies."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from stridewise.core.arrays import Tokens
from stridewise.engine.model import varlen
from stridewise.engine.sampler.kv_cache import KVCache


@dataclass(frozen=True)
class VarlenLayout:
    """An AttentionLayout for one pass of rows that append tokens to their pages in a VarlenCache."""

    cache: KVCache
    slots: Tensor
    offsets: Tensor
    """The place to which each token is written, as [tokens]."""
    sequences: varlen.Sequences

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        pool = self.cache.write(layer, self.slots, self.offsets, key, value)
        keys, values = pool.transpose(2, 3)  # [slots, page_size, heads, dim]
        queries = query[0].transpose(0, 1).to(pool.dtype)  # [tokens, query heads, dim]
        return varlen.attend(queries, keys, values, self.sequences, scale, window)[None]


def paged_sequences(query_starts: Tensor, most_queries: int, lengths: Tensor, table: Tensor) -> varlen.Sequences:
    """Describe rows by tensors of int32. Their `lengths` count the tokens of the pass."""
    return varlen.Sequences(
        query_starts=query_starts,
        key_starts=query_starts,
        most_queries=most_queries,
        most_keys=table.shape[1] * varlen.PAGE,
        key_counts=lengths,
        page_table=table,
    )


def upload_sequences(counts: Sequence[int], lengths: Tokens, table: Tokens, device: torch.device) -> varlen.Sequences:
    """Describe rows that have `counts` tokens in the pass."""

    def upload(values: Sequence[int] | Tokens) -> Tensor:
        return torch.from_numpy(np.array(values, np.int32)).to(device)

    query_starts = upload([0, *accumulate(counts)])
    return paged_sequences(query_starts, max(counts), upload(lengths), upload(table))
