"""The order of packed weights on a GPU.

GGUF's blocks are 18 to 210 bytes long, so their fields are not aligned for vector loads. On
upload they are sorted into planes. A plane holds one field of every *group* of 32 weights, in the
order of the matrix, so that neighbouring threads load neighbouring, aligned pieces. For Q4_0:

    in the file   | d 0 | nibbles 0 | d 1 | nibbles 1 | d 2 | nibbles 2 | ...
    on the GPU    | nibbles 0 | nibbles 1 | nibbles 2 | ... | d 0 | d 1 | d 2 | ...

No format grows by more than its padding, except Q3_K, IQ3_S and IQ4_XS, whose small scales become
bytes. `planes.py` and `codebook_planes.py` make each format's planes, and the files in
`shaders/*/formats/` decode them. A format of `described.py` has a plane for each of its fields.
"""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
from numpy.typing import NDArray

from trueno.core.numbers import ceil_div, round_up
from trueno.quant import codebook_planes, planes
from trueno.quant.array import QuantizedArray
from trueno.quant.bit_axes import as_items
from trueno.quant.described import DESCRIBED
from trueno.quant.formats import FORMATS
from trueno.quant.host import Shape

GROUP = 32
_SORTED = planes.PLANES | codebook_planes.PLANES
# The smallest plane has 2 bytes for 8 groups, so this many groups align every plane to 16 bytes.
_PLANE_ALIGNMENT = 64
# A matrix is sorted in chunks, so that the temporaries stay in the processor's cache.
_CHUNK_GROUPS = 2**16
_CHUNKS_FOR_A_THREAD, _MOST_THREADS = 4, 4


def plane_groups(shape: Shape) -> int:
    """The groups that each plane has room for, from which a decoder finds the planes."""
    return round_up(ceil_div(math.prod(shape), GROUP), _PLANE_ALIGNMENT)


def packed_bytes(dtype: str, shape: Shape) -> int:
    form = FORMATS[dtype]
    if not form.is_quantized:
        return round_up(form.nbytes(shape), 4)
    return _plane_blocks(dtype, shape) * sum(plane_widths(dtype)) + codebook(dtype).size


def pack(weights: QuantizedArray) -> NDArray[np.uint8]:
    form, size = FORMATS[weights.dtype], packed_bytes(weights.dtype, weights.shape)
    if not form.is_quantized:
        flat = weights.data.reshape(-1)
        return flat if flat.size == size else np.pad(flat, (0, size - flat.size))
    packed = np.zeros(size, np.uint8)
    room = _plane_blocks(weights.dtype, weights.shape)
    *flat_planes, codebook_place = np.split(packed, np.cumsum(plane_widths(weights.dtype)) * room)
    codebook_place[:] = codebook(weights.dtype)
    blocks = weights.data.reshape(-1, form.block_bytes)
    chunk_blocks = _CHUNK_GROUPS * GROUP // form.block_size

    def sort_chunks(firsts: NDArray[np.intp]) -> None:
        for first in firsts:
            chunk = blocks[first : first + chunk_blocks]
            for plane, field in zip(flat_planes, _planes(weights.dtype, chunk), strict=True):
                rows = plane.reshape(room, -1)[first : first + len(chunk)]
                as_items(rows)[:] = as_items(field.reshape(len(chunk), -1))

    firsts = np.arange(0, len(blocks), chunk_blocks)
    threads = min(os.cpu_count() or 1, _MOST_THREADS, len(firsts) // _CHUNKS_FOR_A_THREAD)
    if threads <= 1:
        sort_chunks(firsts)
        return packed
    # NumPy lets go of the interpreter while it works.
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(sort_chunks, np.array_split(firsts, threads)))
    return packed


def codebook(dtype: str) -> NDArray[np.uint8]:
    """What follows a matrix's last plane. For most formats it is empty."""
    if dtype in codebook_planes.PLANES:
        return codebook_planes.magnitudes(dtype)
    make = DESCRIBED[dtype].codebook if dtype in DESCRIBED else None
    return make() if make else np.zeros(0, np.uint8)


def _planes(dtype: str, blocks: planes.Bytes) -> list[planes.Bytes]:
    if dtype in DESCRIBED:
        return planes.fields(blocks, *DESCRIBED[dtype].sizes)
    return _SORTED[dtype](blocks)


def _plane_blocks(dtype: str, shape: Shape) -> int:
    return plane_groups(shape) * GROUP // FORMATS[dtype].block_size


@cache
def plane_widths(dtype: str) -> list[int]:
    """Each plane's bytes for one block."""
    one_block = np.zeros((1, FORMATS[dtype].block_bytes), np.uint8)
    return [plane.size for plane in _planes(dtype, one_block)]
