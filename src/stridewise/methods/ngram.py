"""STRIDE's discriminative patterns (arXiv 2606.15866). For each n-gram g of a group's own tokens:

f+, f-   the share of right, of wrong responses that contain g
S(g)   = clip(ln((f+ + ε) / (f- + ε)), -c, c)
H(g)   = the mean entropy over all tokens of all its occurrences
g is salient if H(g) exceeds a percentile of H over the group's distinct n-grams
A_t    = A_grpo + λ · the mean of S over the salient occurrences that cover t
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field

from stridewise.methods.grpo import GrpoSettings, group_advantages
from stridewise.methods.patterns import PatternTable, identify
from stridewise.records import Assignment, Floats, Group, Mask, Tokens
from stridewise.settings import Settings


class NgramSettings(Settings):
    """The credit of stride-ngram."""

    n: int = Field(3, ge=1, le=64)
    """Tokens in a pattern."""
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
    """What the patterns of one group add to its tokens, laid end to end, and its distinct patterns."""

    bonus: Floats
    patterns: Tokens
    scores: Floats
    salient: Mask
    support: Tokens


def score_patterns(group: Group, advantages: Floats, settings: NgramSettings) -> GroupPatterns | None:
    """None if the group has no right or no wrong response, or no n-gram."""
    n, rollouts = settings.n, group.rollouts
    right, wrong = _sides(group)
    tokens = np.concatenate([r.tokens for r in rollouts])
    if not right.any() or not wrong.any() or len(tokens) < n:
        return None
    owner = np.repeat(np.arange(len(rollouts)), [len(r.tokens) for r in rollouts])
    own = np.concatenate([r.mask for r in rollouts]) & (right | wrong)[owner]
    starts = np.flatnonzero(sliding_window_view(own, n).all(axis=1) & (owner[: len(owner) - n + 1] == owner[n - 1 :]))
    if not len(starts):
        return None
    covered = starts[:, None] + np.arange(n)  # [occurrences, n]
    pattern, example = identify(tokens[covered])

    holds = np.zeros((len(rollouts), len(example)), bool)
    holds[owner[starts], pattern] = True
    ratio = (holds[right].mean(axis=0) + settings.smoothing) / (holds[wrong].mean(axis=0) + settings.smoothing)
    score = np.clip(np.log(ratio), -settings.clip, settings.clip)[pattern]
    if not settings.frequency:
        score = np.sign(advantages)[owner[starts]]

    support, occurrences = holds.sum(axis=0), np.bincount(pattern)
    salient = support >= settings.min_support
    if settings.entropy_gate:
        entropy = np.concatenate([r.entropy for r in rollouts])[covered].mean(axis=1, dtype=np.float64)
        entropy = np.bincount(pattern, entropy) / occurrences
        salient &= entropy > np.percentile(entropy, settings.percentile) + 1e-12  # rounding must not break a tie

    places = covered[salient[pattern]].ravel()
    total = np.bincount(places, np.repeat(score[salient[pattern]], n), len(tokens))
    bonus = settings.weight * total / np.maximum(np.bincount(places, minlength=len(tokens)), 1)
    scores = np.bincount(pattern, score) / occurrences
    return GroupPatterns(bonus, tokens[covered[example]], scores, salient, support)


def _sides(group: Group) -> tuple[Mask, Mask]:
    """The right and the wrong responses: by their verdicts, or else by a reward above the mean."""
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
    grpo: GrpoSettings
    table: PatternTable

    def assign(self, groups: Sequence[Group]) -> Assignment:
        advantages: list[Floats] = []
        scored = []
        for group in groups:
            lengths = [len(r.tokens) for r in group.rollouts]
            base = group_advantages(group.rewards, self.grpo)
            per_token = np.repeat(base, lengths)
            if found := score_patterns(group, base, self.settings):
                per_token = per_token + found.bonus
                scored.append(found)
            advantages += np.split(per_token, np.cumsum(lengths)[:-1])
        if scored:
            self.table.add(
                *(
                    np.concatenate(parts)
                    for parts in zip(*((f.patterns, f.scores, f.salient) for f in scored), strict=True)
                )
            )
        salient = sum(int(found.salient.sum()) for found in scored)
        lone = sum(int((found.support[found.salient] == 1).sum()) for found in scored)
        return Assignment(
            advantages, metrics={"salient_patterns": salient, "lone_patterns": lone / salient if salient else None}
        )
