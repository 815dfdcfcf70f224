"""A rollout is the record of one episode, and a group holds the rollouts of one problem."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np

from stridewise.core.arrays import Floats, Mask, Metrics, Tokens
from stridewise.core.guidance import Guidance
from stridewise.core.problems import Problem
from stridewise.core.samples import Sample
from stridewise.core.verdicts import Verdict

ENTROPY_ROUNDING = 1e-5
"""Entropies this close are tied. One context may be computed in two rows of a batch, which round differently.

This covers the rounding of float32. That of 16-bit matmuls can be as large as real differences between tokens.
"""


@dataclass(frozen=True, slots=True)
class Phrase:
    """A phrase of a pattern, which a response holds in `tokens[start:stop]`."""

    pattern: str
    start: int
    stop: int


@dataclass(frozen=True, eq=False)
class EpisodeRow:
    """One sequence of an episode, as a forward pass takes it: `prompt` and then `tokens`, with no other context."""

    prompt: Tokens
    tokens: Tokens
    mask: Mask
    span: slice
    """Where `tokens` lie in the rollout. `rollout.advantage[row.span]` is aligned with them."""


@dataclass(frozen=True, eq=False)
class Rollout:
    """One episode. Every array has a value for each of `tokens`; only those under `mask` mean anything."""

    tokens: Tokens
    """What follows the prompt: the policy's turns, and the environment's replies between them."""
    mask: Mask
    """True for the tokens that the policy chose."""
    logprobs: Floats
    """The sampler's log-probs, at the sampling temperature and without a guide's bias."""
    entropy: Floats
    """The policy's entropy at the sampling temperature, in nats. A vLLM server leaves it NaN until it is scored."""
    cut_off: bool = False
    text: str = ""
    """The text for graders and people, without a final stop token."""
    verdict: Verdict | None = None
    bonus: float = 0.0
    """What the method adds to the verdict's reward, such as a length penalty."""
    advantage: Floats | None = None
    weight: Floats | None = None
    """The scale of each token's policy loss. None stands for 1 throughout."""
    guidance: Guidance | None = None
    phrases: tuple[Phrase, ...] | None = None
    """The phrases that it holds, or None if the run looks for none."""
    extras: Mapping[str, Any] = field(default_factory=dict)
    """The methods' columns, under their Parquet names."""
    weights_version: int | None = None
    """The training step after which the weights that sampled it were taken, and 0 for the starting model.

    A rollout is fresh in the step after that one. None stands for tokens that the run did not sample.
    """
    row_starts: tuple[int, ...] = ()
    """The indices of `tokens` at which the environment rewrote the context, in rising order.

    The policy saw nothing from before such an index, not even the group's prompt. The token there is never its own.
    """
    revealed: int = 0
    """The number of leading `tokens` that were taken from a worked solution. They are part of `text`, off the mask."""

    @classmethod
    def of(cls, sample: Sample) -> Self:
        """Make a rollout of one turn, which is not yet judged."""
        return cls(
            sample.tokens,
            np.ones(len(sample.tokens), bool),
            sample.logprobs,
            sample.entropy,
            sample.cut_off,
            weights_version=sample.weights_version,
        )

    @classmethod
    def unsampled(cls, tokens: Tokens, mask: Mask | None = None, row_starts: tuple[int, ...] = ()) -> Self:
        """Make a rollout of known tokens, with no statistics. Unless `mask` says otherwise, none is the policy's."""
        blank = np.zeros(len(tokens), np.float32)
        mask = np.zeros(len(tokens), bool) if mask is None else mask
        return cls(tokens, mask, blank, blank, row_starts=row_starts)

    def followed_by(self, later: "Rollout") -> "Rollout":
        """Join two parts of an episode that has no credit yet. The result has no text, and ends as `later` does."""
        guidance = later.guidance or self.guidance
        if guidance:
            guidance = replace(guidance, logratios=np.concatenate([self._logratios, later._logratios]))
        return Rollout(
            np.concatenate([self.tokens, later.tokens]),
            np.concatenate([self.mask, later.mask]),
            np.concatenate([self.logprobs, later.logprobs]),
            np.concatenate([self.entropy, later.entropy]),
            later.cut_off,
            verdict=later.verdict,
            guidance=guidance,
            weights_version=later.weights_version,
            row_starts=(*self.row_starts, *(len(self.tokens) + start for start in later.row_starts)),
            revealed=self.revealed,
        )

    def part(self, start: int, stop: int | None = None) -> "Rollout":
        """Cut `tokens[start:stop]` from an unguided episode with no credit yet. The part keeps the whole's reward."""
        stop = len(self.tokens) if stop is None else stop
        return Rollout(
            self.tokens[start:stop],
            self.mask[start:stop],
            self.logprobs[start:stop],
            self.entropy[start:stop],
            self.cut_off and stop == len(self.tokens),
            verdict=self.verdict,
            bonus=self.bonus,
            weights_version=self.weights_version,
            row_starts=tuple(index - start for index in self.row_starts if start <= index < stop),
            revealed=max(0, min(self.revealed, stop) - start),
        )

    def rows(self, prompt: Tokens) -> list[EpisodeRow]:
        """Split the episode for a forward pass. The first row has `prompt`; a later one's is its leading context."""
        stops = [*self.row_starts, len(self.tokens)]
        first = slice(0, stops[0])
        rows = [EpisodeRow(prompt, self.tokens[first], self.mask[first], first)]
        for start, stop in pairwise(stops):
            chosen = np.flatnonzero(self.mask[start:stop])
            span = slice(start + int(chosen[0]) if len(chosen) else stop, stop)
            rows.append(EpisodeRow(self.tokens[start : span.start], self.tokens[span], self.mask[span], span))
        return rows

    def context_at(self, prompt: Tokens, index: int | None = None) -> Tokens:
        """Return all that the policy saw before `tokens[index]`, or by default all that it would see after the last."""
        index = len(self.tokens) if index is None else index
        starts = [start for start in self.row_starts if start < index]
        return self.tokens[starts[-1] : index] if starts else np.concatenate([prompt, self.tokens[:index]])

    def row_around(self, prompt: Tokens, index: int) -> Tokens:
        """Return the whole row that holds `tokens[index]`, with its prompt. A sampler knows its KV cache by that."""
        return self.context_at(prompt, next((start for start in self.row_starts if start > index), None))

    @property
    def _logratios(self) -> Floats:
        return self.guidance.logratios if self.guidance else np.zeros(len(self.tokens), np.float32)

    @property
    def reward(self) -> float | None:
        """The verdict's reward plus the bonus, or None if the response could not be judged."""
        return None if self.verdict is None or self.verdict.reward is None else self.verdict.reward + self.bonus

    @property
    def correct(self) -> bool | None:
        return self.verdict.correct if self.verdict else None

    @property
    def has_entropy(self) -> bool:
        return not np.isnan(self.entropy).any()

    @property
    def length(self) -> int:
        """The number of tokens that the policy chose."""
        return int(np.count_nonzero(self.mask))

    @property
    def turns(self) -> int:
        return len(self.turn_spans)

    @property
    def turn_rewards(self) -> list[float] | None:
        """The verdict's reward for each turn, or None if it has none. The last turn gets what no turn has earned.

        They add up to the verdict's reward. In a continuation they are those of its own turns, which may be less.
        """
        if self.verdict is None or self.verdict.reward is None:
            return None
        turns = self.turns
        rewards = [*[0.0] * turns, *self.verdict.turn_rewards]
        if not turns:
            return []
        rewards[-1] += self.verdict.reward - sum(self.verdict.turn_rewards)
        return rewards[-turns:]

    @property
    def turn_spans(self) -> list[tuple[int, int]]:
        """The policy's turns, each as the bounds of `tokens[start:stop]`."""
        edges = np.flatnonzero(np.diff(self.mask, prepend=False, append=False)).tolist()
        return list(zip(edges[::2], edges[1::2], strict=True))


@dataclass(frozen=True, eq=False)
class RevealedPart:
    """The start of a worked solution, with which a group's responses begin."""

    share: float
    """The share of what could have been revealed."""
    tokens: Tokens


@dataclass(frozen=True, eq=False)
class Group:
    """The responses to one prompt."""

    problem: Problem
    prompt: Tokens
    rollouts: tuple[Rollout, ...]
    seed: int | None = None
    """The seed with which its episodes began, or None if they were not played from their beginnings."""
    revealed: RevealedPart | None = None
    replayed: bool = False
    """Whether an earlier step sampled it, and has learned from it already."""

    def with_rollouts(self, rollouts: Iterable[Rollout]) -> "Group":
        return replace(self, rollouts=tuple(rollouts))

    @property
    def rewards(self) -> Floats:
        """Each response's reward, or NaN if it could not be judged."""
        return np.array([np.nan if r.reward is None else r.reward for r in self.rollouts], dtype=np.float64)

    @property
    def uniform(self) -> bool:
        """Whether all its judged responses earned the same."""
        return len({r.verdict.reward for r in self.rollouts if r.verdict} - {None}) < 2


def rollouts_of(groups: Iterable[Group]) -> Iterator[Rollout]:
    return (rollout for group in groups for rollout in group.rollouts)


def regrouped(groups: Iterable[Group], rollouts: Iterable[Rollout]) -> list[Group]:
    """Return the groups with these rollouts, which are in the order of `rollouts_of`, in place of theirs."""
    remaining = iter(rollouts)
    return [group.with_rollouts([next(remaining) for _ in group.rollouts]) for group in groups]


@dataclass(frozen=True, eq=False)
class Assignment:
    """What a credit returns: one array per rollout, in the order of `rollouts_of`."""

    advantages: Sequence[Floats]
    weights: Sequence[Floats] | None = None
    metrics: Metrics = field(default_factory=dict)
