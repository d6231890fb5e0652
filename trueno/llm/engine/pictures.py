"""The pictures of one request: where they lie, and what its steps are given because of them."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from trueno.graph.cache import FIRST_ANGLE, PAGE_TOKENS, PLACE_SIZE, SPAN_FIRST, SPAN_LAST
from trueno.llm.models.trace import BothWays
from trueno.llm.vision.projector import PlacedPicture, Projector
from trueno.llm.vision.tower import token_side

Rows = NDArray[np.float32]


class PromptPictures:
    """It has a picture's rows only from when the prompt reaches the picture until it is past it."""

    def __init__(
        self, placed: Sequence[PlacedPicture] = (), projector: Projector | None = None
    ) -> None:
        self.placed = placed
        self.rows: dict[PlacedPicture, Rows] = {}
        self._both_ways = projector.both_ways if projector else BothWays.NOWHERE
        #: The pixels along a token's side, if a picture's tokens turn by their rows and columns.
        self._token_side = None
        if projector and projector.tower.has_axes:
            self._token_side = token_side(projector.settings)

    @cached_property
    def digests_by_page(self) -> dict[int, bytes]:
        """What tells these pictures from others, for the pages in which they start."""
        digests: dict[int, bytes] = {}
        for each in self.placed:
            page, slot = divmod(each.start, PAGE_TOKENS)
            digests[page] = digests.get(page, b"") + bytes([slot]) + each.picture.digest
        return digests

    def first_without_rows(self, position: int) -> PlacedPicture | None:
        """Among those that have rows from `position` on."""
        return next((p for p in self.placed if p.end > position and p not in self.rows), None)

    def drop_rows_before(self, position: int) -> None:
        self.rows = {each: rows for each, rows in self.rows.items() if each.end > position}

    @property
    def unbreakable(self) -> Sequence[PlacedPicture]:
        """Those whose tokens see each other both ways, and so must be in one step."""
        return () if self._both_ways is BothWays.NOWHERE else self.placed

    def broken_by(self, cut: int) -> PlacedPicture | None:
        """The unbreakable picture that would have tokens on both sides of `cut`."""
        return next((each for each in self.unbreakable if each.start < cut < each.end), None)

    def affects(self, start: int, end: int) -> bool:
        """Whether these positions are computed otherwise than those of a plain text."""
        shifts_later_angles = self._token_side is not None
        return any(p.start < end and (start < p.end or shifts_later_angles) for p in self.placed)

    def places(self, start: int, end: int) -> NDArray[np.int32]:
        """A place for each of these positions. See `graph/cache.py`."""
        positions = np.arange(start, end)
        places = np.repeat(positions[:, None], PLACE_SIZE, 1).astype(np.int32)
        for each in self.placed:
            inside = (each.start <= positions) & (positions < each.end)
            if self._both_ways is not BothWays.NOWHERE:
                places[inside, SPAN_LAST] = each.end - 1
            if self._both_ways is BothWays.PAST_WINDOWS:
                places[inside, SPAN_FIRST] = each.start
            if self._token_side:
                # Its tokens count from its corner, and the text goes on after its longer side.
                rows, columns = (length // self._token_side for length in each.fit.sizes[-1])
                numbers = positions[inside] - each.start
                offsets = np.stack([0 * numbers, *np.divmod(numbers, columns)], 1)
                places[inside, FIRST_ANGLE:] += offsets - numbers[:, None]
                places[positions >= each.end, FIRST_ANGLE:] -= rows * columns - max(rows, columns)
        return places

    def rows_between(self, start: int, end: int) -> list[tuple[NDArray[np.intp], Rows]]:
        """For each picture there, its rows and their distances from `start`."""
        found = []
        for each in self.placed:
            inside = (start <= each.positions) & (each.positions < end)
            if inside.any():
                found.append((each.positions[inside] - start, self.rows[each][inside]))
        return found
