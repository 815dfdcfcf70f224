"""Call torch's `varlen_attn`, the flash kernel for sequences that lie end to end, and find out where it can serve.

Queries are [tokens, heads, dim]. Keys and values are [tokens, KV heads, dim], or [pages, PAGE, KV heads, dim] if they
are paged. Attention is causal, and a sequence's queries belong to the last of its keys.

The first call compares the kernel with SDPA, which serves if they differ. SDPA also serves torch 2.11, cards before
Ampere, float32 and MPS.
"""

import functools
import inspect
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from stridewise.utils import console
from stridewise.utils.errors import brief

PAGE = 256
"""The kernel takes pages of a multiple of this many tokens."""
DTYPES = (torch.bfloat16, torch.float16)
TOLERANCE = 0.03
"""The largest error beside SDPA in float32, as a share of the result's norm. Rounding to bfloat16 makes about 0.003."""


@dataclass(frozen=True)
class Sequences:
    """The places of a batch's sequences among its queries and keys. The tensors are int32, and on the device."""

    query_starts: Tensor
    """Each sequence's first query, and then the number of all queries, as [sequences + 1]."""
    key_starts: Tensor
    """The same for the keys. With pages the kernel needs this tensor, and takes the lengths from `key_counts`."""
    most_queries: int
    most_keys: int
    """Upper bounds for one sequence."""
    key_counts: Tensor | None = None
    """With pages, each sequence's number of keys, as [sequences]."""
    page_table: Tensor | None = None
    """With pages, each sequence's pages in order, as [sequences, pages]."""


def attend(query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, scale: float, window: int | None) -> Tensor:
    """Return the output, in the shape of `query`. With a `window`, a query sees that many keys, counting its own."""
    return attend_with_logsumexp(query, key, value, sequences, scale, window)[0]


def attend_with_logsumexp(
    query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, scale: float, window: int | None
) -> tuple[Tensor, Tensor]:
    """Return the output, and the log-sum-exp of each query's scores, which `gradients` needs."""
    from torch.nn.attention.varlen import AuxRequest, varlen_attn  # The import takes a second, and a CPU needs none.

    window_size = _window_size(window)
    if window is None and sequences.most_queries == 1 and sequences.page_table is not None:
        window_size = (-1, -1)  # A last query sees all keys, and only without limits is the decoding kernel chosen.
    output, logsumexp = varlen_attn(
        query,
        key,
        value,
        sequences.query_starts,
        sequences.key_starts,
        sequences.most_queries,
        sequences.most_keys,
        return_aux=AuxRequest(lse=True),
        scale=scale,
        window_size=window_size,
        enable_gqa=True,
        seqused_k=sequences.key_counts,
        block_table=sequences.page_table,
    )
    return output, logsumexp


def gradients(
    output_gradient: Tensor,
    inputs: tuple[Tensor, Tensor, Tensor],
    results: tuple[Tensor, Tensor],
    sequences: Sequences,
    scale: float,
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the query, key and value that gave `results` in `attend_with_logsumexp`, with no pages.

    Torch's own backward pass calls the same operator, but keeps the inputs, which a caller may prefer to make again.
    """
    no_dropout = torch.zeros(2, dtype=torch.uint64, device=output_gradient.device)
    query_gradient, key_gradient, value_gradient = torch.ops.torch_attn._varlen_attn_backward(
        output_gradient,
        *inputs,
        *results,
        cu_seq_q=sequences.query_starts,
        cu_seq_k=sequences.key_starts,
        max_q=sequences.most_queries,
        max_k=sequences.most_keys,
        is_causal=window is None,
        rng_state=no_dropout,
        scale=scale,
        window_size=list(_window_size(window)),
    )
    return query_gradient, key_gradient, value_gradient


def _window_size(window: int | None) -> tuple[int, int]:
    """The kernel counts the keys to the left and to the right of a query's own. -1 is no limit."""
    return (-1 if window is None else window - 1, 0)


@functools.cache
def serves(device: torch.device, dtype: torch.dtype, head_size: int, paged: bool = False) -> bool:
    """Return whether to use the kernel. The first call compares it with SDPA, and says why if a GPU must do without.

    The meta device stands for a recent GPU, so that a pass can be traced there.
    """
    if not _is_gpu(device) or (paged and not serves(device, dtype, head_size)):
        return False
    reason = blocker(device, dtype, head_size)
    if not reason and device.type != "meta":
        reason = _failure(device, dtype, head_size, paged)
    if reason:
        what = "The sampler's attention" if paged else "Attention"
        console.note(f"{what} falls back to SDPA, which is slower and takes more memory: {reason}.")
    return not reason


def blocker(device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    """Name what rules the kernel out on a GPU, if anything does, without running it."""
    from torch.nn.attention.varlen import varlen_attn

    if not {"enable_gqa", "block_table"} <= set(inspect.signature(varlen_attn).parameters):
        return f"varlen_attn has no grouped heads or no pages in torch {torch.__version__}"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return "varlen_attn needs an Ampere card or a newer one"
    if dtype not in DTYPES:
        return f"varlen_attn does not take {str(dtype).removeprefix('torch.')}"
    if head_size % 8 or head_size > 256:
        return f"varlen_attn does not take heads of size {head_size}"
    return None


def _is_gpu(device: torch.device) -> bool:
    return device.type in ("cuda", "meta")


def _failure(device: torch.device, dtype: torch.dtype, head_size: int, paged: bool) -> str | None:
    """Run the kernel on a small batch, and say how it fails, if it does.

    The caller may be in the middle of any pass, so its inference mode, autocast and checkpointing are set aside.
    """
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach),
    ):
        # Decoding has kernels of its own, for one query in each sequence.
        for query_counts in [(5, 1, 9), (1, 1, 1)] if paged else [(5, 1, 9)]:
            trial = _Trial(query_counts, device, dtype, head_size)
            for window in (None, 4):
                try:
                    found = trial.by_pages(window) if paged else trial.by_kernel(window)
                except (RuntimeError, TypeError, ValueError, AttributeError) as error:
                    return f"varlen_attn failed with '{brief(error)}'"
                for ours, exact in zip(found, trial.by_sdpa(window), strict=False):
                    if not (ours.cpu().float() - exact).norm() <= TOLERANCE * exact.norm():
                        return "varlen_attn gave other results in a test"
    return None


class _Trial:
    """Three random sequences with grouped heads. Each method returns the output, and then any gradients."""

    KEY_COUNTS = (5, PAGE + 3, 20)
    PAGE_TABLE = ((2, 0), (3, 1), (0, 0))
    SCALE = 0.2

    def __init__(self, query_counts: tuple[int, ...], device: torch.device, dtype: torch.dtype, head_size: int) -> None:
        generator = torch.Generator().manual_seed(0)

        def random(tokens: int, heads: int) -> Tensor:
            return torch.randn(tokens, heads, head_size, generator=generator).to(device, dtype)

        self._query_counts = query_counts
        self._device = device
        self._query = random(sum(query_counts), 4)
        self._key = random(sum(self.KEY_COUNTS), 2)
        self._value = random(sum(self.KEY_COUNTS), 2)
        self._output_gradient = random(sum(query_counts), 4)
        self._sequences = Sequences(
            query_starts=self._indices([0, *accumulate(query_counts)]),
            key_starts=self._indices([0, *accumulate(self.KEY_COUNTS)]),
            most_queries=max(query_counts),
            most_keys=max(self.KEY_COUNTS),
        )

    def by_kernel(self, window: int | None) -> list[Tensor]:
        inputs = self._query, self._key, self._value
        results = attend_with_logsumexp(*inputs, self._sequences, self.SCALE, window)
        return [results[0], *gradients(self._output_gradient, inputs, results, self._sequences, self.SCALE, window)]

    def by_pages(self, window: int | None) -> list[Tensor]:
        sequences = replace(
            self._sequences,
            key_starts=self._sequences.query_starts,
            most_keys=2 * PAGE,
            key_counts=self._indices(self.KEY_COUNTS),
            page_table=self._indices(self.PAGE_TABLE),
        )
        return [attend(self._query, self._paged(self._key), self._paged(self._value), sequences, self.SCALE, window)]

    @torch.enable_grad()
    def by_sdpa(self, window: int | None) -> list[Tensor]:
        """Compute on the host, in float32."""
        inputs = [part.cpu().float().detach().requires_grad_() for part in (self._query, self._key, self._value)]
        masks = []
        for queries, keys in zip(self._query_counts, self.KEY_COUNTS, strict=True):
            distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
            masks.append((distance >= 0) & (distance < (window or keys)))
        query, key, value = (part.transpose(0, 1) for part in inputs)
        with sdpa_kernel(SDPBackend.MATH):
            output = scaled_dot_product_attention(
                query, key, value, torch.block_diag(*masks), scale=self.SCALE, enable_gqa=True
            ).transpose(0, 1)
        return [output.detach(), *torch.autograd.grad(output, inputs, self._output_gradient.cpu().float())]

    def _paged(self, packed: Tensor) -> Tensor:
        pool = packed.new_zeros(4, PAGE, *packed.shape[1:])
        for pages, sequence in zip(self.PAGE_TABLE, packed.split(list(self.KEY_COUNTS)), strict=True):
            for page, tokens in zip(pages, sequence.split(PAGE), strict=False):
                pool[page, : len(tokens)] = tokens
        return pool

    def _indices(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int32).to(self._device)
