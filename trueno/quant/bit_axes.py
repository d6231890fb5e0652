"""Transposes the bits of each row of bytes, as if the row were an array of bits with named axes."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# So many words at a time stay in the processor's cache through all the steps.
_CACHED_WORDS = 2**16
_WORD_BITS = 32


class _Exchange(NamedTuple):
    """Swaps two binary digits of every bit's position.

    A bit whose position has only the low digit changes places with one that has only the high
    digit, `distance` words on and `shift` bits up.
    """

    distance: int
    shift: int
    #: Of each such pair, the bit that lies lower in its word.
    mask: NDArray[np.uint32]

    @classmethod
    def of(cls, low: int, high: int) -> "_Exchange":
        low_word, low_bit = divmod(2**low, _WORD_BITS)
        high_word, high_bit = divmod(2**high, _WORD_BITS)
        shift = high_bit - low_bit
        places = np.arange(max(_WORD_BITS, 2 ** (high + 1)))
        has_low, has_high = (places >> low) & 1, (places >> high) & 1
        is_lower = (has_low == (shift >= 0)) & (has_high == 0)
        mask = np.packbits(is_lower, bitorder="little").view("<u4")
        return cls(high_word - low_word, shift, np.tile(mask, _CACHED_WORDS // len(mask)))

    def apply(self, words: NDArray[np.uint32]) -> None:
        earlier, later = words[: len(words) - self.distance], words[self.distance :]
        lower, upper = (earlier, later) if self.shift >= 0 else (later, earlier)
        # The bits in which a pair differs, which flip on both sides.
        changes = upper >> abs(self.shift)
        changes ^= lower
        changes &= self.mask[: len(changes)] if self.distance else self.mask[0]
        lower ^= changes
        if self.shift:
            changes <<= abs(self.shift)
        upper ^= changes


class BitTransposition:
    """From the axes `stored`, each with its size, to the order `wanted`. The last varies fastest.

    It gives what unpacking the bits, `np.transpose` and packing them would, many times as fast.
    Sizes are powers of two, so an axis is some binary digits of a bit's position, and a
    transposition is a few exchanges of two digits, each of which takes whole words at a time.
    """

    def __init__(self, stored: Mapping[str, int], wanted: Sequence[str]) -> None:
        self.stored, self.wanted = stored, wanted

    def __call__(self, rows: NDArray[np.uint8]) -> NDArray[np.uint8]:
        result = copy_of_rows(rows)
        words = result.reshape(-1).view("<u4")
        for start in range(0, len(words), _CACHED_WORDS):
            for exchange in self._exchanges:
                exchange.apply(words[start : start + _CACHED_WORDS])
        return result

    @cached_property
    def _exchanges(self) -> list[_Exchange]:
        digits, exchanges = self._digits(list(self.stored)), []
        for low, digit in enumerate(self._digits(self.wanted)):
            high = digits.index(digit)
            if high != low:
                digits[low], digits[high] = digits[high], digits[low]
                exchanges.append(_Exchange.of(low, high))
        return exchanges

    def _digits(self, axes: Sequence[str]) -> list[tuple[str, int]]:
        """Those of a position along `axes`, the lowest first."""
        return [
            (axis, digit)
            for axis in reversed(axes)
            for digit in range(self.stored[axis].bit_length() - 1)
        ]


def as_items(rows: NDArray[np.uint8]) -> NDArray[np.void]:
    """Each row as one item, which NumPy copies several times as fast as a row of bytes."""
    adjacent = rows if rows.strides[1] == 1 else np.ascontiguousarray(rows)
    return adjacent.view(f"V{rows.shape[1]}")[:, 0]


def copy_of_rows(rows: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return as_items(rows).copy().view(np.uint8).reshape(rows.shape)
