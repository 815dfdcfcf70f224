"""Continuous batching: which rows are in the batch, and which pages of the KV cache they have. No model is needed.

A prompt is prefilled once however many continue it. A waiting row is admitted when there is room for it and for the
growth that the running rows can be expected to have. If the cache fills all the same, the shortest row is pre-empted:
it keeps its tokens, and their KV is computed again later. Nothing carries over from earlier calls but kept sequences,
so a resumed run forms the same batches.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from stridewise.core.arrays import Tokens, common_length
from stridewise.core.samples import Request
from stridewise.engine.model.vision import Images
from stridewise.engine.sampler.generation import Generation
from stridewise.engine.sampler.kv_cache import KVCache, Page

MOST_ROWS = 512
"""No further row is admitted while this many are running."""

FEWEST_PASSES = 16
"""Rows are pre-empted until the batch has room for this many passes."""

FIRST_GROWTH = 48
"""Until tokens have been sampled, each generation is expected to need this many."""

PASSES_AHEAD = 256
"""Off the CPU, a batch gets pages for up to this many passes, whose inputs are then uploaded together."""


@dataclass(eq=False)
class SharedPrefix:
    """A prompt, or an earlier response up to its last branch, whose KV rows share up to where they differ from it."""

    tokens: Tokens
    images: Images
    pages: list[Page] | None
    """None while it is not in the cache."""
    users: int = 0
    """The number of its generations that have not ended."""


@dataclass(eq=False)
class BatchRow:
    """One sequence of the batch, with the generations of one request that have all drawn the same tokens."""

    generations: list[Generation]
    prefix: SharedPrefix
    pages: list[Page] = field(default_factory=list)
    cached_length: int = 0
    """The number of its tokens that have their keys and values in `pages`."""

    @property
    def request(self) -> Request:
        return self.generations[0].request

    @property
    def tokens_left(self) -> int:
        return self.generations[0].tokens_left

    @property
    def last_token(self) -> int:
        """The input of its next pass."""
        first = self.generations[0]
        return int(first.tokens[-1] if first.length else first.request.prompt[-1])

    @property
    def context(self) -> Tokens:
        """All its tokens but the last, which must be in the cache before its next pass."""
        return np.concatenate([self.request.prompt, self.generations[0].tokens])[:-1]

    @property
    def context_length(self) -> int:
        return len(self.request.prompt) + self.generations[0].length - 1


@dataclass(frozen=True, eq=False)
class Suffix:
    """Tokens of a row, from the position `start` on, whose keys and values have to be computed."""

    row: BatchRow
    start: int
    tokens: Tokens

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    def pieces(self, size: int) -> Iterator["Suffix"]:
        for offset in range(0, len(self.tokens), size):
            yield Suffix(self.row, self.start + offset, self.tokens[offset : offset + size])


class Scheduler:
    """The batches of one call. For each batch, call `admit`, `attach`, `reserve` and `advance`, in that order."""

    def __init__(self, cache: KVCache, generations: Sequence[Generation], guided: bool) -> None:
        self.running: list[BatchRow] = []
        self._cache = cache
        self._on_cpu = cache.device.type == "cpu"
        self._shares_rows = self._on_cpu and not guided
        """Generations share a row while they agree only if the host sees each token at once, and there is no guide."""
        self._prefixes: dict[tuple[bytes, Images], SharedPrefix] = {}
        self._waiting = self._first_rows(generations)
        cache.expect(self._most_pages())
        self._tokens_drawn = 0
        self._generations_ended = 0

    @property
    def has_work(self) -> bool:
        return bool(self.running or self._waiting)

    def admit(self) -> tuple[list[SharedPrefix], list[BatchRow]]:
        """Move waiting rows into the batch while there is room. Return the prefixes to prefill, and those rows."""
        new_prefixes: list[SharedPrefix] = []
        admitted: list[BatchRow] = []
        if not self._waiting:
            return new_prefixes, admitted
        growth = self._expected_growth()
        room = self._cache.available - sum(self._expected_pages(row, growth) for row in self.running)

        while self._waiting and len(self.running) + len(admitted) < MOST_ROWS:
            row = self._waiting[0]
            context_pages = self._pages_to_join(row)
            pages_each = self._pages_to_grow(row, growth)
            count = min((room - context_pages) // pages_each, len(row.generations), MOST_ROWS)
            if count < 1:
                if self.running or admitted:
                    break
                count = 1  # An empty batch takes one generation, however little room there is.
                self._drop_idle_prefixes(context_pages + pages_each, needed=row.prefix)
            admitted.append(self._take_waiting(count))
            room -= context_pages + pages_each * count
            if row.prefix.pages is None:
                row.prefix.pages = []
                self._cache.extend(row.prefix.pages, 0, len(row.prefix.tokens))
                new_prefixes.append(row.prefix)
        self.running += admitted
        return new_prefixes, admitted

    def attach(self, rows: Sequence[BatchRow]) -> list[Suffix]:
        """Give admitted rows pages for their contexts, and return the tokens that they do not share with a prefix.

        The prefixes must be prefilled by now, since a row copies a shared page before it writes to it.
        """
        suffixes = []
        for row in rows:
            assert row.prefix.pages is not None
            context = row.context
            shared = common_length(row.prefix.tokens, context)
            row.pages = self._cache.hold(row.prefix.pages[: self._cache.pages_for(shared)])
            row.cached_length = len(context)
            if shared < len(context):
                self._cache.extend(row.pages, shared, len(context) - shared)
                suffixes.append(Suffix(row, shared, context[shared:]))
        return suffixes

    def reserve(self) -> int:
        """Give the running rows pages for their next tokens, and return for how many passes those last."""
        if not self._shares_rows:
            self._give_each_generation_a_row()
        self._make_room(FEWEST_PASSES)
        passes = FEWEST_PASSES if self._on_cpu else PASSES_AHEAD  # A CPU attends to empty pages too.
        while passes > FEWEST_PASSES and self._missing_pages(passes) > self._cache.free:
            passes //= 2  # Looking far ahead evicts nothing.
        for row in self.running:
            self._cache.extend(row.pages, row.cached_length, _positions_written(row, passes))
        return min(passes, max(row.tokens_left for row in self.running))

    def advance(self, passes: int) -> None:
        """After `passes` passes, retire the generations that ended, and split the rows of those that disagree."""
        running: list[BatchRow] = []
        for row in self.running:
            self._tokens_drawn += passes * len(row.generations)
            by_last_token: dict[int, list[Generation]] = {}
            for generation in row.generations:
                if generation.sample:
                    self._retire(row, generation.sample.tokens)
                else:
                    by_last_token.setdefault(int(generation.tokens[-1]), []).append(generation)
            row.cached_length += passes
            self._cache.truncate(row.pages, row.cached_length + FEWEST_PASSES)
            if by_last_token:
                running += self._split(row, list(by_last_token.values()))
            else:
                self._cache.release(row.pages)
        self.running = running

    def _first_rows(self, generations: Sequence[Generation]) -> deque[BatchRow]:
        """Return a row for each request, with the rows of one prefix side by side."""
        rows: dict[SharedPrefix, list[BatchRow]] = {}
        for request, of_request in groupby(generations, lambda generation: generation.request):
            row = BatchRow(list(of_request), self._prefix_of(request))
            row.prefix.users += len(row.generations)
            rows.setdefault(row.prefix, []).append(row)
        for prefix, of_prefix in rows.items():
            self._shorten(prefix, max(common_length(prefix.tokens, row.context) for row in of_prefix))
        cached_first = sorted(rows, key=lambda prefix: prefix.pages is None)  # Otherwise the others might evict them.
        return deque(row for prefix in cached_first for row in rows[prefix])

    def _prefix_of(self, request: Request) -> SharedPrefix:
        tokens = (request.prompt if request.parent is None else request.parent)[:-1]
        key = _cache_key(tokens, request.images)
        if key not in self._prefixes:
            pages = self._cache.find(key) if len(tokens) else []
            self._prefixes[key] = SharedPrefix(tokens, request.images, pages)
        return self._prefixes[key]

    def _shorten(self, prefix: SharedPrefix, length: int) -> None:
        """Cut off the end of a prefix that no row shares, so that it is neither computed nor held in the cache."""
        prefix.tokens = prefix.tokens[:length]
        if prefix.pages is not None:
            self._cache.truncate(prefix.pages, length)
        elif not length:
            prefix.pages = []

    def _take_waiting(self, count: int) -> BatchRow:
        """Return a new row with `count` generations of the first waiting row."""
        first = self._waiting[0]
        taken = BatchRow(first.generations[:count], first.prefix)
        del first.generations[:count]
        if not first.generations:
            self._waiting.popleft()
        return taken

    def _expected_growth(self) -> int:
        """Return how many more tokens a generation can be expected to draw. On average it is halfway."""
        if not self._tokens_drawn:
            return FIRST_GROWTH
        mean_length = self._tokens_drawn // max(self._generations_ended, 1)
        return max(mean_length // 2, FEWEST_PASSES)

    def _expected_pages(self, row: BatchRow, growth: int) -> int:
        """Count the further pages that a running row takes if each of its generations draws `growth` more tokens."""
        for_first = self._cache.missing(row.pages, row.cached_length, min(growth, row.tokens_left))
        for_others = (len(row.generations) - 1) * self._pages_to_grow(row, growth)
        return for_first + for_others

    def _pages_to_join(self, row: BatchRow) -> int:
        """Count the pages that a waiting row takes for its context, with those of its prefix if that is not cached."""
        prefix = row.prefix
        context = row.context
        prefix_pages = self._cache.pages_for(len(prefix.tokens)) if prefix.pages is None else 0
        shared_pages = common_length(prefix.tokens, context) // self._cache.page_size
        return prefix_pages + self._cache.pages_for(len(context)) - shared_pages

    def _pages_to_grow(self, row: BatchRow, growth: int) -> int:
        """Count the pages that one generation takes for `growth` more tokens, with its copy of a shared page."""
        page_size = self._cache.page_size
        # On a CPU generations may part at any token, and so with any number of tokens in their last page.
        copied_tokens = page_size if self._on_cpu else row.context_length % page_size
        return self._cache.pages_for(copied_tokens + min(growth, row.tokens_left))

    def _most_pages(self) -> int:
        """Count the pages that the waiting rows would take together, if each generation ran to its limit."""
        prefixes = [prefix for prefix in self._prefixes.values() if prefix.pages is None]
        total = sum(self._cache.pages_for(len(prefix.tokens)) for prefix in prefixes)
        for row in self._waiting:
            shared_pages = common_length(row.prefix.tokens, row.context) // self._cache.page_size
            whole_pages = self._cache.pages_for(len(row.request.prompt) + row.tokens_left)
            total += len(row.generations) * (whole_pages - shared_pages)
        return total

    def _missing_pages(self, passes: int) -> int:
        return sum(
            self._cache.missing(row.pages, row.cached_length, _positions_written(row, passes)) for row in self.running
        )

    def _make_room(self, passes: int) -> None:
        """Drop idle prefixes, and then pre-empt rows, until the batch has room for `passes` passes or one row."""
        while (missing := self._missing_pages(passes)) > self._cache.available:
            self._drop_idle_prefixes(missing)
            if self._cache.available >= missing:
                continue
            if len(self.running) == 1:
                return
            shortest = min(reversed(self.running), key=lambda row: row.generations[0].length)
            self._preempt(shortest)

    def _give_each_generation_a_row(self) -> None:
        running: list[BatchRow] = []
        for row in self.running:
            running += self._split(row, [[generation] for generation in row.generations])
        self.running = running

    def _split(self, row: BatchRow, parts: Sequence[list[Generation]]) -> list[BatchRow]:
        """Return a row for each part. The first part takes over `row`, and the others share its pages."""
        rows = []
        for part in parts[1:]:
            pages = self._cache.hold(row.pages[: self._cache.pages_for(row.cached_length)])
            rows.append(BatchRow(part, row.prefix, pages, row.cached_length))
        row.generations = parts[0]
        rows.append(row)
        return rows

    def _retire(self, row: BatchRow, response: Tokens) -> None:
        """Account for one of the row's generations, which has ended with `response`."""
        self._generations_ended += 1
        request = row.request
        if request.keep:
            cached = np.concatenate([request.prompt, response[:-1]])
            self._cache.keep(_cache_key(cached, request.images), row.pages[: self._cache.pages_for(len(cached))])
        row.prefix.users -= 1
        if not row.prefix.users:
            self._drop(row.prefix)

    def _preempt(self, row: BatchRow) -> None:
        self.running.remove(row)
        self._cache.release(row.pages)
        self._waiting.appendleft(BatchRow(row.generations, row.prefix))

    def _drop_idle_prefixes(self, wanted_pages: int, needed: SharedPrefix | None = None) -> None:
        """Drop prefixes that no running row uses, the last in the queue first, until `wanted_pages` are available."""
        in_use = {needed, *(row.prefix for row in self.running)}
        for row in reversed(self._waiting):
            if self._cache.available >= wanted_pages:
                return
            if row.prefix.pages and row.prefix not in in_use:
                self._drop(row.prefix)

    def _drop(self, prefix: SharedPrefix) -> None:
        self._cache.release(prefix.pages or [])
        prefix.pages = None


def _cache_key(tokens: Tokens, images: Images) -> tuple[bytes, Images]:
    """Tokens alone do not identify a sequence, since all images of one size have the same placeholders."""
    return tokens.tobytes(), images


def _positions_written(row: BatchRow, passes: int) -> int:
    """A row that reaches its limit before the others goes on writing to the one place after it."""
    return min(passes, row.tokens_left + 1)
