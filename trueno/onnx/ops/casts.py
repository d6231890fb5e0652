"""Changes of element type, and quantization."""

from typing import Any

import ml_dtypes
import numpy as np

from trueno.core.errors import UnsupportedError
from trueno.graph.op import Tensor
from trueno.graph.ops.words import Bitcast, RoundFloat
from trueno.graph.rules import axis_index, require
from trueno.onnx.elements import (
    Element,
    Typed,
    fitted,
    held_as,
    is_float,
    is_handle,
    is_integer,
    values_of,
)
from trueno.onnx.ops.packing import Dequantized, Quantization
from trueno.onnx.ops.table import along, apply, op, take

_FLOAT, _UINT8 = np.dtype(np.float32), np.dtype(np.uint8)


def rounded(x: Tensor, to: Element, saturate: bool = False) -> Tensor:
    """Floats, rounded to those of the type `to`. Only types of 8 bits have a choice to saturate."""
    if to.itemsize >= 4:
        return x
    if to == ml_dtypes.float8_e8m0fnu:
        raise UnsupportedError("trueno lacks casts to FLOAT8E8M0")
    info: Any = ml_dtypes.finfo(to)  # type: ignore[no-untyped-call]
    beyond = info.max if saturate and info.bits == 8 else np.float32(np.inf).astype(to)
    limits = map(float, (info.smallest_normal, info.max, beyond))
    return apply(RoundFloat(info.nmant, *limits), x)


@op("Cast")
def cast(x: Typed, *, to: Element, saturate: int = 1) -> Typed:
    data = x.data
    if to == x.element:
        return x
    if is_float(to):
        return Typed(
            rounded(data if is_float(x.element) else held_as(data, to), to, bool(saturate)), to
        )
    if not is_integer(to) or x.element == np.bool_:
        return Typed(data, to)
    if not is_float(x.element):
        return Typed(fitted(held_as(data, to), to), to)
    if len(values := values_of(to)[:256]) < 256:
        # ONNX leaves it open what a float out of range becomes, but its tests expect this.
        data = np.where((data > values.start - 1) & (data < values.stop), data, 0)
    return Typed(fitted(held_as(data, to), to, data), to)


@op("CastLike")
def cast_like(x: Typed, like: Typed, *, saturate: int = 1) -> Typed:
    return cast(x, to=like.element, saturate=saturate)


@op("BitCast")
def bit_cast(x: Typed, *, to: Element) -> Typed:
    pair = {x.element.name, to.name}
    require(x.element.itemsize == to.itemsize, f"{x.element} and {to} differ in size")
    if not is_handle(x.data):
        return Typed(x.data.astype(x.element).view(to), to)
    if pair in ({"float32", "int32"}, {"float32", "uint32"}):
        if is_float(to):
            return Typed(Bitcast()(x.data.astype("i32")), to)
        return Typed(fitted(held_as(Bitcast()(x.data), to), to), to)
    if len(pair) > 1 and any(map(is_float, (x.element, to))):
        raise UnsupportedError(f"trueno lacks BitCast from {x.element} to {to}")
    return cast(x, to=to)


def _spread(values: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or a zero point for the tensor, for each place along an axis, or for each block."""
    if values.size == 1:
        return values.reshape(())
    axis = axis_index(axis, x.shape)
    if not block_size:
        return along(values, axis, x.ndim)
    return take(values, np.arange(x.shape[axis]) // block_size, axis)


def quantized(x: Tensor, zero: Tensor, to: Element, saturate: bool = True) -> Typed:
    """From values that are already divided by their scale."""
    if is_float(to):
        return Typed(rounded(x + zero, to, saturate), to)
    values = values_of(to)
    return Typed(np.clip(np.rint(x) + zero, values[0], values[-1]), to)


@op("QuantizeLinear")
def quantize_linear(
    x: Tensor,
    scale: Typed,
    zero: Typed | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Element | None = None,
    precision: Element | None = None,
    saturate: int = 1,
) -> Typed:
    ratio = held_as(x, _FLOAT) / _spread(scale.data, x, axis, block_size)
    precision = scale.element if precision is None else precision
    ratio = rounded(ratio, precision) if is_float(precision) and precision.itemsize == 2 else ratio
    if zero is None:
        return quantized(ratio, 0, _UINT8 if output_dtype is None else output_dtype, bool(saturate))
    return quantized(ratio, _spread(zero.data, x, axis, block_size), zero.element, bool(saturate))


@op("DequantizeLinear")
def dequantize_linear(
    x: Typed,
    scale: Typed,
    zero: Typed | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Element | None = None,
) -> Typed:
    """A constant is left for its reader, which may be a product that takes it packed."""
    element = scale.element if output_dtype is None else output_dtype

    def values() -> Tensor:
        levels = x.data
        centered = levels if zero is None else levels - _spread(zero.data, levels, axis, block_size)
        result = held_as(centered, _FLOAT) * _spread(scale.data, levels, axis, block_size)
        return held_as(result, element)

    if all(given.is_constant for given in (x, scale, zero) if given):
        return Dequantized(element, values, Quantization(x, scale, zero, axis, block_size))
    return Typed(values(), element)


@op("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Tensor) -> list[Typed]:
    """Unlike ONNX's own expansion, it gives a tensor of zeros the scale 1, and not NaNs."""
    low, high = np.minimum(x.min(), 0), np.maximum(x.max(), 0)
    scale = np.where(high > low, (high - low) / 255, np.float32(1))
    zero = quantized(-low / scale, 0, _UINT8)
    return [quantized(x / scale, zero.data, _UINT8), Typed(scale, _FLOAT), zero]
