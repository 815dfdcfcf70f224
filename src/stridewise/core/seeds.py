"""Every random draw derives from the run's seed and from what it is for, so no generator needs saving."""

import hashlib

import numpy as np


def derive(*parts: int | str) -> int:
    """Return a 63-bit seed that depends on all the parts and on their order."""
    digest = hashlib.blake2b(repr([str(part) for part in parts]).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def generator(*parts: int | str) -> np.random.Generator:
    return np.random.default_rng(derive(*parts))
