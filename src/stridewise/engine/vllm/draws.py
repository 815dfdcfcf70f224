"""Draw tokens inside vLLM's logits processor, with the built-in samplers' function and random numbers.

vLLM itself returns no entropies, and a token's probability either with a guide or without. So the processor applies the
temperature and the guide, draws, and records all of these. It then leaves vLLM, which is told to be greedy, one token.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stridewise.core.arrays import Tokens
from stridewise.core.guidance import GuideState
from stridewise.engine.model.logprobs import rows_at_once
from stridewise.engine.sampler.draw import Drawn, check_finite, draw_tokens
from stridewise.engine.sampler.generation import Generation, has_stopped
from stridewise.utils.errors import RunError


@dataclass(eq=False)
class EngineRequest:
    """One request to vLLM, which is for one generation."""

    draws: "Draws"
    generation: Generation
    lines: list[int] = field(default_factory=list)
    """For each token that has been drawn, its line in the record of `draws`."""

    @property
    def next_threshold(self) -> float:
        return float(self.generation.thresholds()[len(self.lines)])


class LogitsRow(NamedTuple):
    """The row `row` of vLLM's logits, which predicts the token at `position` of a request's response."""

    row: int
    request: EngineRequest
    position: int
    """Negative while vLLM is still in the prompt."""


class Draws:
    """The draws of generations that have one guide, or none. Nothing is downloaded until `finish` is called."""

    def __init__(self, generations: Sequence[Generation], guide: GuideState | None, device: torch.device) -> None:
        self.requests = [EngineRequest(self, generation) for generation in generations]
        self._guide = guide
        self._record = torch.empty(len(generations), len(Drawn._fields), device=device)
        """A line for each drawn token, with the fields of `Drawn`."""
        self._lines_used = 0

    def force(self, logits: Tensor, rows: Sequence[LogitsRow]) -> None:
        """Make each row's token its largest logit. A row that vLLM computes again, after pre-empting it, draws none."""
        rows = [row for row in rows if 0 <= row.position < row.request.generation.request.max_new_tokens]
        if not rows:
            return
        undrawn = [row for row in rows if row.position == len(row.request.lines)]
        size = rows_at_once(logits)
        for start in range(0, len(undrawn), size):
            self._draw(logits, undrawn[start : start + size])

        numbers = [row.row for row in rows]
        lines = [row.request.lines[row.position] for row in rows]
        indices = _upload([numbers, lines], logits.device).long()
        tokens = self._record[indices[1], 0].long()
        logits.index_fill_(0, indices[0], -torch.inf)
        logits.index_put_((indices[0], tokens), logits.new_zeros(()))

    def finish(self, responses: Sequence[Tokens]) -> None:
        """Give each generation its sample. `responses` are what vLLM returned, and may end before the last draw."""
        record = self._record[: self._lines_used].cpu().numpy()
        check_finite(record)
        for request, tokens in zip(self.requests, responses, strict=True):
            lines = record[request.lines[: len(tokens)]]  # [tokens, 4]
            if not len(tokens) or not np.array_equal(lines[:, 0], tokens):
                raise RunError("vLLM did not take the tokens that its logits processor drew. Use --sampler builtin.")
            stopped = has_stopped(request.generation.request, tokens)
            request.generation.finish(tokens, lines[:, 1:], stopped, self._guide)

    def _draw(self, logits: Tensor, rows: Sequence[LogitsRow]) -> None:
        requests = [row.request for row in rows]
        temperatures = [request.generation.request.temperature for request in requests]
        columns: list[Sequence[float]] = [
            [row.row for row in rows],
            [request.generation.member for request in requests],
            [request.next_threshold for request in requests],
            [temperature or 1.0 for temperature in temperatures],
            [temperature == 0 for temperature in temperatures],
        ]
        uploaded = _upload(columns, logits.device)
        numbers, members = uploaded[:2].long()  # [rows]
        thresholds, divisors, is_greedy = uploaded[2:, :, None].float()  # [rows, 1]

        greedy = None if all(temperatures) else is_greedy.bool()
        bias = self._guide.logit_bias(members, None) if self._guide else None
        drawn = draw_tokens(logits[numbers], thresholds, divisors, greedy, bias)
        if self._guide:
            self._guide.advance(members, drawn.tokens[:, 0])
        self._append(drawn, requests)

    def _append(self, drawn: Drawn, requests: Sequence[EngineRequest]) -> None:
        start = self._lines_used
        self._lines_used += len(requests)
        if self._lines_used > len(self._record):
            self._record = self._record.repeat(2, 1)
        self._record[start : self._lines_used] = torch.cat([values.float() for values in drawn], dim=1)
        for line, request in enumerate(requests, start):
            request.lines.append(line)


def _upload(columns: Sequence[Sequence[float]], device: torch.device) -> Tensor:
    """Upload in one transfer, in float64, which holds any index exactly. The host does not wait for the device."""
    values = torch.from_numpy(np.array(columns, np.float64))
    if device.type == "cuda":
        values = values.pin_memory()
    return values.to(device, non_blocking=True)
