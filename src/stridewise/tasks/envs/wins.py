"""Which episodes of an environment with `step` are won.

An environment may say so with its attribute `won`. If it does not, its rewards tell, but only if they are sparse: it
pays nothing but a final 0 or 1. That is a property of the environment and not of an episode, since with dense rewards
a lone 1 may be the least that can be earned, and 0 the most.
"""

from dataclasses import replace

from stridewise.core.rollouts import Group, Rollout
from stridewise.core.verdicts import Reason
from stridewise.tasks.envs.stateful import Progress
from stridewise.utils import console

_NO_ACCURACY = (
    "The environment pays other rewards than a final 0 or 1, and does not say which episodes are won, so it has no "
    "accuracy, and a method that needs to know cannot tell. Let it set `self.won`, or set reward_threshold."
)


class Wins:
    """The judge of one environment, which takes its rewards for sparse until an episode shows that they are not."""

    def __init__(self) -> None:
        self._states_wins = False
        self._has_dense_rewards = False

    def judge(self, progress: Progress, done: bool) -> bool | None:
        """Return whether an episode is won, or None if nothing tells. `done` says that it came to its own end."""
        if progress.won is not None:
            self._states_wins = True
            return progress.won
        *earlier, last = progress.rewards
        is_sparse = not any(earlier) and (last == 0 or (done and last == 1))
        if not (is_sparse or self._has_dense_rewards):
            self._has_dense_rewards = True
            console.warn(_NO_ACCURACY)
        return None if self._has_dense_rewards else last == 1

    def revised(self, group: Group) -> Group:
        """Take back the wins and losses that were read from the rewards before those proved to be dense."""
        if self._states_wins or not self._has_dense_rewards:
            return group
        return group.with_rollouts(map(_only_scored, group.rollouts))


def _only_scored(episode: Rollout) -> Rollout:
    if episode.verdict is None or episode.correct is None:
        return episode
    return replace(episode, verdict=replace(episode.verdict, reason=Reason.SCORED))
