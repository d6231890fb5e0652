"""Pooling, and how ONNX describes the sliding window of a pool or a convolution."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from trueno.core.errors import UnsupportedError
from trueno.core.numbers import ceil_div
from trueno.graph.op import Array, Tensor
from trueno.graph.ops.pooling import ArgmaxPool, MaxPool, SumPool
from trueno.graph.rules import require
from trueno.onnx.ops.indexing import scatter
from trueno.onnx.ops.table import Ints, apply, op, take

Pairs: TypeAlias = tuple[tuple[int, int], ...]
Sizes: TypeAlias = Sequence[int]


def ones_or(given: Sizes, axes: int) -> tuple[int, ...]:
    return tuple(given) or (1,) * axes


def pairs_of(pads: Sizes, axes: int) -> Pairs:
    return tuple(zip(pads[:axes], pads[axes:], strict=True)) or ((0, 0),) * axes


def halved(totals: Sizes, auto_pad: str) -> Pairs:
    """The odd one goes to the end only for SAME_UPPER."""
    order = 1 if auto_pad == "SAME_UPPER" else -1
    return tuple((n // 2, n - n // 2)[::order] for n in totals)  # type: ignore[misc]


def window_of(
    sizes: Sizes,
    kernel_shape: Sizes,
    strides: Sizes = (),
    pads: Sizes = (),
    dilations: Sizes = (),
    auto_pad: str = "NOTSET",
) -> SumPool:
    """The window, with all that ONNX leaves out filled in."""
    axes = len(sizes)
    require(len(kernel_shape) == axes, f"a window of {kernel_shape} does not fit {axes} axes")
    require(
        auto_pad in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"), f"auto_pad is {auto_pad!r}"
    )
    window = SumPool(
        tuple(kernel_shape), ones_or(strides, axes), pairs_of(pads, axes), ones_or(dilations, axes)
    )
    if not auto_pad.startswith("SAME"):
        return window
    totals = [
        max(0, (ceil_div(size, stride) - 1) * stride + reach - size)
        for size, stride, reach in zip(sizes, window.stride, window.reach, strict=True)
    ]
    return replace(window, padding=halved(totals, auto_pad))


def window_grid(window: SumPool, shape: Sizes) -> list[Array]:
    """For each axis, the place that is read, shaped to broadcast over (taps..., windows...)."""
    axes = len(window.size)
    return [
        np.expand_dims(places.T, [n for n in range(2 * axes) if n % axes != axis])
        for axis, places in enumerate(window.places(tuple(shape)))
    ]


def _pool(x: Tensor, ceil_mode: int = 0, **settings: Any) -> tuple[SumPool, Pairs]:
    """The window, and its padding without what `ceil_mode` adds."""
    window, padding = window_of(x.shape[2:], **settings), []
    for size, reach, stride, (before, after) in zip(
        x.shape[2:], window.reach, window.stride, window.padding, strict=True
    ):
        last = ceil_div(size + before + after - reach, stride) * stride
        # No window starts in the padding at the end.
        last -= stride * (last >= size + before)
        padding.append((before, last + reach - size - before if ceil_mode else after))
    return replace(window, padding=tuple(padding)), window.padding


WINDOW = ("kernel_shape", "strides", "pads", "dilations", "auto_pad")


@op("MaxPool", settings=(*WINDOW, "ceil_mode"))
def max_pool(x: Tensor, *, storage_order: int = 0, **settings: Any) -> list[Tensor]:
    window = vars(_pool(x, **settings)[0])
    places = apply(ArgmaxPool(**window), x)
    if storage_order:
        order = np.arange(x.size).reshape(*x.shape[:2], *x.shape[:1:-1])
        places = take(order.transpose(0, 1, *range(x.ndim - 1, 1, -1)).ravel(), places)
    return [apply(MaxPool(**window), x), places]


@op("AveragePool", settings=(*WINDOW, "ceil_mode"))
def average_pool(x: Tensor, *, count_include_pad: int, **settings: Any) -> Tensor:
    window, padding = _pool(x, **settings)
    reaches_past = any(
        own[1] > given[1] for own, given in zip(window.padding, padding, strict=True)
    )
    if count_include_pad and reaches_past and max(window.dilation) > 1:
        raise UnsupportedError(
            "trueno lacks dilated windows that reach past a padding that counts, "
            "on which ONNX and ONNX Runtime disagree"
        )
    counted = padding if count_include_pad else ((0, 0),) * len(padding)
    return apply(window, x, window.averaging(x.shape, counted))


@op("LpPool", settings=(*WINDOW, "ceil_mode"))
def lp_pool(x: Tensor, *, p: int, **settings: Any) -> Tensor:
    return apply(_pool(x, **settings)[0], abs(x) ** p, np.float32(1)) ** (1 / p)


def _spatial(x: Tensor) -> dict[str, Any]:
    return {"axis": tuple(range(2, x.ndim)), "keepdims": True}


op("GlobalAveragePool")(lambda x: x.mean(**_spatial(x)))
op("GlobalMaxPool")(lambda x: x.max(**_spatial(x)))
op("GlobalLpPool")(lambda x, *, p: (abs(x) ** p).sum(**_spatial(x)) ** (1 / p))


@op("MaxUnpool", settings=WINDOW)
def max_unpool(x: Tensor, places: Tensor, shape: Ints | None = None, **settings: Any) -> Tensor:
    window = window_of(x.shape[2:], **settings)
    sizes = zip(x.shape[2:], window.stride, window.size, window.padding, strict=True)
    own = [*x.shape[:2], *((n - 1) * stride + size - sum(pair) for n, stride, size, pair in sizes)]
    return scatter(np.zeros(math.prod(shape or own), np.float32), places, x).reshape(shape or own)


@op("Col2Im", settings=WINDOW)
def col2im(x: Tensor, image_shape: Ints, block_shape: Ints, **settings: Any) -> Tensor:
    grid = window_grid(window_of(image_shape, block_shape, **settings), image_shape)
    flat, inside = np.zeros((), np.int64), np.ones((), bool)
    for own, size in zip(grid, image_shape, strict=True):
        flat, inside = flat * size + own, inside & (own >= 0) & (own < size)
    columns, pixels = x.reshape(-1, flat.size).T, math.prod(image_shape)
    # One more pixel takes what falls on the padding.
    sums = scatter(
        np.zeros((pixels + 1, columns.shape[1]), np.float32),
        np.where(inside, flat, pixels),
        columns,
        "add",
    )
    return sums[:-1].T.reshape(len(x), -1, *image_shape)
