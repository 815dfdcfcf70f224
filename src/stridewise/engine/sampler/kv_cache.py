"""The sampler keeps its KV cache in float32.

The prefix KV belongs to tokens that many rows share: a prompt, or a whole earlier response. Each row attends to its
prefix up to a cut, and has a preallocated suffix KV for its own tokens. No prefix is ever copied per row.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stridewise.core.types import Tokens
from stridewise.engine.model.model import Model
from stridewise.engine.model.packing import Packing
from stridewise.engine.model.vision import Images
from stridewise.engine.sampler.token_sampling import places_within


class _PrefillLayout(Packing):
    """This layout keeps the keys and values that pass through it."""

    def __init__(self, sequences: Sequence[Tokens], device: torch.device) -> None:
        super().__init__([(sequence, []) for sequence in sequences], device)
        self.layers: list[Tensor] = []

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        self.layers.append(torch.stack([key[0].float(), value[0].float()]))
        return super().attend(layer, query, key, value, scale, window)


def prefill(model: Model, sequences: Sequence[Tokens], images: Sequence[Images] = ()) -> list[Tensor]:
    """Return each sequence's keys and values, as [layers, 2, heads, tokens, dim]."""
    layout = _PrefillLayout(sequences, model.device)
    model.packed_hidden(layout, images)
    return list(torch.stack(layout.layers).split([len(sequence) for sequence in sequences], dim=3))


class DecodeCache:
    """Decoding uses this AttentionLayout. Suffixes are padded on the left, so they are all equally long."""

    def __init__(
        self,
        prefixes: Sequence[Tensor],
        prefix: Tokens,
        cut: Tokens,
        padding: Tokens,
        shift: Tokens,
        most_rows: int,
        most_tokens: int,
    ) -> None:
        """`prefix`, `cut`, `padding` and `shift` have an entry for each of the first rows.

        `shift` is how far a row's rotary positions are from its indices, after images whose positions form a grid.
        """
        layers, _, self._heads, _, dim = prefixes[0].shape
        self._prefix_kv = prefixes[0].new_zeros(
            layers, 2, len(prefixes), self._heads, max(kv.shape[3] for kv in prefixes), dim
        )
        for index, kv in enumerate(prefixes):
            self._prefix_kv[:, :, index, :, : kv.shape[3]] = kv
        self._suffix_kv = prefixes[0].new_empty(layers, 2, most_rows, self._heads, most_tokens, dim)
        self._prefix_of, self._cut, self._padding, self._shift = prefix, cut, padding, shift
        self._filled = self._new = 0
        self._biases: dict[int | None, Tensor] = {}
        self._index_rows()

    def forward(self, model: Model, tokens: Tokens) -> Tensor:
        """Append [rows, count] tokens to the suffixes, and return their hidden states."""
        self._new = tokens.shape[1]
        self._filled += self._new
        self._biases.clear()
        positions = (self._suffix_positions()[:, -self._new :] + self._shift[:, None]).clip(min=0)
        return model.hidden(self._on_device(tokens), self._on_device(positions), self)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        rows, query_heads, count, dim = query.shape
        keys, values = self._suffix_kv[layer, :, :rows, :, : self._filled]
        keys[:, :, -count:], values[:, :, -count:] = key, value
        prefix_keys, prefix_values = self._prefix_kv[layer].flatten(1, 2)

        query = (query.float() * scale).reshape(rows * self._heads, -1, dim)  # Grouped heads count as more queries.
        scores = torch.cat([self._by_prefix(query, prefix_keys.mT), torch.bmm(query, keys.flatten(0, 1).mT)], dim=-1)
        scores.view(rows, query_heads, count, -1).add_(self._bias(window))
        on_prefix, on_suffix = scores.softmax(dim=-1).split([prefix_keys.shape[1], self._filled], dim=-1)
        output = self._by_prefix(on_prefix, prefix_values).baddbmm_(on_suffix, values.flatten(0, 1))
        return output.view(rows, query_heads, count, dim).transpose(1, 2)

    def fork(self, parents: Tokens) -> Tokens:
        """Replace the rows by children of these parents, copying as little as possible, and return each child's row."""
        count = len(parents)
        if count == len(self._prefix_of) and np.array_equal(parents, np.arange(count)):
            return parents
        stays = (places_within(parents) == 0) & (parents < count)
        rows = parents.copy()
        rows[~stays] = np.setdiff1d(np.arange(count), parents[stays])
        suffix_kv = self._suffix_kv[..., : self._filled, :]
        suffix_kv[:, :, self._on_device(rows[~stays])] = suffix_kv[:, :, self._on_device(parents[~stays])]
        sources = parents[np.argsort(rows)]
        self._prefix_of, self._cut, self._padding = self._prefix_of[sources], self._cut[sources], self._padding[sources]
        self._shift = self._shift[sources]
        used, renumbered = np.unique(self._prefix_of, return_inverse=True)
        if len(used) <= self._prefix_kv.shape[2] // 2:
            self._prefix_kv, self._prefix_of = self._prefix_kv[:, :, self._on_device(used)], renumbered
        self._index_rows()
        return rows

    def sequence(self, row: int) -> Tensor:
        """Return all the KV that a row attends to, as a prefix for later requests."""
        prefix = self._prefix_kv[:, :, self._prefix_of[row], :, : self._cut[row]]
        return torch.cat([prefix, self._suffix_kv[:, :, row, :, self._padding[row] : self._filled]], dim=3)

    def _by_prefix(self, per_row: Tensor, per_prefix: Tensor) -> Tensor:
        """Multiply each row's [m, a] by its prefix's [a, b]. A prefix's rows share one matmul, which reads it once."""
        _, m, a = per_row.shape
        width = len(self._to_prefixes) // len(per_prefix)
        result = torch.bmm(per_row.index_select(0, self._to_prefixes).view(len(per_prefix), width * m, a), per_prefix)
        return result.view(len(self._to_prefixes), m, per_prefix.shape[2]).index_select(0, self._to_rows)

    def _index_rows(self) -> None:
        """Build the maps between [rows, heads] and [prefixes, heads, rows of a prefix], both flattened."""
        places, heads = places_within(self._prefix_of), np.arange(self._heads)
        width = int(places.max()) + 1
        to_rows = ((self._prefix_of[:, None] * self._heads + heads) * width + places[:, None]).ravel()
        to_prefixes = np.zeros(self._prefix_kv.shape[2] * self._heads * width, np.int64)
        to_prefixes[to_rows] = np.arange(len(to_rows))
        self._to_rows, self._to_prefixes = self._on_device(to_rows), self._on_device(to_prefixes)

    def _suffix_positions(self) -> Tokens:
        """Return the positions as [rows, filled], with -1 for padding."""
        own = np.arange(self._filled) - self._padding[:, None]
        return np.where(own >= 0, self._cut[:, None] + own, -1)

    def _bias(self, window: int | None) -> Tensor:
        if window not in self._biases:
            prefix, suffix = np.arange(self._prefix_kv.shape[4]), self._suffix_positions()
            keys = np.concatenate([np.where(prefix < self._cut[:, None], prefix, -1), suffix], axis=1)[:, None, None, :]
            queries = suffix[:, None, -self._new :, None]
            seen = (keys >= (np.maximum(queries - window + 1, 0) if window else 0)) & (keys <= queries)
            # The bias is finite, so that a padding query, which attends to nothing, gives unread numbers and not NaN.
            self._biases[window] = self._on_device(np.where(seen, np.float32(0), np.float32(-1e30)))
        return self._biases[window]

    def _on_device(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._suffix_kv.device)
