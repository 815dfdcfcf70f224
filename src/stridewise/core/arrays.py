"""The arrays that every part shares. Token ids are the record: text is only ever decoded from them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int64]
Floats = NDArray[np.floating[Any]]
Mask = NDArray[np.bool_]
Metrics = dict[str, float | int | str | None]


def as_tokens(ids: Sequence[int] | Tokens) -> Tokens:
    return np.asarray(ids, dtype=np.int64)


def common_length(a: Tokens, b: Tokens) -> int:
    """Return the length of the prefix that two sequences share."""
    most = min(len(a), len(b))
    differ = np.flatnonzero(a[:most] != b[:most])
    return int(differ[0]) if len(differ) else most
