"""The floating-point operations (FLOPs) of a model's passes, counted from token ids.

    forward  = 2 (body T + head P) + 4 attention K
    backward = 2 (body T + head P) + 8 attention K + 2 (trained_body T + trained_head P)

T tokens go through the layers, P tokens are predicted, and K pairs of a query and a key meet in causal attention. A
group's prompt counts once, and so do the tokens with which several of its responses begin. Padding, recomputed
activations and the split into batches do not count, so the result is the same on any hardware and number of ranks.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from stridewise.core.arrays import Tokens, common_length
from stridewise.core.rollouts import Group


@dataclass(frozen=True)
class Work:
    """The size of a pass, whatever the model: T, P and K of the formula."""

    tokens: int = 0
    predictions: int = 0
    pairs: int = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(self.tokens + other.tokens, self.predictions + other.predictions, self.pairs + other.pairs)

    @classmethod
    def of(cls, groups: Iterable[Group], cached: int = 0) -> "Work":
        """Measure a pass that predicts the policy's tokens. A KV cache holds each prompt's first `cached` tokens."""
        total = cls()
        for group in groups:
            rows = [row for rollout in group.rollouts for row in rollout.rows(group.prompt) if row.mask.any()]
            sequences = [np.concatenate([row.prompt, row.tokens]) for row in rows]
            predictions = sum(rollout.length for rollout in group.rollouts)
            total += cls.of_sequences(sequences, predictions, group.prompt[:cached])
        return total

    @classmethod
    def of_sequences(cls, sequences: Sequence[Tokens], predictions: int, cached: Tokens) -> "Work":
        """Measure a pass over sequences, given the tokens that a KV cache holds. A last token is no input."""
        tokens = 0
        pairs = 0
        previous = cached
        # In sorted order, no earlier sequence has more in common with a sequence than the one before it.
        for inputs in sorted((sequence[:-1] for sequence in sequences), key=np.ndarray.tobytes):
            known = max(common_length(previous, inputs), common_length(cached, inputs))
            tokens += len(inputs) - known
            pairs += _causal_pairs(len(inputs)) - _causal_pairs(known)
            previous = inputs
        return cls(tokens, predictions, pairs)


@dataclass(frozen=True)
class Cost:
    """The sizes of one model that turn a pass into FLOPs. With the defaults, every pass is free."""

    body: int = 0
    """The weights of the matrices that multiply each token in the layers, an adapter's included."""
    head: int = 0
    """The weights of the output layer."""
    attention: int = 0
    """Layers times query heads times a head's width."""
    trained_body: int = 0
    """The part of `body` that gets a gradient."""
    trained_head: int = 0
    """The part of `head` that gets a gradient."""

    def forward(self, work: Work) -> int:
        return self._matmuls(work) + 4 * self.attention * work.pairs

    def backward(self, work: Work) -> int:
        weight_gradients = 2 * (self.trained_body * work.tokens + self.trained_head * work.predictions)
        return self._matmuls(work) + 8 * self.attention * work.pairs + weight_gradients

    def _matmuls(self, work: Work) -> int:
        return 2 * (self.body * work.tokens + self.head * work.predictions)


def _causal_pairs(length: int) -> int:
    return length * (length + 1) // 2
