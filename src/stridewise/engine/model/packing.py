"""Pack prompts and their responses end to end in one row, with no padding.

Tokens with which several sequences begin are computed once: a system prompt, a group's prompt, and the first words of
some of its responses. A response attends to its prompt and to itself, so the cost of attention grows with the number
of responses and not with its square.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from stridewise.core.arrays import Tokens, common_length
from stridewise.engine.model import varlen
from stridewise.engine.model.packed_varlen import KernelCall, PackedAttention

PackedGroup = tuple[Tokens, Sequence[Tokens]]
"""A packed group is a prompt with its responses."""

KEYS_AT_ONCE = 2**14
"""A call of `varlen_attn` takes this many keys at most, or one span's. That bounds the copies of a long prompt."""

SHORTEST_SHARED = 16
"""Neighbouring prompts share a beginning of at least this many tokens. A shorter one would cost a mask for little."""


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """A blocking copy would wait for all the kernels that are queued on a CUDA device."""
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


def without_cudnn() -> AbstractContextManager[object]:
    """Keep SDPA off cuDNN, which builds a plan for each new shape and is torch's first choice on an H100."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


class Packing:
    """The learner and the sampler's prefill use this AttentionLayout."""

    def __init__(self, groups: Sequence[PackedGroup], device: torch.device, has_images: bool = False) -> None:
        """With `has_images`, prompts share nothing, since equal placeholders may stand for different images."""
        row = _Row(long=LONG if device.type == "cpu" else 0)  # On a GPU, a mask rules out the flash kernel.
        self.prompts: list[Tokens] = []
        """Each prompt's places in the row, some of which other prompts may have too."""
        self.responses: list[Tokens] = []
        """Each response's places in the row, some of which other responses may have too."""
        self.groups: list[tuple[Tokens, slice]] = []
        """Each group's prompt, and the slice of the row that the group added."""

        previous = _NOTHING
        for prompt, responses in groups:
            start = row.length
            shares = not has_images and common_length(previous.tokens, prompt) >= SHORTEST_SHARED
            previous = row.add(prompt, _NO_PLACES, previous if shares else _NOTHING)
            self.prompts.append(previous.places)
            self.responses += row.add_responses(responses, previous.places)
            self.groups.append((prompt, slice(start, row.length)))

        self.tokens = upload(np.concatenate(row.tokens)[None], device)
        positions = [np.arange(len(span.keys) - span.length, len(span.keys)) for span in row.spans]
        self.positions = upload(np.concatenate(positions)[None], device)
        self._spans = [span for span in row.spans if span.length]
        self._device = device

    @cached_property
    def _sdpa(self) -> "SpanAttention":
        return SpanAttention(self._spans, self._device)

    @cached_property
    def _kernel_calls(self) -> list[KernelCall]:
        return [_kernel_call(spans, self._device) for spans in _neighbours(self._spans)]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        if varlen.serves(value.device, value.dtype, value.shape[-1]):
            query, key, value = (part[0].transpose(0, 1).to(value.dtype) for part in (query, key, value))
            return PackedAttention.apply(query, key, value, self._kernel_calls, scale, window)[None]
        on_cpu = query.device.type == "cpu"
        dtype = torch.float32 if on_cpu else value.dtype  # On a CPU, attention is slower in bfloat16 than in float32.
        query, key, value = (part[0].transpose(0, 1).to(dtype) for part in (query, key, value))
        if not on_cpu:  # Not every GPU kernel takes grouped heads.
            key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
        with torch.autocast(query.device.type, enabled=False), nullcontext() if on_cpu else without_cudnn():
            return self._sdpa(query, key, value, scale, window)[None]


LONG = 512
"""From this length on, a CPU's causal kernel that skips half the work beats an explicit mask."""


@dataclass(frozen=True, eq=False)
class Span:
    """A prompt or a response attends to the places `keys` in the row, of which the last `length` are its own."""

    keys: Tokens
    length: int
    long: int = LONG

    @property
    def queries(self) -> int:
        """A long response repeats its prompt's queries, which makes its attention plainly causal."""
        return len(self.keys) if self.length >= max(self.long, len(self.keys) // 2) else self.length


@dataclass(frozen=True)
class _Placed:
    """A prompt or a response, and the place of each of its tokens in the row."""

    tokens: Tokens
    places: Tokens


_NO_PLACES = np.zeros(0, np.int64)
_NOTHING = _Placed(_NO_PLACES, _NO_PLACES)


class _Row:
    """A packed row while it is being filled."""

    def __init__(self, long: int) -> None:
        self.tokens: list[Tokens] = []
        self.spans: list[Span] = []
        self.length = 0
        self._long = long

    def add(self, tokens: Tokens, context: Tokens, previous: _Placed) -> _Placed:
        """Append what `tokens` does not share with the beginning of `previous`. Both follow the places `context`."""
        common = common_length(previous.tokens, tokens)
        new = len(tokens) - common
        places = np.concatenate([previous.places[:common], np.arange(self.length, self.length + new)])
        self.tokens.append(tokens[common:])
        self.spans.append(Span(np.concatenate([context, places]), new, self._long))
        self.length += new
        return _Placed(tokens, places)

    def add_responses(self, responses: Sequence[Tokens], prompt_places: Tokens) -> list[Tokens]:
        """Append the responses to one prompt, and return the places of each."""
        places = [_NO_PLACES] * len(responses)
        previous = _NOTHING
        # In sorted order, no earlier response has more in common with a response than the one just before it.
        for index in sorted(range(len(responses)), key=lambda index: responses[index].tobytes()):
            previous = self.add(responses[index], prompt_places, previous)
            places[index] = previous.places
        return places


def _neighbours(spans: Sequence[Span]) -> Iterator[list[Span]]:
    """Split the spans, in order, into lists that keep to KEYS_AT_ONCE."""
    together: list[Span] = []
    keys = 0
    for span in spans:
        if together and keys + len(span.keys) > KEYS_AT_ONCE:
            yield together
            together = []
            keys = 0
        together.append(span)
        keys += len(span.keys)
    yield together


def _kernel_call(spans: Sequence[Span], device: torch.device) -> KernelCall:
    query_counts = [span.length for span in spans]
    key_counts = [len(span.keys) for span in spans]
    sequences = varlen.Sequences(
        query_starts=upload(np.cumsum([0, *query_counts], dtype=np.int32), device),
        key_starts=upload(np.cumsum([0, *key_counts], dtype=np.int32), device),
        most_queries=max(*query_counts, 2),  # With 1, the kernel rearranges its heads for decoding.
        most_keys=max(key_counts),
    )
    end = int(spans[-1].keys[-1]) + 1
    keys = upload(np.concatenate([span.keys for span in spans]), device)
    return KernelCall(slice(end - sum(query_counts), end), keys, sequences)


class _Block:
    """A block pads spans of about one size on the right into one batch."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self.causal = all(span.queries == len(span.keys) for span in spans)
        self.rows, self.width = len(spans), max(span.queries for span in spans)
        length = max(len(span.keys) for span in spans)
        if device.type != "cpu":  # A GPU's libraries keep plans and buffers by shape, so the shapes should repeat.
            self.rows, length = _rounded(self.rows, 1, 2), _rounded(length, 64, 4 if self.causal else 2)
            self.width = length if self.causal else _rounded(self.width, 64, 1)
        keys = np.zeros((self.rows, length), np.int64)
        positions = np.zeros((self.rows, self.width), np.int64)
        for row, span in enumerate(spans):
            keys[row, : len(span.keys)] = span.keys
            positions[row, : span.queries] = np.arange(len(span.keys) - span.queries, len(span.keys))
        self.keys = upload(keys.ravel(), device)
        self.queries = upload(np.take_along_axis(keys, positions, axis=1).ravel(), device)
        self._positions = upload(positions, device)
        self._biases: dict[int | None, Tensor] = {}

    def bias(self, window: int | None, dtype: torch.dtype) -> Tensor | None:
        length = len(self.keys) // self.rows
        if self.causal and (window is None or window >= length):
            return None
        if window not in self._biases:
            keys, queries = torch.arange(length, device=self.keys.device), self._positions[:, None, :, None]
            hidden = (keys > queries) | (keys <= queries - (window or length))
            self._biases[window] = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
        return self._biases[window]


class SpanAttention:
    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self._blocks: list[_Block] = []
        sources, offset = np.zeros(sum(span.length for span in spans), np.int64), 0
        for similar in _by_size(spans):
            self._blocks.append(block := _Block(similar, device))
            for row, span in enumerate(similar):
                end = offset + row * block.width + span.queries
                sources[span.keys[-span.length :]] = np.arange(end - span.length, end)
            offset += block.rows * block.width
        self._sources = upload(sources, device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """The inputs and the result are [tokens, heads, dim]."""
        outputs, grouped = [], key.shape[1] != query.shape[1]
        for block in self._blocks:
            q, k, v = (
                part.index_select(0, places).unflatten(0, (block.rows, -1)).transpose(1, 2)
                for part, places in ((query, block.queries), (key, block.keys), (value, block.keys))
            )
            bias = block.bias(window, query.dtype)
            output = scaled_dot_product_attention(
                q, k, v, bias, is_causal=bias is None, scale=scale, enable_gqa=grouped
            )
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._sources)


def _rounded(size: int, unit: int, steps: int) -> int:
    """Round up to a multiple of `unit`, and to one of `steps` evenly spaced sizes in each doubling."""
    step = max(unit, 2 ** (size - 1).bit_length() // (2 * steps))
    return -(-size // step) * step


def _by_size(spans: Sequence[Span]) -> Iterator[list[Span]]:
    """Batch the spans so that padding at most doubles their queries and keys. Very short spans go together."""
    batches: dict[tuple[bool, int, int], list[Span]] = {}
    for span in spans:
        size = (
            span.queries == len(span.keys),
            max(span.queries - 1, 32).bit_length(),
            max(len(span.keys) - 1, 64).bit_length(),
        )
        batches.setdefault(size, []).append(span)
    yield from batches.values()
