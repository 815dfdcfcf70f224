"""Which continuations decode together, and on which lanes. This is plain bookkeeping, with no model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from stridewise.core.types import Request, Tokens, common_length
from stridewise.engine.model.vision import Images
from stridewise.engine.sampler.token_sampling import Continuation

PrefixKey = tuple[bytes, Images]
"""Tokens alone do not name a lane: all images of one size have the same placeholders."""


def prefix_key(tokens: Tokens, images: Images) -> PrefixKey:
    return tokens.tobytes(), images


@dataclass(frozen=True, eq=False)
class SplitRequest:
    """How a request begins: it sees the first `cut` tokens of a lane, and then feeds in its own suffix."""

    request: Request
    prefix: Tokens
    cut: int

    @classmethod
    def of(cls, request: Request) -> "SplitRequest":
        # A sequence's last token has not been through the model, so no lane holds it.
        prefix = (request.prompt if request.parent is None else request.parent)[:-1]
        return cls(request, prefix, common_length(prefix, request.prompt[:-1]))

    @property
    def key(self) -> PrefixKey:
        return prefix_key(self.prefix, self.request.images)

    @property
    def suffix(self) -> Tokens:
        own, given = self.request.prompt[self.cut :], self.request.given
        return own if given is None else np.concatenate([own, given[:-1]])


DecodeBatch = list[tuple[SplitRequest, Continuation]]


def schedule(requests: Sequence[Request], capacity: int) -> Iterator[DecodeBatch]:
    """In order, as many as fit into a cache of `capacity` tokens, and always at least one."""
    batch: DecodeBatch = []
    prefixes: set[PrefixKey] = set()
    longest = np.zeros(3, np.int64)  # lane, suffix, continuation
    for start in map(SplitRequest.of, requests):
        prefix, sizes = start.key, np.array([len(start.prefix), len(start.suffix), start.request.max_new_tokens])
        for index in range(start.request.count):
            longest = np.maximum(longest, sizes)
            need = (len(prefixes) + (prefix not in prefixes)) * longest[0] + (len(batch) + 1) * (
                longest[1] + longest[2]
            )
            if batch and need > capacity:
                yield batch
                batch, prefixes, longest = [], set(), sizes
            batch.append((start, Continuation(start.request, index)))
            prefixes.add(prefix)
    if batch:
        yield batch
