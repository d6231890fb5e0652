"""Reductions, running totals, softmax and the norms."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from trueno.graph.op import Tensor
from trueno.graph.ops.pooling import SumPool
from trueno.graph.ops.rows import LayerNorm, RmsNorm, Softmax
from trueno.graph.rules import axis_index, require
from trueno.onnx.elements import Typed, is_float, is_integer, values_of
from trueno.onnx.ops.arithmetic import div, has_floats
from trueno.onnx.ops.layout import flatten, sliced
from trueno.onnx.ops.table import Call, Int, Ints, apply, op

_FLOAT = np.dtype(np.float32)


def _mean(x: Tensor, **how: Any) -> Tensor:
    if has_floats(x):
        return np.mean(x, **how)
    return div(np.sum(x, **how), math.prod(x.shape[axis] for axis in how["axis"]))


def _log_sum_exp(x: Tensor, **how: Any) -> Tensor:
    return np.logaddexp.reduce(x * 1.0, **how)


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "Sum": np.sum,
    "Prod": np.prod,
    "Mean": _mean,
    "Max": np.max,
    "Min": np.min,
    "L1": lambda x, **how: np.sum(abs(x), **how),
    "L2": lambda x, **how: np.sqrt(np.sum(np.square(x * 1.0), **how)),
    "SumSquare": lambda x, **how: np.sum(x * x, **how),
    "LogSum": lambda x, **how: np.log(np.sum(x * 1.0, **how)),
    "LogSumExp": _log_sum_exp,
}


def _of_nothing(name: str, element: np.dtype[Any]) -> float:
    """The maximum, the minimum or the like of no values."""
    ends = (
        (-math.inf, math.inf)
        if is_float(element)
        else values_of(element)
        if is_integer(element)
        else (0, 1)
    )
    return ends[-1 if name == "Min" else 0]


def _reduction(name: str) -> Callable[..., Tensor]:
    def reduce(
        call: Call,
        x: Tensor,
        axes: Ints | None = None,
        *,
        keepdims: int,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        chosen = {
            axis_index(n, x.shape) for n in axes or (() if noop_with_empty_axes else range(x.ndim))
        }
        how: Any = {"axis": tuple(sorted(chosen)), "keepdims": bool(keepdims)}
        if x.size or name not in ("Max", "Min", "LogSumExp"):
            return _REDUCTIONS[name](x, **how)
        element = np.dtype(call.elements[0])
        return np.full(np.sum(np.zeros(x.shape), **how).shape, _of_nothing(name, element), element)

    return reduce


for _name in _REDUCTIONS:
    _grows = _name in ("Sum", "Prod", "Mean", "L1", "SumSquare")
    op(f"Reduce{_name}", grows=[0] * _grows)(_reduction(_name))


def _arg(find: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def place(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
        if not select_last_index:
            return find(x, axis, keepdims=bool(keepdims))
        return x.shape[axis] - 1 - find(np.flip(x, axis), axis, keepdims=bool(keepdims))

    return place


op("ArgMax")(_arg(np.argmax))
op("ArgMin")(_arg(np.argmin))


def _running(ufunc: np.ufunc) -> Callable[..., Tensor]:
    def running(x: Tensor, axis: Int, *, exclusive: int, reverse: int) -> Tensor:
        x = np.flip(x, axis) if reverse else x
        if exclusive:
            first = np.full_like(sliced(x, axis, 1), ufunc.identity)
            x = np.concatenate([first, sliced(x, axis, -1)], axis)
        totals = ufunc.accumulate(x, axis=axis)
        return np.flip(totals, axis) if reverse else totals

    return running


op("CumSum", grows=[0])(_running(np.add))
op("CumProd", grows=[0])(_running(np.multiply))


def _along_rows(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def rows(call: Call, x: Tensor, *, axis: int) -> Tensor:
        if not x.size:
            return x
        # Before opset 13, a row was all the axes from `axis` on.
        if call.version < 13 and axis_index(axis, x.shape) < x.ndim - 1:
            return function(flatten(x, axis=axis)).reshape(x.shape)
        return np.moveaxis(function(np.moveaxis(x, axis, -1)), -1, axis)

    return rows


def _log_softmax(x: Tensor) -> Tensor:
    """The peak's own 1 stays out of the sum, so that a loss near zero keeps its digits."""
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log1p(np.where(_hardmax(x), 0, np.exp(shifted)).sum(-1, keepdims=True))


def _hardmax(x: Tensor) -> Tensor:
    return np.equal(x.argmax(-1, keepdims=True), np.arange(x.shape[-1]))


op("Softmax")(_along_rows(lambda x: apply(Softmax(), x)))
op("LogSoftmax")(_along_rows(_log_softmax))
op("Hardmax")(_along_rows(_hardmax))


def _normed(record: LayerNorm | RmsNorm, x: Tensor, axis: int, *gains: Tensor) -> Tensor:
    """Gains that differ between rows cannot be the kernel's own, and so follow it."""
    shape = x.shape[axis_index(axis, x.shape) :]
    rows = x if len(shape) == 1 else flatten(x, axis=axis)
    if all(math.prod(gain.shape[: -len(shape)]) == 1 for gain in gains):
        own = (np.broadcast_to(g.reshape(g.shape[-len(shape) :]), shape).ravel() for g in gains)
        result = apply(record, rows, *own)
        return result if rows is x else result.reshape(x.shape)
    neutral = (np.float32(n) for n in (1, 0)[: len(gains)])
    return sum(gains[1:], _normed(record, x, axis, *neutral) * gains[0])


@op("LayerNormalization")
def layer_norm(
    call: Call, x: Tensor, gamma: Tensor, beta: Tensor = None, *, axis: int, epsilon: float
) -> list[Tensor]:
    y = _normed(LayerNorm(epsilon), x, axis, gamma, np.float32(0) if beta is None else beta)
    if call.outputs == 1:
        return [y]
    how: Any = {"axis": tuple(range(axis % x.ndim, x.ndim)), "keepdims": True}
    return [y, Typed(x.mean(**how), _FLOAT), Typed(1 / np.sqrt(x.var(**how) + epsilon), _FLOAT)]


@op("RMSNormalization")
def rms_norm(x: Tensor, gamma: Typed, *, axis: int, epsilon: float) -> Typed:
    return Typed(_normed(RmsNorm(epsilon), x, axis, gamma.data), gamma.element)


@op("BatchNormalization")
def batch_norm(
    call: Call,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
) -> list[Tensor]:
    used, running = [mean, variance], []
    if training_mode:
        others = (0, *range(2, x.ndim))
        used = [x.mean(others), x.var(others)]
        running = [
            old * momentum + new * (1 - momentum)
            for old, new in zip((mean, variance), used, strict=True)
        ]
    y = call.handle(x).batch_norm(*map(call.handle, (gamma, beta, *used)), epsilon)
    return [y, *running]


@op("InstanceNormalization")
def instance_norm(call: Call, x: Tensor, gamma: Tensor, beta: Tensor, *, epsilon: float) -> Tensor:
    return call.handle(x).instance_norm(call.handle(gamma), call.handle(beta), epsilon)


@op("GroupNormalization")
def group_norm(
    call: Call, x: Tensor, gamma: Tensor, beta: Tensor, *, num_groups: int, epsilon: float
) -> Tensor:
    # At first it had a gain for each group.
    gains = (np.repeat(g, x.shape[1] // len(g)) if call.version < 21 else g for g in (gamma, beta))
    return call.handle(x).group_norm(*map(call.handle, gains), num_groups, epsilon)


@op("LpNormalization")
def lp_norm(x: Tensor, *, axis: int, p: int) -> Tensor:
    require(p in (1, 2), f"p is {p}, not 1 or 2")
    norm = np.linalg.vector_norm(x, axis=axis, keepdims=True, ord=p)
    return x / np.where(np.equal(norm, 0), 1, norm)


@op("LRN")
def local_response_norm(x: Tensor, *, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    window = SumPool((size,), (1,), (((size - 1) // 2, size // 2),), (1,))
    sums = apply(window, np.moveaxis(x * x, 1, -1), np.float32(alpha / size))
    return x / (bias + np.moveaxis(sums, -1, 1)) ** beta
