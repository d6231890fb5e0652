"""Quantized constants, which go to the device in GGUF's formats and so to its integer kernels.

ONNX's levels carry over exactly. A scale for a whole row stays float32, and multiplies the product.
Scales for blocks are rounded to float16, as GGUF's are.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from trueno.core.numbers import ceil_div, round_up
from trueno.graph.op import Array, Tensor
from trueno.graph.ops.indexing import CheckIndex
from trueno.graph.ops.products import GetRows, MulMat
from trueno.graph.rules import require
from trueno.onnx.elements import (
    Deferred,
    Element,
    Stored,
    Typed,
    as_stored,
    bits_of,
    is_integer,
    shape_of,
    values_of,
)
from trueno.onnx.ops.table import Call
from trueno.quant.array import QuantizedArray
from trueno.runtime.buffer import Buffer

_GROUP = 32
#: A smaller matrix would save next to nothing, so it stays float32 and its products exact.
_FEWEST_PACKED_VALUES = 4096
_HALVES = {"float16": "f16", "bfloat16": "bf16"}
_ONE = Typed(np.ones((), np.float32), np.dtype(np.float32), is_constant=True)
_BLOCKS = {
    "q4_0": np.dtype([("scale", "f2"), ("levels", "u1", _GROUP // 2)]),
    "q4_1": np.dtype([("scale", "f2"), ("offset", "f2"), ("levels", "u1", _GROUP // 2)]),
    "q8_0": np.dtype([("scale", "f2"), ("levels", "i1", _GROUP)]),
}
#: Scales are divided by a power of two that brings the largest near this. Then none overflows a
#: float16, even times a zero point, and small ones keep their digits.
_LARGEST_SCALE = 2.0**10


@dataclass(frozen=True)
class Quantized:
    """A matrix of (levels - zeros) * scales, with those two for each block of a row."""

    #: (rows, columns), from 0 to 2 ** bits - 1.
    levels: Array
    #: (rows, blocks), or a shape that broadcasts to that.
    zeros: Array
    scales: Array
    block_size: int
    bits: int

    @classmethod
    def of(cls, levels: Array, zeros: Array, scales: Array, block_size: int) -> "Quantized":
        """From integers of at most 8 bits, signed or not."""
        shift, bits = -values_of(levels.dtype).start, bits_of(levels.dtype)
        unsigned = levels.astype(np.int8).view(np.uint8) + np.uint8(shift)
        return cls(unsigned, zeros.astype(np.float32) + shift, scales, block_size, bits)

    @property
    def is_by_row(self) -> bool:
        return bool(self.block_size >= self.levels.shape[1])

    def dequantized(self) -> Array:
        zeros, scales = (self.for_each(x, 1) for x in (self.zeros, self.scales))
        values: Array = (self.levels - zeros) * scales
        return values

    def for_each(self, values: Array, columns: int) -> Array:
        """`zeros` or `scales`, with one for each run of so many columns."""
        rows, width = self.levels.shape
        by_block = np.broadcast_to(values, (rows, ceil_div(width, self.block_size)))
        return by_block.astype(np.float32)[:, np.arange(0, width, columns) // self.block_size]


@dataclass(frozen=True)
class PackedMatrix:
    """Its values are weights * factors + offsets."""

    #: With whole groups of columns.
    weights: Buffer
    columns: int
    #: One for each row, or one for all.
    factors: Array | None = None
    #: (rows, 1) or (rows, groups), if there are any. Q8_0 has no place for a zero point.
    offsets: Array | None = None

    def times(self, call: Call, x: Tensor) -> Tensor:
        """x @ matrix.T"""
        x = call.handle(x)
        require(x.shape[-1:] == (self.columns,), f"the weights take {self.columns} columns")
        if padding := self.weights.shape[1] - self.columns:
            x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, padding)])
        y = MulMat()(x, call.trace.constant(self.weights))
        if self.factors is not None:
            y = y * self.factors
        if self.offsets is None:
            return y
        runs = self.offsets.shape[1]
        if runs == 1:
            return y + x.sum(-1, keepdims=True) * self.offsets[:, 0]
        sums = x.reshape(*x.shape[:-1], runs, _GROUP).sum(-1)
        return y + MulMat()(sums, call.handle(self.offsets))

    def rows(self, call: Call, ids: Tensor) -> Tensor:
        ids = CheckIndex(self.weights.shape[0])(call.handle(ids))
        y = GetRows()(call.trace.constant(self.weights), ids)
        if (factors := self.factors) is not None:
            y = y * (np.take(call.handle(factors), ids)[..., None] if factors.ndim else factors)
        if self.offsets is not None:
            offsets = np.take(call.handle(self.offsets), ids, 0)
            y = y + (offsets if offsets.shape[-1] == 1 else np.repeat(offsets, _GROUP, -1))
        return y if y.shape[-1] == self.columns else y[..., : self.columns]


def packed(call: Call, key: Hashable, read: Callable[[], Quantized]) -> PackedMatrix:
    """`read` is called once for each device and `key`, which must name constants of the model."""
    weights = call.trace.weights
    return weights.once(key, lambda: _pack(read(), weights.device.upload))


@dataclass(frozen=True)
class Quantization:
    """The inputs and attributes of a `DequantizeLinear`."""

    levels: Typed
    scale: Typed
    zero: Typed | None
    axis: int
    block_size: int = 0

    def packed(self, call: Call, transposed: bool) -> PackedMatrix | None:
        """Its matrix or the transpose, if that is a large constant whose rows can be packed."""
        are_constants = all(x.is_constant for x in (self.levels, self.scale, self.zero) if x)
        if not (are_constants and _is_large_matrix(self.levels) and _is_small_int(self.levels)):
            return None
        shape, scales = shape_of(self.levels), shape_of(self.scale)
        rows, columns = shape[::-1] if transposed else shape
        is_along_rows = self.axis % 2 == int(transposed)
        is_blocked = bool(self.block_size) and not is_along_rows and len(scales) == 2
        is_by_row = is_along_rows and not self.block_size and scales == (rows,)
        if not (is_blocked or is_by_row or math.prod(scales) == 1):
            return None

        def arranged(x: Typed | None) -> Array:
            values = as_stored(x) if x else np.zeros(1)
            if values.ndim < 2:
                return values.reshape(-1, 1)
            return values.T if transposed else values

        def read() -> Quantized:
            parts = arranged(self.levels), arranged(self.zero), arranged(self.scale)
            return Quantized.of(*parts, block_size=self.block_size if is_blocked else columns)

        return packed(call, (self, transposed), read)


class Dequantized(Deferred):
    """The result of `DequantizeLinear` on constants."""

    def __init__(self, element: Element, make: Callable[[], Array], source: Quantization) -> None:
        super().__init__(element, shape_of(source.levels), make)
        self.source = source


def packed_constant(call: Call, x: Typed, transposed: bool = False) -> PackedMatrix | None:
    """A large constant matrix of a narrow type, which then is as narrow on the device."""
    if isinstance(x, Dequantized):
        return x.source.packed(call, transposed)
    if not (isinstance(x, Stored) and _is_large_matrix(x)):
        return None
    if _is_small_int(x):
        return Quantization(x, _ONE, None, axis=0).packed(call, transposed)
    if x.element.name not in _HALVES:
        return None

    def upload() -> PackedMatrix:
        values = np.ascontiguousarray(x.array.T if transposed else x.array)
        halves = QuantizedArray.from_bytes(values.view("u1"), _HALVES[x.element.name], values.shape)
        return PackedMatrix(call.trace.weights.device.upload(halves), values.shape[1])

    return call.trace.weights.once((x, transposed), upload)


def _is_large_matrix(x: Typed) -> bool:
    return len(shape_of(x)) == 2 and math.prod(shape_of(x)) >= _FEWEST_PACKED_VALUES


def _is_small_int(x: Typed) -> bool:
    return is_integer(x.element) and bits_of(x.element) <= 8


def _pack(matrix: Quantized, upload: Callable[[QuantizedArray], Buffer]) -> PackedMatrix:
    rows, columns = matrix.levels.shape
    if not (matrix.is_by_row or matrix.block_size % _GROUP == 0):
        # A group has one scale, so such small blocks can only be held as floats.
        values = matrix.dequantized()
        floats = QuantizedArray.from_bytes(values.view(np.uint8), "f32", values.shape)
        return PackedMatrix(upload(floats), columns)

    zeros, scales = (matrix.for_each(x, _GROUP) for x in (matrix.zeros, matrix.scales))
    if matrix.is_by_row:
        factors = scales[0, 0] if (scales == scales[0, 0]).all() else scales[:, 0]
        steps = np.ones_like(scales)
    else:
        largest = abs(scales[np.isfinite(scales)]).max(initial=0) or 1
        factors = np.exp2(np.ceil(np.log2(largest / _LARGEST_SCALE)))
        steps = scales / factors

    dtype = "q8_0" if matrix.bits > 4 else "q4_0" if (zeros == 8).all() else "q4_1"
    levels = np.pad(matrix.levels, [(0, 0), (0, round_up(columns, _GROUP) - columns)])
    levels = levels.reshape(rows, -1, _GROUP)
    blocks, offsets = np.zeros(steps.shape, _BLOCKS[dtype]), None
    blocks["scale"] = steps
    if dtype == "q8_0":
        blocks["levels"] = (levels ^ np.uint8(128)).view(np.int8)
        if (zeros != 128).any():
            offsets = (128 - zeros) * scales
            offsets = np.ascontiguousarray(offsets[:, :1]) if matrix.is_by_row else offsets
    else:
        blocks["levels"] = levels[..., : _GROUP // 2] | (levels[..., _GROUP // 2 :] << 4)
        if dtype == "q4_1":
            blocks["offset"] = -zeros * blocks["scale"]
    array = QuantizedArray.from_bytes(blocks.view(np.uint8), dtype, (rows, levels[0].size))
    return PackedMatrix(upload(array), columns, np.array(factors, np.float32), offsets)
