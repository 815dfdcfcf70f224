"""The HMM's chance that a pattern appears within k more tokens, from automaton state s and hidden state z:

    C_0[s, z] = 1 if s accepts
    C_k[s, z] = Σ_z' T[z, z'] Σ_v B[z', v] C_{k-1}[δ(s, v), z']

The host computes every C_k once, in float64, with B summed over each edge of the automaton. The device needs them all
at once, since each response has its own k. So that memory does not follow the length limit, it gets C_k for each k
up to EXACT, and then for steps of 1/16 of k, between which it interpolates.
"""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from stridewise.core.arrays import Tokens
from stridewise.methods.ctrl_r.automaton import Automaton
from stridewise.methods.ctrl_r.hmm import Hmm
from stridewise.utils.errors import InputError

EXACT = 128
MOST_BYTES = 2**32


def kept_lengths(limit: int) -> list[int]:
    """Return the k whose C_k is kept. Those of a lower limit are the first of them."""
    kept = [0]
    while kept[-1] < limit:
        kept.append(kept[-1] + (1 if kept[-1] < EXACT else kept[-1] // 16))
    return kept


def check_size(automaton: Automaton, hidden_states: int, limit: int) -> None:
    size = 4 * len(kept_lengths(limit)) * len(automaton.moves) * (hidden_states + 1)
    if size > MOST_BYTES:
        raise InputError(
            f"With these patterns, an HMM of {hidden_states:,} states needs {size / 2**30:.1f} GiB of tables, and the "
            f"limit is {MOST_BYTES // 2**30} GiB. Lower ctrl_r.states, or give fewer phrases."
        )


class Chances:
    def __init__(self, hmm: Hmm, automaton: Automaton, device: torch.device) -> None:
        states, classes = automaton.moves.shape
        edges, edge_of = np.unique(np.arange(states)[:, None] * states + automaton.moves, return_inverse=True)
        self._targets = edges % states
        first_edges = np.searchsorted(edges // states, np.arange(states))
        slots = edge_of.reshape(states, classes) - first_edges[:, None]
        targets = np.zeros((states, slots.max() + 1), np.int64)
        np.put_along_axis(targets, slots, automaton.moves, axis=1)
        self.slots = torch.from_numpy(slots).to(device)
        """Which of a state's edges a class takes, as [states, classes]."""
        self.targets = torch.from_numpy(targets).to(device)
        """The target of each of a state's edges, as [states, most edges]."""

        by_class = _counts(automaton.classes, hmm.columns, (classes, len(hmm.emissions))) @ hmm.emissions
        self._mass = _counts(edge_of.ravel(), np.tile(np.arange(classes), states), (len(edges), classes)) @ by_class
        self._by_state = _counts(edges // states, np.arange(len(edges)), (states, len(edges)))
        self._transitions = hmm.transitions
        self._latest = np.repeat(automaton.complete[:, None], len(hmm.initial), axis=1).astype(np.float64)
        self._values = torch.empty(0, states, len(hmm.initial) + 1, dtype=torch.float32, device=device)
        """For each kept k and each s, what `within` returns, side by side."""
        self.extend(1)

    def extend(self, limit: int) -> None:
        """Make `within` serve every k below `limit`."""
        kept = kept_lengths(limit)
        done = len(self._values)
        latest = self._latest
        if len(kept) <= done:
            return
        values = self._values.new_empty(len(kept), *self._values.shape[1:])
        values[:done] = self._values
        for row in range(done, len(kept)):
            for _ in range(kept[max(row - 1, 0)], kept[row]):
                latest = self._by_state @ (self._mass * latest[self._targets]) @ self._transitions.T
            scales = np.where(latest.any(axis=1), latest.max(axis=1), 1.0)[:, None]
            values[row] = torch.from_numpy(np.hstack([latest / scales, np.log(scales)]).astype(np.float32))
        fractions, rows = np.modf(np.interp(np.arange(kept[-1]), kept, np.arange(len(kept))))
        self._rows = torch.from_numpy(rows.astype(np.int64)).to(values.device)
        self._fractions = torch.from_numpy(fractions.astype(np.float32)).to(values.device)
        self._latest = latest
        self._values = values

    def within(self, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return C_k[s] over its largest entry, and the log of that entry, for [members] k and [members, edges] s.

        They are apart because the chance of a long phrase is too small for float32.
        """
        values = self._values.flatten(0, 1)
        count = self._values.shape[1]
        places = (self._rows[tokens][:, None] * count + states).flatten()
        below = values.index_select(0, places).unflatten(0, states.shape)
        above = values.index_select(0, places + count).unflatten(0, states.shape)
        found = below.lerp_(above, self._fractions[tokens][:, None, None])
        return found[..., :-1], found[..., -1]


def _counts(rows: Tokens, columns: Tokens, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape)
