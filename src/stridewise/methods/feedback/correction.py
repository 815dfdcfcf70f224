"""The correction rate is the share of stuck problems that redirection solves. Its control is as many plain retries.

The stuck problems are a fixed set: the first redirection step draws some training problems, and keeps those on which
every one of many samples is wrong. Each redirection step then takes them through the whole method, and trains on none.

Those rollouts count in `sampled_tokens`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stridewise.core.arrays import Metrics
from stridewise.core.problems import Problem
from stridewise.core.rollouts import Group
from stridewise.methods.feedback.client import REVIEW, VerifierClient
from stridewise.methods.feedback.critiques import first_usable
from stridewise.methods.feedback.redirection import anchors_of, prefixes_for, solved_cases
from stridewise.methods.feedback.settings import FeedbackSettings
from stridewise.methods.feedback.verifying import Casebook, critique_rollouts
from stridewise.trainer.context import StepContext
from stridewise.trainer.continuations import Prefix
from stridewise.trainer.data_order import Order

AT_ONCE = 8
"""The number of samples that the search draws at a time. It drops a problem as soon as one is right."""


@dataclass(frozen=True)
class CorrectionRate:
    """An explorer that only measures. A curriculum sees none of its samples."""

    settings: FeedbackSettings
    casebook: Casebook
    client: VerifierClient

    def explore(self, groups: Sequence[Group], context: StepContext) -> tuple[list[Group], Metrics]:
        settings = self.settings
        stuck = self._stuck(context)
        first = context.measure(stuck, "first try", 1)
        failed = [group for group in first if not group.rollouts[0].correct]
        critiques, _ = critique_rollouts(self.client, failed, settings.critiques, context)
        reviewed = {
            first_usable([*map(REVIEW.of, found.rollouts)]): group
            for group, found in zip(failed, critiques, strict=True)
            if found
        }
        first_tries = {review.case: group for review, group in reviewed.items()}
        problems = {case: group.problem for case, group in first_tries.items()}
        anchors = prefixes_for(settings, anchors_of(list(reviewed), settings.anchors), problems, context)
        count = settings.redirections
        redirected = context.continue_and_grade(list(anchors.values()), count, "correction")
        beginnings = [_beginning(first_tries[review.case]) for review in anchors]
        retried = context.continue_and_grade(beginnings, count, "retry")

        def share(tries: Sequence[Group]) -> float | None:
            """A problem that the policy has since learned to solve at its first try counts for both."""
            corrected = sum(solved_cases(list(anchors), tries).values())
            return (len(stuck) - len(failed) + corrected) / len(stuck) if stuck else None

        rates = {"correction_rate": share(redirected), "correction_control": share(retried)}
        return list(groups), {"stuck_problems": len(stuck), **rates}

    def _stuck(self, context: StepContext) -> list[Problem]:
        book = self.casebook
        order = context.rollouts.order
        samples = self.settings.stuck_samples
        count = self.settings.measured_problems or len(order.batch(context.step))
        drawn = Order.extra_draws(order, count, 0, "stuck")  # A curriculum's own draws would change from step to step.
        candidates = list({id(problem): problem for problem in drawn}.values())
        if book.searched_at in (0, context.step):  # A step that was dropped searches again, and so costs the same.
            left = list(range(len(candidates)))
            for done in range(0, samples, AT_ONCE):
                tried = context.measure([candidates[p] for p in left], f"stuck {done}", min(AT_ONCE, samples - done))
                left = [p for p, g in zip(left, tried, strict=True) if all(r.correct is False for r in g.rollouts)]
            book.stuck = left
            book.searched_at = context.step
        return [candidates[place] for place in book.stuck]


def _beginning(first_try: Group) -> Prefix:
    """A plain retry begins as the first try did, so an environment poses the same problem. No KV cache is left."""
    return replace(Prefix.of(first_try, first_try.rollouts[0], 0), parent=None)
