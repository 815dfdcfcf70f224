"""Replay: a share of each step's groups is drawn from recent ones that had a signal, and so is not sampled again.

A replayed group is credited anew, like a fresh one. Its rollouts keep the log-probs of the weights that sampled them,
so the learner weights each token by min(π_old / π_sampler, cap), as it does for any sampler that lags.

The first steps are smaller, until there are groups to draw. Checkpoints hold the kept groups. The metrics `reward` and
`accuracy` describe the fresh groups alone, and `replay/age` is the replayed ones' mean age in steps.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from stridewise.core.arrays import Metrics
from stridewise.core.problems import Problem
from stridewise.core.rollouts import Group, rollouts_of
from stridewise.core.seeds import generator
from stridewise.runs.saved_groups import as_saved, load_groups, save_groups
from stridewise.trainer.context import StepContext
from stridewise.trainer.metrics import mean
from stridewise.trainer.sources import RolloutSource
from stridewise.utils import console


class ReplayedRollouts:
    """A source that adds recent groups to those of another. Every rank holds the same groups."""

    depends_on = ("data", "reward", "grader", "temperature", "system_prompt", "agent", "tools")

    def __init__(
        self,
        fresh: RolloutSource,
        size: int,
        per_step: int,
        problems: Sequence[Problem],
        trains_policy: Callable[[int], bool],
    ) -> None:
        """Only a step that trains the policy replays groups, or adds its own to the last `size`."""
        self._fresh = fresh
        self._per_step = per_step
        self._problems = problems
        self._trains_policy = trains_policy
        self._recent: deque[Group] = deque(maxlen=size)

    def groups(self, context: StepContext, group_size: int) -> list[Group]:
        fresh = self._fresh.groups(context, group_size)
        if not self._trains_policy(context.step):
            return fresh
        count = min(self._per_step, len(self._recent))
        picks = generator(context.seed("replay", 0)).choice(len(self._recent), count, replace=False)
        return [*fresh, *(self._recent[pick] for pick in sorted(picks))]

    def preparing(self, context: StepContext, group_size: int) -> AbstractContextManager[None]:
        return self._fresh.preparing(context, group_size)

    def observe(self, step: int, credited: Sequence[Group]) -> Metrics:
        if not (credited and self._trains_policy(step)):
            return {}
        for group in credited:
            is_whole = group.seed is not None
            if is_whole and not group.replayed and _has_signal(group):
                self._recent.append(replace(as_saved(group), replayed=True))
        replayed = [group for group in credited if group.replayed]
        versions = [r.weights_version for r in rollouts_of(replayed) if r.weights_version is not None]
        return {
            "replay/share": len(replayed) / len(credited),
            "replay/age": mean(step - 1 - version for version in versions),
        }

    def save(self, folder: Path) -> None:
        save_groups(folder, self._recent, self._problems)

    def load(self, folder: Path) -> None:
        groups = load_groups(folder, self._problems)
        if groups is None:
            console.warn("Replay starts with no groups, since the usable problems have changed.")
        self._recent.clear()
        self._recent.extend(replace(group, replayed=True) for group in groups or ())


def _has_signal(group: Group) -> bool:
    return any(rollout.advantage is not None and rollout.advantage.any() for rollout in group.rollouts)
