"""Measure how far an update has moved the policy, as KL(old ‖ new) per token on some of the step's responses.

The divergence is over the whole distribution at each place, so it does not depend on which token was drawn there, or on
a guide. Keeping whole distributions would take gigabytes. The likeliest tokens count exactly, and so does the total of
the others, the tail. How the tail's mass has moved within it is estimated from a systematic sample of its tokens.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest

import numpy as np
import torch
from torch import Tensor

from stridewise.core.arrays import Tokens
from stridewise.core.ranks import Ranks
from stridewise.core.rollouts import Group, rollouts_of
from stridewise.engine.learner.partition import DUMMY_BATCH
from stridewise.engine.learner.passes import logits_of
from stridewise.engine.model.logprobs import distribution, rows_at_once
from stridewise.engine.model.model import Model
from stridewise.engine.model.packing import upload

MEASURED_TOKENS = 4096
LIKELIEST, TAIL_SAMPLES = 64, 128
_LEAST_PROBABILITY = 1e-30
_GOLDEN_RATIO = 0.6180339887


def measured_part(groups: Sequence[Group]) -> list[Group]:
    """Take a response from each group in turn, until there are enough tokens."""
    taken = set()
    tokens = 0
    for rollout in filter(None, chain.from_iterable(zip_longest(*(group.rollouts for group in groups)))):
        if rollout.length and tokens < MEASURED_TOKENS:
            taken.add(rollout)
            tokens += rollout.length
    return [group.with_rollouts(r for r in group.rollouts if r in taken) for group in groups]


class Divergence:
    """The KL from the policy as it is when this is made. `batches` are this rank's share of the measured responses."""

    def __init__(self, model: Model, batches: Sequence[Sequence[Group]], temperature: float, ranks: Ranks) -> None:
        self._model = model
        self._batches = batches
        self._temperature = temperature
        self._ranks = ranks
        self.passes = 0
        """The forward passes over the measured responses so far."""
        self._old = [_Summary(probabilities, drawn) for probabilities, drawn in self._distributions()]

    def __call__(self) -> float:
        pairs = zip(self._old, self._distributions(), strict=True)
        total = float(sum(old.divergence(new) for old, (new, _) in pairs))
        count = sum(old.places for old in self._old)
        totals, counts = zip(*self._ranks.gather((total, count)), strict=True)
        return sum(totals) / max(sum(counts), 1)

    def _distributions(self) -> Iterator[tuple[Tensor, Tokens]]:
        """Yield the distributions at some places, with the tokens that were drawn there."""
        self.passes += 1
        for batch in self._batches:
            drawn = np.concatenate([r.tokens[r.mask] for r in rollouts_of(batch)])
            for logits in logits_of(self._model, batch):
                if batch is DUMMY_BATCH:
                    continue
                for rows in logits.split(rows_at_once(logits)):
                    yield distribution(rows, self._temperature)[1], drawn[: len(rows)]
                    drawn = drawn[len(rows) :]


class _Summary:
    """What is kept of the distributions at some places."""

    def __init__(self, probabilities: Tensor, drawn: Tokens) -> None:
        """The `drawn` tokens set where each place's sample begins, so that it does not depend on the batch."""
        self.places, vocabulary = probabilities.shape
        self._likeliest = probabilities.topk(min(LIKELIEST, vocabulary), sorted=False).indices
        cumulative = probabilities.scatter(1, self._likeliest, 0.0).cumsum(dim=1)
        quantiles = (np.arange(TAIL_SAMPLES) + (drawn[:, None] * _GOLDEN_RATIO) % 1) / TAIL_SAMPLES
        masses = upload(quantiles.astype(np.float32), probabilities.device) * cumulative[:, -1:]
        self._sampled = torch.searchsorted(cumulative, masses, right=True).clamp_(max=vocabulary - 1)
        self._parts = self._split(probabilities)

    def divergence(self, probabilities: Tensor) -> Tensor:
        """Return the sum over the places of the KL from the kept distributions to these."""
        likeliest, tail, _ = self._parts
        changes = [new.log() - old.log() for old, new in zip(self._parts, self._split(probabilities), strict=True)]
        likeliest_change, tail_change, sampled_change = changes
        within_tail = _k3(sampled_change - tail_change).mean(dim=1, keepdim=True)
        return (likeliest * _k3(likeliest_change)).sum() + (tail * (_k3(tail_change) + within_tail)).sum()

    def _split(self, probabilities: Tensor) -> list[Tensor]:
        """Return the probabilities of the likeliest tokens, of the whole tail, and of its sampled tokens."""
        tail = probabilities.scatter(1, self._likeliest, 0.0).sum(dim=1, keepdim=True)
        parts = probabilities.gather(1, self._likeliest), tail, probabilities.gather(1, self._sampled)
        return [part.clamp_(min=_LEAST_PROBABILITY) for part in parts]


def _k3(log_ratio: Tensor) -> Tensor:
    """Its mean under the old distribution is the KL. Unlike the log-ratio it is never negative, so nothing cancels."""
    return log_ratio.expm1() - log_ratio
