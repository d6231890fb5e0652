"""The planes of IQ2 and IQ3, whose weights are signs and rows of a codebook of magnitudes.

The codebook follows a matrix's last plane, so it needs no binding of its own. It takes 1 to 8 KB
and stays in the GPU's first cache, whereas some compilers copy a constant array for each thread.

Three formats store seven signs of each eight, and make the count of minus signs even. They keep
other data in the four bits that this saves. Here a group's signs are one word in the order of
`bits`, and each spare bit is the parity of its eight signs.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import gguf.quants
import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[Any]

_BYTES = np.arange(256, dtype=np.uint32)
_IN_BITS_ORDER = sum((_BYTES >> i & 1) << (8 * (i % 4) + i // 4) for i in range(8))
_OCTETS = np.arange(4, dtype=np.uint32)


@cache
def codebook(dtype: str) -> NDArray[np.uint8]:
    """The magnitudes, a byte each. Other formats have none."""
    if dtype not in PLANES:
        return np.zeros(0, np.uint8)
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
    return _signs(sevens | ((np.bitwise_count(sevens) ^ spares) & 1) << 7)


def _signs_with_scale(words: Bytes) -> Bytes:
    return _signs_with_spares(words >> 7 * _OCTETS & 127, words >> 28 + _OCTETS)


def _iq2_xxs(b: Bytes) -> list[Bytes]:
    signs = _signs_with_scale(_groups(b[:, 2:], "<u4")[..., 1:])
    return [np.dstack([_groups(b[:, 2:])[..., :4], signs]), b[:, :2]]


def _iq2_xs(b: Bytes) -> list[Bytes]:
    codes = _groups(b[:, 2:66], "<u2")
    signs = _signs_with_spares(codes >> 9, codes >> 8)
    return [np.dstack([codes.astype(np.uint8), signs]), b[:, 66:], b[:, :2]]


def _iq2_s(b: Bytes) -> list[Bytes]:
    codes = np.dstack([_groups(b[:, 2:34]), _signs(_groups(b[:, 34:66]))])
    return [codes, np.dstack([b[:, 66:74], b[:, 74:]]), b[:, :2]]


def _iq3_s(b: Bytes) -> list[Bytes]:
    scales = np.dstack([b[:, 106:] & 15, b[:, 106:] >> 4]).reshape(-1, 8)
    return [b[:, 2:66], _signs(_groups(b[:, 74:106])), np.dstack([b[:, 66:74], scales]), b[:, :2]]


PLANES: dict[str, Callable[[Bytes], list[Bytes]]] = {
    "iq2_xxs": _iq2_xxs,
    "iq2_xs": _iq2_xs,
    "iq2_s": _iq2_s,
    "iq3_xxs": lambda b: [b[:, 2:66], _signs_with_scale(_groups(b[:, 66:], "<u4")), b[:, :2]],
    "iq3_s": _iq3_s,
}
