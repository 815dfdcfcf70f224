"""A guide only says what to add to the logits. The sampler draws the tokens, and records log π - log μ.

Tensors are torch's, on the sampler's device. They are typed `Any` so that this module loads without it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class LogitBias:
    """μ(v) ∝ π(v) · exp(values[:, kinds[v]]). Tokens that a guide cannot tell apart are of one kind."""

    places: Indices
    """The bias applies to these of the continuations that were asked about. The others are drawn from π."""
    values: Any
    """Its shape is [places, kinds]."""
    kinds: Any
    """It has the kind of each token of the vocabulary."""


@dataclass(frozen=True, eq=False)
class Guidance:
    """What a guide did to one response."""

    patterns: tuple[str, ...]
    """It steered toward these patterns."""
    logratios: NDArray[np.floating[Any]]
    """Each token has its log π - log μ."""
    trail: Any = None
    """The guide keeps here what it needs in order to learn from this response."""


class GuideState(Protocol):
    """A guide's state for continuations that advance together. `members` numbers those that are still under way."""

    def logit_bias(self, members: Indices, hidden: Any) -> LogitBias | None:
        """Return the bias for the next token, given the last hidden states as [members, width]."""

    def advance(self, members: Indices, tokens: Indices) -> None: ...

    def finish(self, member: int, logratios: NDArray[np.floating[Any]]) -> Guidance: ...


class LogitsGuide(Protocol):
    def begin(self, seeds: Sequence[int], limits: Indices) -> GuideState:
        """Each continuation has a seed of its own, and a limit on its tokens."""
