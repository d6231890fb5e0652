"""ONNX Runtime's own ops that join a few plain ones: norms, activations, products, convolutions.

ONNX has no schemas for its domain, so here a function's defaults are those of the attributes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trueno.core.errors import UnsupportedError
from trueno.graph.op import Tensor
from trueno.graph.ops import activations
from trueno.graph.rules import require
from trueno.onnx.elements import Typed
from trueno.onnx.ops.indexing import gather
from trueno.onnx.ops.products import conv, gemm, product
from trueno.onnx.ops.reductions import layer_norm, rms_norm
from trueno.onnx.ops.table import Call, apply, op
from trueno.onnx.ops.windows import WINDOW

_FLOAT, _INT32 = np.dtype(np.float32), np.dtype(np.int32)


def plus(x: Tensor, *terms: Tensor) -> Tensor:
    """Terms that are left out are None."""
    for term in terms:
        x = x if term is None else x + term
    return x


def _mean_and_inverse_spread(x: Tensor, epsilon: float, centres: bool) -> list[Typed]:
    """Outputs that only training reads. A program computes them only if they are used."""
    mean = x.mean(-1, keepdims=True) if centres else np.zeros_like(x[..., :1])
    spread = np.sqrt(np.square(x - mean).mean(-1, keepdims=True) + epsilon)
    return [Typed(mean, _FLOAT), Typed(1 / spread, _FLOAT)]


def _layer_normed(call: Call, x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
    return layer_norm(call.for_one_output(), x, gamma, beta, axis=-1, epsilon=epsilon)[0]


@op("SimplifiedLayerNormalization")
def simplified_layer_norm(
    x: Tensor, gamma: Typed, *, axis: int = -1, epsilon: float = 1e-5
) -> Typed:
    return rms_norm(x, gamma, axis=axis, epsilon=epsilon)


@op("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    call: Call,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor = None,
    bias: Tensor = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total = plus(x, bias, skip)
    y = _layer_normed(call, total, gamma, beta, epsilon)
    if call.outputs == 1:
        return [y]
    return [y, *_mean_and_inverse_spread(total, epsilon, centres=True), total]


@op("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_simplified_layer_norm(
    call: Call,
    x: Tensor,
    skip: Tensor,
    gamma: Typed,
    bias: Tensor = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total = plus(x, bias, skip)
    y = rms_norm(total, gamma, axis=-1, epsilon=epsilon)
    if call.outputs == 1:
        return [y]
    return [y, *_mean_and_inverse_spread(total, epsilon, centres=False), total]


@op("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    call: Call,
    ids: Tensor,
    segments: Tensor,
    word_table: Typed,
    position_table: Typed,
    segment_table: Typed | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor = None,
    positions: Tensor = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Typed]:
    """Its second output is each sequence's length, which `Attention` takes as its mask."""
    positions = call.count_to(ids.shape[1]) if positions is None else positions
    total = gather(call, word_table, ids, axis=0) + gather(call, position_table, positions, axis=0)
    if segment_table is not None:
        total = total + gather(call, segment_table, segments, axis=0)
    lengths = np.zeros_like(ids[:, 0]) if mask is None else np.equal(mask, 1).sum(1)
    y = _layer_normed(call, total, gamma, beta, epsilon)
    return [Typed(y, word_table.element), Typed(lengths, _INT32), Typed(total, word_table.element)]


@op("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor = None) -> Tensor:
    return apply(activations.gelu, plus(x, bias))


@op("com.microsoft.FastGelu")
def fast_gelu(x: Tensor, bias: Tensor = None) -> Tensor:
    return apply(activations.gelu_tanh, plus(x, bias))


@op("com.microsoft.QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return apply(activations.silu, x) if alpha == 1 else x * apply(activations.sigmoid, alpha * x)


def _activated(x: Tensor, name: str, parameters: Sequence[float]) -> Tensor:
    match name, parameters:
        case "Relu", _:
            return apply(activations.relu, x)
        case "Sigmoid", _:
            return apply(activations.sigmoid, x)
        case "Tanh", _:
            return np.tanh(x)
        case "LeakyRelu", [slope, *_]:
            return apply(activations.LeakyRelu(slope), x)
        case "Clip", [low, high]:
            return np.clip(x, low, high)
        case "HardSigmoid", [slope, offset]:
            return np.clip(x * slope + offset, 0, 1)
        case "HardSwish", _:
            return x * np.clip(x / 6 + 0.5, 0, 1)
    raise UnsupportedError(f"trueno lacks the fused activation {name!r} with {list(parameters)}")


@op("com.microsoft.FusedConv", settings=WINDOW)
def fused_conv(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor = None,
    addend: Tensor = None,
    *,
    activation: str | None = None,
    activation_params: Sequence[float] = (),
    group: int = 1,
    **settings: Any,
) -> Tensor:
    y = plus(conv(call, x, weight, bias, group=group, **{"auto_pad": "NOTSET", **settings}), addend)
    return _activated(y, activation, activation_params) if activation else y


@op("com.microsoft.FusedGemm")
def fused_gemm(
    call: Call,
    a: Tensor,
    b: Typed,
    c: Tensor = None,
    *,
    activation: str,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = gemm(call, a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    parameters = [x for x in (activation_alpha, activation_beta) if x is not None]
    return _activated(y, activation, parameters)


@op("com.microsoft.FusedMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, transposes: int, moves_batch: int) -> Tensor:
        if moves_batch:
            require(x.ndim > 2, "transBatchA and transBatchB need three axes or more")
            x = np.moveaxis(x, 0, -2)
        return np.swapaxes(x, -1, -2) if transposes and x.ndim > 1 else x

    y = product(arranged(a, transA, transBatchA), arranged(b, transB, transBatchB))
    return y if alpha == 1 else y * alpha
