"""Build the arguments that TRL and verl give a reward function. Each call gets its own copy of the columns.

Prompts and completions are lists of messages if the record's prompt is. verl's `extra_info` is that column, or else the
whole record. As in TRL, `trainer_state.global_step` is 0 during the first step, and N in the evaluation after step N.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import Any, ClassVar

from stridewise.core.arrays import Tokens
from stridewise.core.problems import Message, Problem
from stridewise.core.verdicts import UNTRAINED, TrainerState

_PLAIN = frozenset({str, int, bool, type(None)})
_IMMUTABLE = _PLAIN | {float, bytes}
_LISTS = list, tuple
_ROLE_AND_TEXT = ("role", "content", "from", "value")


@dataclass(frozen=True)
class Earned:
    """What an environment itself makes of an episode."""

    OF_STEPS: ClassVar[str] = "environment"
    """The name of the sum of what `step` returned."""

    name: str
    """The name of this term of the reward in the metrics."""
    reward: float | None
    won: bool | None


@dataclass(frozen=True)
class Completion:
    problem: Problem
    text: str
    cut_off: bool = False
    thinking: bool = False
    """The prompt ended inside an open `<think>`."""
    tokens: Tokens | None = None
    trainer_state: TrainerState = UNTRAINED
    episode_text: str | None = None
    """With tools, `text` is the last turn alone, and this has all the turns and results."""
    messages: Sequence[Mapping[str, Any]] = ()
    """With tools, these are the turns and results, in transformers' layout."""
    trl_messages: Sequence[Mapping[str, Any]] = ()
    """The same, with each result as TRL gives it, and not as the text that the model read."""
    earned: Earned | None = None
    environment: Any = None
    """The instance of an `environment_factory`, as the episode left it."""


def verl_arguments(response: Completion) -> dict[str, Any]:
    columns = response.problem.columns
    stored, extra = columns.get("reward_model"), columns.get("extra_info")
    gold = stored.get("ground_truth") if stored is not None and isinstance(stored, Mapping) else None
    return {
        "data_source": _copied(columns.get("data_source", "")),
        "solution_str": response.episode_text or response.text,
        "ground_truth": response.problem.answer if gold is None else _copied(gold),
        "extra_info": _copied(dict(columns) if extra is None else extra),
    }


def trl_arguments(responses: Sequence[Completion], log: "RewardLog", wanted: Callable[[str], bool]) -> dict[str, Any]:
    problems = [response.problem for response in responses]
    names = dict.fromkeys(chain.from_iterable([problem.columns for problem in problems]))
    arguments: dict[str, Any] = {"answer": [problem.answer for problem in problems]}
    for name in filter(wanted, names):
        if name not in ("prompt", "completion"):
            arguments[name] = _copied([problem.columns.get(name) for problem in problems])
    if wanted("completion_messages"):
        arguments.setdefault("completion_messages", [_as_messages(r, r.messages) for r in responses])
    if any(response.environment is not None for response in responses):
        arguments["environments"] = [response.environment for response in responses]
    prompts: list[Any] = []
    completions: list[Any] = []
    for response in responses:
        problem, columns = response.problem, response.problem.columns
        if isinstance(columns.get("prompt"), _LISTS) or isinstance(columns.get("messages"), _LISTS):
            prompts.append([_as_turn(message) for message in problem.messages])
            completions.append(_as_messages(response, response.trl_messages))
        else:
            prompts.append(problem.question)
            completions.append(response.text)
    return arguments | {
        "prompts": prompts,
        "completions": completions,
        "completion_ids": [[] if response.tokens is None else response.tokens.tolist() for response in responses],
        "trainer_state": responses[0].trainer_state,
        "log_extra": log.log_extra,
        "log_metric": log.log_metric,
    }


def _as_turn(message: Message) -> dict[str, Any]:
    """Keep the other fields of the record's turn, such as its tool calls."""
    fields = {name: value for name, value in (message.turn or {}).items() if name not in _ROLE_AND_TEXT}
    return {"role": message.role, "content": message.content, **_copied(fields)}


def _as_messages(response: Completion, messages: Sequence[Mapping[str, Any]]) -> list[Any]:
    return _copied(list(messages)) or [{"role": "assistant", "content": response.text}]


def _copied(value: Any) -> Any:
    """Return what `deepcopy` would, but several times faster on the lists and dicts that data files hold."""
    if type(value) is dict:
        items: Iterable[tuple[Any, Any]] = value.items()
    elif type(value) is list:
        items = enumerate(value)
    else:
        return value if type(value) in _IMMUTABLE else copy.deepcopy(value)
    copied = value.copy()
    for key, item in items:
        if type(item) not in _IMMUTABLE:
            copied[key] = _copied(item)
    return copied


def plain(value: Any) -> Any:
    """Convert a logged value to one that JSON can hold, and that can be sent to another rank."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    return list(map(plain, value)) if isinstance(value, list | tuple) else str(value)


class RewardLog:
    """What one call of a reward function logs. The methods have the names and the parameters of TRL's."""

    def __init__(self) -> None:
        self._metrics: dict[str, list[Any]] = defaultdict(list)
        self._columns: dict[str, list[Any]] = defaultdict(list)

    def log_metric(self, name: str, value: float) -> None:
        self._metrics[str(name)].append(plain(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self._columns[str(column)] += map(plain, values) if isinstance(values, Iterable) else [plain(values)]

    def read(self, count: int, warn: Callable[[str], None]) -> tuple[dict[str, float], dict[str, list[Any]]]:
        """Return the metrics as `logged/NAME`, and the columns that have a value for each of `count` completions."""
        metrics = {}
        for name, values in self._metrics.items():
            if not all(isinstance(value, int | float | None) for value in values):
                warn(f"gave log_metric a value for '{name}' that is not a number")
            elif known := [value for value in values if value is not None]:
                metrics[f"logged/{name}"] = fmean(known)
        for name, values in self._columns.items():
            if len(values) != count:
                warn(f"did not give log_extra one value of '{name}' per completion")
        return metrics, {name: values for name, values in self._columns.items() if len(values) == count}
