"""The planes of IQ2 and IQ3, whose weights are signs and rows of a codebook of magnitudes.

The codebook follows a matrix's last plane, so it needs no binding of its own. It takes 1 to 8 KB
and stays in the GPU's first cache, whereas some compilers copy a constant array for each thread.

Three formats store seven signs of each eight, and make the count of minus signs even. They keep
other data in the four bits that this saves. Here a group's signs are one word in the order of
`bits`, and each spare bit is the parity of its eight signs.
"""

from collections.abc import Callable
from functools import cache

import gguf.quants
import numpy as np
from numpy.typing import NDArray

from trueno.quant.planes import Bytes, fields

_BYTES = np.arange(256, dtype=np.uint32)
# For each byte of eight signs: those signs where `bits` has the weights 0 to 7.
_IN_BITS_ORDER = sum(((_BYTES >> i) & 1) << (8 * (i % 4) + i // 4) for i in range(8))
# The numbers of a group's four runs of eight weights.
_OCTETS = np.arange(4, dtype=np.uint32)


@cache
def magnitudes(dtype: str) -> NDArray[np.uint8]:
    """The codebook, with a byte for each."""
    form = getattr(gguf.quants, dtype.upper())
    form.init_grid()
    return np.asarray(form.grid, np.uint8).ravel()


def _groups(field: Bytes, dtype: str = "u1") -> Bytes:
    """A field of each block as (blocks, 8 groups, items)."""
    return np.ascontiguousarray(field).view(dtype).reshape(len(field), 8, -1)


def _signs(octets: Bytes) -> Bytes:
    """The word for four bytes of eight signs each."""
    words = np.bitwise_or.reduce(np.take(_IN_BITS_ORDER, octets) << 2 * _OCTETS, axis=-1)
    return np.asarray(words, "<u4")[..., None].view(np.uint8)


def _signs_with_spares(sevens: Bytes, spares: Bytes) -> Bytes:
    """The eighth sign makes the parity of each eight the low bit of its spare."""
    eighths = (np.bitwise_count(sevens) ^ spares) & 1
    return _signs(sevens | (eighths << 7))


def _signs_with_scale(words: Bytes) -> Bytes:
    """From words of four times seven signs, and four bits of a scale."""
    sevens = (words >> (7 * _OCTETS)) & 127
    return _signs_with_spares(sevens, spares=words >> (28 + _OCTETS))


def _iq2_xxs(blocks: Bytes) -> list[Bytes]:
    d, groups = fields(blocks, 2, 64)
    # A group is four codes, and a word of signs.
    codes = _groups(groups)[..., :4]
    signs = _signs_with_scale(_groups(groups, "<u4")[..., 1:])
    return [np.dstack([codes, signs]), d]


def _iq2_xs(blocks: Bytes) -> list[Bytes]:
    d, packed, scales = fields(blocks, 2, 64, 8)
    # Each has a code of nine bits, and seven signs above it.
    octets = _groups(packed, "<u2")
    signs = _signs_with_spares(octets >> 9, spares=octets >> 8)
    return [np.dstack([octets.astype(np.uint8), signs]), scales, d]


def _iq2_s(blocks: Bytes) -> list[Bytes]:
    d, codes, signs, code_tops, scales = fields(blocks, 2, 32, 32, 8, 8)
    return [np.dstack([_groups(codes), _signs(_groups(signs))]), np.dstack([code_tops, scales]), d]


def _iq3_xxs(blocks: Bytes) -> list[Bytes]:
    d, codes, signs = fields(blocks, 2, 64, 32)
    return [codes, _signs_with_scale(_groups(signs, "<u4")), d]


def _iq3_s(blocks: Bytes) -> list[Bytes]:
    d, codes, code_tops, signs, nibbles = fields(blocks, 2, 64, 8, 32, 4)
    scales = np.dstack([nibbles & 15, nibbles >> 4]).reshape(-1, 8)
    return [codes, _signs(_groups(signs)), np.dstack([code_tops, scales]), d]


PLANES: dict[str, Callable[[Bytes], list[Bytes]]] = {
    "iq2_xxs": _iq2_xxs,
    "iq2_xs": _iq2_xs,
    "iq2_s": _iq2_s,
    "iq3_xxs": _iq3_xxs,
    "iq3_s": _iq3_s,
}
