"""On-policy distillation: the policy samples, a teacher scores those tokens, and each token gets

A_t = reward_weight * A_grpo + weight * (log p_teacher(y_t) - log p_policy(y_t))

The second term's expected gradient is that of the reverse KL between the two distributions of token t.

No token is credited for later ones. Both log-probs are at the run's temperature, so a teacher that equals the policy
changes nothing. The teacher reads the policy's own token ids, in the policy's chat template.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from stridewise.core.arrays import Floats, Metrics
from stridewise.core.columns import Column, read_numbers
from stridewise.core.diagnostics import IdleCheck
from stridewise.core.problems import Problem
from stridewise.core.rollouts import Assignment, Group, Rollout, regrouped, rollouts_of
from stridewise.core.settings import Hashed, Role, Settings
from stridewise.methods.grpo import GrpoSettings, token_advantages
from stridewise.methods.hints import NO_HINTS, hinted_logprobs, refuse_missing_hints
from stridewise.methods.phrases import Library
from stridewise.methods.spec import CreditMethod, NamedModel, Needs, Resources
from stridewise.trainer.context import StepContext
from stridewise.trainer.metrics import mean
from stridewise.trainer.plan import Plan
from stridewise.utils.errors import InputError

TEACHER = "teacher"
SELF = "self"


def _logprobs_column(name: str) -> Column[Floats]:
    def read(value: Any, rollout: Rollout) -> Floats:
        return read_numbers(name, value, len(rollout.tokens))

    return Column(name, [float], read, "Only rollouts of distill have the log-probs of a teacher and its student.")


TEACHER_LOGPROBS = _logprobs_column("teacher_logprobs")
STUDENT_LOGPROBS = _logprobs_column("student_logprobs")
"""The policy's log-probs at the start of the step. They are the sampler's, unless older weights sampled the rollout."""


class DistillSettings(Settings):
    teacher: Annotated[str | None, Role.PATH, Role.FLAG, Role.UNSAMPLED, Hashed("teacher_revision")] = None
    """The teacher of distill: a model with the policy's tokenizer, or `self` for the policy with a hint."""
    server: Annotated[str | None, Role.FREE] = Field(None, min_length=1)
    """The address of a vLLM server that holds the teacher. Unset, the teacher is loaded beside the policy."""
    hint: str | None = Field(None, min_length=1)
    """The column that `self` is shown as its hint. Unset, it is shown another, right response of the same group."""
    weight: float = Field(1.0, ge=0)
    """The weight of the teacher's log-prob minus the policy's."""
    reward_weight: float = Field(0.0, ge=0)
    """The weight of the group advantage. With 0, the data needs no gold answers."""

    @field_validator("teacher")
    @classmethod
    def _names_a_model(cls, model: str | None) -> str | None:
        if model and "://" in model:
            raise ValueError("name the teacher's model here, and its server's address in distill.server")
        return str(Path(model).expanduser()) if model and model.startswith("~/") else model

    @model_validator(mode="after")
    def _can_work(self) -> Self:
        if self.hint and self.teacher not in (None, SELF):
            raise ValueError(f"only the teacher `{SELF}` is shown a hint. Leave distill.hint out")
        if self.server and self.teacher == SELF:
            raise ValueError(f"the teacher `{SELF}` is the policy, and has no server. Leave distill.server out")
        if not (self.weight or self.reward_weight):
            raise ValueError("with both weights at 0, nothing would be learnt")
        return self


@dataclass
class Distill(CreditMethod):
    distill: DistillSettings
    grpo: GrpoSettings
    max_new_tokens: int

    name = "distill"
    presets = {name: {"credit": name}}
    columns = (TEACHER_LOGPROBS, STUDENT_LOGPROBS)

    @property
    def needs(self) -> Needs:
        settings = self.distill
        has_model = bool(settings.teacher) and settings.teacher != SELF
        teacher = NamedModel(settings.teacher, scores_policy=True, server=settings.server)
        return Needs(
            models={TEACHER: teacher} if has_model else {},
            quoted_tokens=self.max_new_tokens if settings.teacher == SELF else 0,
            reads_columns=bool(settings.hint),
            rewards_optional=not settings.reward_weight and (has_model or bool(settings.hint)),
        )

    def idle_checks(self) -> Sequence[IdleCheck]:
        return [NO_HINTS]

    def prepare(self, problems: Sequence[Problem], library: Library, seed: int) -> Sequence[Problem]:
        if not self.distill.teacher:
            raise InputError(f"distill needs a teacher. Give --teacher a model with the policy's tokenizer, or {SELF}.")
        if self.distill.hint:
            refuse_missing_hints(problems, self.distill.hint)
        return problems

    def build(self, plan: Plan, resources: Resources | None) -> Plan:
        return plan.changed(lambda phase: replace(phase, prober=self))

    def probe(self, groups: Sequence[Group], context: StepContext) -> tuple[list[Group], Metrics]:
        metrics: Metrics = {}
        student = _present_logprobs(groups, context)
        if self.distill.teacher == SELF:
            hinted = hinted_logprobs(groups, self.distill.hint, context)
            teacher = [plain if found is None else found for found, plain in zip(hinted, student, strict=True)]
            metrics[NO_HINTS.metric] = mean(found is not None for found in hinted)
        else:
            teacher = [scores.logprobs for scores in context.score(groups, TEACHER)]

        scored = [
            STUDENT_LOGPROBS.put(TEACHER_LOGPROBS.put(rollout, of_teacher), of_student)
            for rollout, of_teacher, of_student in zip(rollouts_of(groups), teacher, student, strict=True)
        ]
        metrics["distill/kl"] = mean(-gap for rollout in scored for gap in _gaps(rollout)[rollout.mask].tolist())
        return regrouped(groups, scored), metrics

    def assign(self, groups: Sequence[Group]) -> Assignment:
        settings = self.distill
        advantages = []
        for group in groups:
            for rollout, of_reward in zip(group.rollouts, token_advantages(group, self.grpo), strict=True):
                of_teacher = 0.0 if rollout.reward is None else _gaps(rollout)
                advantages.append(settings.reward_weight * of_reward + settings.weight * of_teacher)
        return Assignment(advantages)


def _present_logprobs(groups: Sequence[Group], context: StepContext) -> list[Floats]:
    """Return the policy's log-probs of each rollout. Only those that older weights sampled are scored again."""
    stale = [
        group.with_rollouts(r for r in group.rollouts if r.weights_version != context.step - 1) for group in groups
    ]
    stale = [group for group in stale if group.rollouts]
    rescored = dict(zip(rollouts_of(stale), context.score(stale), strict=True)) if stale else {}
    return [rescored.get(rollout, rollout).logprobs for rollout in rollouts_of(groups)]


def _gaps(rollout: Rollout) -> Floats:
    return np.subtract(TEACHER_LOGPROBS.of(rollout), STUDENT_LOGPROBS.of(rollout), dtype=np.float64)
