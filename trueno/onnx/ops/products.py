"""Matrix products and convolutions, of floats and of quantized integers."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from trueno.graph.op import Tensor
from trueno.graph.ops.convolution import Conv
from trueno.graph.ops.products import MulMat
from trueno.graph.rules import require
from trueno.onnx.elements import Typed, held_as, is_handle, shape_of
from trueno.onnx.ops.casts import quantized
from trueno.onnx.ops.packing import Quantization, packed_constant
from trueno.onnx.ops.table import ALL, Call, along, apply, op, together
from trueno.onnx.ops.windows import WINDOW, Sizes, halved, window_of

_FLOAT, _INT32 = np.dtype(np.float32), np.dtype(np.int32)
# A float32 holds every whole number up to this, and a byte less its zero point is at most 255.
_EXACT, _BYTE = 2**24, 255


def product(a: Tensor, b: Tensor) -> Tensor:
    # Weights go to the product whose siblings share a launch, and which reads a split matrix.
    if is_handle(a) and not is_handle(b) and b.ndim == 2 and a.dtype == "f32":
        return apply(MulMat(), a, b.T)
    return np.matmul(a, b)


def _times(call: Call, a: Tensor, b: Typed, transposed: bool = False) -> Tensor:
    takes_packed = is_handle(a) and a.dtype == "f32"
    if takes_packed and (matrix := packed_constant(call, b, transposed=not transposed)):
        return matrix.times(call, a)
    return product(a, b.data.T if transposed else b.data)


@op("MatMul", grows=ALL)
def matmul(call: Call, a: Tensor, b: Typed) -> Tensor:
    return _times(call, a, b)


@op("Gemm", grows=ALL)
def gemm(
    call: Call,
    a: Tensor,
    b: Typed,
    c: Tensor = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Tensor:
    require(len(shape_of(b)) == 2, "B must be a matrix")
    y = _times(call, a.mT if transA and a.ndim > 1 else a, b, bool(transB))
    y = y if alpha == 1 else y * alpha
    return y if c is None or not beta else y + (c if beta == 1 else c * beta)


def times_quantized(
    call: Call,
    x: Tensor,
    weights: Typed,
    scale: Typed,
    zero: Typed | None,
    transposed: bool = False,
) -> Tensor:
    """Floats times integers that have a scale and a zero point, or one for each result column."""
    quantization = Quantization(weights, scale, zero, axis=0 if transposed else 1)
    if is_handle(x) and (matrix := quantization.packed(call, transposed=not transposed)):
        return matrix.times(call, x)
    levels = weights.data.T if transposed else weights.data
    centered = less_zero_point(levels, zero.data if zero else None, -1)
    y = product(x, held_as(centered, _FLOAT))
    return y * _spread(scale.data, -1, y.ndim)


@op("Einsum", grows=ALL)
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return np.einsum(equation, *together(*operands))


@op("Det")
def det(x: Tensor) -> Tensor:
    """By elimination, a column at a time, with the largest value as the pivot."""
    require(x.ndim > 1 and x.shape[-1] == x.shape[-2], "it takes square matrices")
    result = np.ones(x.shape[:-2], np.float32)
    for size in range(x.shape[-1], 0, -1):
        best = abs(x[..., :1]).argmax(-2, keepdims=True)
        row = np.take_along_axis(x, best, -2)
        others = np.where(np.equal(np.arange(1, size)[:, None], best), x[..., :1, :], x[..., 1:, :])
        pivot = row[..., :1]
        result = result * np.where(best > 0, -pivot, pivot)[..., 0, 0]
        x = (others - others[..., :1] / np.where(np.equal(pivot, 0), 1, pivot) * row)[..., 1:]
    return result


@op("Conv", settings=WINDOW)
def conv(
    call: Call, x: Tensor, weight: Tensor, bias: Tensor = None, *, group: int, **settings: Any
) -> Tensor:
    window = window_of(x.shape[2:], **settings | {"kernel_shape": weight.shape[2:]})
    record = Conv(window.stride, window.padding, window.dilation, group)
    return _biased(apply(record, call.handle(x), weight), bias)


def _biased(y: Tensor, bias: Tensor) -> Tensor:
    return y if bias is None else y + along(bias, 1, y.ndim)


@op("ConvTranspose", settings=WINDOW)
def conv_transpose(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor = None,
    *,
    group: int,
    output_padding: Sizes = (),
    output_shape: Sizes = (),
    **settings: Any,
) -> Tensor:
    sizes = np.array(x.shape[2:])
    window = window_of(x.shape[2:], **settings | {"kernel_shape": weight.shape[2:]})
    padding, extra = window.padding, np.array(output_padding or 0)
    if output_shape or settings["auto_pad"].startswith("SAME"):
        wanted = output_shape[-len(sizes) :] or sizes * window.stride
        totals = (sizes - 1) * window.stride + window.reach + extra - wanted
        # What the windows do not reach is added at the end.
        padding = halved(np.maximum(totals, 0).tolist(), settings["auto_pad"])
        extra = extra + np.maximum(-totals, 0)
    # In the order that the kernel reads, which for constants is then worked out here and once.
    channels, filters, *taps = weight.shape
    by_filter = weight.reshape(group, channels // group, filters, *taps).swapaxes(1, 2)
    cut = tuple(
        (a, b - int(n))
        for (a, b), n in zip(padding, np.broadcast_to(extra, len(sizes)), strict=True)
    )
    record = Conv(window.stride, cut, window.dilation, group, transposed=True)
    y = apply(record, call.handle(x), by_filter.reshape(group * filters, -1, *taps))
    return _biased(y, bias)


def less_zero_point(x: Tensor, zero: Tensor, axis: int) -> Tensor:
    """A vector of zero points lies along `axis`."""
    if zero is None or not (is_handle(zero) or zero.any()):
        return x
    return x - _spread(zero, axis, x.ndim)


def _spread(values: Tensor, axis: int, rank: int) -> Tensor:
    if values.size == 1:
        return values.reshape(())
    return along(values, axis % rank, rank) if values.ndim == 1 else values


def _exactly(
    multiply: Callable[..., Tensor], x: Tensor, w: Tensor, summed: tuple[int, ...]
) -> Typed:
    """An integer product on the float kernels. If a sum might round, `w` goes a few bits a time."""
    depth, x = math.prod(w.shape[axis] for axis in summed), held_as(x, _FLOAT)
    largest = _BYTE * depth if is_handle(w) else abs(w).sum(summed).max(initial=0)
    bits = 9 if _BYTE * largest <= _EXACT else (_EXACT // (_BYTE * depth)).bit_length() - 1
    require(bits > 0, f"it adds up {depth:,} products; the limit is {_EXACT // _BYTE // 2:,}")
    total: Tensor = None
    for shift in range(0, 8, bits):
        digits = w >> shift if shift else w
        digits = digits & 2**bits - 1 if shift + bits < 8 else digits
        part = held_as(multiply(x, held_as(digits, _FLOAT)), _INT32)
        total = total + (part << shift) if shift else part
    return Typed(total, _INT32)


@op("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor = None, b_zero: Tensor = None) -> Typed:
    a, b = less_zero_point(a, a_zero, -2), less_zero_point(b, b_zero, -1)
    return _exactly(product, a, b, (max(b.ndim - 2, 0),))


@op("ConvInteger", settings=(*WINDOW, "group"))
def conv_integer(
    call: Call, x: Tensor, w: Tensor, x_zero: Tensor = None, w_zero: Tensor = None, **settings: Any
) -> Typed:
    x, w = less_zero_point(x, x_zero, 1), less_zero_point(w, w_zero, 0)
    return _exactly(partial(conv, call, **settings), x, w, tuple(range(1, w.ndim)))


@op("QLinearMatMul")
def quantized_matmul(
    call: Call,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Typed,
    b_scale: Typed,
    b_zero: Typed,
    scale: Tensor,
    zero: Typed,
) -> Typed:
    sums = times_quantized(
        call, held_as(less_zero_point(a, a_zero, -2), _FLOAT), b, b_scale, b_zero
    )
    factor = _spread(a_scale, -2, a.ndim) / _spread(scale, -2, sums.ndim)
    return quantized(sums * factor, _spread(zero.data, -2, sums.ndim), zero.element)


@op("QLinearConv", settings=(*WINDOW, "group"))
def quantized_conv(
    call: Call,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Typed,
    bias: Tensor = None,
    **settings: Any,
) -> Typed:
    parts = (less_zero_point(x, x_zero, 1), less_zero_point(w, w_zero, 0), bias)
    sums = conv(call, *(held_as(part, _FLOAT) for part in parts if part is not None), **settings)
    factor = x_scale.reshape(()) * _spread(w_scale, 1, x.ndim) / scale.reshape(())
    return quantized(sums * factor, zero.data.reshape(()), zero.element)
