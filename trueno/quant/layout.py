"""The order of packed weights on a GPU.

GGUF's blocks are 18 to 210 bytes long, so their fields are not aligned for vector loads. On
upload they are sorted into planes. A plane holds one field of every *group* of 32 weights, in the
order of the matrix, so that neighbouring threads load neighbouring, aligned pieces. No format
grows by more than its padding, except Q3_K, IQ3_S and IQ4_XS, whose small scales become bytes.

Kernels want a group as eight words of four int8, where word j is the weights 4j to 4j + 3:

    nibbles  16 bytes  byte i has weight i in its low half, and weight i + 16 in its high half
    crumbs    8 bytes  bits 2j and 2j + 1 of byte 4h + b belong to weight 16h + 4j + b
    bits      4 bytes  bit j of byte b belongs to weight 4j + b

A format that subtracts half its range has its top bit flipped here. Shifted to the top of a byte,
such a value is already a signed int8, and the shift goes into the scale.

`shaders/*/formats/` holds the decoders, each of which lists its planes.
"""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueno.quant.array import QuantizedArray
from trueno.quant.codebook_planes import PLANES, codebook
from trueno.quant.formats import FORMATS
from trueno.quant.host import Shape

Bytes = NDArray[Any]

GROUP = 32
# The smallest plane has 2 bytes for 8 groups, so this many groups align every plane to 16 bytes.
_PLANE_ALIGNMENT = 64
_CHUNK_GROUPS, _CACHED_WORDS = 2**16, 2**16
_CHUNKS_FOR_A_THREAD, _MOST_THREADS = 4, 4


def plane_groups(shape: Shape) -> int:
    """The groups that each plane has room for, from which a decoder finds the planes."""
    return -(-math.prod(shape) // (GROUP * _PLANE_ALIGNMENT)) * _PLANE_ALIGNMENT


def packed_bytes(dtype: str, shape: Shape) -> int:
    form = FORMATS[dtype]
    if not form.is_quantized:
        return -(-form.nbytes(shape) // 4) * 4
    blocks = plane_groups(shape) * GROUP // form.block_size
    return blocks * sum(_plane_widths(dtype)) + codebook(dtype).size


def pack(weights: QuantizedArray) -> NDArray[np.uint8]:
    form, size = FORMATS[weights.dtype], packed_bytes(weights.dtype, weights.shape)
    if not form.is_quantized:
        flat = weights.data.reshape(-1)
        return flat if flat.size == size else np.pad(flat, (0, size - flat.size))
    packed = np.zeros(size, np.uint8)
    blocks = weights.data.reshape(-1, form.block_bytes)
    room = plane_groups(weights.shape) * GROUP // form.block_size
    widths = _plane_widths(weights.dtype)
    *flat_planes, end = np.split(packed, np.cumsum(widths) * room)
    end[:] = codebook(weights.dtype)
    # In chunks, so that the temporaries stay in the processor's cache.
    step = _CHUNK_GROUPS * GROUP // form.block_size

    def sort(firsts: NDArray[np.intp]) -> None:
        for first in firsts:
            chunk = blocks[first : first + step]
            for plane, field in zip(flat_planes, _PLANES[weights.dtype](chunk), strict=True):
                rows = plane.reshape(room, -1)[first : first + len(chunk)]
                _items(rows)[:] = _items(field.reshape(len(chunk), -1))

    firsts = np.arange(0, len(blocks), step)
    threads = min(os.cpu_count() or 1, _MOST_THREADS, len(firsts) // _CHUNKS_FOR_A_THREAD)
    if threads <= 1:
        sort(firsts)
        return packed
    # NumPy lets go of the interpreter while it works.
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(sort, np.array_split(firsts, threads)))
    return packed


@cache
def _plane_widths(dtype: str) -> list[int]:
    """Each plane's bytes for one block."""
    return [plane.size for plane in _PLANES[dtype](np.zeros((1, FORMATS[dtype].block_bytes), "u1"))]


def _items(field: Bytes) -> Bytes:
    """Each row as one item, which NumPy copies several times as fast as a row of bytes."""
    rows = field if field.strides[1] == 1 else np.ascontiguousarray(field)
    return rows.view(f"V{field.shape[1]}")[:, 0]


def _copy(field: Bytes) -> Bytes:
    return _items(field).copy().view(np.uint8).reshape(field.shape)


def _reordered(field: Bytes, source: str, target: str) -> Bytes:
    """Permutes the bits of each row. A letter names a binary digit of a bit's position in the row,
    the highest first."""
    own = _copy(field)
    words = own.reshape(-1).view("<u4")
    for start in range(0, len(words), _CACHED_WORDS):
        for distance, shift, mask in _exchanges(source, target):
            part = words[start : start + _CACHED_WORDS]
            first, second = part[: len(part) - distance], part[distance:]
            below, above = (first, second) if shift >= 0 else (second, first)
            changes = above >> abs(shift)
            changes ^= below
            changes &= mask[: len(changes)] if distance else mask[0]
            below ^= changes
            if shift:
                changes <<= abs(shift)
            above ^= changes
    return own


@cache
def _exchanges(source: str, target: str) -> list[tuple[int, int, NDArray[np.uint32]]]:
    """The steps of `_reordered`, each of which exchanges two digits.

    A bit whose position has only the low digit changes places with one that has only the high
    digit, `distance` words on and `shift` bits up. The mask has the lower bit of each such pair.
    """
    order, steps = list(source[::-1]), []
    for low, letter in enumerate(target[::-1]):
        if (high := order.index(letter)) == low:
            continue
        order[low], order[high] = order[high], order[low]
        distance, shift = 2**high // 32 - 2**low // 32, 2**high % 32 - 2**low % 32
        places = np.arange(max(32, 2 ** (high + 1)))
        lower = (places >> low & 1 == (shift >= 0)) & (places >> high & 1 == 0)
        mask = np.packbits(lower, bitorder="little").view("<u4")
        steps.append((distance, shift, np.tile(mask, _CACHED_WORDS // len(mask))))
    return steps


# In these orders, "edcba" is a weight's number in its group, "IHG" is the group's number in its
# block, and "yx" is the bit's number in the weight.
def _k_nibbles(field: Bytes) -> Bytes:
    return _reordered(field, "edcbaGyx", "Gdcbaeyx")


def _k_crumbs(field: Bytes) -> Bytes:
    return _reordered(field, "edcbaHGx", "HGebadcx")


def _k_bits(field: Bytes) -> Bytes:
    return _reordered(field, "edcbaIHG", "IHGbaedc")


def _fifth_bits(field: Bytes) -> Bytes:
    return _reordered(field, "edcba", "baedc")


def _word(b: Bytes, first: int) -> NDArray[np.uint32]:
    return b[:, first : first + 4].view("<u4")[:, 0].copy()


def _joined(*words: NDArray[Any]) -> Bytes:
    return np.stack(words, axis=1).view(np.uint8)


def _k_header(b: Bytes) -> Bytes:
    """d, dmin, a byte of scale | min << 6 for each group, and a nibble of min >> 2 for each."""
    d, a, m, rest = (_word(b, first) for first in (0, 4, 8, 12))
    first = (a & 0x3F3F3F3F) | (m & 0x03030303) << 6
    last = (rest & 0x0F0F0F0F) | (a >> 2 & 0x30303030) | (rest & 0x30303030) << 2
    tops = (m >> 2 & 0x0F0F0F0F) | (rest >> 2 & 0x30303030) | (m & 0xC0C0C0C0)
    nibbles = _reordered(_joined(tops), "HGIyx", "IHGyx")
    return _joined(d, first, last, _word(nibbles, 0))


def _q3_k(b: Bytes) -> list[Bytes]:
    low, top = (_word(b, 96), _word(b, 100)), _word(b, 104)
    words = [
        (low[i % 2] >> 4 * (i // 2) & 0x0F0F0F0F) | (top >> 2 * i & 0x03030303) << 4
        for i in range(4)
    ]
    return [_k_crumbs(b[:, 32:96]), ~_k_bits(b[:, :32]), _joined(*words) - 32, b[:, 108:]]


def _q6_k(b: Bytes) -> list[Bytes]:
    low = _reordered(b[:, :128], "GedcbaHyx", "HGdcbaeyx")
    return [low, _k_crumbs(b[:, 128:192]) ^ 0xAA, b[:, 192:208], b[:, 208:]]


def _iq4_xs(b: Bytes) -> list[Bytes]:
    top, low = _word(b, 0) >> 16, _word(b, 4)
    scales = [(low >> 4 * i & 15) | (top >> 2 * i & 3) << 4 for i in range(8)]
    return [b[:, 8:], np.stack(scales, axis=1).astype(np.uint8) - 32, b[:, :2]]


_PLANES: dict[str, Callable[[Bytes], list[Bytes]]] = {
    "q4_0": lambda b: [_copy(b[:, 2:]) ^ 0x88, b[:, :2]],
    "q4_1": lambda b: [b[:, 4:], b[:, :4]],
    "q5_0": lambda b: [b[:, 6:], ~_fifth_bits(b[:, 2:6]), b[:, :2]],
    "q5_1": lambda b: [b[:, 8:], _fifth_bits(b[:, 4:8]), b[:, :4]],
    "q8_0": lambda b: [b[:, 2:18], b[:, 18:], b[:, :2]],
    "iq4_nl": lambda b: [b[:, 2:], b[:, :2]],
    "q2_k": lambda b: [_k_crumbs(b[:, 16:80]), b[:, :16], b[:, 80:]],
    "q3_k": _q3_k,
    "q4_k": lambda b: [_k_nibbles(b[:, 16:]), _k_header(b)],
    "q5_k": lambda b: [_k_nibbles(b[:, 48:]), _k_bits(b[:, 16:48]), _k_header(b)],
    "q6_k": _q6_k,
    "iq4_xs": _iq4_xs,
    "mxfp4": lambda b: [b[:, 1:], b[:, :1]],
    **PLANES,
}
