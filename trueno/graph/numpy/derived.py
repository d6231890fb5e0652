"""Functions that are a line or two of others."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trueno.core.dtypes import FLOATS
from trueno.graph.numpy.layout import arange, at_least
from trueno.graph.numpy.reductions import Axes
from trueno.graph.numpy.table import alike, as_floats, floats_beside, implements, reshaped
from trueno.graph.op import Tensor
from trueno.graph.rules import require


@implements(np.allclose)
def allclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Tensor:
    return np.isclose(a, b, rtol, atol).all()


@implements(np.array_equal)
def array_equal(a1: Any, a2: Any) -> Tensor:
    return np.shape(a1) == np.shape(a2) and np.equal(a1, a2).all()


def _ignoring_nan(extreme: Callable[..., Tensor], neutral: float) -> Callable[..., Tensor]:
    def choose(a: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        if a.dtype not in FLOATS:
            return extreme(a, axis, keepdims=keepdims)
        chosen = extreme(np.where(np.isnan(a), neutral, a), axis, keepdims=keepdims)
        return np.where(np.isnan(a).all(axis, keepdims=keepdims), np.nan, chosen)

    return choose


implements(np.nanmin)(_ignoring_nan(np.min, np.inf))
implements(np.nanmax)(_ignoring_nan(np.max, -np.inf))


@implements(np.cross)
def cross(a: Any, b: Any) -> Tensor:
    require(np.shape(a)[-1:] == np.shape(b)[-1:] == (3,), "np.cross: takes vectors of 3 values")
    return np.roll(a * np.roll(b, -1, -1) - np.roll(a, -1, -1) * b, -1, -1)


@implements(np.kron)
def kron(a: Any, b: Any) -> Tensor:
    a, b = alike((a, b))
    rank = max(a.ndim, b.ndim)
    pairs = list(zip(at_least(rank, a).shape, at_least(rank, b).shape, strict=True))
    left = reshaped(a, [n for size, _ in pairs for n in (size, 1)])
    right = reshaped(b, [n for _, size in pairs for n in (1, size)])
    return reshaped(left * right, [m * n for m, n in pairs])


@implements(np.cov)
def cov(m: Tensor, *, rowvar: bool = True, ddof: float = 1) -> Tensor:
    rows = np.atleast_2d(as_floats(m) if rowvar else as_floats(m).T)
    centred = rows - rows.mean(1, keepdims=True)
    return (centred @ centred.T / max(rows.shape[1] - ddof, 0)).squeeze()


@implements(np.corrcoef)
def corrcoef(x: Tensor, *, rowvar: bool = True) -> Tensor:
    covariance = np.atleast_2d(cov(x, rowvar=rowvar))
    spread = np.sqrt(covariance.diagonal())
    return np.clip(covariance / spread / spread[:, None], -1, 1).squeeze()


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Tensor:
    total = np.zeros_like(x)
    for coefficient in p:
        total = total * x + coefficient
    return total


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: float = 1.0, axis: int = -1) -> Tensor:
    steps: Any = dx
    if x is not None:
        steps = np.diff(x if np.ndim(x) == 1 else np.moveaxis(x, axis, -1))
    y, steps = floats_beside(np.moveaxis(y, axis, -1), steps)
    return (steps * (y[..., 1:] + y[..., :-1]) / 2).sum(-1)


@implements(np.digitize)
def digitize(x: Tensor, bins: Any, right: bool = False) -> Tensor:
    require(np.all(np.diff(np.asarray(bins)) >= 0), "np.digitize: on a device, the bins must rise")
    return np.searchsorted(bins, x, "left" if right else "right")


@implements(np.sinc)
def sinc(x: Tensor) -> Tensor:
    return np.where(np.equal(x, 0), 1, np.sin(np.pi * x) / (np.pi * x))


@implements(np.rot90)
def rot90(m: Tensor, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Tensor:
    for _ in range(k % 4):
        m = np.swapaxes(np.flip(m, axes[1]), *axes)
    return m


@implements(np.dstack)
def dstack(tup: Any) -> Tensor:
    parts = [x if x.ndim > 2 else np.atleast_2d(x)[..., None] for x in alike(list(tup))]
    return np.concatenate(parts, 2)


@implements(np.linspace)
def linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True) -> Tensor:
    """In NumPy's own steps, so that the same values are exact."""
    start, stop = np.broadcast_arrays(*floats_beside(start, stop))
    intervals = num - 1 if endpoint else num
    counts = arange(start, (num, *[1] * start.ndim))
    values = counts.astype(start.dtype) * ((stop - start) / max(intervals, 1)) + start
    return np.where(np.equal(counts, intervals), stop, values) if intervals else values
