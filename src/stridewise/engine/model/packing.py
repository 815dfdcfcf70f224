"""Pack prompts and their responses end to end in one row, with no padding.

Each prompt is computed once. A response attends to its prompt and to itself, so the cost of attention grows with the
number of responses and not with its square.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stridewise.core.types import Tokens
from stridewise.engine.model.spans import Span, SpanAttention

PackedGroup = tuple[Tokens, Sequence[Tokens]]
"""A packed group is a prompt with its responses."""


class Packing:
    """The learner and the sampler's prefill use this AttentionLayout."""

    def __init__(self, groups: Sequence[PackedGroup], device: torch.device) -> None:
        tokens, spans, responses, end = [], [], [], 0
        self.groups: list[tuple[Tokens, slice]] = []
        """Each entry holds a group's prompt and the group's slice of the row."""
        for prompt, own_responses in groups:
            self.groups.append((prompt, slice(end, end + len(prompt) + sum(map(len, own_responses)))))
            shared = np.arange(end, end + len(prompt))
            tokens.append(prompt)
            spans.append(Span(shared, len(prompt)))
            end += len(prompt)
            for response in own_responses:
                responses.append(np.arange(end, end + len(response)))
                tokens.append(response)
                spans.append(Span(np.concatenate([shared, responses[-1]]), len(response)))
                end += len(response)
        self.responses: list[Tokens] = responses
        """Each entry holds a response's places in the row."""
        self.tokens = torch.from_numpy(np.concatenate(tokens))[None].to(device)
        positions = np.concatenate([np.arange(len(span.keys) - span.own, len(span.keys)) for span in spans])
        self.positions = torch.from_numpy(positions)[None].to(device)
        self._attention = SpanAttention([span for span in spans if span.own], device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        on_cpu = query.device.type == "cpu"
        dtype = torch.float32 if on_cpu else value.dtype  # On a CPU, attention is slower in bfloat16 than in float32.
        query, key, value = (part[0].transpose(0, 1).to(dtype) for part in (query, key, value))
        if not on_cpu:  # Not every GPU kernel takes grouped heads.
            key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
        with torch.autocast(query.device.type, enabled=False):
            return self._attention(query, key, value, scale, window)[None]
