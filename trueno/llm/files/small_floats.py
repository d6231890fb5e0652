"""Widens the FP8 and NVFP4 matrices of a checkpoint, with their scales, to float32."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueno.core.errors import InvalidValueError
from trueno.core.numbers import ceil_div
from trueno.llm.files.tensors import Floats, Tensor, packed_floats
from trueno.quant.array import QuantizedArray

Bytes = NDArray[np.uint8]

#: NVFP4 has one FP8 scale for this many columns.
_NVFP4_BLOCK = 16


def _values_of(exponent_bits: int, mantissa_bits: int) -> Floats:
    """The value of each code of a small float that has a sign and no infinity."""
    codes = np.arange(2 ** (exponent_bits + mantissa_bits))
    exponents, fractions = codes >> mantissa_bits, codes % 2**mantissa_bits / 2**mantissa_bits
    bias = 2 ** (exponent_bits - 1) - 1
    sizes = np.ldexp(fractions + (exponents > 0), np.maximum(exponents, 1) - bias)
    return np.concatenate([sizes, -sizes]).astype(np.float32)


E2M1, E4M3 = _values_of(2, 1), _values_of(4, 3)
E4M3[[0x7F, 0xFF]] = np.nan


def fp8_tensor(codes: Bytes, scales: Floats, block: Sequence[int]) -> Tensor:
    """A matrix, or a stack of them. A scale is for a whole matrix, a row, or a `block` of it."""
    stack, (rows, columns) = codes.shape[:-2], codes.shape[-2:]
    count = stack[0] if stack else 1
    if scales.size == 1:
        scales = np.full((count, 1, 1), scales.item(), np.float32)
    scales = scales.reshape(count, -1, scales.shape[-1] if scales.ndim == codes.ndim else 1)
    row_scales = _scale_numbers(rows, scales.shape[1], block[0])
    column_scales = _scale_numbers(columns, scales.shape[2], block[1])

    def planes() -> Iterator[QuantizedArray]:
        for matrix, own in zip(codes.reshape(count, rows, columns), scales, strict=True):
            yield packed_floats(E4M3[matrix] * own[row_scales][:, column_scales])

    return Tensor(codes.shape, "f32", planes)


def _scale_numbers(length: int, scales: int, block: int) -> NDArray[Any]:
    """Which scale each place along an axis takes. The last block may be short."""
    if scales not in (1, length, ceil_div(length, block)):
        raise InvalidValueError(f"{scales} scales do not fit {length} values in blocks of {block}")
    return np.arange(length) // {1: length, length: 1}.get(scales, block)


def nvfp4_tensor(pairs: Bytes, scales: Bytes, factor: float) -> Tensor:
    """A byte of `pairs` holds two neighbours, the first in its low half. `scales` are FP8."""
    rows, columns = len(pairs), 2 * pairs.shape[-1]
    if pairs.ndim != 2 or scales.shape != (rows, columns // _NVFP4_BLOCK):
        raise InvalidValueError(f"it has NVFP4 bytes of {pairs.shape} and scales of {scales.shape}")

    def planes() -> Iterator[QuantizedArray]:
        levels = E2M1[np.stack([pairs & 15, pairs >> 4], -1)].reshape(rows, -1, _NVFP4_BLOCK)
        yield packed_floats((levels * (E4M3[scales] * factor)[..., None]).reshape(rows, columns))

    return Tensor((rows, columns), "f32", planes)
