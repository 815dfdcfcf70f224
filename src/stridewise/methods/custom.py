"""A user's own credit is one function, from a group's responses to their advantages."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stridewise.core.types import Assignment, Floats, Group, Mask, Tokens
from stridewise.methods.grpo import GrpoSettings, group_advantages
from stridewise.methods.spec import CreditMethod, Resources
from stridewise.trainer.plan import Plan
from stridewise.utils.errors import InputError, brief
from stridewise.utils.user_calls import UserCall
from stridewise.utils.user_code import load_function


@dataclass(frozen=True, eq=False)
class Response:
    """What a credit function sees of one response. The arrays have a value for each token."""

    question: str
    answer: str
    """This is the gold answer."""
    text: str
    tokens: Tokens
    mask: Mask
    """It is true for the tokens that the policy chose. Credit on the others is dropped."""
    entropy: Floats
    reward: float
    correct: bool | None
    """It is None under a reward function that does not say right or wrong."""
    grpo: float
    """The advantage that GRPO would give it."""


@dataclass
class FunctionCredit(CreditMethod):
    credit: str
    grpo: GrpoSettings

    def build(self, plan: Plan, resources: Resources | None) -> Plan:
        self._function = load_function(self.credit)
        return plan

    def assign(self, groups: Sequence[Group]) -> Assignment:
        return Assignment([advantage for group in groups for advantage in self._advantages(group)])

    def _advantages(self, group: Group) -> list[Floats]:
        """A response that could not be judged is kept from the function, and gets nothing."""
        problem, advantages = group.problem, group_advantages(group.rewards, self.grpo)
        judged = {
            place: Response(
                problem.question,
                problem.answer,
                r.text,
                r.tokens.copy(),
                r.mask.copy(),
                r.entropy.copy(),
                r.reward,
                r.correct,
                float(advantages[place]),
            )
            for place, r in enumerate(group.rollouts)
            if r.reward is not None
        }

        def call() -> list[Floats]:
            return [np.asarray(value, np.float64) for value in self._function(list(judged.values()))]

        try:
            values = UserCall("credit", self.credit).run(call) if judged else []
        except (Exception, SystemExit) as error:
            raise InputError(
                f"The credit {self.credit} failed on {problem.id}: {type(error).__name__}: {brief(error)}. "
                "It gets a list of stridewise.Response, and returns a number or an array for each."
            ) from error
        if len(values) != len(judged):
            raise InputError(
                f"The credit {self.credit} gave {len(values)} results for {len(judged)} responses. Give one for each."
            )
        given = dict(zip(judged, values, strict=True))
        spread = ((given.get(place, np.zeros(())), len(r.tokens)) for place, r in enumerate(group.rollouts))
        return [value if value.ndim else np.full(length, value) for value, length in spread]
