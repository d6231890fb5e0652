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
from collections.abc import Callable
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
_CHUNK_GROUPS = 2**14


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
    form = FORMATS[weights.dtype]
    packed = np.zeros(packed_bytes(weights.dtype, weights.shape), np.uint8)
    if not form.is_quantized:
        packed[: weights.nbytes] = weights.data.reshape(-1)
        return packed
    blocks = weights.data.reshape(-1, form.block_bytes)
    room = plane_groups(weights.shape) * GROUP // form.block_size
    widths = _plane_widths(weights.dtype)
    *flat, end = np.split(packed, np.cumsum(widths) * room)
    planes, end[:] = [plane.reshape(room, -1) for plane in flat], codebook(weights.dtype)
    # In chunks, so that the temporaries stay in the processor's cache.
    step = _CHUNK_GROUPS * GROUP // form.block_size
    for first in range(0, len(blocks), step):
        chunk = blocks[first : first + step]
        for plane, field in zip(planes, _PLANES[weights.dtype](chunk), strict=True):
            plane[first : first + len(chunk)] = field.reshape(len(chunk), -1)
    return packed


@cache
def _plane_widths(dtype: str) -> list[int]:
    """Each plane's bytes for one block."""
    return [plane.size for plane in _PLANES[dtype](np.zeros((1, FORMATS[dtype].block_bytes), "u1"))]


def _spread(data: Bytes, width: int, run: int) -> Bytes:
    """A byte for each `width`-bit field, where `run` bytes hold `run` values in each field."""
    words = np.ascontiguousarray(data).view("<u4").reshape(len(data), -1, 1, run // 4)
    shifts = np.arange(0, 8, width, dtype=np.uint32)[:, None]
    fields = (words >> shifts) & np.uint32(0x01010101 * (2**width - 1))
    return np.reshape(fields.view(np.uint8), (len(data), -1))


def _gather(values: Bytes, width: int, run: int) -> Bytes:
    """The inverse of `_spread`."""
    words = np.ascontiguousarray(values).view("<u4").reshape(-1, 8 // width, run // 4)
    packed = words[:, 0].copy()
    for field in range(1, 8 // width):
        packed |= words[:, field] << np.uint32(field * width)
    return packed.view(np.uint8)


def _nibbles(values: Bytes) -> Bytes:
    return _gather(values, 4, 16)


def _crumbs(values: Bytes) -> Bytes:
    return _gather(values, 2, 4)


def _bits(values: Bytes) -> Bytes:
    return _gather(values, 1, 4)


def _fifth_bits(field: Bytes) -> Bytes:
    return _bits(np.unpackbits(field, axis=1, bitorder="little"))


def _k_header(b: Bytes) -> Bytes:
    """d, dmin, a byte of scale | min << 6 for each group, and a nibble of min >> 2 for each."""
    a, m, rest = b[:, 4:8], b[:, 8:12], b[:, 12:16]
    scales = np.hstack([a & 63, (rest & 15) | (a >> 6 << 4)])
    mins = np.hstack([m & 63, (rest >> 4) | (m >> 6 << 4)])
    return np.hstack(
        [b[:, :4], scales | (mins << 6), (mins[:, ::2] >> 2) | (mins[:, 1::2] >> 2 << 4)]
    )


def _q3_k(b: Bytes) -> list[Bytes]:
    scales = (_spread(b[:, 96:104], 4, 8) | (_spread(b[:, 104:108], 2, 4) << 4)) - np.uint8(32)
    low, top = _spread(b[:, 32:96], 2, 32), _spread(b[:, :32], 1, 32)
    return [_crumbs(low), ~_bits(top), scales, b[:, 108:]]


def _q6_k(b: Bytes) -> list[Bytes]:
    low, top = _spread(b[:, :128], 4, 64), _spread(b[:, 128:192], 2, 32)
    return [_nibbles(low), _crumbs(top) ^ 0xAA, b[:, 192:208], b[:, 208:]]


def _iq4_xs(b: Bytes) -> list[Bytes]:
    group = np.arange(8, dtype=np.uint8)
    low = (b[:, 4 + group // 2] >> (4 * (group % 2))) & 15
    top = (b[:, 2 + group // 4] >> (2 * (group % 4))) & 3
    return [b[:, 8:], (low | (top << 4)) - np.uint8(32), b[:, :2]]


_PLANES: dict[str, Callable[[Bytes], list[Bytes]]] = {
    "q4_0": lambda b: [b[:, 2:] ^ 0x88, b[:, :2]],
    "q4_1": lambda b: [b[:, 4:], b[:, :4]],
    "q5_0": lambda b: [b[:, 6:], ~_fifth_bits(b[:, 2:6]), b[:, :2]],
    "q5_1": lambda b: [b[:, 8:], _fifth_bits(b[:, 4:8]), b[:, :4]],
    "q8_0": lambda b: [b[:, 2:18], b[:, 18:], b[:, :2]],
    "iq4_nl": lambda b: [b[:, 2:], b[:, :2]],
    "q2_k": lambda b: [_crumbs(_spread(b[:, 16:80], 2, 32)), b[:, :16], b[:, 80:]],
    "q3_k": _q3_k,
    "q4_k": lambda b: [_nibbles(_spread(b[:, 16:], 4, 32)), _k_header(b)],
    "q5_k": lambda b: [
        _nibbles(_spread(b[:, 48:], 4, 32)),
        _bits(_spread(b[:, 16:48], 1, 32)),
        _k_header(b),
    ],
    "q6_k": _q6_k,
    "iq4_xs": _iq4_xs,
    "mxfp4": lambda b: [b[:, 1:], b[:, :1]],
    **PLANES,
}
