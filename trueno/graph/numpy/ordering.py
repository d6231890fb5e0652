"""Sorting, and what follows from an order: medians, quantiles, searches and counts."""

import math
from typing import Any

import numpy as np

from trueno.core.errors import UnsupportedError
from trueno.graph.numpy.reductions import Axes, as_one_axis, kept
from trueno.graph.numpy.table import alike, as_floats, filled, first_handle, implements, tensor
from trueno.graph.op import Tensor
from trueno.graph.ops.indexing import Require
from trueno.graph.ops.scatter import Scatter
from trueno.graph.ops.sorting import Searchsorted, TopK
from trueno.graph.rules import require


def top_k(x: Tensor, k: int | None, axis: int | None, largest: bool) -> tuple[Tensor, Tensor]:
    """Values and indices. A `k` of None sorts whole rows."""
    rows, axis = (x.ravel(), 0) if axis is None else (np.moveaxis(x, axis, -1), axis)
    values, indices = TopK(rows.shape[-1] if k is None else k, largest)(rows)
    return np.moveaxis(values, -1, axis), np.moveaxis(indices, -1, axis)


@implements(np.sort)
def sort(a: Tensor, axis: int | None = -1, kind: object = None, *, stable: object = None) -> Tensor:
    return top_k(a, None, axis, largest=False)[0]


@implements(np.argsort)
def argsort(
    a: Tensor, axis: int | None = -1, kind: object = None, *, stable: object = None
) -> Tensor:
    return top_k(a, None, axis, largest=False)[1]


# A sorted row is partitioned around every place.
implements(np.partition)(lambda a, kth, axis=-1: sort(a, axis))
implements(np.argpartition)(lambda a, kth, axis=-1: argsort(a, axis))


@implements(np.quantile)
def quantile(a: Tensor, q: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    fractions = np.asarray(q, float)
    require(np.all((fractions >= 0) & (fractions <= 1)), f"quantiles lie from 0 to 1, not at {q}")
    joined, one = as_one_axis(as_floats(a), axis)
    rows = sort(np.moveaxis(joined, one, -1))
    require(rows.shape[-1], f"shape {a.shape} has no values to choose from")

    def at(fraction: float) -> Tensor:
        weight, low = math.modf(fraction * (rows.shape[-1] - 1))
        value = rows[..., int(low)]
        value = value * (1 - weight) + rows[..., int(low) + 1] * weight if weight else value
        return kept(np.where(np.isnan(rows[..., -1]), np.nan, value), a.shape, axis, keepdims)

    values = np.stack([at(fraction) for fraction in fractions.ravel().tolist()])
    return values.reshape(fractions.shape + values.shape[1:])


@implements(np.percentile)
def percentile(a: Tensor, q: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return quantile(a, np.asarray(q) / 100, axis, keepdims=keepdims)


@implements(np.median)
def median(a: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return quantile(a, 0.5, axis, keepdims=keepdims)


@implements(np.searchsorted)
def searchsorted(a: Any, v: Any, side: Any = "left") -> Tensor:
    return Searchsorted(side)(*alike((a, v)))


@implements(np.isin)
def isin(element: Any, test_elements: Any, *, invert: bool = False) -> Tensor:
    element, members = alike((element, test_elements))
    members = sort(members, None)
    is_in = searchsorted(members, element, "right") > searchsorted(members, element)
    return (is_in & ~np.isnan(element)) ^ invert


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Tensor:
    x, xp, fp = (tensor(each, first_handle((x, xp, fp)), "f32") for each in (x, xp, fp))
    require(xp.ndim == 1 and xp.size and xp.shape == fp.shape, "np.interp: xp and fp must match")
    count = searchsorted(xp, x, "right")
    low, high = np.maximum(count - 1, 0), np.minimum(count, xp.size - 1)
    share = np.where(low < high, (x - xp[low]) / (xp[high] - xp[low]), 0)
    value = np.where(np.isnan(x), x, fp[low] + share * (fp[high] - fp[low]))
    value = value if left is None else np.where(x < xp[0], left, value)
    return value if right is None else np.where(x > xp[-1], right, value)


@implements(np.bincount)
def bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Tensor:
    """A shape cannot depend on values, so `minlength` is the length."""
    if not minlength:
        raise UnsupportedError("np.bincount: on a device its length must be known; give minlength")
    x = tensor(x, first_handle((x, weights)))
    x = tensor(x, x, "i32") if x.dtype == "bool" else x
    x = Require(f"np.bincount: values must lie below minlength, {minlength}, but one is")(
        x, (x >= 0) & (x < minlength)
    )
    weights = filled(x, x.shape, 1, "i32") if weights is None else tensor(weights, x, "f32")
    return Scatter("add")(filled(x, (minlength,), 0, weights.dtype), x, weights)


@implements(np.histogram)
def histogram(a: Tensor, bins: Any = 10, range: Any = None, *, weights: Any = None) -> Any:
    a = as_floats(a).ravel()
    low, high = (a.min(), a.max()) if range is None else range
    margin = np.equal(low, high) / 2
    if np.ndim(bins):
        edges = np.hstack([bins])
    else:
        edges = tensor(np.linspace(low - margin, high + margin, bins + 1), a)
    # The last bin has its right edge too. What lies outside goes to one more, which is dropped.
    count = len(edges) - 1
    inside = (a >= edges[0]) & (a <= edges[-1])
    places = np.where(inside, np.minimum(searchsorted(edges, a, "right") - 1, count - 1), count)
    return bincount(places, weights if weights is None else weights.ravel(), count + 1)[:-1], edges
