"""The KV cache is a pool of pages in the compute dtype, which grows as pages are used.

A sequence is a list of pages. Sequences that begin alike share pages, and one that writes into a shared page first
gets its own copy.
"""

import heapq
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

PAGE = 16
"""A page holds the keys and values of this many tokens, in every layer."""


@dataclass(eq=False, slots=True)
class Page:
    slot: int
    """This is the page's place in the pool, which `arrange` may change."""
    held: int = 0
    """This counts the sequences in use that have the page."""
    kept: int = 0
    """This counts the ended sequences that have it. They are evicted when the room is needed."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class KVCache:
    def __init__(self, layers: int, heads: int, dim: int, dtype: torch.dtype, device: torch.device, size: float):
        """The pool takes at most `size` bytes, unless a single sequence needs more."""
        self.heads, self.dim, self.device = heads, dim, device
        self.capacity = int(size // (layers * 2 * heads * PAGE * dim * dtype.itemsize))
        self.layers = [torch.zeros(2, 0, heads, PAGE, dim, dtype=dtype, device=device) for _ in range(layers)]
        """Each layer has its keys and values as [2, slots, heads, PAGE, dim]."""
        self.transposed = device.type == "cpu"
        """On a CPU a page's keys really lie as [dim, PAGE], for which the scores' matmul is six times as fast."""
        self._pages: dict[int, Page] = {}
        self._free_slots: list[int] = []
        self._held = 0
        self._kept: OrderedDict[Hashable, list[Page]] = OrderedDict()
        self._copies: dict[int, int] = {}
        """This maps a slot to the slot whose content it gets at the next `flush`."""

    @property
    def free(self) -> int:
        return self.capacity - len(self._pages)

    @property
    def available(self) -> int:
        """This many pages are free, or would be if all ended sequences were evicted."""
        return self.capacity - self._held

    def hold(self, pages: Sequence[Page]) -> list[Page]:
        for page in pages:
            self._held += not page.held
            page.held += 1
        return list(pages)

    def release(self, pages: Iterable[Page]) -> None:
        for page in pages:
            page.held -= 1
            self._held -= not page.held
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
        return max(pages_for(length + more) - len(pages), 0) + _writes_to_shared(pages, length)

    def extend(self, pages: list[Page], length: int, more: int) -> None:
        """Let a sequence of `length` tokens write `more` tokens."""
        if _writes_to_shared(pages, length):
            shared, own = pages[length // PAGE], self._new_page()
            self._copies[own.slot] = self._copies.get(shared.slot, shared.slot)
            pages[length // PAGE] = own
            self.release([shared])
        pages += [self._new_page() for _ in range(pages_for(length + more) - len(pages))]

    def truncate(self, pages: list[Page], length: int) -> None:
        self.release(pages[pages_for(length) :])
        del pages[pages_for(length) :]

    def arrange(self, groups: Sequence[Sequence[Page]]) -> None:
        """Give the groups consecutive ranges of slots from 0, and move as few pages as possible."""
        self.flush()
        moves: list[tuple[Page, int]] = []
        start = 0
        for group in groups:
            slots = range(start, start + len(group))
            vacant = sorted(set(slots) - {page.slot for page in group})
            moves += zip([page for page in group if page.slot not in slots], vacant, strict=True)
            start = slots.stop
        if not moves:
            return
        moved = {page for page, _ in moves}
        displaced = [page for _, slot in moves if (page := self._pages.get(slot)) and page not in moved]
        moves += zip(displaced, [page.slot for page, _ in moves if page.slot >= start], strict=False)
        end = len(self._pages) + len(self._free_slots)
        for page, _ in moves:
            del self._pages[page.slot]
        for page, slot in moves:
            self._copies[slot], page.slot, self._pages[slot] = page.slot, slot, page
        self._free_slots = [slot for slot in range(start, end) if slot not in self._pages]
        self.flush()

    def flush(self) -> None:
        """Grow the pool and copy pages, as the changes since the last call require."""
        needed, slots = len(self._pages) + len(self._free_slots), self.layers[0].shape[1]
        if needed > slots:
            more = max(needed, min(slots + slots // 4 + 16, self.capacity)) - slots
            for layer, kv in enumerate(self.layers):  # One layer at a time, so that the pool is never there twice.
                self.layers[layer] = torch.nn.functional.pad(kv, (0, 0, 0, 0, 0, 0, 0, more))
        if self._copies:
            targets, sources = torch.tensor([*zip(*self._copies.items(), strict=True)]).to(self.device)
            for kv in self.layers:
                kv.index_copy_(1, targets, kv.index_select(1, sources))
            self._copies.clear()

    def write(self, layer: int, slots: Tensor, offsets: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Store keys and values of [1, heads, tokens, dim], and return the layer's pool."""
        kv = self.layers[layer]
        self.keys(kv[0])[slots, :, offsets] = key[0].transpose(0, 1).to(kv.dtype)
        kv[1, slots, :, offsets] = value[0].transpose(0, 1).to(kv.dtype)
        return kv

    def keys(self, pages: Tensor) -> Tensor:
        """View pages of keys, which have the pool's last two sizes, as [..., PAGE, dim]."""
        return pages.view(*pages.shape[:-2], -1, PAGE).mT if self.transposed else pages

    def _new_page(self) -> Page:
        while self.free <= 0 and self._kept:
            for page in self._kept.popitem(last=False)[1]:
                page.kept -= 1
                self._free_if_unused(page)
        page = Page(heapq.heappop(self._free_slots) if self._free_slots else len(self._pages))
        self._pages[page.slot] = page
        return self.hold([page])[0]

    def _free_if_unused(self, page: Page) -> None:
        if not (page.held or page.kept):
            del self._pages[page.slot]
            heapq.heappush(self._free_slots, page.slot)


def _writes_to_shared(pages: Sequence[Page], length: int) -> bool:
    return length % PAGE > 0 and pages[length // PAGE].held + pages[length // PAGE].kept > 1
