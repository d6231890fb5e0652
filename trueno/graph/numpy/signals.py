"""Functions over neighbouring values."""

from typing import Any

import numpy as np

from trueno.graph.numpy.reductions import Axes, given_axes, listed_axes
from trueno.graph.numpy.table import alike, as_floats, filled, implements
from trueno.graph.op import Tensor
from trueno.graph.ops.indexing import Windows
from trueno.graph.rules import require
from trueno.quant.host import as_shape


@implements(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(x: Tensor, window_shape: Any, axis: Any = None) -> Tensor:
    axes, sizes = given_axes(axis, x.shape), as_shape(window_shape)
    require(len(axes) == len(sizes), f"the window {sizes} needs a size for each of the axes {axes}")
    for size, each in zip(sizes, axes, strict=True):
        x = Windows(size, each)(x)
    return x


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Tensor:
    a, v = alike((a, v))
    require(a.ndim == v.ndim == 1 and a.size and v.size, "needs two vectors that are not empty")
    if a.size < v.size:
        return correlate(v, a, mode)[::-1]
    reach = v.size - 1
    widths = {"valid": 0, "full": reach, "same": (reach - reach // 2, reach // 2)}
    require(mode in widths, f"mode is {mode!r}; use one of {', '.join(widths)}")
    terms = sliding_window_view(np.pad(a, widths[mode]), v.size) * v
    if mode != "valid":
        # A zero from the padding, times an infinity, would make a NaN.
        is_own = np.pad(filled(a, a.shape, True, "bool"), widths[mode])
        terms = np.where(sliding_window_view(is_own, v.size), terms, False)
    return terms.sum(1).astype(a.dtype)


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Tensor:
    a, v = sorted(alike((np.atleast_1d(a), np.atleast_1d(v))), key=len, reverse=True)
    return correlate(a, v[::-1], mode)


@implements(np.gradient)
def gradient(f: Tensor, *spacing: float, axis: Axes = None) -> Any:
    axes = listed_axes(axis, f.shape)
    steps = list(spacing or [1.0])
    if len(steps) == 1:
        steps *= len(axes)
    require(
        len(steps) == len(axes) and not any(map(np.ndim, steps)),
        "np.gradient: on a device, the spacing is one number, or one for each axis",
    )
    slopes = []
    for each, step in zip(axes, steps, strict=True):
        require(f.shape[each] > 1, f"np.gradient: axis {each} of {f.shape} is too short")
        x = np.moveaxis(as_floats(f), each, 0)
        parts = (x[1:2] - x[:1], (x[2:] - x[:-2]) / 2, x[-1:] - x[-2:-1])
        slopes.append(np.moveaxis(np.concatenate(parts), 0, each) / step)
    return slopes[0] if len(slopes) == 1 else tuple(slopes)
