"""The HMM's chance that a pattern appears within k more tokens, from automaton state s and hidden state z:

    C_0[s, z] = 1 if s accepts
    C_k[s, z] = Σ_z' T[z, z'] Σ_v B[z', v] C_{k-1}[δ(s, v), z']

B is summed over each edge of the automaton once. Only every BLOCK-th C_k is kept for good, and the rest are computed
again when they no longer fit, so that memory does not follow the length limit.
"""

from functools import lru_cache

import numpy as np
from scipy import sparse

from stridewise.core.types import Floats, Tokens
from stridewise.methods.ctrl_r.automaton import Automaton
from stridewise.methods.ctrl_r.hmm import Hmm

BLOCK, KEPT_BYTES = 64, 2**28


class Chances:
    def __init__(self, hmm: Hmm, automaton: Automaton) -> None:
        states, classes = automaton.moves.shape
        edges, edge_of = np.unique(np.arange(states)[:, None] * states + automaton.moves, return_inverse=True)
        self.targets: Tokens = edges % states
        """These are the targets of the edges, which are in the order of the states that they leave."""
        self.first_edges: Tokens = np.searchsorted(edges // states, np.arange(states + 1))
        self.slots: Tokens = edge_of.reshape(states, classes) - self.first_edges[:-1, None]
        """It says which of a state's edges a class takes, as [states, classes]."""

        by_class = _counts(automaton.classes, hmm.columns, (classes, len(hmm.emissions))) @ hmm.emissions
        self._mass = _counts(edge_of.ravel(), np.tile(np.arange(classes), states), (len(edges), classes)) @ by_class
        self._by_state = _counts(edges // states, np.arange(len(edges)), (states, len(edges)))
        self._transitions = hmm.transitions
        self._starts: list[Floats] = [
            np.repeat(automaton.complete[:, None], len(hmm.initial), axis=1).astype(np.float64)
        ]
        self._block = lru_cache(max(2, KEPT_BYTES // (BLOCK * self._starts[0].nbytes)))(self._compute)

    def within(self, tokens: int) -> Floats:
        """Return C_k, as [automaton states, hidden states]."""
        block, place = divmod(tokens, BLOCK)
        while len(self._starts) <= block:
            self._starts.append(self._next(self._block(len(self._starts) - 1)[-1]))
        return self._block(block)[place]

    def _compute(self, block: int) -> list[Floats]:
        tables = [self._starts[block]]
        while len(tables) < BLOCK:
            tables.append(self._next(tables[-1]))
        return tables

    def _next(self, chances: Floats) -> Floats:
        return self._by_state @ (self._mass * chances[self.targets]) @ self._transitions.T


def _counts(rows: Tokens, columns: Tokens, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape)
