"""ONNX Runtime's own ops on quantized values. Constant weights stay packed: see `packing.py`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trueno.core.errors import UnsupportedError
from trueno.core.numbers import ceil_div
from trueno.graph.op import Array, Tensor
from trueno.graph.ops import activations
from trueno.graph.rules import axis_index, require
from trueno.onnx.elements import Typed, as_stored, held_as
from trueno.onnx.ops.attention import ATTENTION_SETTINGS, attend_to_projections
from trueno.onnx.ops.casts import dynamic_quantize_linear, quantized
from trueno.onnx.ops.fused import plus
from trueno.onnx.ops.layout import pieces
from trueno.onnx.ops.packing import Quantization, Quantized, packed
from trueno.onnx.ops.products import less_zero_point, times_quantized
from trueno.onnx.ops.table import OPERATORS, Call, apply, op

_FLOAT = np.dtype(np.float32)


def _require_constants(*inputs: Typed | None) -> None:
    if not all(x.is_constant for x in inputs if x):
        raise UnsupportedError("its quantized weights must be constants of the model")


def _unpacked(data: Array, rows: int, count: int, bits: int) -> Array:
    """The first `count` numbers of each row. A byte has several, from its low bits up."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    numbers = (data.reshape(rows, -1, 1) >> shifts) & np.uint8(2**bits - 1)
    require(numbers[0].size >= count, f"a row has {numbers[0].size} values, not {count}")
    return numbers.reshape(rows, -1)[:, :count]


@op("com.microsoft.MatMulNBits")
def matmul_n_bits(
    call: Call,
    x: Tensor,
    weights: Typed,
    scales: Typed,
    zeros: Typed | None = None,
    groups: Typed | None = None,
    bias: Tensor = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """The device's `activations` setting takes the place of `accuracy_level`."""
    _require_constants(weights, scales, zeros)
    if groups or bits not in (2, 4, 8):
        raise UnsupportedError(
            "trueno lacks MatMulNBits with g_idx, or of other than 2, 4 or 8 bits"
        )
    require(x.shape[-1] == K and min(K, N, block_size) > 0, f"K is {K} and N is {N}")

    def read() -> Quantized:
        blocks = ceil_div(K, block_size)
        if zeros is None:
            zero_points = np.array(2 ** (bits - 1))
        elif zeros.element == np.uint8:
            zero_points = _unpacked(as_stored(zeros), N, blocks, bits)
        else:
            zero_points = as_stored(zeros).reshape(N, blocks)
        levels = _unpacked(as_stored(weights), N, K, bits)
        return Quantized(
            levels, zero_points, as_stored(scales).reshape(N, blocks), block_size, bits
        )

    matrix = packed(call, (weights, scales, zeros, N, K, block_size, bits), read)
    return plus(matrix.times(call, x), bias)


@op("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    call: Call,
    table: Typed,
    ids: Tensor,
    scales: Typed,
    zeros: Typed | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Typed:
    """The table has integers of 4 bits, or bytes that each hold several numbers of `bits`."""
    _require_constants(table, scales, zeros)
    stored = as_stored(table)
    axes = axis_index(gather_axis, stored.shape), axis_index(quantize_axis, stored.shape)
    if stored.ndim != 2 or axes != (0, 1):
        raise UnsupportedError("trueno gathers only the rows of a matrix that is quantized by rows")

    def read() -> Quantized:
        steps, rows = as_stored(scales), len(stored)
        if table.element == np.uint8:
            levels = _unpacked(stored, rows, stored.shape[1] * 8 // bits, bits)
            given = _unpacked(as_stored(zeros), rows, steps.shape[1], bits) if zeros else None
            zero_points = np.array(2 ** (bits - 1)) if given is None else given
            return Quantized(levels, zero_points, steps, block_size, bits)
        return Quantized.of(stored, as_stored(zeros) if zeros else np.array(0), steps, block_size)

    matrix = packed(call, (table, scales, zeros, block_size, bits), read)
    return Typed(matrix.rows(call, ids), scales.element)


def _dequantized(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """With one scale and zero point for the whole tensor."""
    centered = x if zero is None else x - zero.reshape(())
    return held_as(centered, _FLOAT) * scale.reshape(())


def _requantized(x: Tensor, scale: Tensor, zero: Tensor, like: Any) -> Typed:
    return quantized(x / scale.reshape(()), 0 if zero is None else zero.reshape(()), like)


@op("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    call: Call,
    x: Tensor,
    weights: Typed,
    scale: Typed,
    zero: Typed | None = None,
    bias: Tensor = None,
) -> Tensor:
    """For packed weights, a device rounds `x` in blocks, which is finer than ONNX's one scale."""
    is_exact = call.trace.weights.device.config.activations == "f32"
    if is_exact or not Quantization(weights, scale, zero, axis=1).packed(call, transposed=True):
        levels, x_scale, x_zero = dynamic_quantize_linear(x)
        x = _dequantized(levels.data, x_scale.data, x_zero.data)
    return plus(times_quantized(call, x, weights, scale, zero), bias)


@op("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    call: Call,
    x: Tensor,
    weights: Typed,
    x_scale: Typed,
    scale: Typed,
    x_zero: Tensor = None,
    zero: Typed | None = None,
    bias: Tensor = None,
) -> Typed:
    centered = held_as(less_zero_point(x, x_zero, -2), _FLOAT)
    y = times_quantized(call, centered, weights, scale, zero) * x_scale.data
    return Typed(plus(y, bias), x_scale.element)


@op("com.microsoft.QAttention", settings=ATTENTION_SETTINGS)
def quantized_attention(
    call: Call,
    x: Tensor,
    weights: Typed,
    bias: Typed,
    x_scale: Tensor,
    scale: Typed,
    mask: Tensor = None,
    x_zero: Tensor = None,
    zero: Typed | None = None,
    past: Tensor = None,
    *,
    num_heads: int,
    **settings: Any,
) -> list[Typed]:
    joined = times_quantized(call, _dequantized(x, x_scale, x_zero), weights, scale, zero)
    projections = pieces(joined + bias.data, [joined.shape[-1] // 3] * 3, -1)
    results = attend_to_projections(
        call, projections, mask, past, None, num_heads=num_heads, **settings
    )
    return [Typed(result, bias.element) for result in results]


@op("com.microsoft.QGemm")
def quantized_gemm(
    call: Call,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weights: Typed,
    scale: Typed,
    zero: Typed,
    bias: Tensor = None,
    y_scale: Tensor = None,
    y_zero: Typed | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Typed:
    x = _dequantized(x.T if transA else x, x_scale, x_zero)
    y = times_quantized(call, x, weights, scale, zero, transposed=bool(transB))
    if bias is not None:
        y = y + held_as(bias, _FLOAT) * (x_scale.reshape(()) * scale.data)
    y = y if alpha == 1 else y * alpha
    if y_zero is None:
        return Typed(y, _FLOAT)
    return _requantized(y, y_scale, y_zero.data, y_zero.element)


def _on_one_tensor(function: Callable[..., Tensor]) -> Callable[..., Typed]:
    def quantized_op(
        x: Typed, x_scale: Tensor, x_zero: Tensor, scale: Tensor, zero: Tensor = None, **more: Any
    ) -> Typed:
        y = function(_dequantized(x.data, x_scale, x_zero), **more)
        return _requantized(y, scale, zero, x.element)

    return quantized_op


def _on_two_tensors(function: np.ufunc) -> Callable[..., Typed]:
    def quantized_op(
        a: Typed,
        a_scale: Tensor,
        a_zero: Tensor,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Tensor,
        scale: Tensor,
        zero: Tensor = None,
    ) -> Typed:
        y = function(_dequantized(a.data, a_scale, a_zero), _dequantized(b, b_scale, b_zero))
        return _requantized(y, scale, zero, a.element)

    return quantized_op


def _leaky_relu(x: Tensor, alpha: float = 0.01) -> Tensor:
    return apply(activations.LeakyRelu(alpha), x)


def _global_average(x: Tensor, channels_last: int = 0) -> Tensor:
    pixel_axes = range(1, x.ndim - 1) if channels_last else range(2, x.ndim)
    return x.mean(tuple(pixel_axes), keepdims=True)


def _sigmoid(x: Tensor) -> Tensor:
    return apply(activations.sigmoid, x)


op("com.microsoft.QLinearAdd")(_on_two_tensors(np.add))
op("com.microsoft.QLinearMul")(_on_two_tensors(np.multiply))
op("com.microsoft.QLinearSigmoid")(_on_one_tensor(_sigmoid))
op("com.microsoft.QLinearLeakyRelu", settings=["alpha"])(_on_one_tensor(_leaky_relu))
op("com.microsoft.QLinearGlobalAveragePool", settings=["channels_last"])(
    _on_one_tensor(_global_average)
)


@op("com.microsoft.QLinearSoftmax")
def quantized_softmax(
    call: Call,
    x: Typed,
    x_scale: Tensor,
    x_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    *,
    opset: int,
    axis: int = -1,
) -> Typed:
    softmax = OPERATORS["Softmax"].function
    y = softmax(call.in_opset(opset), _dequantized(x.data, x_scale, x_zero), axis=axis)
    return _requantized(y, scale, zero, x.element)


@op("com.microsoft.QLinearConcat")
def quantized_concat(scale: Tensor, zero: Typed, *inputs: Tensor, axis: int) -> Typed:
    """Each input is followed by its scale and its zero point."""
    parts = [_dequantized(*inputs[n : n + 3]) for n in range(0, len(inputs), 3)]
    return _requantized(np.concatenate(parts, axis), scale, zero.data, zero.element)
