"""Resizing, an axis at a time: each new value is a weighted sum of a few old ones."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from trueno.graph.op import Array, Tensor


def tent(distance: Any) -> Any:
    return np.maximum(1 - abs(distance), 0)


def cubic(distance: Any, slope: float = -0.75) -> Any:
    """Keys' kernel, which has `slope` at a distance of 1."""
    d = abs(distance)
    near, far = ((slope + 2) * d - (slope + 3)) * d * d + 1, slope * (((d - 5) * d + 8) * d - 4)
    return np.where(d <= 1, near, np.where(d < 2, far, 0))


#: Each mode's weight at a distance, and the distance from which it is 0.
FILTERS: dict[str, tuple[Callable[..., Any], int]] = {"linear": (tent, 1), "cubic": (cubic, 2)}


def resample(
    x: Tensor,
    axis: int,
    places: Array,
    weigh: Callable[[Array], Array],
    radius: int,
    blur: float = 1.0,
    edges: bool = True,
) -> Tensor:
    """`x` at fractional `places` along an axis, by a filter that is made `blur` times as wide.

    With `edges`, the first and last values go on outside. Without, the weights there are dropped.
    """
    reach, size = math.ceil(radius * blur), x.shape[axis]
    taps = np.floor(places).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    weights = weigh((taps - places[:, None]) / blur) * (edges | (taps >= 0) & (taps < size))
    weights = weights / np.where(total := weights.sum(1, keepdims=True), total, 1)
    weights = weights.astype(np.float32).reshape(*taps.shape, *[1] * (x.ndim - axis - 1))
    return (np.take(x, taps.clip(0, size - 1), axis) * weights).sum(axis + 1)
