"""Which pages of the KV pool belong to which sequence, and which hold a prefix worth keeping."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence

from trueno.graph.cache import PAGE_TOKENS


class PagePool:
    """A full page is known by a digest of all tokens up to its end. It keeps that name after its
    last user leaves, until its memory is wanted, so a later turn of a chat finds it again."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._users = [0] * size
        #: Pages without users, the least valuable first.
        self._free: OrderedDict[int, None] = OrderedDict.fromkeys(range(size))
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def reserve(self, count: int, prefix: Sequence[bytes]) -> list[int] | None:
        """`count` pages, starting with those that hold `prefix`. None if there are too few."""
        known = self.find(prefix)
        if count - sum(self._users[page] > 0 for page in known) > self.free:
            return None
        for page in known:
            self.retain(page)
        return known + [self._take() for _ in range(count - len(known))]

    def find(self, digests: Sequence[bytes]) -> list[int]:
        """The pages of the longest run of `digests` that is held."""
        pages = []
        for digest in digests:
            if digest not in self._by_digest:
                break
            pages.append(self._by_digest[digest])
        return pages

    def publish(self, page: int, digest: bytes) -> None:
        """Offer a page that is full, and will never be written again."""
        if digest not in self._by_digest:
            self._by_digest[digest], self._digests[page] = page, digest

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

    def _take(self) -> int:
        page = next(iter(self._free))
        self.retain(page)
        if page in self._digests:
            del self._by_digest[self._digests.pop(page)]
        return page


def extend_digests(digests: list[bytes], tokens: Sequence[int]) -> None:
    """Append a digest for each full page of `tokens` that `digests` lacks."""
    for end in range((len(digests) + 1) * PAGE_TOKENS, len(tokens) + 1, PAGE_TOKENS):
        page = array("i", tokens[end - PAGE_TOKENS : end]).tobytes()
        digests.append(hashlib.sha256(b"".join(digests[-1:]) + page).digest())
