"""Which pages of a KV pool belong to which sequence, and which hold a prefix worth keeping."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from trueno.graph.cache import PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PagePool:
    """The pages of all layers that look back equally far: `window` tokens, or to the start.

    A full page is known by a digest of all tokens up to its end. It keeps that name after its
    last user leaves, until its memory is wanted, so a later turn of a chat finds it again.
    """

    def __init__(self, size: int, window: int | None = None) -> None:
        self.size, self.window = size, window
        self._users = [0] * size
        #: Pages without users, the least valuable first.
        self._free: OrderedDict[int, None] = OrderedDict.fromkeys(range(size))
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def first_seen_from(self, position: int) -> int:
        """The first page of a sequence that the token at `position` attends to."""
        return max(0, position - self.window + 1) // PAGE_TOKENS if self.window else 0

    def most_held(self, tokens: int, run: int) -> int:
        """The most pages that `tokens` tokens hold at once, fed up to `run` at a time."""
        whole = pages_for(tokens)
        return min(whole, pages_for(self.window + run) + 1) if self.window else whole

    def find(self, digest: bytes) -> int | None:
        return self._by_digest.get(digest)

    def is_used(self, digest: bytes) -> bool:
        return digest in self._by_digest and self._users[self._by_digest[digest]] > 0

    def publish(self, page: int, digest: bytes) -> None:
        """Offer a page that is full, and will never be written again."""
        if digest not in self._by_digest:
            self._by_digest[digest], self._digests[page] = page, digest

    def forget(self) -> None:
        self._by_digest.clear()
        self._digests.clear()

    def take(self) -> int:
        page = next(iter(self._free))
        self.retain(page)
        if page in self._digests:
            del self._by_digest[self._digests.pop(page)]
        return page

    def retain(self, page: int) -> None:
        self._users[page] += 1
        self._free.pop(page, None)

    def release(self, pages: Sequence[int]) -> None:
        # Last page first: the start of a prefix is useful without its end, but not the reverse.
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._digests)


class PageTable:
    """One sequence's pages in one pool. It holds those from `first` up to `end`."""

    def __init__(self, pool: PagePool, capacity: int) -> None:
        self.pool = pool
        self.pages = np.zeros(pages_for(capacity), np.int32)
        self.first = self.end = 0

    def can_hold(self, tokens: int) -> bool:
        return pages_for(tokens) - self.end <= self.pool.free

    def hold(self, tokens: int) -> None:
        while self.end < pages_for(tokens):
            self.pages[self.end] = self.pool.take()
            self.end += 1

    def slide(self, position: int) -> None:
        """Give back the pages that no token from `position` on attends to."""
        first = self.pool.first_seen_from(position)
        if first > self.first:
            self.pool.release(self.pages[self.first : first].tolist())
            self.first = first

    def clear(self) -> None:
        self.pool.release(self.pages[self.first : self.end].tolist())
        self.first = self.end = 0

    def adopt(self, digests: Sequence[bytes]) -> None:
        """Hold the pool's own copy of a prefix, in place of whatever it held."""
        self.clear()
        self.first, self.end = self.pool.first_seen_from(len(digests) * PAGE_TOKENS), len(digests)
        for index in range(self.first, self.end):
            page = self.pool.find(digests[index])
            assert page is not None
            self.pool.retain(page)
            self.pages[index] = page

    def publish(self, digests: Sequence[bytes], first: int, end: int) -> None:
        for index in range(max(first, self.first), end):
            self.pool.publish(int(self.pages[index]), digests[index])


def longest_prefix(pools: Sequence[PagePool], digests: Sequence[bytes]) -> int:
    """The most pages after which a sequence can go on from what every pool still has."""
    longest, held_from = 0, [0] * len(pools)
    for count, digest in enumerate(digests, 1):
        for number, pool in enumerate(pools):
            if pool.find(digest) is None:
                if pool.window is None:
                    return longest
                held_from[number] = count
        seen_from = (pool.first_seen_from(count * PAGE_TOKENS) for pool in pools)
        if all(held <= seen for held, seen in zip(held_from, seen_from, strict=True)):
            longest = count
    return longest


def extend_digests(digests: list[bytes], tokens: Sequence[int]) -> None:
    """Append a digest for each full page of `tokens` that `digests` lacks."""
    for end in range((len(digests) + 1) * PAGE_TOKENS, len(tokens) + 1, PAGE_TOKENS):
        page = array("i", tokens[end - PAGE_TOKENS : end]).tobytes()
        digests.append(hashlib.sha256(b"".join(digests[-1:]) + page).digest())
