"""A reader gives the properties of a Response when a credit function asks for them, from a model or from storage."""

import copy
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from stridewise.core.arrays import Floats, Metrics
from stridewise.core.columns import Column, read_numbers
from stridewise.core.protocols import POLICY
from stridewise.core.rollouts import Group, Rollout, rollouts_of
from stridewise.core.seeds import derive
from stridewise.core.token_text import decode_tokens
from stridewise.methods.prompts import after_prompt
from stridewise.methods.response import Continuation, Prompt, Response
from stridewise.methods.shape.potentials import CUTS, POTENTIALS, PotentialProber
from stridewise.methods.shape.settings import ShapeSettings
from stridewise.methods.spec import STORED
from stridewise.trainer.context import StepContext
from stridewise.trainer.continuations import Prefix
from stridewise.utils.errors import InputError
from stridewise.utils.user_calls import outside_call

Reader = Callable[[str], Any]

PROBLEM_COLUMNS: Column[str] = Column("columns", str, lambda value, _: value)
"""The problem's record is stored as JSON if a credit function has read it, so that a replay can read it too."""

_KINDS: dict[str, tuple[TypeAdapter[Any], str]] = {
    "pieces": (TypeAdapter(list[str]), "a list of texts"),
    "cut_off": (TypeAdapter(bool), "true or false"),
    "step": (TypeAdapter(int), "a whole number"),
    "columns": (TypeAdapter(dict[str, Any]), "a mapping from names to values"),
}


class LiveStep:
    """What serves a credit function during one step, while the models are at hand."""

    def __init__(self, credit: str, groups: Sequence[Group], context: StepContext, shape: ShapeSettings) -> None:
        self.metrics: Metrics = {}
        self._credit = credit
        self._sampled = groups
        self._context = context
        self._prober = PotentialProber(shape)
        self._extras = {rollout: dict(rollout.extras) for rollout in rollouts_of(groups)}
        self._origins: dict[Reader, tuple[Group, Rollout]] = {}
        self._calls = 0

    @property
    def groups(self) -> list[Group]:
        """The step's groups, with the columns that the function has asked for."""
        return [g.with_rollouts(replace(r, extras=self._extras[r]) for r in g.rollouts) for g in self._sampled]

    def reader(self, group: Group, rollout: Rollout) -> Reader:
        reader = partial(self._read, group, rollout)
        self._origins[reader] = group, rollout
        return reader

    def continuations(self, prefixes: Iterable[tuple[Response, int]], count: int) -> list[list[Continuation]]:
        if not isinstance(count, Integral) or count < 1:
            raise ValueError(f"the count of continuations is {count!r}, and must be a whole number from 1 up")
        asked = [self._prefix(response, length) for response, length in prefixes]
        self._calls += 1
        self.agree(derive(int(count), *(str([p.prompt.tolist(), p.tokens.tolist()]) for p in asked)))
        sample = partial(self._context.continue_and_grade, asked, int(count), f"credit {self._calls}")
        groups = outside_call(sample) if asked else []
        return [[Continuation(r.tokens, r.text, r.reward, r.correct) for r in group.rollouts] for group in groups]

    def logprobs(
        self, responses: Iterable[Response], model: str | None, prompts: Iterable[Prompt | None] | None
    ) -> list[Floats]:
        name = self._model_name(model)
        origins = [
            self._origin(response, "context.logprobs takes a list of the responses that it was given")
            for response in responses
        ]
        groups = self._to_score(origins, prompts)
        sequences = (str([group.prompt.tolist(), r.tokens.tolist()]) for group in groups for r in group.rollouts)
        self.agree(derive(name, *sequences))
        scores = outside_call(partial(self._context.score, groups, name)) if groups else []
        # Another prompt also takes the place of any context that comes before the policy's first token.
        return [
            np.pad(score.logprobs, (len(rollout.tokens) - len(score.logprobs), 0))
            for (_, rollout), score in zip(origins, scores, strict=True)
        ]

    def agree(self, request: int | str) -> None:
        """The ranks work together, so they would mix up their results or hang if they asked for different things."""
        if len(set(self._context.rollouts.ranks.gather(request))) > 1:
            raise InputError(
                f"The credit {self._credit} asked for different samples or scores on different ranks. "
                "Seed any random choice in it from its responses, as with numpy.random.default_rng(response.tokens)."
            )

    def _model_name(self, model: str | None) -> str:
        if model is None:
            return POLICY
        if model not in self._context.models:
            raise InputError(
                f"The credit {self._credit} asks for the log-probs of the model {model!r}, and the run has only "
                f"{', '.join(self._context.models)}. Set models.{model} to a model's id or folder."
            )
        return model

    def _to_score(
        self, origins: Sequence[tuple[Group, Rollout]], prompts: Iterable[Prompt | None] | None
    ) -> list[Group]:
        """Put each rollout after its prompt. Neighbours with the same prompt are one group, which computes it once."""
        listed = [None] * len(origins) if prompts is None else list(prompts)
        if isinstance(prompts, str | Mapping) or len(listed) != len(origins):
            raise ValueError(f"`prompts` must be a list with one prompt for each of the {len(origins)} responses")
        groups: list[Group] = []
        for (group, rollout), prompt in zip(origins, listed, strict=True):
            if prompt is None:
                posed = group.with_rollouts([rollout])
            else:
                posed = after_prompt(
                    prompt, group.problem, rollout, self._context.rollouts.env, self._context.tokenizer
                )
            if groups and groups[-1].problem is posed.problem and np.array_equal(groups[-1].prompt, posed.prompt):
                groups[-1] = posed.with_rollouts([*groups[-1].rollouts, *posed.rollouts])
            else:
                groups.append(posed)
        return groups

    def _origin(self, response: Response, rule: str) -> tuple[Group, Rollout]:
        reader = getattr(response, "_reader", None)
        if reader not in self._origins:
            raise ValueError(rule)
        return self._origins[reader]

    def _prefix(self, response: Response, length: int) -> Prefix:
        group, rollout = self._origin(
            response, "a prefix is a pair of one of the responses that it was given and a number of tokens"
        )
        if not isinstance(length, Integral) or not 0 <= int(length) < len(rollout.tokens):
            raise ValueError(
                f"a response of {len(rollout.tokens)} tokens can go on after 0 to {len(rollout.tokens) - 1} of them, "
                f"and not after {length}"
            )
        return Prefix.of(group, rollout, int(length))

    def _read(self, group: Group, rollout: Rollout, name: str) -> Any:
        extras = self._extras[rollout]
        match name:
            case "prompt":
                return group.prompt.copy()
            case "turns":
                return rollout.turn_spans
            case "turn_rewards":
                return _turn_rewards(rollout)
            case "logprobs":
                return rollout.logprobs.copy()
            case "pieces":
                return decode_tokens(rollout.tokens.tolist(), self._context.tokenizer.token_bytes)
            case "cut_off":
                return bool(rollout.cut_off)
            case "step":
                return self._context.step
            case "columns":
                with suppress(TypeError, ValueError):  # a record that JSON cannot hold is not stored
                    extras[PROBLEM_COLUMNS.name] = json.dumps(dict(group.problem.columns))
                return copy.deepcopy(dict(group.problem.columns))
            case CUTS.name if name not in extras:
                self._keep(self._prober.with_cuts(self._sampled, self._context))
            case POTENTIALS.name if name not in extras:
                self.agree(name)
                probed, self.metrics = outside_call(partial(self._prober.probe, self._sampled, self._context))
                self._keep(probed)
        return extras[name].copy()

    def _keep(self, groups: Sequence[Group]) -> None:
        for extras, rollout in zip(self._extras.values(), rollouts_of(groups), strict=True):
            extras.update(rollout.extras)


def stored_reader(credit: str, rollout: Rollout) -> Reader:
    def read(name: str) -> Any:
        stored = STORED.of(rollout)
        if name == "turns":
            return rollout.turn_spans
        value = stored.get(name)
        if value is None and name == "turn_rewards":  # The last turn has then earned the whole reward.
            return _turn_rewards(rollout)
        if value is None:
            raise InputError(f"The credit {credit} reads '{name}', and {stored.where} has none. {stored.fix(name)}")
        try:
            return _converted(name, value, rollout, read)
        except ValueError as error:
            raise InputError(f"{stored.where}: {error}") from None

    return read


def _turn_rewards(rollout: Rollout) -> list[float]:
    """The last turn also gets the method's bonus."""
    rewards = rollout.turn_rewards or []
    if rewards:
        rewards[-1] += rollout.bonus
    return rewards


def _converted(name: str, value: Any, rollout: Rollout, read: Reader) -> Any:
    if name == CUTS.name:
        return CUTS.read(value, rollout)
    if name == POTENTIALS.name:
        return POTENTIALS.read(value, CUTS.put(rollout, read(CUTS.name)))
    if name == "prompt":
        return read_numbers(name, value, ids=True)
    if name == "turn_rewards":
        assert rollout.verdict
        earned = tuple(read_numbers(name, value, rollout.turns, "turn").tolist())
        return _turn_rewards(replace(rollout, verdict=replace(rollout.verdict, turn_rewards=earned)))
    if name == "logprobs":
        return read_numbers(name, value, len(rollout.tokens))
    adapter, kind = _KINDS[name]
    try:
        value = json.loads(value) if isinstance(value, str) and name in ("pieces", "columns") else value
        value = copy.deepcopy(adapter.validate_python(value))
    except ValueError:
        raise ValueError(f"'{name}' must be {kind}.") from None
    if name == "pieces" and len(value) != len(rollout.tokens):
        raise ValueError(f"'pieces' has {len(value)} values. Give {len(rollout.tokens)}, one for each token.")
    return value
