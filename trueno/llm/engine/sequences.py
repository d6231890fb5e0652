"""How far a request has come, and the pages and the recurrent state that it holds.

A *snapshot* is what lets a later prompt go on from the end of some page. Layers that see the whole
sequence need nothing but their pages. A windowed layer needs the pages of the window that ends
there, and a recurrent layer needs its state as it was there. Those two are too large to keep for
every page, so they are kept where a later prompt is likely to part from this one.
"""

from bisect import insort
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trueno.core.numbers import round_up
from trueno.graph.cache import PAGE_TOKENS
from trueno.llm.engine.pages import KvPool, PagePool, pages_for
from trueno.llm.engine.requests import Chunk, GuessSource, Request
from trueno.llm.vision.projector import PlacedPicture

#: Snapshots are at least this many tokens apart. Fewer are cheaper to compute again than to keep.
SNAPSHOT_GAP = 48


class Pools(NamedTuple):
    kv: Sequence[KvPool]
    #: Its pages are the slots of the recurrent layers. None if the model has no such layer.
    slots: PagePool | None = None

    @property
    def all(self) -> list[PagePool]:
        return [*self.kv, self.slots] if self.slots else [*self.kv]

    def known_pages(self, digests: Sequence[bytes]) -> int:
        """How many pages at the start the layers that see the whole sequence still have."""
        for pool in self.kv:
            if pool.window is None:
                missing = (page for page, digest in enumerate(digests) if not pool.has(digest))
                return next(missing, len(digests))
        return len(digests)

    def longest_snapshot(self, digests: Sequence[bytes]) -> int:
        """The most pages after which every layer can go on from what the pools have."""
        for count in range(self.known_pages(digests), 0, -1):
            if self.slots and not self.slots.has(digests[count - 1]):
                continue
            if all(_has_window(pool, digests, count) for pool in self.kv if pool.window):
                return count
        return 0


def _has_window(pool: KvPool, digests: Sequence[bytes], count: int) -> bool:
    # From the end, where a missing page settles it soonest.
    pages = reversed(range(pool.first_seen_after(count), count))
    return all(pool.has(digests[page]) for page in pages)


class PageTable:
    """One sequence's pages in one pool. It holds those from `first` up to `end`."""

    def __init__(self, pool: KvPool, capacity: int) -> None:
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
        """Give back the pages that no token attends to, from the page of `position` on."""
        first = self.pool.first_seen_after(position // PAGE_TOKENS)
        if first > self.first:
            self.pool.release(self.pages[self.first : first].tolist())
            self.first = first

    def clear(self) -> None:
        self.pool.release(self.pages[self.first : self.end].tolist())
        self.first = self.end = 0

    def restore(self, prefix: Sequence[bytes]) -> None:
        """Hold the pool's own copy of a prefix, in place of whatever it held."""
        self.clear()
        self.first, self.end = self.pool.first_seen_after(len(prefix)), len(prefix)
        self.pages[self.first : self.end] = self.pool.share(prefix[self.first :])

    def publish(self, digests: Sequence[bytes], first: int, end: int) -> None:
        for index in range(max(first, self.first), end):
            keep = self.pool.window is None
            self.pool.publish(int(self.pages[index]), digests[index], keep)


class RecurrentSlot:
    """Where one sequence's recurrent state is.

    A step reads the state from one slot and writes it to another, or to the same. So nothing is
    ever copied: to save the state is to write the next one elsewhere, and to restore it is to
    read from where it was saved.
    """

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.current: int | None = None
        #: The slot that the latest step reads, if it is another.
        self._previous: int | None = None

    @property
    def is_writable(self) -> bool:
        return self.current is not None and not self.pool.is_published(self.current)

    def advance(self, keep_previous: bool) -> tuple[int, int]:
        """The slots that the next step reads and writes."""
        if self.current is None:
            self.current = self.pool.take()
        elif keep_previous or not self.is_writable:
            self._previous, self.current = self.current, self.pool.take()
            return self._previous, self.current
        return self.current, self.current

    def release_previous(self) -> None:
        if self._previous is not None:
            self.pool.release([self._previous])
            self._previous = None

    def clear(self) -> None:
        self.release_previous()
        if self.current is not None:
            self.pool.release([self.current])
            self.current = None

    def restore(self, digest: bytes) -> None:
        self.clear()
        (self.current,) = self.pool.share([digest])


class TokenSequence:
    """A request, as the scheduler sees it. Nothing else writes to it."""

    def __init__(self, request: Request, pools: Pools) -> None:
        self.request, self._pools = request, pools
        self.tables = [PageTable(pool, request.capacity) for pool in pools.kv]
        self.slot = RecurrentSlot(pools.slots) if pools.slots else None
        #: The positions that are stored once the planned steps have run.
        self.stored = 0
        #: Its latest chunk, until that has been read.
        self.unread: Chunk | None = None
        #: Its place in the line of prompts.
        self.turn = 0
        #: Where its next guesses are to come from, if they are worth waiting for, and those.
        self.guess_source: GuessSource | None = None
        self.guesses: list[int] = []

        self._published_pages = 0
        points = (*request.branch_points, request.wanted)  # The same prompt may come again.
        #: The positions that deserve a snapshot, in order.
        self._branches = sorted({point - point % PAGE_TOKENS for point in points if point > 0})
        #: The position of the latest snapshot that is to last, and of the latest of any kind.
        self._lasting = self._latest = 0

    @property
    def is_decoding(self) -> bool:
        """Whether all that it has left to feed is the token that was drawn last."""
        request = self.request
        if not request.generates:
            return False
        return self.stored >= max(request.prompt_length, len(request.tokens) - 1)

    @property
    def must_be_read(self) -> bool:
        """Whether the host has to see its latest draw before the next step can be planned."""
        if not (self.unread and self.unread.draws) or self.stored == self.request.capacity:
            return False
        return self.request.is_constrained or self.guess_source is not None

    @property
    def offered(self) -> int:
        """The tokens that it could feed now."""
        request = self.request
        if self.is_decoding:
            return min(1 + len(self.guesses), request.capacity - self.stored)
        known = request.known - self.stored
        if self.slot and (branch := self._next_branch(self.stored + 1)):
            known = min(known, branch - self.stored)
        known = min(known, request.chunk or known)
        if picture := request.pictures.broken_by(self.stored + known):
            known = picture.end - self.stored
        if picture := request.pictures.first_without_rows(self.stored):
            known = min(known, max(picture.start - self.stored, 0))
        return known

    @property
    def fewest_rows(self) -> int:
        """Those that its next chunk cannot do without."""
        picture = self.request.pictures.broken_by(self.stored + 1)
        return picture.end - self.stored if picture else 1

    @property
    def wanted_picture(self) -> PlacedPicture | None:
        """The one that it has come to, and cannot go on without."""
        picture = self.request.pictures.first_without_rows(self.stored)
        return picture if picture and picture.start <= self.stored else None

    @property
    def room_for_guesses(self) -> int:
        """How many fit in the pages that it holds, and before its next snapshot is due."""
        ends = [self.request.capacity, *(table.end * PAGE_TOKENS for table in self.tables)]
        if self.slot:
            next_page = round_up(self.stored + 1, PAGE_TOKENS)
            ends.append(max(self._latest + SNAPSHOT_GAP, next_page))
        return max(min(ends) - self.stored - 1, 0)

    def hold_if_free(self, tokens: int) -> None:
        tokens = min(tokens, self.request.capacity)
        if all(table.can_hold(tokens) for table in self.tables):
            for table in self.tables:
                table.hold(tokens)

    def reusable_digests(self) -> list[bytes]:
        """Those of its pages whose results it does not need."""
        return self.request.page_digests()[: self.request.wanted // PAGE_TOKENS]

    def will_save_for(self, other: "TokenSequence") -> bool:
        """Whether it is on its way to a snapshot that `other` could go on from."""
        branch = self._next_branch(self.stored)
        if branch is None or not other.stored < branch <= other.request.wanted:
            return False
        last_page = branch // PAGE_TOKENS - 1
        return self.request.page_digests()[last_page] == other.request.page_digests()[last_page]

    def restore(self) -> int:
        """Skip ahead to the furthest snapshot of its tokens. The result is the tokens skipped."""
        digests = self.reusable_digests()
        prefix = digests[: self._pools.longest_snapshot(digests)]
        while picture := self.request.pictures.broken_by(len(prefix) * PAGE_TOKENS):
            prefix = prefix[: self._pools.longest_snapshot(prefix[: picture.start // PAGE_TOKENS])]
        skipped = len(prefix) * PAGE_TOKENS - self.stored
        if skipped <= 0 or not self._has_room_for(prefix):
            skipped = 0
        else:
            for table in self.tables:
                table.restore(prefix)
            if self.slot:
                self.slot.restore(prefix[-1])
            self.stored = self._lasting = self._latest = len(prefix) * PAGE_TOKENS
            self._published_pages = len(prefix)
            # A chat that goes on keeps the snapshot of its system prompt from growing old.
            for position in (*self._branches, self.stored):
                if position <= self.stored:
                    self._keep_snapshot(position)
        # Where this prompt parts from an earlier one, the next may do so too.
        parting = self._pools.known_pages(digests) * PAGE_TOKENS
        if self.stored < parting < len(digests) * PAGE_TOKENS and parting not in self._branches:
            insort(self._branches, parting)
        return skipped

    def publish_pages(self) -> None:
        full = min(self.stored, len(self.request.tokens)) // PAGE_TOKENS
        if full > self._published_pages:
            for table in self.tables:
                table.publish(self.request.page_digests(), self._published_pages, full)
            self._published_pages = full

    def save(self) -> None:
        """Offer to others what the planned steps compute. Call it between plans only."""
        self.publish_pages()
        if self.slot:
            self.slot.release_previous()
            self._save_recurrent_state(self.slot)
            return
        while (branch := self._next_branch(0)) and branch <= self.stored:
            self._keep_snapshot(branch)
            self._lasting = branch

    def release(self) -> None:
        """Give back all that it holds. It may start again later, from a snapshot."""
        if not self.slot:
            self._keep_snapshot(self._published_pages * PAGE_TOKENS)
        for table in self.tables:
            table.clear()
        if self.slot:
            self.slot.clear()
        self.stored = self._published_pages = self._lasting = self._latest = 0
        self.unread, self.guesses = None, []

    def _next_branch(self, earliest: int) -> int | None:
        earliest = max(earliest, self._lasting + SNAPSHOT_GAP)
        return next((branch for branch in self._branches if branch >= earliest), None)

    def _save_recurrent_state(self, slot: RecurrentSlot) -> None:
        """At a branch for good. Elsewhere until the next time, for preemption and the next turn."""
        position = self.stored
        if slot.current is None or position != self._published_pages * PAGE_TOKENS:
            return
        is_branch = position == self._next_branch(position)
        if not is_branch and position < self._latest + SNAPSHOT_GAP:
            return
        digests = self.request.page_digests()
        if self._lasting < self._latest < position:
            slot.pool.stop_keeping(digests[self._latest // PAGE_TOKENS - 1])
        slot.pool.publish(slot.current, digests[self._published_pages - 1], keep=True)
        self._keep_snapshot(position)
        self._latest = position
        if is_branch:
            self._lasting = position

    def _keep_snapshot(self, position: int) -> None:
        prefix = self.request.page_digests()[: position // PAGE_TOKENS]
        for pool in self._pools.kv:
            if pool.window:
                pool.keep(reversed(pool.still_seen(prefix)))
        if self.slot:
            self.slot.pool.keep(prefix[-1:])

    def _has_room_for(self, prefix: Sequence[bytes]) -> bool:
        needs: list[tuple[PagePool, Sequence[bytes]]]
        needs = [(pool, pool.still_seen(prefix)) for pool in self._pools.kv]
        if self.slot:
            needs.append((self.slot.pool, prefix[-1:]))
        return all(len(pages) - sum(map(pool.is_held, pages)) <= pool.free for pool, pages in needs)
