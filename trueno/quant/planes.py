"""How each weight format's blocks are sorted into planes. `layout.py` says what planes are for.

Kernels want a group of 32 weights as eight words of four int8. So a weight's number in its group
has three axes: its `half`, its `word` in that half, and its `byte` in that word.

    weight    0  1  2  3 |  4 ..  7 |  8 .. 11 | 12 .. 15 || 16 .. 19 | 20 .. 23 | ... | 28 .. 31
    byte      0  1  2  3 |  0 ..  3 |  0 ..  3 |  0 ..  3 ||  0 ..  3 |  0 ..  3 | ... |  0 ..  3
    word           0     |     1    |     2    |     3    ||     0    |     1    | ... |     3
    half                         0                        ||                  1

In a plane, a weight's bits already lie in the byte of its word, so one shift and one mask give a
whole word. A group takes, with the fastest axis last:

    nibbles  16 bytes  [word][byte][half][4 bits]
    crumbs    8 bytes  [half][byte][word][2 bits]
    bits      4 bytes  [byte][half][word][1 bit]

A format that subtracts half its range has its top bit flipped here. Shifted to the top of a byte,
such a value is already a signed int8, and the shift goes into the scale.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueno.quant.bit_axes import BitTransposition, copy_of_rows

#: A row of bytes for each block.
Bytes = NDArray[Any]

_WEIGHT = {"half": 2, "word": 4, "byte": 4}
# The K formats give each weight of a group a byte, and put several groups in those same bytes.
_K_NIBBLES = BitTransposition(
    stored={**_WEIGHT, "group": 2, "bit": 4}, wanted=("group", "word", "byte", "half", "bit")
)
_K_CRUMBS = BitTransposition(
    stored={**_WEIGHT, "group": 4, "bit": 2}, wanted=("group", "half", "byte", "word", "bit")
)
_K_BITS = BitTransposition(stored={**_WEIGHT, "group": 8}, wanted=("group", "byte", "half", "word"))
# Q6_K has groups 0 and 1 in the low nibbles of 64 bytes, and the next pair in the high ones.
_Q6_K_NIBBLES = BitTransposition(
    stored={"group": 2, **_WEIGHT, "pair": 2, "bit": 4},
    wanted=("pair", "group", "word", "byte", "half", "bit"),
)
_FIFTH_BITS = BitTransposition(stored=_WEIGHT, wanted=("byte", "half", "word"))
# Groups 0 to 3 in the low nibbles of four bytes, and the next four in the high ones.
_NIBBLE_FOR_EACH_GROUP = BitTransposition(
    stored={"group": 4, "four": 2, "bit": 4}, wanted=("four", "group", "bit")
)
_TOP_BITS_OF_NIBBLES, _TOP_BITS_OF_CRUMBS = 0x88, 0xAA
# What Q3_K and IQ4_XS subtract from a scale of six bits.
_SCALE_BIAS = 32


def fields(blocks: Bytes, *sizes: int) -> list[Bytes]:
    """The fields of each block, from their sizes in bytes."""
    assert sum(sizes) == blocks.shape[1]
    return np.split(blocks, np.cumsum(sizes[:-1]), axis=1)


def _q4_0(blocks: Bytes) -> list[Bytes]:
    d, nibbles = fields(blocks, 2, 16)
    return [copy_of_rows(nibbles) ^ _TOP_BITS_OF_NIBBLES, d]


def _q5_0(blocks: Bytes) -> list[Bytes]:
    d, top_bits, nibbles = fields(blocks, 2, 4, 16)
    return [nibbles, ~_FIFTH_BITS(top_bits), d]


def _q5_1(blocks: Bytes) -> list[Bytes]:
    d_and_min, top_bits, nibbles = fields(blocks, 4, 4, 16)
    return [nibbles, _FIFTH_BITS(top_bits), d_and_min]


def _q8_0(blocks: Bytes) -> list[Bytes]:
    d, low_half, high_half = fields(blocks, 2, 16, 16)
    return [low_half, high_half, d]


def _nibbles_and_header(blocks: Bytes) -> list[Bytes]:
    """For formats whose nibbles follow a header, and are in the kernels' order already."""
    return [blocks[:, -16:], blocks[:, :-16]]


def _q2_k(blocks: Bytes) -> list[Bytes]:
    scales, crumbs, d_and_dmin = fields(blocks, 16, 64, 4)
    return [_K_CRUMBS(crumbs), scales, d_and_dmin]


def _q3_k(blocks: Bytes) -> list[Bytes]:
    top_bits, crumbs, packed_scales, d = fields(blocks, 32, 64, 12, 2)
    # Sixteen scales have their low nibbles in two words, and their top crumbs in a third.
    first, second, tops = _words(packed_scales)
    lows = (first, second, first >> 4, second >> 4)
    scales = [
        (low & 0x0F0F0F0F) | (((tops >> 2 * i) & 0x03030303) << 4) for i, low in enumerate(lows)
    ]
    return [_K_CRUMBS(crumbs), ~_K_BITS(top_bits), _joined(*scales) - _SCALE_BIAS, d]


def _q4_k(blocks: Bytes) -> list[Bytes]:
    header, nibbles = fields(blocks, 16, 128)
    return [_K_NIBBLES(nibbles), _k_header(header)]


def _q5_k(blocks: Bytes) -> list[Bytes]:
    header, top_bits, nibbles = fields(blocks, 16, 32, 128)
    return [_K_NIBBLES(nibbles), _K_BITS(top_bits), _k_header(header)]


def _q6_k(blocks: Bytes) -> list[Bytes]:
    nibbles, top_crumbs, scales, d = fields(blocks, 128, 64, 16, 2)
    return [_Q6_K_NIBBLES(nibbles), _K_CRUMBS(top_crumbs) ^ _TOP_BITS_OF_CRUMBS, scales, d]


def _iq4_xs(blocks: Bytes) -> list[Bytes]:
    header, nibbles = fields(blocks, 8, 128)
    # After d, eight scales have their top crumbs in two bytes, and their low nibbles in four.
    d_and_tops, lows = _words(header)
    tops = d_and_tops >> 16
    scales = [((lows >> 4 * i) & 15) | (((tops >> 2 * i) & 3) << 4) for i in range(8)]
    return [nibbles, np.stack(scales, axis=1).astype(np.uint8) - _SCALE_BIAS, header[:, :2]]


def _k_header(header: Bytes) -> Bytes:
    """After d and dmin, each of eight groups has a scale and a min of six bits.

    GGUF spreads those of the last four groups around. Here all groups are alike. In each byte i
    of the three words, with s for a scale and m for a min, and the highest bit first:

        GGUF   s[i+4] 5..4, s[i] 5..0    m[i+4] 5..4, m[i] 5..0      m[i+4] 3..0, s[i+4] 3..0
        here   m[i]   1..0, s[i] 5..0    m[i+4] 1..0, s[i+4] 5..0    m[2i+1] 5..2, m[2i] 5..2
    """
    d_and_dmin, scales, mins, lows = _words(header)
    first_four = (scales & 0x3F3F3F3F) | ((mins & 0x03030303) << 6)
    last_four = (lows & 0x0F0F0F0F) | ((scales >> 2) & 0x30303030) | ((lows & 0x30303030) << 2)
    min_tops = ((mins >> 2) & 0x0F0F0F0F) | ((lows >> 2) & 0x30303030) | (mins & 0xC0C0C0C0)
    (in_order,) = _words(_NIBBLE_FOR_EACH_GROUP(_joined(min_tops)))
    return _joined(d_and_dmin, first_four, last_four, in_order)


def _words(field: Bytes) -> list[NDArray[np.uint32]]:
    """For each word of a field, an array with that word of every block."""
    return [word.copy() for word in field.view("<u4").T]


def _joined(*words: NDArray[Any]) -> Bytes:
    return np.stack(words, axis=1).view(np.uint8)


#: The formats that need no codebook.
PLANES: dict[str, Callable[[Bytes], list[Bytes]]] = {
    "q4_0": _q4_0,
    "q4_1": _nibbles_and_header,
    "q5_0": _q5_0,
    "q5_1": _q5_1,
    "q8_0": _q8_0,
    "q2_k": _q2_k,
    "q3_k": _q3_k,
    "q4_k": _q4_k,
    "q5_k": _q5_k,
    "q6_k": _q6_k,
    "iq4_nl": _nibbles_and_header,
    "iq4_xs": _iq4_xs,
    "mxfp4": _nibbles_and_header,
}
