"""The sampler's key-value cache, in float32.

A *lane* holds the keys and values of a beginning that many rows share: a prompt, or a whole earlier response. Each
*row* sees its lane up to a cut, and has a preallocated *tail* for its own tokens. No lane is ever copied per row.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stridewise.engine.draws import places_within
from stridewise.engine.network import Network
from stridewise.engine.packing import Packing
from stridewise.engine.replay import Replay
from stridewise.engine.sight import Images
from stridewise.records import Tokens


class _Prefill(Packing):
    """A Packing that keeps the keys and values which pass through it."""

    def __init__(self, sequences: Sequence[Tokens], device: torch.device) -> None:
        super().__init__([(sequence, []) for sequence in sequences], device)
        self.layers: list[Tensor] = []

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        self.layers.append(torch.stack([key[0].float(), value[0].float()]))
        return super().attend(layer, query, key, value, scale, window)


def prefill(network: Network, sequences: Sequence[Tokens], images: Sequence[Images] = ()) -> list[Tensor]:
    """Each sequence's keys and values: [layers, 2, heads, tokens, dim]."""
    layout = _Prefill(sequences, network.device)
    network.packed_hidden(layout, images)
    return list(torch.stack(layout.layers).split([len(sequence) for sequence in sequences], dim=3))


def stretch(device: torch.device) -> int:
    """For so many tokens a pass keeps its shapes, by padding. Only a CUDA graph gains by that."""
    return 128 if device.type == "cuda" else 0


class DecodeCache:
    """Rows begin with their suffixes padded on the left, so all tails are equally long."""

    def __init__(
        self,
        lanes: Sequence[Tensor],
        lane: Tokens,
        cut: Tokens,
        padding: Tokens,
        shift: Tokens,
        members: Tokens,
        most_tokens: int,
    ) -> None:
        """`lane`, `cut`, `padding`, `shift` and `members` have an entry for each of the first rows.

        `shift` is how far a row's rotary positions are from its indices, after images whose positions form a grid.
        A row branches into as many as it has `members`, at most.
        """
        layers, _, heads, _, dim = lanes[0].shape
        self._lanes = lanes[0].new_zeros(layers, 2, len(lanes), heads, max(kv.shape[3] for kv in lanes), dim)
        for index, kv in enumerate(lanes):
            self._lanes[:, :, index, :, : kv.shape[3]] = kv
        self._stretch, self._replay = stretch(self._lanes.device), Replay(self._lanes.device)
        new = lanes[0].new_zeros if self._stretch else lanes[0].new_empty  # padding is read, and must be finite
        self._tails = new(layers, 2, int(members.sum()), heads, most_tokens, dim)
        self._lane, self._cut, self._padding, self._shift = lane, cut, padding, shift
        self._members, self._filled = members, 0
        self._shape = _Shape(0, 0, 0)

    def forward(self, network: Network, tokens: Tokens) -> Tensor:
        """Add [rows, count] tokens to the tails, and return their hidden states."""
        slots = np.arange(self._filled, self._filled + tokens.shape[1])
        self._filled += len(slots)
        if self._filled > self._shape.length:
            self._reshape()
        (rows, width, length), (_, _, lanes, heads, longest, _) = self._shape, self._lanes.shape

        # Each key's index in its row's sequence, or -1 for padding.
        on_lane, on_tail = np.arange(longest), np.arange(length) - self._padding[:, None]
        on_lane = np.where(on_lane < self._cut[:, None], on_lane, -1)
        on_tail = np.where(on_tail >= 0, self._cut[:, None] + on_tail, -1)
        positions = (on_tail[:, slots] + self._shift[:, None]).clip(min=0)
        to_rows = (self._lane[:, None] * heads + np.arange(heads)) * width + places_within(self._lane)[:, None]
        to_lanes = np.zeros(lanes * heads * width, np.int64)
        to_lanes[to_rows.ravel()] = np.arange(to_rows.size)

        def work(tokens: Tensor, positions: Tensor, *indices: Tensor) -> Tensor:
            return network.hidden(tokens, positions, _Pass(self._lanes, self._tails[:, :, :rows, :, :length], *indices))

        by_row = tokens, positions, np.concatenate([on_lane, on_tail], axis=1), on_tail[:, slots], to_rows
        padded = np.arange(rows).clip(max=len(tokens) - 1)
        return self._replay(work, [*(values[padded] for values in by_row), to_lanes, slots])[: len(tokens)]

    def branch(self, parents: Tokens, members: Tokens) -> Tokens:
        """Replace the rows by children of these parents, moving as few tails as can be. Returns each child's row."""
        count = len(parents)
        stays = (places_within(parents) == 0) & (parents < count)
        rows = parents.copy()
        if not stays.all():
            rows[~stays] = np.setdiff1d(np.arange(count), parents[stays])
            tails = self._tails[..., : self._filled, :]
            tails[:, :, self._on_device(rows[~stays])] = tails[:, :, self._on_device(parents[~stays])]
        order = np.argsort(rows)
        self._members, sources = members[order], parents[order]
        self._lane, self._cut, self._padding = self._lane[sources], self._cut[sources], self._padding[sources]
        self._shift = self._shift[sources]
        return rows

    def sequence(self, row: int) -> Tensor:
        """All that a row attends to, as a lane for later requests."""
        lane = self._lanes[:, :, self._lane[row], :, : self._cut[row]]
        return torch.cat([lane, self._tails[:, :, row, :, self._padding[row] : self._filled]], dim=3)

    def _reshape(self) -> None:
        """Drop the lanes that have ended, once they are half, and make room for all that the next stretch may need."""
        used, renumbered = np.unique(self._lane, return_inverse=True)
        if len(used) <= self._lanes.shape[2] // 2:
            self._lanes, self._lane = self._lanes[:, :, self._on_device(used)], renumbered
        more = self._stretch if self._shape.length else 0  # the first pass, over the suffixes, is not repeated
        lanes = np.repeat(self._lane, self._members) if more else self._lane
        self._shape = _Shape(len(lanes), int(np.bincount(lanes).max()), min(self._filled + more, self._tails.shape[4]))
        self._replay.forget()

    def _on_device(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._tails.device)


class _Shape(NamedTuple):
    rows: int
    width: int
    """The most rows on one lane."""
    length: int
    """Of the tails."""


@dataclass(frozen=True)
class _Pass:
    """The Layout of one pass of decoding."""

    lanes: Tensor
    tails: Tensor
    keys: Tensor
    """[rows, lane + tail]: the index of each in its sequence, or -1."""
    queries: Tensor
    """[rows, count]: the same."""
    to_rows: Tensor
    to_lanes: Tensor
    """The maps between [rows, heads] and [lanes, heads, rows of a lane], both flattened."""
    slots: Tensor
    """Where in the tails the new keys and values go."""
    biases: dict[int | None, Tensor] = field(default_factory=dict, init=False)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        rows, query_heads, count, dim = query.shape
        keys, values = self.tails[layer]
        keys.index_copy_(2, self.slots, key.float())
        values.index_copy_(2, self.slots, value.float())
        lane_keys, lane_values = self.lanes[layer].flatten(1, 2)

        query = (query.float() * scale).reshape(self.to_rows.numel(), -1, dim)  # grouped heads are further queries
        scores = torch.cat([self._by_lane(query, lane_keys.mT), torch.bmm(query, keys.flatten(0, 1).mT)], dim=-1)
        scores.view(rows, query_heads, count, -1).add_(self._bias(window))
        on_lane, on_tail = scores.softmax(dim=-1).split([lane_keys.shape[1], keys.shape[2]], dim=-1)
        output = self._by_lane(on_lane, lane_values).baddbmm_(on_tail, values.flatten(0, 1))
        return output.view(rows, query_heads, count, dim).transpose(1, 2)

    def _by_lane(self, per_row: Tensor, per_lane: Tensor) -> Tensor:
        """Multiply each row's [m, a] by its lane's [a, b]. A lane's rows go in one product, which reads it once."""
        _, m, a = per_row.shape
        width = len(self.to_lanes) // len(per_lane)
        product = torch.bmm(per_row.index_select(0, self.to_lanes).view(len(per_lane), width * m, a), per_lane)
        return product.view(len(self.to_lanes), m, per_lane.shape[2]).index_select(0, self.to_rows.ravel())

    def _bias(self, window: int | None) -> Tensor:
        if window not in self.biases:
            keys, queries = self.keys[:, None, None, :], self.queries[:, None, :, None]
            seen = (keys >= ((queries - window + 1).clamp(min=0) if window else 0)) & (keys <= queries)
            # Finite, so that a padding query, which sees nothing, gives numbers that no one reads instead of NaN.
            self.biases[window] = ~seen * -1e30
        return self.biases[window]
