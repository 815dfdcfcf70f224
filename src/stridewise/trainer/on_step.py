"""Call the user's `on_step`, and read its answer."""

import inspect
from collections.abc import Callable
from typing import Any

from stridewise.core.arrays import Metrics
from stridewise.core.ranks import Ranks
from stridewise.utils.errors import InputError
from stridewise.utils.user_calls import awaited

OnStep = Callable[[dict[str, Any]], object]


def check_on_step(on_step: object) -> None:
    if on_step is not None and not callable(on_step):
        raise InputError(f"on_step is a {type(on_step).__name__}. Give one function that takes a step's metrics.")
    if inspect.isgeneratorfunction(on_step) or inspect.isasyncgenfunction(on_step):
        raise InputError("on_step is a generator, so its body would never run. Let it return, and not yield.")


def asks_to_stop(on_step: OnStep | None, metrics: Metrics, ranks: Ranks) -> bool:
    """Call `on_step` on the first rank, and give every rank its answer."""
    return bool(on_step and ranks.lead(lambda: _answer(on_step, metrics)))


def _answer(on_step: OnStep, metrics: Metrics) -> bool:
    """Only a truth value stops a run, since a function that logs may return anything, such as a count of bytes."""
    try:
        answer = on_step(metrics)
    except StopIteration:
        return True
    if inspect.isawaitable(answer):
        [answer] = awaited([answer], None)
        if isinstance(answer, BaseException):
            if isinstance(answer.__cause__, StopIteration):  # A coroutine turns that into a RuntimeError.
                return True
            raise answer
    if hasattr(answer, "tolist"):  # A comparison of NumPy's or torch's values gives their own kind of truth value.
        answer = answer.tolist()
    return answer is True or (isinstance(answer, list) and len(answer) == 1 and answer[0] is True)
