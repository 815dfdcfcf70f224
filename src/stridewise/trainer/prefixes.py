"""Adaptive prefixes: the start of a worked solution opens a group's responses, and carries no loss (arXiv 2506.18110).

Each problem has an interval [lo, hi], from which the revealed share ρ is drawn. After the group is graded:

    under half of it is right:  lo = ρ            otherwise:  hi = ρ and lo = 0

A problem that is drawn for the first time starts from the moving averages of all bounds.

A prefix counts toward the length limit. Since the prefixes keep the accuracy of training near a half, progress shows in
a falling `prefix/share`, and in `prefix/unaided_reward`, the reward of the groups with no prefix.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from stridewise.core.arrays import Floats, Metrics, Tokens
from stridewise.core.problems import Problem
from stridewise.core.rollouts import Group, RevealedPart
from stridewise.core.seeds import generator
from stridewise.trainer.metrics import describe, mean
from stridewise.utils import console

UNAIDED_SHARE = 0.1
"""The share of groups that get no prefix, so that the policy also learns to begin."""
TARGET = 0.5
AVERAGE_DECAY = 0.9
"""What each group leaves of the moving averages."""
_FILE = "intervals.safetensors"


class AdaptivePrefixes:
    """A step's draws depend on the seed and on the steps before it, which every rank has seen whole."""

    depends_on = ("data", "prefix_column")

    def __init__(self, problems: Sequence[Problem], encode: Callable[[str], Tokens]) -> None:
        self._places = {id(problem): place for place, problem in enumerate(problems)}
        self._encode = encode
        self._intervals = np.full((len(problems), 2), np.nan)
        """The bounds of each problem that has had a prefix."""
        self._average = np.array([0.0, 1.0])

    def draw(self, problem: Problem, seed: int) -> RevealedPart | None:
        place = self._places[id(problem)]
        rng = generator(seed, "prefix")
        if not problem.revealable or rng.random() < UNAIDED_SHARE:
            return None
        low, high = self._interval(place)
        share = float(low + (high - low) * rng.random())
        tokens = self._encode(problem.revealable)
        return RevealedPart(share, tokens[: round(share * len(tokens))])

    def observe(self, groups: Sequence[Group]) -> Metrics:
        """Take all the groups that a step rolled out, and move their problems' intervals."""
        for group in groups:
            if group.revealed and (score := _score(group)) is not None:
                self._update(self._places[id(group.problem)], group.revealed.share, score)
        if not groups:
            return {}
        unaided = describe([group for group in groups if not (group.revealed and len(group.revealed.tokens))])
        return {
            "prefix/share": mean(group.revealed.share if group.revealed else 0.0 for group in groups),
            "prefix/tokens": mean(len(group.revealed.tokens) if group.revealed else 0 for group in groups),
            "prefix/unaided_reward": unaided["reward"],
        }

    def save(self, folder: Path) -> None:
        save_file({"intervals": self._intervals, "average": self._average}, folder / _FILE)

    def load(self, folder: Path) -> None:
        stored = load_file(folder / _FILE)
        self._average = stored["average"]
        if stored["intervals"].shape == self._intervals.shape:
            self._intervals = stored["intervals"]
        else:
            console.warn("Each problem's prefix starts from the average again, since the usable problems have changed.")

    def _interval(self, place: int) -> Floats:
        return self._average if np.isnan(self._intervals[place, 0]) else self._intervals[place]

    def _update(self, place: int, share: float, score: float) -> None:
        """The bounds may have moved since the share was drawn, if the step has the problem twice or it is new."""
        _, high = self._interval(place)
        self._intervals[place] = (share, max(high, share)) if score < TARGET else (0.0, share)
        self._average = AVERAGE_DECAY * self._average + (1 - AVERAGE_DECAY) * self._intervals[place]


def _score(group: Group) -> float | None:
    """Return the share of right responses, or the mean reward if no verdict says right or wrong."""
    verdicts = [rollout.verdict for rollout in group.rollouts if rollout.verdict]
    if any(verdict.reward is not None and verdict.correct is None for verdict in verdicts):
        return mean(verdict.reward for verdict in verdicts)
    return mean(verdict.correct for verdict in verdicts)
