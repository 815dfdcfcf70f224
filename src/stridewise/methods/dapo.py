"""DAPO (arXiv 2503.14476) has two parts beside its higher clip.

Uniform groups are replaced by new problems, and a response that runs into the last `overlong` share of the length
limit L pays

    penalty = (length - (1 - overlong) L) / (overlong L)        0 where that stretch starts, 1 at the limit

The limit is that of one turn, so an episode's length is that of its longest turn.

A replacement does not change the order of the data. The metric `unfilled_groups` counts the groups that stay uniform.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from pydantic import Field

from stridewise.core.arrays import Metrics
from stridewise.core.rollouts import Group, Rollout
from stridewise.core.settings import Settings
from stridewise.methods.spec import CLIP_HIGHER, REFILL, Extension, Resources
from stridewise.trainer.context import StepContext
from stridewise.trainer.metrics import why_no_signal
from stridewise.trainer.plan import Plan
from stridewise.utils import console


class DapoSettings(Settings):
    """DAPO's parts work with any credit."""

    refills: int = Field(0, ge=0)
    """How often a step may replace its uniform groups by new problems."""
    overlong: float = Field(0.0, ge=0, le=1)
    """The last share of `max_new_tokens`, over which the reward falls by up to 1."""


@dataclass(frozen=True)
class Refill:
    tries: int
    _warnings: console.Warnings = field(default_factory=console.Warnings)

    def explore(self, groups: Sequence[Group], context: StepContext) -> tuple[list[Group], Metrics]:
        """Groups that are still uniform after the last try stay in the step, so that its size never changes."""
        groups = list(groups)
        refilled = 0
        for attempt in range(self.tries):
            places = [place for place, group in enumerate(groups) if group.uniform]
            if not places:
                break
            purpose = f"refill {attempt}"
            problems = context.rollouts.order.extra_draws(len(places), context.step, purpose)
            fresh = context.roll_out(problems, purpose, reveal=True)
            for place, group in zip(places, fresh, strict=True):
                groups[place] = group
            refilled += len(places)
        if all(group.uniform for group in groups):
            reason = why_no_signal(groups)
            text = f"After {self.tries} refills, no group has both better and worse responses. {reason}"
            self._warnings.once(reason, text)
        return groups, {"refilled_groups": refilled, "unfilled_groups": sum(group.uniform for group in groups)}


@dataclass(frozen=True)
class OverlongPenalty:
    limit: int
    share: float

    def __call__(self, rollout: Rollout) -> float:
        stretch = self.share * self.limit
        length = max((stop - start for start, stop in rollout.turn_spans), default=0)
        return -min(1.0, max(0.0, (length - (self.limit - stretch)) / stretch))


@dataclass
class Dapo(Extension):
    dapo: DapoSettings
    max_new_tokens: int

    presets = {"dapo": {**CLIP_HIGHER, **REFILL, "dapo.overlong": 0.2}}

    @property
    def on(self) -> bool:
        return bool(self.dapo.refills or self.dapo.overlong)

    def build(self, plan: Plan, resources: Resources | None) -> Plan:
        refill = [Refill(self.dapo.refills)] if self.dapo.refills else []
        penalty = [OverlongPenalty(self.max_new_tokens, self.dapo.overlong)] if self.dapo.overlong else []
        return plan.changed(lambda p: replace(p, explorers=(*p.explorers, *refill), bonuses=(*p.bonuses, *penalty)))
