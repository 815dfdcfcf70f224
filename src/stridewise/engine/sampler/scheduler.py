"""Decide which continuations decode together, and on which prefixes. This needs no model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from stridewise.core.types import Request, Tokens, common_length
from stridewise.engine.model.vision import Images

PrefixKey = tuple[bytes, Images]
"""Tokens alone do not identify a prefix, since all images of one size have the same placeholders."""


@dataclass(frozen=True, eq=False)
class SplitRequest:
    """A request attends to the first `cut` tokens of a prefix, and then feeds in its own suffix."""

    request: Request
    prefix: Tokens
    cut: int

    @classmethod
    def of(cls, request: Request) -> "SplitRequest":
        # A sequence's last token has not been through the model, so no prefix KV holds it.
        prefix = (request.prompt if request.parent is None else request.parent)[:-1]
        return cls(request, prefix, common_length(prefix, request.prompt[:-1]))

    @property
    def key(self) -> PrefixKey:
        return self.prefix.tobytes(), self.request.images

    @property
    def suffix(self) -> Tokens:
        own, given = self.request.prompt[self.cut :], self.request.given
        return own if given is None else np.concatenate([own, given[:-1]])


DecodeBatch = list[tuple[SplitRequest, int]]
"""Each entry is a request and the index of one of its continuations."""


def schedule(requests: Sequence[Request], capacity: int) -> Iterator[DecodeBatch]:
    """Yield batches in order, each as large as fits into a KV cache of `capacity` tokens, and never empty."""
    batch: DecodeBatch = []
    prefixes: set[PrefixKey] = set()
    longest = np.zeros(3, np.int64)  # These are the lengths of a prefix, a suffix and a continuation.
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
            batch.append((start, index))
            prefixes.add(prefix)
    if batch:
        yield batch
