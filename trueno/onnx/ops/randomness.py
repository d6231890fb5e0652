"""Random numbers, made on the device by hashing each value's place with a seed."""

import math

import numpy as np

from trueno.core.errors import UnsupportedError
from trueno.graph.numpy.layout import arange
from trueno.graph.op import Tensor
from trueno.onnx.elements import Element, Typed
from trueno.onnx.ops.table import Call, Int, op
from trueno.quant.host import Shape


def _mixed(x: Tensor) -> Tensor:
    """MurmurHash3's last step, in which each bit changes about half of the result's."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 0)):
        x = x ^ x >> shift & 2 ** (32 - shift) - 1
        x = x * (factor - 2**32) if factor else x
    return x


def _uniform(call: Call, shape: Shape, seed: float | None, stream: int = 0) -> Tensor:
    """Strictly between 0 and 1. Without a seed, each use and each run has its own numbers."""
    trace = call.trace
    own = len(trace.nodes) if seed is None else np.float32(seed).view(np.int32).item()
    base = trace.seed if seed is None else call.handle(np.int32(0))
    key = _mixed(_mixed(base ^ own) + stream + 1)
    bits = _mixed(_mixed(arange(key, tuple(shape)) + key) ^ key) & 2**23 - 1
    return (bits + 0.5) * 2.0**-23


@op("RandomUniform")
def random_uniform(
    call: Call, *, shape: Shape, low: float, high: float, dtype: Element, seed: float | None = None
) -> Typed:
    return Typed(low + (high - low) * _uniform(call, shape, seed), dtype)


@op("RandomNormal")
def random_normal(
    call: Call,
    *,
    shape: Shape,
    mean: float,
    scale: float,
    dtype: Element,
    seed: float | None = None,
) -> Typed:
    radius = np.sqrt(-2 * np.log(_uniform(call, shape, seed)))
    return Typed(mean + scale * radius * np.cos(math.tau * _uniform(call, shape, seed, 1)), dtype)


@op("RandomUniformLike", settings=("low", "high", "seed"))
def random_uniform_like(
    call: Call, x: Typed, *, dtype: Element | None = None, **settings: float
) -> Typed:
    return random_uniform(
        call, shape=x.data.shape, dtype=x.element if dtype is None else dtype, **settings
    )


@op("RandomNormalLike", settings=("mean", "scale", "seed"))
def random_normal_like(
    call: Call, x: Typed, *, dtype: Element | None = None, **settings: float
) -> Typed:
    return random_normal(
        call, shape=x.data.shape, dtype=x.element if dtype is None else dtype, **settings
    )


@op("Multinomial")
def multinomial(
    call: Call, logits: Tensor, *, sample_size: int, dtype: Element, seed: float | None = None
) -> Typed:
    """The largest logit after Gumbel noise is a draw from their softmax."""
    noise = -np.log(-np.log(_uniform(call, (len(logits), sample_size, logits.shape[1]), seed)))
    return Typed((logits[:, None] + noise).argmax(-1), dtype)


@op("Dropout")
def dropout(
    call: Call, x: Tensor, ratio: Tensor = None, training: Int | None = None, *, seed: int = 0
) -> list[Tensor]:
    if training and (ratio is None or call.trace.known(ratio)[0].item()):
        raise UnsupportedError("trueno lacks Dropout in training mode")
    return [x, np.broadcast_to(True, x.shape)]
