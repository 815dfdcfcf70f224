"""The cycle of phases: three times (generator ×3, verifier ×1), and then a redirection step. Tango has none of those.

The place in the cycle follows from the step's number, so a checkpoint needs nothing more to hold it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stridewise.core.loss import Loss
from stridewise.core.protocols import Explorer, Method, Phase, StepContext, Tokenizer
from stridewise.core.types import Group, Metrics
from stridewise.methods.feedback.client import VERIFIER, Solution, VerifierClient
from stridewise.methods.feedback.redirection import Redirection, Redirector
from stridewise.methods.feedback.settings import FeedbackSettings
from stridewise.methods.feedback.tango import Annotating, TangoCredit, step_weight
from stridewise.methods.feedback.verifying import Casebook, Critiquing, Reviewing, VerifierCredit
from stridewise.methods.grpo import GrpoCredit
from stridewise.trainer.metrics import mean


@dataclass(frozen=True)
class Cast:
    """What the phases need in order to sample. Without it a method has only its credits."""

    client: VerifierClient
    redirector: Redirector


def with_verifier(generator: Phase, settings: FeedbackSettings, grpo: GrpoCredit, cast: Cast | None) -> Method:
    book, redirects = Casebook(), settings.use == "redirect"
    loss = Loss() if settings.frozen else generator.loss
    verifier = Phase(VerifierCredit(grpo, book, settings.frozen), loss, VERIFIER, group_size=1, name="verifier")
    redirection = Phase(grpo, generator.loss, group_size=0, name="redirection")
    generator = replace(generator, name="generator")
    if cast:
        reviewing, first = Reviewing(cast.client, cast.redirector.tokenizer), generator.explorer
        verifier = replace(verifier, explorer=Critiquing(reviewing, settings.critiques))
        redirection = replace(redirection, explorer=Redirection(settings, cast.redirector, book))
        explorer = _Counting(reviewing.policy, first) if redirects else Annotating(reviewing, first)
        generator = replace(generator, explorer=explorer)
    one_round = [generator] * settings.generator_steps + [verifier] * settings.verifier_steps
    cycle = [*one_round * settings.rounds, redirection] if redirects else one_round

    def plan(step: int) -> Phase:
        phase = verifier if step <= settings.warmup else cycle[(step - settings.warmup - 1) % len(cycle)]
        if phase is generator and not redirects:
            return replace(phase, credit=TangoCredit(phase.credit, step_weight(settings, step)))
        return phase

    return Method(plan, {"casebook": book})


@dataclass(frozen=True)
class _Counting:
    """Logs the steps of solutions that no verifier reads."""

    tokenizer: Tokenizer
    then: Explorer | None

    def explore(self, groups: Sequence[Group], context: StepContext) -> tuple[list[Group], Metrics]:
        steps = mean(
            len(Solution.of("", g.problem, r, self.tokenizer).review.steps) for g in groups for r in g.rollouts
        )
        groups, metrics = self.then.explore(groups, context) if self.then else (list(groups), {})
        return groups, metrics | {"steps_per_solution": steps}
