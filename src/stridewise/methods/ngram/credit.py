"""STRIDE's discriminative patterns (arXiv 2606.15866). For each n-gram g of a group's own tokens:

f+, f-   the share of right, of wrong responses that contain g
S(g)   = clip(ln((f+ + ε) / (f- + ε)), -c, c)
H(g)   = the mean entropy over all tokens of all its occurrences
g is salient if H(g) exceeds a percentile of H over the group's distinct n-grams
A_t    = A_grpo + λ · the mean of S over the salient occurrences that cover t

An all-right or all-wrong group keeps A_grpo. An n-gram of only one response merely repeats that response's outcome, and
the metric `lone_patterns` is the share of those among the `salient_patterns`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field

from stridewise.core.arrays import Floats, Mask, Tokens
from stridewise.core.diagnostics import IdleCheck, Line
from stridewise.core.protocols import Credit
from stridewise.core.rollouts import ENTROPY_ROUNDING, Assignment, Group
from stridewise.core.settings import Settings
from stridewise.methods.ngram.table import PatternTable, identify


class NgramSettings(Settings):
    n: int = Field(3, ge=1, le=64)
    """The number of tokens in a pattern."""
    weight: float = Field(0.5, ge=0)
    """λ, the weight of the pattern score in the advantage."""
    smoothing: float = Field(0.1, gt=0)
    """ε, added to both frequencies."""
    clip: float = Field(2.0, gt=0)
    """c, the largest size of a score."""
    percentile: float = Field(80.0, ge=0, le=100)
    """A pattern is salient when its entropy exceeds this percentile."""
    min_support: int = Field(1, ge=1)
    """A pattern counts only if at least this many responses hold it."""
    frequency: bool = True
    """False is an ablation: the score is the sign of the response's own advantage."""
    entropy_gate: bool = True
    """False is an ablation: every pattern is salient."""


@dataclass(frozen=True, eq=False)
class GroupPatterns:
    """The distinct n-grams of one group, and their occurrences among its tokens laid end to end."""

    patterns: Tokens
    scores: Floats
    salient: Mask
    support: Tokens
    covered: Tokens
    """The places of each occurrence's tokens, as [occurrences, n]."""
    pattern: Tokens
    """The number of each occurrence's pattern."""


def find_patterns(group: Group, settings: NgramSettings) -> GroupPatterns | None:
    """Return None if the group has no right or no wrong response, or no n-gram."""
    n, rollouts = settings.n, group.rollouts
    right, wrong = _sides(group)
    tokens = np.concatenate([r.tokens for r in rollouts])
    if not right.any() or not wrong.any() or len(tokens) < n:
        return None
    owner = np.repeat(np.arange(len(rollouts)), [len(r.tokens) for r in rollouts])
    usable = np.concatenate([r.mask for r in rollouts]) & (right | wrong)[owner]
    in_one_response = owner[: len(owner) - n + 1] == owner[n - 1 :]
    starts = np.flatnonzero(sliding_window_view(usable, n).all(axis=1) & in_one_response)
    if not len(starts):
        return None
    covered = starts[:, None] + np.arange(n)
    pattern, example = identify(tokens[covered])

    holds = np.zeros((len(rollouts), len(example)), bool)
    holds[owner[starts], pattern] = True
    ratio = (holds[right].mean(axis=0) + settings.smoothing) / (holds[wrong].mean(axis=0) + settings.smoothing)
    scores, support = np.clip(np.log(ratio), -settings.clip, settings.clip), holds.sum(axis=0)

    salient = support >= settings.min_support
    if settings.entropy_gate:
        entropy = np.concatenate([r.entropy for r in rollouts])[covered].mean(axis=1, dtype=np.float64)
        entropy = np.bincount(pattern, entropy) / np.bincount(pattern)
        salient &= entropy > np.percentile(entropy, settings.percentile) + ENTROPY_ROUNDING
    return GroupPatterns(tokens[covered[example]], scores, salient, support, covered, pattern)


def with_patterns(base: Floats, found: GroupPatterns, settings: NgramSettings) -> Floats:
    """Compute A_t from A_grpo, for a group's tokens laid end to end."""
    salient = found.salient[found.pattern]
    places = found.covered[salient].ravel()
    values = (
        np.repeat(found.scores[found.pattern[salient]], settings.n) if settings.frequency else np.sign(base[places])
    )
    covering = np.maximum(np.bincount(places, minlength=len(base)), 1)
    return base + settings.weight * np.bincount(places, values, len(base)) / covering


def _sides(group: Group) -> tuple[Mask, Mask]:
    """Split right from wrong responses by their verdicts, or else by a reward above the mean."""
    rewards = group.rewards
    judged = ~np.isnan(rewards)
    if all(r.correct is not None for r in group.rollouts if r.reward is not None):
        right = np.array([bool(r.correct) for r in group.rollouts])
    else:
        right = rewards > np.nanmean(rewards)
    return right & judged, ~right & judged


@dataclass(frozen=True)
class NgramCredit:
    settings: NgramSettings
    base: Credit
    """The pattern scores are added to this credit, which is GRPO in the paper."""
    table: PatternTable

    def assign(self, groups: Sequence[Group]) -> Assignment:
        assigned = self.base.assign(groups)
        base, mixed = iter(assigned.advantages), []
        advantages: list[Floats] = []
        for group in groups:
            of_group = [next(base) for _ in group.rollouts]
            if found := find_patterns(group, self.settings):
                ends = np.cumsum([len(advantage) for advantage in of_group])
                of_group = np.split(with_patterns(np.concatenate(of_group), found, self.settings), ends[:-1])
                mixed.append(found)
            advantages += of_group
        self.table.add([(found.patterns, found.scores, found.salient) for found in mixed])
        salient = sum(int(found.salient.sum()) for found in mixed)
        lone = sum(int((found.support[found.salient] == 1).sum()) for found in mixed)
        own_metrics = {"salient_patterns": salient, "lone_patterns": lone / salient if salient else None}
        return Assignment(advantages, metrics={**assigned.metrics, **own_metrics})


def _none_shared(line: Line) -> bool | None:
    """A step whose groups were all uniform had no right and wrong responses to compare."""
    if line["salient_patterns"]:
        return bool(line["lone_patterns"] == 1)
    return None if line["uniform_groups"] in (1, None) else True


NO_SHARED_PATTERN = IdleCheck(
    "No salient n-gram is shared by two responses",
    "the pattern scores at most repeated each response's own outcome, and so added nothing to it.",
    "Lower ngram.n, ngram.percentile or ngram.min_support, or raise --group-size.",
    "salient_patterns",
    _none_shared,
)
