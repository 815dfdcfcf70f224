"""A user's own credit is one function, from a group's responses to their advantages.

With a model at hand the function runs as the step's prober, since it may sample or score, and so the step can still be
dropped while it runs. Without one it reads the values that were stored or given with the rollouts.

The function must keep no state, which no checkpoint would hold. A run stores `cuts`, `potentials` and `columns` only if
the function read them.
"""

import inspect
from asyncio import CancelledError
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stridewise.core.arrays import Floats, Metrics
from stridewise.core.diagnostics import IdleCheck
from stridewise.core.protocols import Tokenizer
from stridewise.core.rollouts import Assignment, Group, regrouped, rollouts_of
from stridewise.methods.grpo import GrpoSettings, group_advantages
from stridewise.methods.readers import LiveStep, Reader, stored_reader
from stridewise.methods.response import Context, Response
from stridewise.methods.shape.potentials import ZERO_POTENTIALS
from stridewise.methods.shape.settings import ShapeSettings
from stridewise.methods.spec import STORED, CreditMethod, Needs, Resources
from stridewise.trainer.context import StepContext
from stridewise.trainer.plan import Plan
from stridewise.utils.errors import InputError, RunError, brief, suggest
from stridewise.utils.user_calls import UserCall
from stridewise.utils.user_code import Spec, load_function


@dataclass(eq=False)
class FunctionCredit(CreditMethod):
    credit: Spec
    credit_args: Mapping[str, Any]
    grpo: GrpoSettings
    shape: ShapeSettings

    reads_anything = True

    @property
    def samples(self) -> bool:
        return _takes_context(load_function(self.credit))

    @property
    def needs(self) -> Needs:
        return Needs(branching=self.samples, may_force_answers=self.shape.potential != "rollout")

    def idle_checks(self) -> Sequence[IdleCheck]:
        return [ZERO_POTENTIALS]

    def check(self, tokenizer: Tokenizer) -> None:
        self._checked_function()

    def build(self, plan: Plan, resources: Resources | None) -> Plan:
        self._function = self._checked_function()
        return plan.changed(lambda phase: replace(phase, prober=self))

    def probe(self, groups: Sequence[Group], context: StepContext) -> tuple[list[Group], Metrics]:
        live = LiveStep(str(self.credit), groups, context, self.shape)
        advantages = []
        more = {"context": Context(live.continuations, live.logprobs)} if _takes_context(self._function) else {}
        for group in groups:
            advantages += self._advantages(group, [live.reader(group, r) for r in group.rollouts], more)
        live.agree("the end")
        groups = live.groups
        credited = [replace(r, advantage=values) for r, values in zip(rollouts_of(groups), advantages, strict=True)]
        return regrouped(groups, credited), live.metrics

    def assign(self, groups: Sequence[Group]) -> Assignment:
        probed = [r.advantage for r in rollouts_of(groups) if r.advantage is not None]
        if probed:
            return Assignment(probed)
        advantages = []
        for group in groups:
            advantages += self._advantages(group, [stored_reader(str(self.credit), r) for r in group.rollouts], {})
        return Assignment(advantages)

    def _checked_function(self) -> Callable[..., Any]:
        """Load the function, and refuse `credit_args` that do not fit its parameters."""
        function = load_function(self.credit)
        parameters = _later_parameters(function)
        named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        if _takes_context(function):
            del named["context"]
            if "context" in self.credit_args:
                raise InputError("credit_args.context cannot be set, as the trainer gives the context. Rename it.")
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        if unknown := [name for name in self.credit_args if name not in named and not takes_any]:
            fix = suggest(unknown[0], named) if named else "Add that parameter, or leave the setting out."
            raise InputError(f"credit_args.{unknown[0]} is set, and the credit {self.credit} does not take it. {fix}")
        if missing := [name for name, p in named.items() if p.default is p.empty and name not in self.credit_args]:
            raise InputError(f"The credit {self.credit} needs '{missing[0]}'. Set credit_args.{missing[0]}.")
        return function

    def _advantages(self, group: Group, readers: Sequence[Reader], more: Mapping[str, Any]) -> list[Floats]:
        """A response that could not be judged is kept from the function, and gets nothing."""
        judged = _responses(group, readers, self.grpo)

        def call() -> list[Floats]:
            results = self._function(list(judged.values()), **self.credit_args, **more)
            return [np.asarray(value, np.float64) for value in results]

        try:
            values = UserCall("credit", str(self.credit)).run(call) if judged else []
        except (InputError, RunError):
            raise
        except (Exception, SystemExit, CancelledError) as error:
            raise InputError(
                f"The credit {self.credit} failed on {group.problem.id}: {type(error).__name__}: {brief(error)}. "
                "It gets a list of stridewise.Response, and returns a number or an array for each."
            ) from error
        if len(values) != len(judged):
            raise InputError(
                f"The credit {self.credit} gave {len(values)} results for {len(judged)} responses. Give one for each."
            )
        by_place = dict(zip(judged, values, strict=True))
        spread = ((by_place.get(place, np.zeros(())), len(r.tokens)) for place, r in enumerate(group.rollouts))
        return [value if value.ndim else np.full(length, value) for value, length in spread]


def _responses(group: Group, readers: Sequence[Reader], settings: GrpoSettings) -> dict[int, Response]:
    """Return the judged responses by their places in the group."""
    problem = group.problem
    advantages = group_advantages(group.rewards, settings)
    responses = {}
    for place, r in enumerate(group.rollouts):
        if r.reward is None:
            continue
        arrays = r.tokens.copy(), r.mask.copy(), r.entropy.copy()
        responses[place] = response = Response(
            problem.question,
            problem.answer,
            r.text,
            *arrays,
            r.reward,
            r.correct,
            float(advantages[place]),
            readers[place],
        )
        for name in stored.withheld if (stored := STORED.get(r)) else ():
            del vars(response)[name]
    return responses


def _later_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Return the parameters after the one that takes the group."""
    try:
        return list(inspect.signature(function).parameters.values())[1:]
    except ValueError:  # a compiled function may have no signature
        return []


def _takes_context(function: Callable[..., Any]) -> bool:
    """A parameter `context` with a default other than None is the user's own."""
    return any(p.name == "context" and (p.default is p.empty or p.default is None) for p in _later_parameters(function))
