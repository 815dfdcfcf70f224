"""Sequences that share their beginnings, laid end to end in one row with no padding.

Each stem is computed once. A branch attends to its stem and to itself, so that the cost of attention grows with the
number of branches and not with its square.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stridewise.core.types import Tokens
from stridewise.engine.model.spans import Span, SpanAttention

Tree = tuple[Tokens, Sequence[Tokens]]
"""A stem and its branches."""


class Packing:
    """The AttentionLayout of the learner, and of the sampler's prefill."""

    def __init__(self, trees: Sequence[Tree], device: torch.device) -> None:
        pieces, spans, branches, end = [], [], [], 0
        self.trees: list[tuple[Tokens, slice]] = []
        """Each tree's stem, and all its places in the row."""
        for stem, stem_branches in trees:
            self.trees.append((stem, slice(end, end + len(stem) + sum(map(len, stem_branches)))))
            shared = np.arange(end, end + len(stem))
            pieces.append(stem)
            spans.append(Span(shared, len(stem)))
            end += len(stem)
            for branch in stem_branches:
                branches.append(np.arange(end, end + len(branch)))
                pieces.append(branch)
                spans.append(Span(np.concatenate([shared, branches[-1]]), len(branch)))
                end += len(branch)
        self.branches: list[Tokens] = branches
        """Each branch's places in the row."""
        self.tokens = torch.from_numpy(np.concatenate(pieces))[None].to(device)
        positions = np.concatenate([np.arange(len(span.keys) - span.own, len(span.keys)) for span in spans])
        self.positions = torch.from_numpy(positions)[None].to(device)
        self._attention = SpanAttention([span for span in spans if span.own], device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        on_cpu = query.device.type == "cpu"
        dtype = torch.float32 if on_cpu else value.dtype  # a CPU's bfloat16 attention is slower than its float32
        query, key, value = (part[0].transpose(0, 1).to(dtype) for part in (query, key, value))
        if not on_cpu:  # not every kernel there takes grouped heads
            key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
        with torch.autocast(query.device.type, enabled=False):
            return self._attention(query, key, value, scale, window)[None]
