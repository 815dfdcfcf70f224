"""Which continuations decode together, and on which lanes. This is plain bookkeeping, with no model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from stridewise.core.types import Request, Tokens, common_length
from stridewise.engine.model.vision import Images
from stridewise.engine.sampler.token_sampling import Member

LaneKey = tuple[bytes, Images]
"""Tokens alone do not name a lane: all images of one size have the same placeholders."""


def lane_key(tokens: Tokens, images: Images) -> LaneKey:
    return tokens.tobytes(), images


@dataclass(frozen=True, eq=False)
class Start:
    """How a request begins: it sees the first `cut` tokens of a lane, and then feeds in its own suffix."""

    request: Request
    lane: Tokens
    cut: int

    @classmethod
    def of(cls, request: Request) -> "Start":
        # A sequence's last token has not been through the model, so no lane holds it.
        lane = (request.prompt if request.parent is None else request.parent)[:-1]
        return cls(request, lane, common_length(lane, request.prompt[:-1]))

    @property
    def key(self) -> LaneKey:
        return lane_key(self.lane, self.request.images)

    @property
    def suffix(self) -> Tokens:
        own, given = self.request.prompt[self.cut :], self.request.given
        return own if given is None else np.concatenate([own, given[:-1]])


Wave = list[tuple[Start, Member]]


def plan_waves(requests: Sequence[Request], capacity: int) -> Iterator[Wave]:
    """In order, as many as fit into a cache of `capacity` tokens, and always at least one."""
    wave: Wave = []
    lanes: set[LaneKey] = set()
    longest = np.zeros(3, np.int64)  # lane, suffix, continuation
    for start in map(Start.of, requests):
        lane, sizes = start.key, np.array([len(start.lane), len(start.suffix), start.request.max_new_tokens])
        for index in range(start.request.count):
            longest = np.maximum(longest, sizes)
            need = (len(lanes) + (lane not in lanes)) * longest[0] + (len(wave) + 1) * (longest[1] + longest[2])
            if wave and need > capacity:
                yield wave
                wave, lanes, longest = [], set(), sizes
            wave.append((start, Member(start.request, index)))
            lanes.add(lane)
    if wave:
        yield wave
