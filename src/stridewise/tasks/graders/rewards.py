"""Call users' reward functions as TRL or verl would, and take their weighted sum.

A TRL function that raises on a batch is called again on each response alone, so that the others keep their rewards. It
may instead return an exception in its list, which fails that response alone. None or NaN leaves a function out of the
sum, and a response with no term left has no reward.
"""

import inspect
import math
import traceback
from asyncio import CancelledError
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from stridewise.core.arrays import as_tokens
from stridewise.core.problems import Problem
from stridewise.core.verdicts import NO_REWARD, Reason, Verdict
from stridewise.tasks.graders.reward_arguments import (
    Completion,
    Earned,
    RewardLog,
    plain,
    trl_arguments,
    verl_arguments,
)
from stridewise.tasks.graders.settings import GradingSettings
from stridewise.utils import user_calls
from stridewise.utils.console import Warnings
from stridewise.utils.errors import InputError, brief
from stridewise.utils.secrets import without_secrets
from stridewise.utils.user_calls import TimedOut, UserCall, awaited, within
from stridewise.utils.user_code import ScriptObject, Spec, function_name, load_function, split_weight

_WRONG_LENGTH = "not one value per completion"
_REASONS: dict[Any, Reason] = {1: Reason.RIGHT, 0: Reason.WRONG}


@dataclass(slots=True)
class Score:
    """One function's score for one response. If there is no value, `cause` says why."""

    value: float | None
    cause: str = ""
    failure: Reason | None = None
    stated: Reason | None = None
    """The function's `acc` said that the response is right or wrong."""
    metrics: dict[str, float] | None = None
    logged: dict[str, Any] | None = None


class RewardFunction:
    def __init__(self, spec: Spec, weight: float, settings: GradingSettings) -> None:
        self.spec, self.weight, self._settings = spec, weight, settings
        self._function, self._warnings = load_function(spec), Warnings()
        self._parameters = inspect.signature(self._function).parameters
        self._takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values())
        self._is_verl = "solution_str" in self._parameters
        if not (self._is_verl or self._takes_any or {"completions", "completion_ids"} & set(self._parameters)):
            raise InputError(
                f"{spec} takes ({', '.join(self._parameters)}), which is not a reward function's signature. Use TRL's"
                " (completions, **kwargs) or verl's (data_source, solution_str, ground_truth, extra_info=None)."
            )

    def scores(self, responses: Sequence[Completion]) -> list[Score]:
        work = partial(self._verl, responses) if self._is_verl else partial(self._trl, [responses])
        return UserCall("reward", str(self.spec)).run(work)

    def check_length(self, problems: Sequence[Problem]) -> None:
        """Call a script's function on made-up responses. It may well fail on those, so only a wrong length counts."""
        if self._is_verl or not isinstance(self.spec, ScriptObject):
            return
        made_up = [
            Completion(p, f"The answer is {p.answer}.", tokens=as_tokens([0])) for p in (problems[0], problems[-1])
        ]
        if (cause := self.scores(made_up)[0].cause).endswith(_WRONG_LENGTH):
            raise InputError(f"The reward {cause}, when it was given 2. Return a list with a number for each.")

    def _verl(self, responses: Sequence[Completion]) -> list[Score]:
        values = [self._call(verl_arguments(response)) for response in responses]
        return [self._score(value) for value in awaited(values, self._settings.reward_seconds)]

    def _trl(self, batches: Sequence[Sequence[Completion]]) -> list[Score]:
        logs = [RewardLog() for _ in batches]
        calls = [self._call(trl_arguments(batch, log, self._wants)) for batch, log in zip(batches, logs, strict=True)]
        results = zip(batches, awaited(calls, self._settings.reward_seconds), logs, strict=True)
        return [score for batch, values, log in results for score in self._batch_scores(batch, values, log)]

    def _batch_scores(self, batch: Sequence[Completion], values: Any, log: RewardLog) -> list[Score]:
        if isinstance(values, BaseException):
            failure = self._failure(values)
            # One bad response must not cost the others their rewards.
            return [failure] if len(batch) == 1 else self._trl([[response] for response in batch])
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != len(batch):
            given = f"{len(values)} values" if isinstance(values, list | tuple) else f"a {type(values).__name__}"
            cause = f"{self.spec} returned {given}, {_WRONG_LENGTH}"
            return [Score(None, cause, Reason.GRADER_ERROR)] * len(batch)
        scores = [self._score(value) for value in values]
        metrics, columns = log.read(len(batch), self._warn)
        for place, score in enumerate(scores if metrics or columns else ()):
            score.metrics = {**(score.metrics or {}), **metrics}
            score.logged = {**(score.logged or {}), **{name: column[place] for name, column in columns.items()}}
        return scores

    def _warn(self, fault: str) -> None:
        self._warnings.once(fault, f"{self.spec} {fault}, so that is not recorded.")

    def _wants(self, name: str) -> bool:
        return self._takes_any or name in self._parameters

    def _call(self, arguments: dict[str, Any]) -> Any:
        """Return the function's result, or its error."""
        if not self._takes_any:
            arguments = {name: value for name, value in arguments.items() if name in self._parameters}
        try:
            if seconds := self._settings.reward_seconds:
                return within(seconds, partial(self._function, **arguments))
            return self._function(**arguments)
        except (Exception, SystemExit, TimedOut, CancelledError) as error:
            return error

    def _failure(self, error: BaseException) -> Score:
        if isinstance(error, TimedOut) and (seconds := self._settings.reward_seconds):
            return Score(None, f"{self.spec} took longer than reward_seconds={seconds:g}", Reason.TIME_OUT)
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename not in (__file__, user_calls.__file__)]
        place = f" at line {lines[0]}" if lines else ""
        if isinstance(error, SystemExit):
            raise InputError(
                f"{self.spec} called sys.exit({error.code!r}){place}. Return None or raise an error there, "
                "or catch SystemExit if the function runs a model's code."
            )
        return Score(None, f"{self.spec} raised {type(error).__name__}{place}: {brief(error)}", Reason.GRADER_ERROR)

    def _score(self, value: Any) -> Score:
        if type(value) is float and math.isfinite(value):
            return Score(value)
        if isinstance(value, BaseException):
            return self._failure(value)
        if isinstance(value, (dict, Mapping)) and "score" in value:
            return self._dict_score(value)
        if value is None:
            return Score(None, f"{self.spec} returned None")
        try:
            number = None if isinstance(value, str | bytes) else float(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            number = None
        if number is None:
            return Score(None, f"{self.spec} returned a {type(value).__name__}, not a number", Reason.GRADER_ERROR)
        if math.isinf(number):
            return Score(None, f"{self.spec} returned {number}", Reason.GRADER_ERROR)
        return Score(None, f"{self.spec} returned NaN") if math.isnan(number) else Score(number)

    def _dict_score(self, result: Mapping[Any, Any]) -> Score:
        score = self._score(result["score"])
        score.metrics, score.logged = {}, {}
        for key, value in result.items():
            if key == "score":
                continue
            value = score.logged[str(key)] = plain(value)
            if type(value) in (bool, int, float):
                score.metrics[f"logged/{key}"] = value
                if key == self._settings.reward_acc_key:
                    score.stated = _REASONS.get(value)
        return score


class Rewards:
    """The terms of `--reward`. If none is given, the grader is the only term."""

    def __init__(self, settings: GradingSettings) -> None:
        self.grader_weight: float | None = None if settings.reward else 1.0
        self._threshold = settings.reward_threshold
        functions = []
        for spec, weight in map(split_weight, settings.reward):
            if spec == "grader":
                self.grader_weight = (self.grader_weight or 0.0) + weight
            else:
                functions.append(RewardFunction(spec, weight, settings))
        self._functions = dict(zip(_metric_names([function.spec for function in functions]), functions, strict=True))

    def check_lengths(self, problems: Sequence[Problem]) -> None:
        for function in self._functions.values():
            function.check_length(problems)

    def verdicts(self, responses: Sequence[Completion], graded: Sequence[Verdict] | None) -> list[Verdict]:
        """`graded` holds the grader's verdicts, if it is one of the terms."""
        scores = [function.scores(responses) for function in self._functions.values()]
        by_response = zip(*scores, strict=True) if scores else [()] * len(responses)
        return [
            self._sum(of_response, graded[place] if graded else None, responses[place].earned)
            for place, of_response in enumerate(by_response)
        ]

    def _sum(self, scores: Sequence[Score], graded: Verdict | None, earned: Earned | None) -> Verdict:
        """An environment's own reward is a term with a weight of 1."""
        terms, causes, failures = [], [], {}
        metrics: dict[str, float] = {}
        logged: dict[str, Any] = {}
        for place, (name, function) in enumerate(self._functions.items()):
            score = scores[place]
            if score.value is None:
                causes.append(score.cause)
            else:
                terms.append(function.weight * score.value)
                metrics[f"reward/{name}"] = score.value
            if score.failure:
                failures[name] = score.cause
            if score.metrics:
                metrics |= _beside(metrics, score.metrics, name)
            if score.logged:
                logged |= _beside(logged, score.logged, name)
        if earned and earned.reward is not None:
            terms.append(earned.reward)
            if scores or graded or earned.name != Earned.OF_STEPS:
                metrics[f"reward/{earned.name}"] = earned.reward
        elif earned and not (scores or graded):
            causes.append(f"the environment {earned.name} gave no reward")
        logged = without_secrets(logged)  # A function may log the error of a service, which quotes its address.
        extracted, detail = (graded.extracted, graded.detail) if graded else (None, "")
        if graded and graded.reward is None:
            return Verdict(graded.reason, None, extracted, detail, False, metrics, logged, failures)
        if graded and graded.reward is not None:
            terms.append((self.grader_weight or 0.0) * graded.reward)
            metrics["reward/grader"] = graded.reward
        if failures:
            reason, detail = next((score.failure, score.cause) for score in scores if score.failure)
            return Verdict(reason, None, extracted, detail, False, metrics, logged, failures)
        detail = detail or "; ".join(causes)
        if not terms:
            return Verdict(Reason.GRADER_ERROR, None, None, detail, False, metrics, logged, {NO_REWARD: detail})
        total = sum(terms)
        stated = self._stated(total, scores, graded, earned)
        inferred = None if stated else _inferred(scores, earned)
        reason = stated or inferred or Reason.SCORED
        return Verdict(reason, total, extracted, detail, bool(inferred), metrics, logged, failures)

    def _stated(
        self, total: float, scores: Sequence[Score], graded: Verdict | None, earned: Earned | None
    ) -> Reason | None:
        """The threshold says whether a response is right, or else the grader, the environment or the first `acc`."""
        if self._threshold is None and graded:
            return graded.reason
        if self._threshold is None and earned and earned.won is not None:
            return _REASONS[earned.won]
        if self._threshold is None:
            for score in scores:
                if score.stated:
                    return score.stated
            return None
        if round(total, 9) >= round(self._threshold, 9):  # 0.7 + 0.2 + 0.1 must reach 1.
            return Reason.RIGHT
        return graded.reason if graded and not graded.correct else Reason.WRONG


def _inferred(scores: Sequence[Score], earned: Earned | None) -> Reason | None:
    """A lone score of 1 or 0 is taken for right or wrong. A sum of the rewards of steps never is."""
    if earned and earned.name == Earned.OF_STEPS:
        return None
    values = [score.value for score in scores]
    if earned and earned.reward is not None:
        values.append(earned.reward)
    return _REASONS.get(values[0]) if len(values) == 1 else None


def _beside(taken: Mapping[str, Any], values: dict[str, Any], function: str) -> dict[str, Any]:
    """If an earlier function has logged under one of these names, this function's name is added to it."""
    if taken.keys().isdisjoint(values):
        return values
    return {f"{key}/{function}" if key in taken else key: value for key, value in values.items()}


def weights_by_name(terms: Sequence[Spec]) -> dict[str, float]:
    """Return the weight of each function of `reward`, by the name that it has in the metrics."""
    functions = [(spec, weight) for spec, weight in map(split_weight, terms) if spec != "grader"]
    names = _metric_names([spec for spec, _ in functions])
    return {name: weight for name, (_, weight) in zip(names, functions, strict=True)}


def _metric_names(specs: Sequence[Spec]) -> list[str]:
    """Name each function. Those that share a name get their file's name too, and then a number."""
    counts = Counter(["grader", *map(function_name, specs)])
    names = []
    for spec in specs:
        name = function_name(spec)
        if counts[name] > 1 and isinstance(spec, str):
            name = f"{Path(spec.rpartition(':')[0]).stem}.{name}"
        names.append(name)
    return [f"{name}.{n + 1}" if (n := names[:place].count(name)) else name for place, name in enumerate(names)]
