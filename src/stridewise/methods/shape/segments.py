"""Where a response is cut. A cut is the index of a segment's first token, and the first cut is 0."""

from collections.abc import Callable

import numpy as np

from stridewise.core.types import Rollout, Tokens, as_tokens
from stridewise.methods.shape.credit import ShapeSettings


def cut(rollout: Rollout, settings: ShapeSettings, piece: Callable[[int], str]) -> Tokens:
    """`piece` gives a token's text."""
    own = np.flatnonzero(rollout.mask)
    if settings.cuts == "entropy":
        entropy = rollout.entropy[own]
        candidates = own[entropy > np.percentile(entropy, settings.percentile)]
    elif settings.cuts == "newline":
        ends_a_line = [settings.separator in piece(token) for token in rollout.tokens[own[:-1]].tolist()]
        candidates = own[[True, *ends_a_line]]
    else:
        candidates = own
    return share_out(candidates, settings.segments)


def share_out(candidates: Tokens, most: int) -> Tokens:
    """Cuts before candidates, such that the segments hold equally many of them, as nearly as can be."""
    count = min(most, len(candidates))
    return as_tokens([0, *(candidates[k * len(candidates) // count] for k in range(1, count))])
