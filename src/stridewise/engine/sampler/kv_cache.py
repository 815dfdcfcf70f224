"""The KV cache: a pool of pages in the compute dtype, which grows as pages are used.

A sequence is a list of pages. Sequences with the same beginning share pages, and one that writes into a shared page
first gets its own copy.
"""

import heapq
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stridewise.engine.model import varlen

PAGE = 16
"""A page holds the keys and values of this many tokens, in every layer."""

VARLEN_PAGE = varlen.PAGE
"""A page of a VarlenCache holds this many."""

PADDING_SLOT = -1
"""The last slot of a VarlenCache belongs to no page. Rows that only pad a batch write there."""


@dataclass(eq=False, slots=True)
class Page:
    slot: int
    """The page's place in the pool, which `arrange` may change."""
    held: int = 0
    """The number of sequences in use that have the page."""
    kept: int = 0
    """The number of ended sequences that have it. They are evicted when the room is needed."""


def pages_for(tokens: int, page_size: int = PAGE) -> int:
    return -(-tokens // page_size)


class KVCache:
    page_size = PAGE

    def __init__(self, layers: int, heads: int, dim: int, dtype: torch.dtype, device: torch.device, size: float):
        """The pool takes at most `size` bytes, unless a single sequence needs more."""
        self.heads = heads
        self.dim = dim
        self.device = device
        page_bytes = layers * 2 * heads * self.page_size * dim * dtype.itemsize
        self.capacity = int(size // page_bytes)
        """The number of pages that fit in `size`."""
        self.layers = [torch.zeros(2, 0, heads, self.page_size, dim, dtype=dtype, device=device) for _ in range(layers)]
        """Each layer has its keys and values as [2, slots, heads, page_size, dim]."""
        self.allocated = 0
        """The number of pages that the pool has room for now. Its tensors are replaced only when this changes."""
        self.transposed = device.type == "cpu"
        """On a CPU a page's keys really lie as [dim, PAGE], for which the scores' matmul is six times as fast."""
        self._pages: dict[int, Page] = {}
        """The pages that are held or kept, by slot."""
        self._free_slots: list[int] = []
        """A heap of the slots whose pages have been freed."""
        self._held_pages = 0
        self._kept: OrderedDict[Hashable, list[Page]] = OrderedDict()
        """The ended sequences, the least recently used first."""
        self._copies: dict[int, int] = {}
        """For each slot that waits for a copy, the slot whose content it gets at the next `flush`."""

    @property
    def free(self) -> int:
        """The number of pages that can be taken with no eviction."""
        return self.capacity - len(self._pages)

    @property
    def available(self) -> int:
        """The number of pages that are free, or would be if all ended sequences were evicted."""
        return self.capacity - self._held_pages

    def pages_for(self, tokens: int) -> int:
        return pages_for(tokens, self.page_size)

    def expect(self, pages: int) -> None:
        """Prepare for up to this many further pages. A pool that grows as they are used has nothing to do."""

    def clear(self) -> None:
        """Forget every sequence. The pool stays where it is."""
        self._pages.clear()
        self._free_slots.clear()
        self._held_pages = 0
        self._kept.clear()
        self._copies.clear()

    def hold(self, pages: Sequence[Page]) -> list[Page]:
        """Return a new sequence that shares the pages."""
        for page in pages:
            if not page.held:
                self._held_pages += 1
            page.held += 1
        return list(pages)

    def release(self, pages: Iterable[Page]) -> None:
        for page in pages:
            page.held -= 1
            if not page.held:
                self._held_pages -= 1
                self._free_if_unused(page)

    def keep(self, key: Hashable, pages: Sequence[Page]) -> None:
        """Keep an ended sequence for as long as there is room."""
        if key not in self._kept:
            self._kept[key] = list(pages)
            for page in pages:
                page.kept += 1

    def find(self, key: Hashable) -> list[Page] | None:
        """Hold and return the sequence that was kept under `key`, if it is still there."""
        if key not in self._kept:
            return None
        self._kept.move_to_end(key)
        return self.hold(self._kept[key])

    def missing(self, pages: Sequence[Page], length: int, more: int) -> int:
        """Count the pages that `extend` would take."""
        return max(self.pages_for(length + more) - len(pages), 0) + self._writes_to_shared(pages, length)

    def extend(self, pages: list[Page], length: int, more: int) -> None:
        """Let a sequence of `length` tokens write `more` tokens."""
        if self._writes_to_shared(pages, length):
            shared = pages[length // self.page_size]
            private = self._new_page()
            # The shared page may itself still wait for its content.
            self._copies[private.slot] = self._copies.get(shared.slot, shared.slot)
            pages[length // self.page_size] = private
            self.release([shared])
        pages += [self._new_page() for _ in range(self.pages_for(length + more) - len(pages))]

    def truncate(self, pages: list[Page], length: int) -> None:
        """Release the pages that a sequence has beyond its first `length` tokens."""
        self.release(pages[self.pages_for(length) :])
        del pages[self.pages_for(length) :]

    def arrange(self, groups: Sequence[Sequence[Page]]) -> None:
        """Give the groups consecutive ranges of slots from 0, and move as few pages as possible."""
        self.flush()
        moves: list[tuple[Page, int]] = []
        arranged = 0
        for group in groups:
            slots = range(arranged, arranged + len(group))
            outside = [page for page in group if page.slot not in slots]
            vacant = sorted(set(slots) - {page.slot for page in group})
            moves += zip(outside, vacant, strict=True)
            arranged = slots.stop
        if not moves:
            return

        # A page of no group that lies in the way takes a slot that another leaves, beyond the ranges.
        moving = {page for page, _ in moves}
        occupants = [self._pages[slot] for _, slot in moves if slot in self._pages]
        displaced = [page for page in occupants if page not in moving]
        vacated = [page.slot for page, _ in moves if page.slot >= arranged]
        moves += zip(displaced, vacated, strict=False)

        slot_count = self._slot_count
        for page, _ in moves:
            del self._pages[page.slot]
        for page, slot in moves:
            self._copies[slot] = page.slot
            self._pages[slot] = page
            page.slot = slot
        self._free_slots = [slot for slot in range(arranged, slot_count) if slot not in self._pages]
        self.flush()

    def flush(self) -> None:
        """Grow the pool and copy pages, as the changes since the last call require."""
        if self._slot_count > self.allocated:
            with_headroom = min(self.allocated + self.allocated // 4 + 16, self.capacity)
            self._grow(max(self._slot_count, with_headroom))
        if self._copies:
            targets, sources = torch.tensor([list(self._copies), list(self._copies.values())]).to(self.device)
            for pool in self.layers:
                pool.index_copy_(1, targets, pool.index_select(1, sources))
            self._copies.clear()

    def write(self, layer: int, slots: Tensor, offsets: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Store keys and values of [1, heads, tokens, dim], and return the layer's pool."""
        pool = self.layers[layer]
        self.keys(pool[0])[slots, :, offsets] = key[0].transpose(0, 1).to(pool.dtype)
        pool[1, slots, :, offsets] = value[0].transpose(0, 1).to(pool.dtype)
        return pool

    def keys(self, pages: Tensor) -> Tensor:
        """View pages of keys, which have the pool's last two sizes, as [..., PAGE, dim]."""
        return pages.view(*pages.shape[:-2], -1, PAGE).mT if self.transposed else pages

    @property
    def _slot_count(self) -> int:
        """The number of slots that have ever had a page."""
        return len(self._pages) + len(self._free_slots)

    def _new_page(self) -> Page:
        while self.free <= 0 and self._kept:
            self._evict_oldest()
        slot = heapq.heappop(self._free_slots) if self._free_slots else len(self._pages)
        page = Page(slot, held=1)
        self._pages[slot] = page
        self._held_pages += 1
        return page

    def _evict_oldest(self) -> None:
        _, pages = self._kept.popitem(last=False)
        for page in pages:
            page.kept -= 1
            self._free_if_unused(page)

    def _free_if_unused(self, page: Page) -> None:
        if not (page.held or page.kept):
            del self._pages[page.slot]
            heapq.heappush(self._free_slots, page.slot)

    def _writes_to_shared(self, pages: Sequence[Page], length: int) -> bool:
        """Say whether a sequence's next token falls into a page that another sequence has too."""
        if length % self.page_size == 0:
            return False
        page = pages[length // self.page_size]
        return page.held + page.kept > 1

    def _grow(self, slots: int) -> None:
        for layer, pool in enumerate(self.layers):  # One layer at a time, so that the cache is never there twice.
            self.layers[layer] = self._grown(pool, slots)
        self.allocated = slots

    def _grown(self, pool: Tensor, slots: int) -> Tensor:
        return torch.nn.functional.pad(pool, (0, 0, 0, 0, 0, 0, 0, slots - self.allocated))


class VarlenCache(KVCache):
    """A cache that `varlen_attn` reads in place. Its pool is allocated ahead, since a CUDA graph holds its address.

    In memory a page is [page_size, heads, dim], and `layers` has transposed views of that.
    """

    page_size = VARLEN_PAGE

    def __init__(self, layers: int, heads: int, dim: int, dtype: torch.dtype, device: torch.device, size: float):
        super().__init__(layers, heads, dim, dtype, device, size)
        self.transposed = False

    def expect(self, pages: int) -> None:
        slots = min(len(self._pages) + pages, self.capacity)
        if slots > self.allocated:
            self._grow(slots)

    def _grown(self, pool: Tensor, slots: int) -> Tensor:
        with_padding_slot = slots + 1
        grown = pool.new_zeros(2, with_padding_slot, self.page_size, self.heads, self.dim).transpose(2, 3)
        grown[:, : self.allocated] = pool[:, : self.allocated]
        return grown
