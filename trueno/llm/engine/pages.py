"""Which pages of a pool are in use, and which hold a prefix that is worth keeping.

This is bookkeeping only. `states.py` owns the memory, and does what a pool has noted down.
"""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trueno.core.numbers import ceil_div
from trueno.graph.cache import PAGE_TOKENS

#: A copy to the host has a fixed cost, so this share of a pool goes there in one.
_SPILLED_TOGETHER = 1 / 16


def pages_for(tokens: int) -> int:
    return ceil_div(tokens, PAGE_TOKENS)


def extend_digests(
    digests: list[bytes], tokens: Sequence[int], pictures: Mapping[int, bytes]
) -> None:
    """Append a digest for each full page of `tokens` that `digests` lacks.

    A page's digest stands for all tokens up to its end, and for the `pictures`, which are listed
    by the pages that they start in.
    """
    for page in range(len(digests), len(tokens) // PAGE_TOKENS):
        earlier = digests[-1] if digests else b""
        own = array("i", tokens[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS])
        digests.append(hashlib.sha256(earlier + own.tobytes() + pictures.get(page, b"")).digest())


@dataclass(eq=False)
class HostPage:
    """A page's copy in the host's memory: its part of each of the pool's buffers."""

    parts: list[NDArray[np.int32]] = field(default_factory=list)


class Transfer(NamedTuple):
    page: int
    copy: HostPage
    to_host: bool


class PagePool:
    """Up to `size` pages, of which `allocated` have memory so far.

    A page holds the keys and values of 16 tokens, or one recurrent state. Once it is published
    under a digest it is never written again, and any sequence with that prefix may hold it.

    A page without holders is in one of three queues. New pages come from them in this order:

    1. blank pages;
    2. published pages that are not worth keeping, such as those that a window has left behind;
    3. kept pages, the least recently used first. The pool grows before it gives up one of these,
       and up to `host_size` of them live on in the host's memory.
    """

    def __init__(self, size: int, allocated: int | None = None, host_size: int = 0) -> None:
        self.size, self.host_size = size, host_size
        self.allocated = size if allocated is None else allocated
        self._holders: Counter[int] = Counter()
        self._blank: OrderedDict[int, None] = OrderedDict.fromkeys(range(self.allocated))
        self._disposable: OrderedDict[int, None] = OrderedDict()
        self._kept: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}
        self._worth_keeping: set[int] = set()
        self._on_host: OrderedDict[bytes, HostPage] = OrderedDict()
        self._transfers: list[Transfer] = []

    @property
    def free(self) -> int:
        return self.size - len(self._holders)

    def has(self, digest: bytes) -> bool:
        return digest in self._page_of or digest in self._on_host

    def is_held(self, digest: bytes) -> bool:
        return self._page_of.get(digest) in self._holders

    def is_published(self, page: int) -> bool:
        return page in self._digest_of

    def take(self) -> int:
        """A page to write to. One must be free."""
        if not (self._blank or self._disposable) and self.allocated < self.size:
            doubled = min(2 * self.allocated, self.size)
            self._blank.update(dict.fromkeys(range(self.allocated, doubled)))
            self.allocated = doubled
        page = next(iter(self._blank or self._disposable or self._kept))
        if page in self._kept and self.host_size:
            self._spill(page)
        self._hold(page)
        self._unpublish(page)
        return page

    def share(self, digests: Sequence[bytes]) -> list[int]:
        """Hold the pages of these digests. Each that is not held yet needs a free page."""
        # Making room for those on the host must evict none of the others, from either place.
        copies = {d: self._on_host[d] for d in digests if d not in self._page_of}
        for digest in digests:
            if digest not in copies:
                self._hold(self._page_of[digest])
        # Neighbours in the prefix become neighbours in memory, which one copy can fill.
        pages = sorted(self.take() for _ in copies)
        for page, (digest, copy) in zip(pages, copies.items(), strict=True):
            self._transfers.append(Transfer(page, copy, to_host=False))
            self.publish(page, digest, keep=True)
        return [self._page_of[digest] for digest in digests]

    def release(self, pages: Sequence[int]) -> None:
        # Last page first: the start of a prefix is useful without its end, but not the reverse.
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                self._requeue(page)

    def publish(self, page: int, digest: bytes, keep: bool) -> None:
        """Offer a page that the caller holds, unless someone holds an equal one."""
        if not self.is_held(digest):
            if (older := self._page_of.get(digest)) is not None:
                keep = keep or older in self._worth_keeping
                self._unpublish(older)
                self._requeue(older)
            self._page_of[digest], self._digest_of[page] = page, digest
        if keep:
            self._worth_keeping.add(self._page_of[digest])

    def keep(self, digests: Iterable[bytes]) -> None:
        """Make those that the pool has worth keeping, and the last to be evicted."""
        for digest in digests:
            if digest in self._on_host:
                self._on_host.move_to_end(digest)
            if (page := self._page_of.get(digest)) is not None:
                self._worth_keeping.add(page)
                self._requeue(page)

    def stop_keeping(self, digest: bytes) -> None:
        self._on_host.pop(digest, None)
        if (page := self._page_of.get(digest)) is not None:
            self._worth_keeping.discard(page)
            self._requeue(page)

    def pop_transfers(self) -> list[Transfer]:
        """The copies to make, in this order, before a page that was taken is written."""
        transfers, self._transfers = self._transfers, []
        return transfers

    def reset(self, allocated: int) -> None:
        """Forget every prefix, once no page is held."""
        self.allocated = allocated
        self._blank = OrderedDict.fromkeys(range(allocated))
        for collection in (self._disposable, self._kept, self._worth_keeping, self._transfers):
            collection.clear()
        for names in (self._page_of, self._digest_of, self._on_host):
            names.clear()

    def _hold(self, page: int) -> None:
        self._holders[page] += 1
        self._dequeue(page)

    def _dequeue(self, page: int) -> None:
        for queue in (self._blank, self._disposable, self._kept):
            queue.pop(page, None)

    def _requeue(self, page: int) -> None:
        if page in self._holders:
            return
        self._dequeue(page)
        if page in self._worth_keeping:
            self._kept[page] = None
        elif page in self._digest_of:
            self._disposable[page] = None
        else:
            # It goes first, so that memory that was never used stays untouched.
            self._blank[page] = None
            self._blank.move_to_end(page, last=False)

    def _unpublish(self, page: int) -> None:
        self._worth_keeping.discard(page)
        if page in self._digest_of:
            del self._page_of[self._digest_of.pop(page)]

    def _spill(self, evicted: int) -> None:
        """See that the host has a copy of `evicted`. The next to be evicted go along."""
        if (digest := self._digest_of[evicted]) in self._on_host:
            self._on_host.move_to_end(digest)
            return
        count = min(max(int(self.size * _SPILLED_TOGETHER), 1), self.host_size)
        for page in islice(self._kept, count):
            if (digest := self._digest_of[page]) not in self._on_host:
                self._on_host[digest] = HostPage()
                self._transfers.append(Transfer(page, self._on_host[digest], to_host=True))
        while len(self._on_host) > self.host_size:
            self._on_host.popitem(last=False)


class KvPool(PagePool):
    """The pages of all layers that look back equally far: `window` tokens, or to the start."""

    def __init__(
        self,
        size: int,
        window: int | None = None,
        allocated: int | None = None,
        host_size: int = 0,
    ) -> None:
        super().__init__(size, allocated, host_size)
        self.window = window

    def first_seen_after(self, pages: int) -> int:
        """The first page of a sequence that the token after `pages` whole pages attends to."""
        if self.window is None:
            return 0
        return max(0, pages * PAGE_TOKENS - self.window + 1) // PAGE_TOKENS

    def still_seen(self, prefix: Sequence[bytes]) -> Sequence[bytes]:
        """The pages of a prefix that a sequence needs to go on from its end."""
        return prefix[self.first_seen_after(len(prefix)) :]

    def most_held(self, tokens: int, chunk: int) -> int:
        """The most pages that `tokens` tokens hold at once, fed up to `chunk` at a time."""
        if self.window is None:
            return pages_for(tokens)
        # The window may start within a page, and the chunk too.
        return min(pages_for(tokens), pages_for(self.window + chunk) + 2)
