"""Copies pages of a layer's state: into a larger buffer, and to and from the host.

The buffers are (lanes, pages, words). A KV cache has a lane for each head, so one page is several
stretches of memory. A recurrent state has one lane, whose pages are its slots.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trueno.runtime.buffer import Buffer, memory_of, parts_of
from trueno.runtime.driver import Copy
from trueno.runtime.executor import executor_of
from trueno.runtime.memory import Memory

_WORD_BYTES = 4
#: Pages pass through a buffer of this size on the device, unless one alone is larger.
_STAGING_BYTES = 2**24


class PagedBuffer(NamedTuple):
    buffer: Buffer
    has_lanes: bool

    @property
    def lanes(self) -> int:
        return self.buffer.shape[0] if self.has_lanes else 1

    @property
    def pages(self) -> int:
        return self.buffer.shape[1 if self.has_lanes else 0]

    @property
    def page_words(self) -> int:
        """In one lane."""
        return prod(self.buffer.shape) // (self.lanes * self.pages)

    def lane_starts(self) -> Iterator[tuple[Memory, int]]:
        """Where each lane lies, in bytes. A large cache is split into pieces between its lanes."""
        lane_bytes = self.pages * self.page_words * _WORD_BYTES
        for _, piece in parts_of(self.buffer):
            for lane in range(piece.shape[0] if self.has_lanes else 1):
                yield memory_of(piece), lane * lane_bytes


def copies_between(source: PagedBuffer, pages: Sequence[int], target: PagedBuffer) -> list[Copy]:
    """From these pages of `source` to the first pages of `target`."""
    page_bytes, copies = source.page_words * _WORD_BYTES, []
    lanes = list(zip(source.lane_starts(), target.lane_starts(), strict=True))
    # Consecutive pages differ from their places in the list by the same number.
    for _, group in groupby(enumerate(pages), lambda pair: pair[1] - pair[0]):
        (place, page), *further = group
        nbytes = (1 + len(further)) * page_bytes
        for (memory, start), (other, other_start) in lanes:
            offsets = start + page * page_bytes, other_start + place * page_bytes
            copies.append(Copy(memory.handle, other.handle, nbytes, *offsets))
    return copies


class HostLink:
    """Moves pages between devices and the host. Its methods need the device's worker."""

    def __init__(self) -> None:
        self._staging: dict[object, Buffer] = {}

    def read(self, source: PagedBuffer, pages: Sequence[int]) -> list[NDArray[np.int32]]:
        """For each page, (lanes, words)."""
        executor, found = executor_of(source.buffer.device), []
        for _, batch, staging in self._batches(source, pages):
            copies = copies_between(source, batch, staging)
            (words,) = executor.submit(None, copies, (), [staging.buffer])()
            found += [words[:, place].copy() for place in range(len(batch))]
        return found

    def write(
        self, target: PagedBuffer, pages: Sequence[int], contents: Sequence[NDArray[np.int32]]
    ) -> None:
        executor = executor_of(target.buffer.device)
        for first, batch, staging in self._batches(target, pages):
            executor.fill(staging.buffer, np.stack(contents[first : first + len(batch)], axis=1))
            copies = [_reversed(copy) for copy in copies_between(target, batch, staging)]
            executor.submit(None, copies, (), ())()

    def _batches(
        self, paged: PagedBuffer, pages: Sequence[int]
    ) -> Iterator[tuple[int, Sequence[int], PagedBuffer]]:
        """As many pages at a time as the staging buffer holds, and that buffer in their shape."""
        device = paged.buffer.device
        executor, page_bytes = executor_of(device), paged.lanes * paged.page_words * _WORD_BYTES
        nbytes = max(min(_STAGING_BYTES, executor.limits.binding_bytes), page_bytes)
        if device not in self._staging or self._staging[device].nbytes < nbytes:
            self._staging[device] = executor.empty((nbytes // _WORD_BYTES,), "i32")
        most = nbytes // page_bytes
        for first in range(0, len(pages), most):
            batch = pages[first : first + most]
            view = executor.describe((paged.lanes, len(batch), paged.page_words), "i32")
            memory_of(view).allocation = memory_of(self._staging[device]).allocation
            yield first, batch, PagedBuffer(view, has_lanes=True)


def _reversed(copy: Copy) -> Copy:
    return replace(
        copy,
        source=copy.target,
        target=copy.source,
        source_offset=copy.target_offset,
        target_offset=copy.source_offset,
    )
