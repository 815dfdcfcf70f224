"""Turn a view's evaluations into tables of scores, and those into each arm's standing against the baseline."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from statistics import fmean

import numpy as np

from stridewise.analysis.answers import Answered
from stridewise.analysis.differences import Difference, difference
from stridewise.analysis.evaluation import pattern_use
from stridewise.analysis.views import Mixture, Point
from stridewise.core.arrays import Floats

SCORE, TOKENS, PASS_AT_K = range(3)
"""The places of the measures on a table's last axis."""


@dataclass(frozen=True)
class Standing:
    """An arm's means over seeds and, unless it is the baseline, its differences from the baseline."""

    arm: str
    seeds: int
    accuracy: float | None
    """The accuracy, its spread and its difference are set if the comparison's `measure` is the accuracy."""
    accuracy_sd: float | None
    """The standard deviation is over seeds."""
    tokens: float
    pass_at_k: float | None
    sampled_tokens: float
    seconds: float
    accuracy_difference: Difference | None
    tokens_difference: Difference | None
    pass_at_k_difference: Difference | None
    pattern_use: Mapping[str, float] = field(default_factory=dict)
    """For each pattern that was counted, the share of held-out responses that contain it."""
    reward: float | None = None
    """The mean reward, its spread and its difference are set if the comparison's `measure` is the reward."""
    reward_sd: float | None = None
    reward_difference: Difference | None = None
    flops: float | None = None
    """The compute of training, with that of earlier runs which not all arms share. None if it was not counted."""


@dataclass(frozen=True)
class Scores:
    """The arms in one view, on all problems or on those of one subject."""

    arms: Mapping[str, Sequence[Mixture]]
    """Each arm's seeds, with the baseline first."""
    scored: bool
    """Whether a score is the mean reward, and not the accuracy."""
    subject: str | None = None

    def tables(self) -> dict[str, Floats]:
        """Return each arm's scores as [seeds, problems, measures], with NaN for what could not be judged."""
        return {
            arm: np.array([sum(weight * self._table(point) for weight, point in mixture) for mixture in seeds])
            for arm, seeds in self.arms.items()
        }

    def standings(self, comparisons: int) -> list[Standing]:
        """Intervals hold for all `comparisons` at once. The list is empty unless every run has judged two problems."""
        tables = self.tables()
        judged = ~np.isnan(np.concatenate(list(tables.values()))).any(axis=0)
        if judged[:, SCORE].sum() < 2:
            return []
        measures = [SCORE, TOKENS, PASS_AT_K] if judged[:, PASS_AT_K].sum() > 1 else [SCORE, TOKENS]
        by_arm = {arm: {m: table[:, judged[:, m], m] for m in measures} for arm, table in tables.items()}
        baseline = next(iter(by_arm))
        standings = []
        for arm, values in by_arm.items():
            differences = {
                measure: difference(by_arm[baseline][measure], values[measure], comparisons, measure != TOKENS)
                for measure in measures
                if arm != baseline
            }
            standings.append(self._standing(arm, values, differences))
        return standings

    def _standing(self, arm: str, values: Mapping[int, Floats], differences: Mapping[int, Difference]) -> Standing:
        seeds = self.arms[arm]
        score = float(values[SCORE].mean())
        spread = float(values[SCORE].mean(axis=1).std(ddof=1)) if len(seeds) > 1 else None
        has_flops = all(point.flops is not None for mixture in seeds for _, point in mixture)
        return Standing(
            arm=arm,
            seeds=len(seeds),
            accuracy=None if self.scored else score,
            accuracy_sd=None if self.scored else spread,
            accuracy_difference=None if self.scored else differences.get(SCORE),
            reward=score if self.scored else None,
            reward_sd=spread if self.scored else None,
            reward_difference=differences.get(SCORE) if self.scored else None,
            tokens=float(values[TOKENS].mean()),
            tokens_difference=differences.get(TOKENS),
            pass_at_k=float(values[PASS_AT_K].mean()) if PASS_AT_K in values else None,
            pass_at_k_difference=differences.get(PASS_AT_K),
            sampled_tokens=_spent(seeds, attrgetter("sampled_tokens")),
            seconds=_spent(seeds, attrgetter("seconds")),
            flops=_spent(seeds, attrgetter("flops")) if has_flops else None,
            pattern_use=self._pattern_use(seeds),
        )

    def _problems(self, point: Point) -> list[Answered]:
        chosen = [problem for problem in point.answered() if self.subject in (None, problem.subject)]
        return sorted(chosen, key=attrgetter("key"))

    def _table(self, point: Point) -> Floats:
        rows = []
        for problem in self._problems(point):
            judged = [reply for reply in problem.responses if reply.reward is not None]
            values = np.array([reply.reward if self.scored else reply.correct for reply in judged], float)
            passed = None if self.scored else problem.pass_at(len(problem.responses))
            rows.append([values.mean() if judged else None, problem.tokens, passed])
        return np.array(rows, dtype=float).reshape(-1, 3)

    def _pattern_use(self, seeds: Sequence[Mixture]) -> dict[str, float]:
        use: dict[str, float] = {}
        for weight, point in (part for mixture in seeds for part in mixture):
            replies = [reply for problem in self._problems(point) for reply in problem.responses]
            for name, share in pattern_use(replies).items():
                use[name] = use.get(name, 0.0) + weight * share / len(seeds)
        return use


def _spent(seeds: Sequence[Mixture], amount: Callable[[Point], float]) -> float:
    return fmean(sum(weight * amount(point) for weight, point in mixture) for mixture in seeds)
