"""Call users' reward functions as TRL or verl would, and take their weighted sum."""

import asyncio
import copy
import functools
import inspect
import math
import os
import threading
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stridewise.core.types import Problem, Reason, Tokens, Verdict
from stridewise.utils.errors import InputError, brief
from stridewise.utils.user_code import load_function

_LOOP_LOCK = threading.Lock()


@dataclass(frozen=True)
class Completion:
    problem: Problem
    text: str
    cut_off: bool = False
    thinking: bool = False
    """The prompt ended inside an open `<think>`."""
    tokens: Tokens | None = None


@dataclass(frozen=True)
class Score:
    """One function's score for one response. If there is no value, `cause` says why."""

    value: float | None
    cause: str = ""
    failed: bool = False


@functools.cache
def _event_loop(pid: int) -> asyncio.AbstractEventLoop:
    """Each process has one loop for all calls, since an async client is bound to the loop that first used it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _awaited(values: list[Any]) -> list[Any]:
    """Await the awaitable values together. One that raises is replaced by its error."""
    if not any(map(inspect.isawaitable, values)):
        return values

    async def result(value: Any) -> Any:
        try:
            return await value if inspect.isawaitable(value) else value
        except (Exception, SystemExit) as error:
            return error

    async def results() -> list[Any]:
        return await asyncio.gather(*map(result, values))

    with _LOOP_LOCK:
        future = asyncio.run_coroutine_threadsafe(results(), _event_loop(os.getpid()))
    try:
        return future.result()
    finally:
        future.cancel()


class RewardFunction:
    def __init__(self, spec: str, weight: float) -> None:
        self.name, self.weight = spec, weight
        self._function = load_function(spec)
        self._parameters = inspect.signature(self._function).parameters
        self._takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values())
        self._is_verl = "solution_str" in self._parameters
        if not (self._is_verl or self._takes_any or {"completions", "completion_ids"} & set(self._parameters)):
            raise InputError(
                f"{spec} takes ({', '.join(self._parameters)}), which is not a reward function's signature. Use TRL's"
                " (completions, **kwargs) or verl's (data_source, solution_str, ground_truth, extra_info=None)."
            )

    def scores(self, responses: Sequence[Completion]) -> list[Score]:
        if self._is_verl:
            values = _awaited([self._call(_verl_arguments(response)) for response in responses])
        else:
            values = self._batch(responses)
        return [self._score(value) for value in values]

    def _batch(self, responses: Sequence[Completion]) -> list[Any]:
        (values,) = _awaited([self._call(_trl_arguments(responses))])
        if isinstance(values, BaseException):
            if len(responses) == 1:
                return [values]
            # One bad response must not cost the others their rewards.
            return [value for response in responses for value in self._batch([response])]
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != len(responses):
            given = f"{len(values)} values" if isinstance(values, list | tuple) else f"a {type(values).__name__}"
            return [Score(None, f"{self.name} returned {given}, not one value per completion", True)] * len(responses)
        return list(values)

    def _call(self, arguments: dict[str, Any]) -> Any:
        wanted = {name: value for name, value in arguments.items() if self._takes_any or name in self._parameters}
        try:
            return self._function(**wanted)
        except (Exception, SystemExit) as error:
            return error

    def _score(self, value: Any) -> Score:
        if isinstance(value, Score):
            return value
        if isinstance(value, BaseException):
            frames = [frame for frame in traceback.extract_tb(value.__traceback__) if frame.filename != __file__]
            place = f" at line {frames[0].lineno}" if frames else ""
            return Score(None, f"{self.name} raised {type(value).__name__}{place}: {brief(value)}", failed=True)
        if isinstance(value, Mapping) and "score" in value:
            value = value["score"]
        if value is None:
            return Score(None, f"{self.name} returned None")
        try:
            number = None if isinstance(value, str | bytes) else float(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            number = None
        if number is None:
            return Score(None, f"{self.name} returned a {type(value).__name__}, not a number", failed=True)
        if not math.isfinite(number):
            return Score(None, f"{self.name} returned {'NaN' if math.isnan(number) else number}", math.isinf(number))
        return Score(number)


def _verl_arguments(response: Completion) -> dict[str, Any]:
    columns = response.problem.columns
    stored = columns.get("reward_model")
    gold = stored.get("ground_truth") if isinstance(stored, Mapping) else None
    extra = copy.deepcopy(columns["extra_info"]) if columns.get("extra_info") is not None else dict(columns)
    return {
        "data_source": columns.get("data_source", ""),
        "solution_str": response.text,
        "ground_truth": response.problem.answer if gold is None else gold,
        "extra_info": extra,
    }


def _trl_arguments(responses: Sequence[Completion]) -> dict[str, Any]:
    problems = [response.problem for response in responses]
    names = dict.fromkeys(name for problem in problems for name in problem.columns)
    arguments: dict[str, Any] = {"answer": [problem.answer for problem in problems]}
    for name in names:
        if name not in ("prompt", "completion"):
            arguments[name] = [problem.columns.get(name) for problem in problems]
    prompts: list[Any] = []
    completions: list[Any] = []
    for response in responses:
        problem = response.problem
        if any(isinstance(problem.columns.get(name), list | tuple) for name in ("prompt", "messages")):
            prompts.append([{"role": message.role, "content": message.content} for message in problem.messages])
            completions.append([{"role": "assistant", "content": response.text}])
        else:
            prompts.append(problem.question)
            completions.append(response.text)
    return arguments | {
        "prompts": prompts,
        "completions": completions,
        "completion_ids": [[] if response.tokens is None else response.tokens.tolist() for response in responses],
        "trainer_state": None,
        "log_extra": _ignore,
        "log_metric": _ignore,
    }


def _ignore(*arguments: object, **keywords: object) -> None:
    """Stand in for TRL's loggers."""


class Rewards:
    """Holds the terms of `--reward`. If none is given, the grader is the only term."""

    def __init__(self, specs: Sequence[str]) -> None:
        self.grader_weight: float | None = None if specs else 1.0
        self.functions: list[RewardFunction] = []
        for name, weight in map(_weighted, specs):
            if name == "grader":
                self.grader_weight = (self.grader_weight or 0.0) + weight
            else:
                self.functions.append(RewardFunction(name, weight))

    def verdicts(self, responses: Sequence[Completion], graded: Sequence[Verdict] | None) -> list[Verdict]:
        """`graded` holds the grader's verdicts, if it is one of the terms."""
        scores = [function.scores(responses) for function in self.functions]
        return [self._sum([own[n] for own in scores], graded[n] if graded else None) for n in range(len(responses))]

    def _sum(self, scores: list[Score], graded: Verdict | None) -> Verdict:
        extracted = graded.extracted if graded else None
        if graded and graded.reward is None:
            return graded
        if failure := next((score for score in scores if score.failed), None):
            return Verdict.of(Reason.GRADER_ERROR, extracted, failure.cause)
        terms = [f.weight * s.value for f, s in zip(self.functions, scores, strict=True) if s.value is not None]
        causes = "; ".join(score.cause for score in scores if score.cause)
        if graded:
            total = sum(terms) + (self.grader_weight or 0.0) * (graded.reward or 0.0)
            return Verdict(graded.reason, total, extracted, graded.detail or causes)
        if not terms:
            return Verdict.of(Reason.GRADER_ERROR, detail=causes)
        reasons = {1.0: Reason.RIGHT, 0.0: Reason.WRONG} if len(scores) == 1 else {}
        return Verdict(reasons.get(scores[0].value or 0.0, Reason.SCORED), sum(terms), detail=causes)


def _weighted(spec: str) -> tuple[str, float]:
    name, equals, weight = spec.rpartition("=")
    if not equals or ":" in weight:  # the sign was in a folder's name
        return spec.strip(), 1.0
    try:
        if math.isfinite(float(weight)):
            return name.strip(), float(weight)
    except ValueError:
        pass
    raise InputError(f"The weight in '{spec}' is not a number. Write it as {name}=0.5.")
