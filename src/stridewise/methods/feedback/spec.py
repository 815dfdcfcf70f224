"""The spec of stride-feedback and tango, which is their cycle of phases.

A round has three generator steps and one verifier step. stride-feedback has a redirection step after three rounds, and
tango has none. The place in the cycle follows from the step's number, so a checkpoint need not hold it.

The metrics `reward`, `accuracy` and `entropy` are the policy's in every `phase`. A frozen verifier is exported as its
starting weights with the prompts.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from stridewise.core.arrays import Metrics
from stridewise.core.diagnostics import IdleCheck
from stridewise.core.loss import Loss
from stridewise.core.rollouts import Group
from stridewise.methods.feedback.carried import carried_settings
from stridewise.methods.feedback.client import REVIEW, Solution, VerifierClient
from stridewise.methods.feedback.correction import CorrectionRate
from stridewise.methods.feedback.diagnostics import VERIFIER_CHECKS
from stridewise.methods.feedback.redirection import Redirection
from stridewise.methods.feedback.settings import CARRIED, PROMPTS, VERIFIER, FeedbackSettings, VerifierServers
from stridewise.methods.feedback.tango import Annotating, TangoCredit, step_weight
from stridewise.methods.feedback.verifying import Casebook, Critiquing, VerifierCredit
from stridewise.methods.grpo import GrpoCredit, GrpoSettings
from stridewise.methods.spec import Extension, NamedModel, Needs, Resources, Writing
from stridewise.trainer.context import StepContext
from stridewise.trainer.metrics import mean
from stridewise.trainer.plan import Explorer, Phase, Plan

_REGULARISED = {"loss.kl": 0.001, "loss.entropy": 0.001}


@dataclass
class Feedback(Extension):
    feedback: FeedbackSettings
    grpo: GrpoSettings
    max_new_tokens: int
    verifier_sampler: tuple[str, ...] | None

    presets = {
        "stride-feedback": {"feedback.use": "redirect", **_REGULARISED},
        "tango": {"feedback.use": "step-rewards", **_REGULARISED},
    }
    columns = (REVIEW,)
    when_off = "the method has no verifier"
    plain_settings = VerifierServers
    model_names = (VERIFIER,)
    skipped = {
        "skipped_no_steps": "solutions with no steps",
        "skipped_too_long": "prompts longer than the context",
        "skipped_no_such_step": "critiques of a step that does not exist",
        "skipped_no_outcome": "solutions that were not judged, or whose whole step had one score",
    }

    @classmethod
    def implied(cls, stated: Mapping[str, Any]) -> dict[str, Any]:
        """A run whose verifier was trained before addresses it as that training did."""
        if not stated.get("feedback.use"):
            return {}
        carried = carried_settings(stated.get("feedback.verifier") or stated.get("model")).get("feedback", {})
        return {f"feedback.{name}": carried[name] for name in PROMPTS if name in carried}

    @property
    def on(self) -> bool:
        return bool(self.feedback.use)

    @property
    def needs(self) -> Needs:
        """The verifier reads a solution, and the policy may then read both that and the critique."""
        settings = self.feedback
        verifier = NamedModel(
            settings.verifier,
            training=None if settings.frozen else self._verifier_training(),
            writing=Writing(settings.critique_tokens, "verifier_sampler", self.verifier_sampler, self.max_new_tokens),
            carried={"feedback": settings.model_dump(include=set(CARRIED))},
        )
        return Needs(
            models={VERIFIER: verifier},
            schedule=settings.use,
            quoted_tokens=self.max_new_tokens + (settings.critique_tokens or self.max_new_tokens),
        )

    def idle_checks(self) -> Sequence[IdleCheck]:
        return VERIFIER_CHECKS

    def build(self, plan: Plan, resources: Resources | None) -> Plan:
        settings = self.feedback
        casebook = Casebook()
        client = VerifierClient(settings, resources.tokenizers[VERIFIER], self.max_new_tokens) if resources else None
        generator = self._generator_phase(plan.phase(1), client)
        verifier = self._verifier_phase(generator.loss, casebook, client)

        cycle = [generator] * settings.generator_steps + [verifier] * settings.verifier_steps
        if self._redirects:
            cycle = [*cycle * settings.rounds, self._redirection_phase(generator.loss, casebook, client)]

        def phase_of(step: int) -> Phase:
            phase = verifier if step <= settings.warmup else cycle[(step - settings.warmup - 1) % len(cycle)]
            if phase is generator and not self._redirects:
                return replace(phase, credit=TangoCredit(phase.credit, step_weight(settings, step)))
            return phase

        return Plan(phase_of, {**plan.state, "casebook": casebook})

    @property
    def _redirects(self) -> bool:
        return self.feedback.use == "redirect"

    def _verifier_training(self) -> dict[str, Any]:
        # Few of a critique's tokens are in doubt, so the policy's KL per token would be far too large a step for it.
        changes: dict[str, Any] = {"target_kl": None}
        if self.feedback.verifier_lr:
            changes["lr"] = self.feedback.verifier_lr
        return changes

    def _generator_phase(self, phase: Phase, client: VerifierClient | None) -> Phase:
        explorers = phase.explorers
        if client and self._redirects:
            explorers = (_StepCounter(), *explorers)
        elif client:
            explorers = (*explorers, Annotating(client))
        return replace(phase, explorers=explorers, name="generator")

    def _verifier_phase(self, loss: Loss, casebook: Casebook, client: VerifierClient | None) -> Phase:
        settings = self.feedback
        # When all critiques agree the bonus is the whole gradient, and Adam makes a full step of it, however small.
        if settings.verifier_entropy is not None:
            loss = replace(loss, entropy=settings.verifier_entropy)
        credit = VerifierCredit(GrpoCredit(self.grpo), casebook, settings.frozen)
        explorers = (Critiquing(client, settings.critiques),) if client else ()
        return Phase(credit, loss, VERIFIER, explorers, group_size=1, name="verifier")

    def _redirection_phase(self, loss: Loss, casebook: Casebook, client: VerifierClient | None) -> Phase:
        explorers: list[Explorer] = [Redirection(self.feedback, casebook)]
        if client and self.feedback.measure:
            explorers.append(CorrectionRate(self.feedback, casebook, client))
        return Phase(GrpoCredit(self.grpo), loss, explorers=tuple(explorers), group_size=0, name="redirection")


class _StepCounter:
    """An explorer that logs the number of steps in solutions that no verifier reads."""

    def explore(self, groups: Sequence[Group], context: StepContext) -> tuple[list[Group], Metrics]:
        env = context.rollouts.env
        solutions = (Solution.of("", g, r, env, context.tokenizer) for g in groups for r in g.rollouts)
        return list(groups), {"steps_per_solution": mean(len(solution.review.steps) for solution in solutions)}
