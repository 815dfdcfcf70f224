"""How an agent's episode ended: what its function returned, or why that says nothing."""

import math
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stridewise.core.verdicts import Reason
from stridewise.tasks.agents.chat_responses import ChatResponse
from stridewise.tasks.graders.reward_arguments import plain
from stridewise.utils.errors import brief

_KEYS = ("reward", "answer", "turn_rewards")
_WHAT_TO_RETURN = "Return a reward, an answer as text, or a dict with `reward` or `answer`"


@dataclass(frozen=True)
class Returned:
    """At least one of the reward and the answer is known."""

    reward: float | None = None
    answer: str | None = None
    turn_rewards: tuple[float, ...] = ()
    logged: Mapping[str, Any] = field(default_factory=dict)
    """The further keys of a dict."""


@dataclass(frozen=True)
class Unfinished:
    """The policy's failure: it used up its calls or its context, and the agent gave no result for that."""

    cause: str


@dataclass(frozen=True)
class Failed:
    """The agent's failure, which says nothing of the policy."""

    cause: str
    """What the agent did, in words that follow "the agent"."""
    reason: Reason = Reason.GRADER_ERROR


Outcome = Returned | Unfinished | Failed


@dataclass(frozen=True)
class Ending:
    outcome: Outcome
    responses: Sequence[ChatResponse]
    rows: int


def failure_of(error: BaseException) -> Failed:
    """Name the error, and the line of the agent's own function that it came through."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in frames if Path(frame.filename).parent != Path(__file__).parent), None)
    place = f" at line {frame.lineno}" if frame else ""
    return Failed(f"raised {type(error).__name__}{place}: {brief(error)}")


def outcome_of(value: Any, turns: int) -> Returned | Failed:
    """Read what an agent returned after the policy has taken this many turns."""
    if isinstance(value, str):
        return Returned(answer=value)
    if not isinstance(value, Mapping):
        reward = _number(value)
        return Failed(f"returned {_described(value)}. {_WHAT_TO_RETURN}") if reward is None else Returned(reward)

    turn_rewards = _numbers(value.get("turn_rewards"))
    if turn_rewards is None:
        return Failed("returned turn_rewards that are no list of finite numbers")
    if turn_rewards and len(turn_rewards) != turns:
        return Failed(f"returned {len(turn_rewards)} turn_rewards. Give one for each of its {turns} answered calls")

    reward = _number(value.get("reward"))
    answer = None if value.get("answer") is None else str(value["answer"])
    if reward is None and value.get("reward") is not None:
        return Failed(f"returned {_described(value['reward'])} as its reward. Give a finite number")
    if reward is None and answer is None:
        if not turn_rewards:
            return Failed(f"returned a dict with no reward and no answer. {_WHAT_TO_RETURN}")
        reward = math.fsum(turn_rewards)
    logged = {str(key): plain(item) for key, item in value.items() if key not in _KEYS}
    return Returned(reward, answer, turn_rewards, logged)


def _number(value: Any) -> float | None:
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return number if math.isfinite(number) else None


def _numbers(values: Any) -> tuple[float, ...] | None:
    listed = [] if values is None else plain(values)
    if not isinstance(listed, list):
        return None
    numbers = tuple(number for number in map(_number, listed) if number is not None)
    return numbers if len(numbers) == len(listed) else None


def _described(value: Any) -> str:
    return str(value) if value is None or isinstance(value, float) else f"a value of the type {type(value).__name__}"
