"""Recognizes the fused ops that an exporter has spelled out.

Each pattern looks back from a result that has just been queued. By then all arithmetic on shapes is
gone, so one pattern serves every exporter. What a match leaves unused is never run.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from trueno.graph.op import Tensor
from trueno.graph.ops.attention import MAX_HEAD_DIM
from trueno.graph.ops.layout import Broadcast, Reshape, Transpose
from trueno.graph.value import graph_behind
from trueno.quant.host import Shape

# Below this, two plain products do as well.
_LEAST_HEAD_DIM = 16
_MOST_VIEWS = 8


def recognized(x: Tensor) -> Tensor:
    for pattern in _PATTERNS.get(_op_name(x), ()):
        if (found := pattern(x)) is not None:
            assert (found.shape, found.dtype) == (x.shape, x.dtype), pattern
            return found
    return x


def _node(x: Tensor) -> Any:
    return graph_behind(x).nodes[x]


def _op_name(x: Tensor) -> str:
    """Of the op that made `x`. A leaf has none."""
    node = _node(x)
    return "" if node.is_leaf else str(node.operation.name)


def _inputs(x: Tensor, name: str) -> list[Tensor]:
    """Those of the op that made `x`, if it is called `name`. Otherwise none."""
    node = _node(x)
    return list(map(graph_behind(x).handle, node.inputs)) if _op_name(x) == name else []


def _number(x: Tensor) -> float | None:
    """The value of a constant that has only one."""
    if isinstance(_node(x).operation, Broadcast):
        (x,) = _inputs(x, "broadcast")
    value = _node(x).value
    return float(value.item()) if isinstance(value, np.ndarray) and value.size == 1 else None


def _about(a: float | None, b: float) -> bool:
    """Loosely enough for constants that were stored as float16."""
    return a is not None and math.isclose(a, b, rel_tol=5e-4)


def _factors(x: Tensor, depth: int = 4) -> tuple[float, list[Tensor]]:
    """`x` as a number times the product of tensors."""
    if (number := _number(x)) is not None:
        return number, []
    if depth and (pair := _inputs(x, "mul")):
        (a, left), (b, right) = (_factors(part, depth - 1) for part in pair)
        return a * b, left + right
    if depth and (pair := _inputs(x, "div")) and (divisor := _number(pair[1])):
        number, parts = _factors(pair[0], depth - 1)
        return number / divisor, parts
    return 1.0, [x]


def _unscaled(x: Tensor) -> tuple[float, Tensor]:
    number, parts = _factors(x)
    return (number, parts[0]) if [part.shape for part in parts] == [x.shape] else (1.0, x)


def _plus_number(x: Tensor) -> tuple[float | None, Tensor]:
    pair = _inputs(x, "add")
    for a, b in zip(pair, reversed(pair), strict=True):
        if (number := _number(a)) is not None and b.shape == x.shape:
            return number, b
    return None, x


class _Run(NamedTuple):
    """`length` values that lie `step` apart. A list of them, outermost first, is an order."""

    length: int
    step: int


def _merged(runs: list[_Run]) -> list[_Run]:
    merged: list[_Run] = []
    for run in runs:
        if merged and merged[-1].step == run.length * run.step:
            run = _Run(merged.pop().length * run.length, run.step)
        merged.append(run)
    return merged


def _by_axis(runs: list[_Run], shape: Shape) -> list[list[_Run]] | None:
    """The runs that each axis goes through, unless an axis ends in the middle of one."""
    left, axes = list(runs), list[list[_Run]]()
    for size in reversed(shape):
        own: list[_Run] = []
        while size != 1:
            count, step = left.pop()
            if size % count != 0:
                if count % size != 0:
                    return None
                left.append(_Run(count // size, step * size))
                count = size
            own.insert(0, _Run(count, step))
            size //= count
        axes.insert(0, own)
    return axes


def _without_detours(x: Tensor) -> Tensor:
    """Transposes and reshapes that end where they began are one reshape, which costs nothing."""
    # Going back through the views, `runs` says where the values of `source` lie in `x`.
    source, found, runs = x, None, [_Run(x.size, 1)]
    for _ in range(_MOST_VIEWS if x.size else 0):
        view, shape = _node(source).operation, source.shape
        if not isinstance(view, Reshape | Transpose):
            break
        (source,) = _inputs(source, view.name)
        if isinstance(view, Transpose):
            if (axes := _by_axis(runs, shape)) is None:
                break
            order = view.order(source.shape)
            runs = _merged([run for axis in range(len(shape)) for run in axes[order.index(axis)]])
        if len(runs) <= 1:
            found = source
    if found is None or found.shape == x.shape:
        return found
    return None if [found] == _inputs(x, "reshape") else found.reshape(x.shape)


def _gelu(y: Tensor) -> Tensor:
    """x / 2 * (1 + erf(x / sqrt(2))), with the factors in any order."""
    half, parts = _factors(y)
    for x, gate in zip(parts, reversed(parts), strict=True):
        one, curve = _plus_number(gate)
        if (half, len(parts), one, x.shape) == (0.5, 2, 1, y.shape) and (
            inner := _inputs(curve, "erf")
        ):
            scale, argument = _unscaled(inner[0])
            if argument == x and _about(scale, 0.5**0.5):
                return x.gelu()
    return None


def _row_mean(mean: Tensor) -> Tensor:
    """The tensor of which this is the mean along the last axis, with that axis kept."""
    for reduced in _inputs(mean, "reshape"):
        for x in _inputs(reduced, "mean"):
            if _node(reduced).operation.axis in (-1, x.ndim - 1) and mean.shape == (
                *x.shape[:-1],
                1,
            ):
                return x
    return None


def _norm(y: Tensor) -> Tensor:
    """x / sqrt(mean(x * x) + eps), which is a layer norm if x has had its mean taken away."""
    if product := _inputs(y, "mul"):
        inverses = [(x, _inputs(other, "div")) for x, other in (product, product[::-1])]
        quotients = [(x, pair[1]) for x, pair in inverses if pair and _number(pair[0]) == 1]
    else:
        quotients = [tuple(_inputs(y, "div"))]
    for x, root in quotients:
        for total in _inputs(root, "sqrt"):
            eps, variance = _plus_number(total)
            squares = _row_mean(variance)
            if eps is None or eps < 0 or squares is None or _inputs(squares, "mul") != [x, x]:
                continue
            ones, zeros = (np.full_like(x, n, shape=x.shape[-1:]) for n in (1.0, 0.0))
            pair = _inputs(x, "sub")
            if pair and _row_mean(pair[1]) == pair[0]:
                return pair[0].layer_norm(ones, zeros, eps)
            return x.rms_norm(ones, eps)
    return None


def _gain_or_shift(y: Tensor) -> Tensor:
    """A norm's gamma or beta, which `_norm` has left as ones and zeros."""
    name = _op_name(y)
    pair = _inputs(y, name)
    for normed, vector in (pair, pair[::-1]):
        x, *given = _inputs(normed, "layer_norm") or _inputs(normed, "rms_norm") or [y]
        if (
            not given
            or (x.shape, vector.size) != (y.shape, y.shape[-1])
            or vector.shape[-1:] != y.shape[-1:]
        ):
            continue
        numbers, place = list(map(_number, given)), name == "add"
        if numbers[place:] == [1, 0][place : len(given)] and place < len(given):
            given[place] = vector.ravel()
            return _node(normed).operation(x, *given)
    return None


def _attention(y: Tensor) -> Tensor:
    """softmax(q @ k * scale + mask) @ v, on (batch..., heads, tokens, head_dim)."""
    weights, v = _inputs(y, "matmul")
    # PyTorch gives zeros for a query that sees no key, and so does the fused op.
    if (guard := _inputs(weights, "where")) and _inputs(guard[0], "isnan") == guard[2:]:
        weights = guard[2] if _number(guard[1]) == 0 else weights
    for scores in _inputs(weights, "softmax"):
        for product, mask in _unmasked(scores):
            scale, product = _unscaled(product)
            if not (pair := _inputs(product, "matmul")) or product.shape != scores.shape:
                continue
            (left, q), (right, k) = map(_unscaled, pair)
            scale *= left * right
            if (
                y.ndim > 2
                and q.shape == y.shape
                and v.shape[:-2] == y.shape[:-2]
                and k.shape == (*v.shape[:-2], y.shape[-1], v.shape[-2])
                and _LEAST_HEAD_DIM <= y.shape[-1] <= MAX_HEAD_DIM
                and scores.size
                and math.isfinite(scale)
            ):
                return _attend(q, k.mT, v, mask, scale)
    return None


def _scores_of_one_query(y: Tensor) -> Tensor:
    """q @ k.mT in a decoder's step. As a sum it reads the cache where it lies, and copies none."""
    q, keys = _inputs(y, "matmul")
    scale, keys = _unscaled(keys)
    if min(q.ndim, keys.ndim) < 3 or q.shape[-2] != 1 or _op_name(keys) != "transpose":
        return None
    return ((q * scale) * keys.mT).sum(-1).reshape(y.shape)


def _unmasked(scores: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The ways in which `scores` may be something plus a mask."""
    pair = _inputs(scores, "add")
    ways: list[tuple[Tensor, Tensor]] = [(scores, None), *zip(pair, reversed(pair), strict=True)]
    if choice := _inputs(scores, "where"):
        condition, *sides = choice
        for hidden in (0, 1):
            # So low a number leaves nothing of a score that is added to it.
            if (low := _number(sides[hidden])) is not None and low < -1e20:
                mask = np.where(condition, *((0.0, low) if hidden else (low, 0.0)))
                ways.append((sides[1 - hidden], mask))
    return ways


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    *batch, heads, tokens, width = q.shape

    def joined(x: Tensor) -> Tensor:
        return recognized(x.swapaxes(-2, -3).reshape(*batch, x.shape[-2], heads * width))

    out = joined(q).attention(joined(k), joined(v), heads, causal=False, mask=mask, scale=scale)
    return out.reshape(*batch, tokens, heads, width).swapaxes(-2, -3)


#: By the name of the op with which each ends.
_PATTERNS: dict[str, tuple[Callable[[Tensor], Tensor], ...]] = {
    "reshape": (_without_detours,),
    "transpose": (_without_detours,),
    "mul": (_gelu, _norm, _gain_or_shift),
    "div": (_gelu, _norm),
    "add": (_gain_or_shift,),
    "matmul": (_attention, _scores_of_one_query),
}
