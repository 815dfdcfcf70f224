"""A hidden Markov model of the policy's responses, fitted by EM.

Tokens that the samples never had share one column of emissions, so its size follows the samples and not the vocabulary.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from scipy import sparse

from stridewise.core.arrays import Floats, Tokens

ITERATIONS = 40
SMOOTHING = 0.01
"""The share of every distribution that is spread evenly, so that nothing is impossible."""


@dataclass(frozen=True, eq=False)
class Hmm:
    initial: Floats
    transitions: Floats
    """T, as [states, states]."""
    emissions: Floats
    """The chance of any one token of a column, as [columns, states]. B[z, v] is emissions[columns[v], z]."""
    columns: Tokens

    def with_floor(self, tokens: Tokens, floor: float) -> "Hmm":
        """Return the model in which every state emits each of these tokens with about that chance, at the least."""
        columns = self.columns.copy()
        raised, renumbered = np.unique(columns[tokens], return_inverse=True)
        columns[tokens] = len(self.emissions) + renumbered
        emissions = np.concatenate([self.emissions, np.maximum(self.emissions[raised], floor)])
        total = np.bincount(columns, minlength=len(emissions)) @ emissions
        return replace(self, emissions=emissions / total, columns=columns)


def fit_hmm(
    responses: Sequence[Tokens], vocabulary: int, states: int, seed: int, report: Callable[[int, float], None]
) -> Hmm:
    """`report` gets each iteration's number, and the mean log-likelihood of a token before it."""
    seen = np.unique(np.concatenate(responses))
    columns = np.full(vocabulary, len(seen))
    columns[seen] = np.arange(len(seen))

    # With the longest response first, the tokens at each position are one slice, in the same order.
    ordered = sorted(responses, key=len, reverse=True)
    positions = np.concatenate([np.arange(len(response)) for response in ordered])
    observed = columns[np.concatenate(ordered)][np.argsort(positions, kind="stable")]
    bounds = np.concatenate([[0], np.cumsum(np.bincount(positions))])
    shape = len(seen) + 1, len(observed)
    by_column = sparse.csr_array((np.ones(len(observed)), (observed, np.arange(len(observed)))), shape)

    def model(first: Floats, moved: Floats, emitted: Floats) -> Hmm:
        return Hmm(_smoothed(first, states), _smoothed(moved.T, states).T, _smoothed(emitted, vocabulary), columns)

    rng = np.random.default_rng(seed)
    noise = rng.gamma(0.5, size=(len(seen) + 1, states))
    hmm = model(np.ones(states), rng.gamma(1.0, size=(states, states)), by_column.sum(axis=1)[:, None] * noise)
    for iteration in range(1, ITERATIONS + 1):
        posterior, moved, likelihood = _expect(hmm, observed, bounds)
        hmm = model(posterior[: bounds[1]].sum(axis=0), moved, by_column @ posterior)
        report(iteration, likelihood)
    return hmm


def _expect(hmm: Hmm, observed: Tokens, bounds: Tokens) -> tuple[Floats, Floats, float]:
    """Return each token's posterior over states, the expected transitions and the mean log-likelihood."""
    positions = [slice(start, stop) for start, stop in pairwise(bounds)]
    emitted = hmm.emissions[observed]
    scales = np.empty((len(observed), 1))
    forward = np.empty_like(emitted)
    belief = hmm.initial[None]
    for position in positions:
        joint = belief[: position.stop - position.start] * emitted[position]
        scales[position] = joint.sum(axis=1, keepdims=True)
        forward[position] = joint / scales[position]
        belief = forward[position] @ hmm.transitions
    backward = np.ones_like(emitted)
    moved = np.zeros_like(hmm.transitions)
    for position, following in zip(positions[-2::-1], positions[:0:-1], strict=True):
        going_on = slice(position.start, position.start + following.stop - following.start)
        ahead = emitted[following] * backward[following] / scales[following]
        backward[going_on] = ahead @ hmm.transitions.T
        moved += forward[going_on].T @ ahead
    return forward * backward, moved * hmm.transitions, float(np.log(scales).mean())


def _smoothed(counts: Floats, outcomes: int) -> Floats:
    """Normalise and smooth along the first axis."""
    totals = counts.sum(axis=0)
    shares = np.divide(counts, totals, out=np.full(counts.shape, 1 / outcomes), where=totals > 0)
    return (1 - SMOOTHING) * shares + SMOOTHING / outcomes
