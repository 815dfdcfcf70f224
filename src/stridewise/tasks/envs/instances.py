"""What is asked of an instance of a user's class, in whichever process it lives."""

import math
import random
from typing import Any

import numpy as np

RandomState = tuple[Any, Any]
"""The states of the global generators of `random` and of NumPy."""


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


def global_state() -> RandomState:
    return random.getstate(), np.random.get_state()


def set_global_state(state: RandomState) -> None:
    of_python, of_numpy = state
    random.setstate(of_python)
    np.random.set_state(of_numpy)


def stated_win(instance: object) -> bool | None:
    """Return the instance's attribute `won`, if that is True or False."""
    won = getattr(instance, "won", None)
    return bool(won) if isinstance(won, bool | np.bool_) else None


def as_reward(value: Any) -> float:
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise TypeError(f"the reward must be a finite number, not {value!r:.80}")
    return float(value)


def as_text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {value!r:.80}")
    return value.encode(errors="replace").decode()  # no tokenizer takes a lone surrogate
