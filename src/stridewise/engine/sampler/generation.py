"""A response while it is being sampled: its random numbers, its tokens so far, and the rule that stops it."""

from collections.abc import Callable, Sequence
from itertools import islice

import numpy as np
import torch

from stridewise.core.arrays import Floats, Tokens, as_tokens
from stridewise.core.guidance import GuideState
from stridewise.core.samples import Request, Sample
from stridewise.core.seeds import derive

_NO_TOKENS = as_tokens([])
_NO_FLOATS: Floats = np.empty(0, np.float32)


def has_stopped(request: Request, tokens: Tokens) -> bool:
    """Say whether the last of a response's tokens ends it. A response that only reaches its limit is cut off."""
    if tokens.item(-1) in request.stop_ids:
        return True
    return request.until is not None and request.until(tokens)


class Generation:
    """One of the `count` responses that a request asks for.

    Its random numbers follow from the request's seed and its index, whatever it is batched with. Its arrays exist only
    from its first draw until it ends, so that responses which wait take no memory.
    """

    __slots__ = ("_statistics", "_thresholds", "_tokens", "index", "length", "member", "request", "sample")

    def __init__(self, request: Request, index: int, member: int) -> None:
        self.request = request
        self.index = index
        self.member = member
        """Its place among the generations that began together, by which their guide knows it."""
        self.length = 0
        self.sample: Sample | None = None
        """The result, once it has ended."""
        self._thresholds = _NO_FLOATS
        self._tokens = _NO_TOKENS
        self._statistics = _NO_FLOATS

    @property
    def tokens_left(self) -> int:
        return self.request.max_new_tokens - self.length

    @property
    def tokens(self) -> Tokens:
        return self._tokens[: self.length]

    def thresholds(self) -> Floats:
        """Return the random numbers in (0, 1] that draw its tokens, as [max_new_tokens]."""
        if not len(self._thresholds):
            generator = np.random.default_rng((self.request.seed, self.index))
            self._thresholds = 1 - generator.random(self.request.max_new_tokens, np.float32)
        return self._thresholds

    def append(self, tokens: list[int], statistics: Floats, guide: GuideState | None) -> None:
        """Take drawn tokens with their statistics, as [tokens, 3], and drop any that follow its end."""
        request = self.request
        if not self.length:
            self._tokens = np.empty(request.max_new_tokens, np.int64)
            self._statistics = np.empty((request.max_new_tokens, 3), np.float32)
        for place, token in enumerate(tokens):
            self._tokens[self.length] = token
            self._statistics[self.length] = statistics[place]
            self.length += 1
            so_far = self._tokens[: self.length]
            stopped = has_stopped(request, so_far)
            if stopped or self.length == request.max_new_tokens:
                self.finish(so_far.copy(), self._statistics[: self.length], stopped, guide)
                return

    def finish(self, tokens: Tokens, statistics: Floats, stopped: bool, guide: GuideState | None) -> None:
        """Make the sample. `statistics` has each token's log-prob, entropy and log-ratio, as [tokens, 3]."""
        logprobs, entropy, logratios = statistics.T.copy()
        guidance = guide.finish(self.member, logratios) if guide else None
        self.sample = Sample(tokens, logprobs, entropy, cut_off=not stopped, guidance=guidance)
        self._thresholds = _NO_FLOATS
        self._tokens = _NO_TOKENS
        self._statistics = _NO_FLOATS


Generate = Callable[[list[Generation], GuideState | None], None]
"""A sampler's loop, which runs generations that have one guide, or none, until each has its sample."""


def sample_with(generate: Generate, requests: Sequence[Request], device: torch.device) -> list[list[Sample]]:
    """Return each request's samples. `generate` is called once for each guide, and once for the requests with none."""
    places_by_guide: dict[int, list[int]] = {}
    for place, request in enumerate(requests):
        places_by_guide.setdefault(id(request.guide), []).append(place)

    results: list[list[Sample]] = [[] for _ in requests]
    for places in places_by_guide.values():
        generations = _generations_of([requests[place] for place in places])
        if not generations:
            continue
        generate(generations, _begin_guide(generations, device))
        samples = (generation.sample for generation in generations if generation.sample)
        for place in places:
            results[place] = list(islice(samples, requests[place].count))
        assert all(generation.sample for generation in generations)
    return results


def _generations_of(requests: Sequence[Request]) -> list[Generation]:
    generations: list[Generation] = []
    for request in requests:
        assert request.max_new_tokens > 0
        for index in range(request.count):
            generations.append(Generation(request, index, member=len(generations)))
    return generations


def _begin_guide(generations: Sequence[Generation], device: torch.device) -> GuideState | None:
    guide = generations[0].request.guide
    if not guide:
        return None
    seeds = [derive(generation.request.seed, generation.index) for generation in generations]
    limits = as_tokens([generation.request.max_new_tokens for generation in generations])
    histories = [generation.request.history for generation in generations]
    return guide.begin(seeds, limits, device, histories)
