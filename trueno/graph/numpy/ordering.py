"""Sorting, and what follows from an order: medians, quantiles, searches and counts."""

import math
from typing import Any

import numpy as np

from trueno.core.dtypes import DTYPES
from trueno.core.errors import UnsupportedError
from trueno.graph.numpy.reductions import Axes, as_one_axis, kept
from trueno.graph.numpy.table import (
    alike,
    as_floats,
    dtype_in,
    filled,
    first_handle,
    implements,
    tensor,
)
from trueno.graph.op import Tensor
from trueno.graph.ops.indexing import Require
from trueno.graph.ops.scatter import Scatter
from trueno.graph.ops.sorting import Searchsorted, TopK
from trueno.graph.rules import require


def top_k(x: Tensor, k: int | None, axis: int | None, largest: bool) -> tuple[Tensor, Tensor]:
    """Values and indices. A `k` of None sorts whole rows."""
    if axis is None:
        x, axis = x.ravel(), 0
    rows = np.moveaxis(x, axis, -1)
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


def _sorted_rows(a: Tensor, axis: Axes) -> Tensor:
    """The values along `axis`, in order along a last axis. If one is a NaN, all are."""
    joined, one = as_one_axis(as_floats(a), axis)
    rows = sort(np.moveaxis(joined, one, -1))
    require(rows.shape[-1], f"shape {a.shape} has no values to choose from")
    return np.where(np.isnan(rows[..., -1:]), np.nan, rows)


@implements(np.quantile)
def quantile(a: Tensor, q: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    fractions = np.asarray(q, float)
    require(np.all((fractions >= 0) & (fractions <= 1)), f"quantiles lie from 0 to 1, not at {q}")
    rows = _sorted_rows(a, axis)

    def at(fraction: float) -> Tensor:
        weight, place = math.modf(fraction * (rows.shape[-1] - 1))
        low = rows[..., int(place)]
        if not weight:
            return low
        # From the nearer one, so that equal neighbours give their own value.
        high = rows[..., int(place) + 1]
        return low + (high - low) * weight if weight < 0.5 else high - (high - low) * (1 - weight)

    values = np.stack([kept(at(x), a.shape, axis, keepdims) for x in fractions.ravel().tolist()])
    return values.reshape(fractions.shape + values.shape[1:])


@implements(np.percentile)
def percentile(a: Tensor, q: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return quantile(a, np.asarray(q) / 100, axis, keepdims=keepdims)


@implements(np.median)
def median(a: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    rows = _sorted_rows(a, axis)
    middle, is_odd = divmod(rows.shape[-1], 2)
    value = rows[..., middle] if is_odd else (rows[..., middle - 1] + rows[..., middle]) / 2
    return kept(value, a.shape, axis, keepdims)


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
    like = first_handle((x, xp, fp))
    x, xp, fp = (tensor(each, like, dtype_in(like, float)) for each in (x, xp, fp))
    require(xp.ndim == 1 and xp.size and xp.shape == fp.shape, "np.interp: xp and fp must match")
    count = searchsorted(xp, x, "right")
    low, high = np.maximum(count - 1, 0), np.minimum(count, xp.size - 1)
    between = (fp[high] - fp[low]) / (xp[high] - xp[low]) * (x - xp[low]) + fp[low]
    is_flat = np.equal(x, xp[low]) | np.equal(fp[low], fp[high])
    value = np.where(np.isnan(x), x, np.where(is_flat, fp[low], between))
    value = value if left is None else np.where(x < xp[0], left, value)
    return value if right is None else np.where(x > xp[-1], right, value)


@implements(np.bincount)
def bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Tensor:
    """A shape cannot depend on values, so `minlength` is the length."""
    if not minlength:
        raise UnsupportedError("np.bincount: on a device its length must be known; give minlength")
    x = tensor(x, first_handle((x, weights)))
    x = tensor(x, x, "i32") if x.dtype == "bool" else x
    check = Require(f"np.bincount: values must lie below minlength, {minlength}, but one is")
    if weights is not None:
        weights = tensor(weights, x, dtype_in(x, float))
    return _totals(check(x, (x >= 0) & (x < minlength)), weights, minlength)


def _totals(places: Tensor, weights: Tensor | None, count: int) -> Tensor:
    """For each of `count` places, the sum of its weights, or else how often it occurs."""
    if weights is None:
        weights = filled(places, places.shape, 1, "i32")
    return Scatter("add")(filled(places, (count,), 0, weights.dtype), places.astype("i32"), weights)


@implements(np.histogram)
def histogram(a: Any, bins: Any = 10, range: Any = None, *, weights: Any = None) -> Any:
    a = tensor(a, first_handle((a, bins, weights, *(range or ())))).ravel()
    edges = tensor(bins, a) if np.ndim(bins) else _even_edges(as_floats(a), bins, range)
    # The last bin has its right edge too. What lies outside goes to one more, which is dropped.
    count = len(edges) - 1
    inside = (a >= edges[0]) & (a <= edges[-1])
    places = np.where(inside, np.minimum(searchsorted(edges, a, "right") - 1, count - 1), count)
    if weights is not None:
        weights = tensor(weights, a).ravel()
    return _totals(places, weights, count + 1)[:-1], edges


def _even_edges(a: Tensor, bins: int, ends: Any) -> Tensor:
    low, high = (a.min(), a.max()) if ends is None else ends
    margin = np.equal(low, high).astype(DTYPES[a.dtype].numpy) / 2
    return tensor(np.linspace(low - margin, high + margin, bins + 1), a, a.dtype)
