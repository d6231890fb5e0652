"""`Carried`: rows that go from one run's output to the next run's input."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trueno.runtime.buffer import Buffer, memory_of
from trueno.runtime.driver import Copy


class Carried(NamedTuple):
    source: Buffer
    #: Each is a row of `source`, cut into rows of the input's size, and the row that it goes to.
    moves: Sequence[tuple[int, int]]

    def copies_to(self, target: Buffer) -> list[Copy]:
        """For an input on the same device, so that nobody has to wait. Neighbouring rows merge."""
        handles = memory_of(self.source).handle, memory_of(target).handle
        row_bytes = target.nbytes // target.shape[0]
        copies: list[Copy] = []
        adjoining = None
        for source_row, row in self.moves:
            if (source_row, row) == adjoining:
                copies[-1] = replace(copies[-1], nbytes=copies[-1].nbytes + row_bytes)
            else:
                copies.append(Copy(*handles, row_bytes, source_row * row_bytes, row * row_bytes))
            adjoining = source_row + 1, row + 1
        return copies

    def written_over(self, feed: Any) -> NDArray[Any]:
        """For an input on another device. This waits for the run that makes `source`."""
        patched = np.array(feed)
        rows = self.source.read_sync().reshape(-1, *patched.shape[1:])
        for source_row, row in self.moves:
            patched[row] = rows[source_row]
        return patched
