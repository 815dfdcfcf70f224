"""Draw the tokens of one batch on the device, pass after pass, and hand them to its generations on the host."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from stridewise.core.arrays import Floats, as_tokens
from stridewise.core.guidance import GuideState
from stridewise.engine.model.logprobs import rows_at_once
from stridewise.engine.sampler.draw import Drawn, check_finite, draw_tokens
from stridewise.engine.sampler.generation import Generation

LOGIT_ROWS = 256
"""The number of rows whose logits the output layer computes at once."""

PASSES_PER_DOWNLOAD = 16
"""Off the CPU, the host reads the tokens of this many passes at once. On a CPU it reads those of every pass."""


class TokenSampler:
    """The draws of a fixed batch, for up to `passes` forward passes.

    A row holds the generations that have agreed so far, or just one if there is a guide. Each draws for itself from the
    row's logits. All uploads happen in the constructor, and only `record` waits for the device.
    """

    def __init__(
        self, rows: Sequence[Sequence[Generation]], passes: int, guide: GuideState | None, device: torch.device
    ) -> None:
        self._rows = rows
        self._passes = passes
        self._guide = guide
        self._passes_per_download = 1 if device.type == "cpu" else PASSES_PER_DOWNLOAD
        self._passes_drawn = 0
        self._unrecorded: list[Drawn] = []

        self._thresholds = torch.from_numpy(_next_thresholds(rows, passes)).to(device)  # [passes, rows, draws]
        temperatures = np.array([[row[0].request.temperature] for row in rows], np.float32)  # [rows, 1]
        greedy = temperatures == 0
        temperatures[greedy] = 1
        self._temperatures = torch.from_numpy(temperatures).to(device)
        self._greedy = torch.from_numpy(greedy).to(device) if greedy.any() else None
        if guide:
            self._members = torch.from_numpy(as_tokens([row[0].member for row in rows])).to(device)

    def draw(self, logit_chunks: Iterable[Tensor], hidden: Tensor | None) -> Tensor:
        """Draw a token for each generation, and return that of each row's first, as [rows].

        The chunks are the logits of consecutive rows. `hidden` is [rows, width], for a guide that reads it.
        """
        bias = self._guide.logit_bias(self._members, hidden) if self._guide else None
        parts: list[Drawn] = []
        start = 0
        for chunk in logit_chunks:
            for logits in chunk.split(rows_at_once(chunk)):
                rows = slice(start, start + len(logits))
                parts.append(self._draw_rows(logits, rows, bias))
                start = rows.stop
        drawn = parts[0] if len(parts) == 1 else Drawn(*map(torch.cat, zip(*parts, strict=True)))
        self._unrecorded.append(drawn)
        self._passes_drawn += 1

        tokens = drawn.tokens[:, 0]
        if self._guide:
            self._guide.advance(self._members, tokens)
        return tokens

    @property
    def should_record(self) -> bool:
        return len(self._unrecorded) == self._passes_per_download or self._passes_drawn == self._passes

    def record(self) -> bool:
        """Give the generations their new tokens. Return whether one has ended, or those of a row now disagree."""
        records = self._download()
        check_finite(records)
        tokens = records[..., 0].astype(int).tolist()
        statistics = records[..., 1:]
        batch_changed = False
        for row, generations in enumerate(self._rows):
            row_tokens = tokens[row]
            for draw, generation in enumerate(generations):
                if generation.sample:
                    continue
                generation.append(row_tokens[draw], statistics[row, draw], self._guide)
                if generation.sample or row_tokens[draw] != row_tokens[0]:
                    batch_changed = True
        return batch_changed

    def _draw_rows(self, logits: Tensor, rows: slice, bias: Tensor | None) -> Drawn:
        return draw_tokens(
            logits,
            thresholds=self._thresholds[self._passes_drawn, rows],
            temperatures=self._temperatures[rows],
            greedy=None if self._greedy is None else self._greedy[rows],
            bias=None if bias is None else bias[rows],
        )

    def _download(self) -> Floats:
        """Return the unrecorded draws as [rows, draws, passes, 4]. Ids are exact in float32, so one transfer does."""
        fields = [torch.stack(field, dim=-1).float() for field in zip(*self._unrecorded, strict=True)]
        self._unrecorded.clear()
        return torch.stack(fields, dim=-1).cpu().numpy()


def _next_thresholds(rows: Sequence[Sequence[Generation]], passes: int) -> Floats:
    """Return the generations' next random numbers as [passes, rows, draws], padded with ones."""
    thresholds = np.ones((passes, len(rows), max(map(len, rows))), np.float32)
    for row, generations in enumerate(rows):
        for draw, generation in enumerate(generations):
            upcoming = generation.thresholds()[generation.length : generation.length + passes]
            thresholds[: len(upcoming), row, draw] = upcoming
    return thresholds
