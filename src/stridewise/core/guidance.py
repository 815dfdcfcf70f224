"""How a guide reshapes sampling. It only says what to add to the logits: the sampler draws, and keeps the accounts.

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
    """Which of the continuations that were asked about. The others are drawn from π."""
    values: Any
    """[places, kinds]"""
    kinds: Any
    """[vocabulary]"""


@dataclass(frozen=True, eq=False)
class Guidance:
    """What a guide did to one response."""

    patterns: tuple[str, ...]
    """Those that it steered toward."""
    logratios: NDArray[np.floating[Any]]
    """log π - log μ of each token."""
    trail: Any = None
    """Whatever the guide needs in order to learn from this response."""


class GuideState(Protocol):
    """A guide at work on continuations that advance together. `members` are the numbers of those still under way."""

    def logit_bias(self, members: Indices, hidden: Any) -> LogitBias | None:
        """For the next token, given [members, width] last hidden states."""

    def advance(self, members: Indices, tokens: Indices) -> None: ...

    def finish(self, member: int, logratios: NDArray[np.floating[Any]]) -> Guidance: ...


class LogitsGuide(Protocol):
    def begin(self, seeds: Sequence[int], limits: Indices) -> GuideState:
        """Each continuation has a seed of its own, and at most so many tokens."""
