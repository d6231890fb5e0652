"""Reductions over any axes, and running totals."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from trueno.core.dtypes import FLOATS
from trueno.core.errors import InvalidValueError, UnsupportedError
from trueno.core.numbers import whole_number
from trueno.graph.numpy.table import (
    as_floats,
    dtype_in,
    floats_beside,
    implements,
    reshaped,
    tensor,
)
from trueno.graph.op import Tensor
from trueno.graph.ops.layout import Transpose
from trueno.graph.ops.reductions import AlongAxis, Argmax, Argmin, Max, Mean, Min, Prod, Sum
from trueno.graph.ops.scans import Cummax, Cummin, Cumprod, Cumsum
from trueno.graph.rules import axis_index, common_dtype, require
from trueno.quant.host import Shape

Axes: TypeAlias = int | Sequence[int] | None


def given_axes(axis: Axes, shape: Shape) -> list[int]:
    """Counted from the start. None stands for all."""
    if axis is None:
        return list(range(len(shape)))
    given = axis if isinstance(axis, Sequence) else [axis]
    return [axis_index(whole_number("axis", each), shape) for each in given]


def listed_axes(axis: Axes, shape: Shape) -> list[int]:
    axes = given_axes(axis, shape)
    if len(set(axes)) < len(axes):
        raise InvalidValueError(f"axis {axis} names an axis twice")
    return axes


def as_one_axis(x: Tensor, axis: Axes) -> tuple[Tensor, int]:
    """A view of `x` in which those axes have become one, and its number."""
    axes = sorted(listed_axes(axis, x.shape))
    others = [each for each in range(x.ndim) if each not in axes]
    first = axes[0] if axes else 0
    order = (*others[:first], *axes, *others[first:])
    shape = [x.shape[each] for each in others]
    shape.insert(first, math.prod(x.shape[each] for each in axes))
    return reshaped(x if order == tuple(range(x.ndim)) else Transpose(order)(x), shape), first


def kept(result: Tensor, shape: Shape, axis: Axes, keepdims: bool) -> Tensor:
    if not keepdims:
        return result
    axes = listed_axes(axis, shape)
    return reshaped(result, [1 if each in axes else size for each, size in enumerate(shape)])


def reduce(record: type[AlongAxis], x: Tensor, axis: Axes, keepdims: bool = False) -> Tensor:
    source, one = as_one_axis(x, axis) if isinstance(axis, tuple | list) else (x, axis)
    return kept(record(one)(source), x.shape, axis, keepdims)  # type: ignore[arg-type]


def _counted(x: Tensor, dtype: object) -> Tensor:
    """In the dtype that was asked for, or else the widest integers. Booleans count as 0 and 1."""
    if dtype is not None:
        x = tensor(x, x, dtype_in(x, dtype))
    elif x.dtype == "i32":
        x = tensor(x, x, dtype_in(x, int))
    return tensor(x, x, "i32") if x.dtype == "bool" else x


def _total(record: type[AlongAxis], neutral: bool, join: np.ufunc) -> Callable[..., Tensor]:
    def total(
        a: Tensor,
        axis: Axes = None,
        dtype: Any = None,
        *,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Tensor:
        a = _counted(a if where is True else np.where(where, a, neutral), dtype)
        result = reduce(record, a, axis, keepdims)
        return result if initial is None else join(result, tensor(initial, a, a.dtype))

    return total


sum_ = implements(np.sum)(_total(Sum, False, np.add))
implements(np.prod)(_total(Prod, True, np.multiply))


@implements(np.mean)
def mean(
    a: Tensor, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> Tensor:
    if dtype is not None and dtype_in(a, dtype) in FLOATS:
        a = tensor(a, a, dtype_in(a, dtype))
    if where is True:
        result = reduce(Mean, as_floats(a), axis, keepdims)
    else:
        count = np.sum(np.broadcast_to(where, a.shape), axis, keepdims=keepdims)
        result = sum_(as_floats(a), axis, keepdims=keepdims, where=where) / count
    return result if dtype is None else tensor(result, a, dtype_in(a, dtype))


def _extreme(record: type[AlongAxis], join: np.ufunc) -> Callable[..., Tensor]:
    def extreme(
        a: Tensor,
        axis: Axes = None,
        *,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Tensor:
        if initial is None:
            require(where is True, f"np.{record.name}: where= needs initial=")
            return reduce(record, a, axis, keepdims)
        first = tensor(initial, a, a.dtype)
        a = a if where is True else np.where(where, a, first)
        return join(reduce(record, a, axis, keepdims), first)

    return extreme


def _place(record: type[AlongAxis]) -> Callable[..., Tensor]:
    def place(a: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        return reduce(record, a, axis, keepdims)

    return place


max_ = implements(np.max, np.amax)(_extreme(Max, np.maximum))
min_ = implements(np.min, np.amin)(_extreme(Min, np.minimum))
implements(np.argmax)(_place(Argmax))
implements(np.argmin)(_place(Argmin))


@implements(np.count_nonzero)
def count_nonzero(a: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return sum_(tensor(a, a, "bool"), axis, keepdims=keepdims)


@implements(np.any)
def any_(a: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    # Of no values there is no largest, but there is a count.
    if not a.size:
        return count_nonzero(a, axis, keepdims=keepdims) > 0
    return reduce(Max, tensor(a, a, "bool"), axis, keepdims)


@implements(np.all)
def all_(a: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return ~any_(np.logical_not(a), axis, keepdims=keepdims)


@implements(np.ptp)
def ptp(a: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return max_(a, axis, keepdims=keepdims) - min_(a, axis, keepdims=keepdims)


@implements(np.var)
def var(a: Tensor, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    squares = np.square(a - mean(a, axis, keepdims=True))
    count = math.prod(a.shape[each] for each in listed_axes(axis, a.shape))
    if not ddof:
        return mean(squares, axis, keepdims=keepdims)
    return sum_(squares, axis, keepdims=keepdims) / max(count - ddof, 0)


@implements(np.std)
def std(a: Tensor, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    return np.sqrt(var(a, axis, ddof=ddof, keepdims=keepdims))


@implements(np.average)
def average(a: Any, axis: Axes = None, weights: Any = None, *, keepdims: bool = False) -> Tensor:
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
    if np.shape(weights) != np.shape(a):
        axes = listed_axes(axis, np.shape(a))
        if len(axes) != 1 or np.shape(weights) != (np.shape(a)[axes[0]],):
            raise InvalidValueError(f"np.average: weights {np.shape(weights)} do not fit the axis")
        weights = np.reshape(weights, (-1, *[1] * (np.ndim(a) - 1 - axes[0])))
    a, weights = floats_beside(a, weights)
    total = np.sum(np.broadcast_to(weights, np.shape(a)), axis, keepdims=keepdims)
    return np.sum(a * weights, axis, keepdims=keepdims) / total


@implements(np.nansum)
def nansum(a: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return sum_(np.where(np.isnan(a), 0, a), axis, keepdims=keepdims)


@implements(np.nanmean)
def nanmean(a: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return mean(a, axis, keepdims=keepdims, where=~np.isnan(a))


@implements(np.linalg.norm)
def norm(x: Tensor, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    axes = listed_axes(axis, x.shape)
    if ord is None or len(axes) == 1 or (ord == "fro" and len(axes) == 2):
        return vector_norm(x, axis=axis, keepdims=keepdims, ord=2 if ord in (None, "fro") else ord)
    if len(axes) != 2 or ord not in (1, -1, math.inf, -math.inf):
        raise UnsupportedError(f"np.linalg.norm: ord={ord!r} over {len(axes)} axes has no op")
    sums = sum_(abs(as_floats(x)), axes[0 if abs(ord) == 1 else 1], keepdims=True)
    return (max_ if ord > 0 else min_)(sums, tuple(axes), keepdims=keepdims)


@implements(np.linalg.vector_norm)
def vector_norm(
    x: Tensor, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    x = as_floats(x)
    if abs(ord) == math.inf:
        return (max_ if ord > 0 else min_)(abs(x), axis, keepdims=keepdims)
    if ord == 0:
        return as_floats(count_nonzero(x, axis, keepdims=keepdims))
    return sum_(abs(x) ** ord, axis, keepdims=keepdims) ** (1 / ord)


@implements(np.cumsum)
def cumsum(a: Tensor, axis: int | None = None, dtype: Any = None) -> Tensor:
    a = _counted(a, dtype)
    return Cumsum(0)(a.ravel()) if axis is None else Cumsum(axis)(a)


@implements(np.cumprod)
def cumprod(a: Tensor, axis: int | None = None, dtype: Any = None) -> Tensor:
    a = _counted(a, dtype)
    return Cumprod(0)(a.ravel()) if axis is None else Cumprod(axis)(a)


def _logsumexp(x: Tensor, axis: Axes, keepdims: bool = False) -> Tensor:
    peak = max_(as_floats(x), axis, keepdims=True)
    peak = np.where(np.isfinite(peak), peak, 0)
    total = np.log(sum_(np.exp(x - peak), axis, keepdims=keepdims))
    return total + reshaped(peak, total.shape)


def _of_booleans(reduction: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def checked(x: Tensor, *args: Any, **options: Any) -> Tensor:
        common_dtype([x], ["bool"])
        return reduction(x, *args, **options)

    return checked


_BY_UFUNC: dict[tuple[np.ufunc, str], Callable[..., Tensor]] = {
    (np.add, "reduce"): np.sum,
    (np.multiply, "reduce"): np.prod,
    (np.maximum, "reduce"): np.max,
    (np.minimum, "reduce"): np.min,
    (np.logical_or, "reduce"): np.any,
    (np.logical_and, "reduce"): np.all,
    (np.bitwise_or, "reduce"): _of_booleans(np.any),
    (np.bitwise_and, "reduce"): _of_booleans(np.all),
    (np.logaddexp, "reduce"): _logsumexp,
    (np.add, "accumulate"): np.cumsum,
    (np.multiply, "accumulate"): np.cumprod,
    (np.maximum, "accumulate"): lambda x, axis: Cummax(axis)(x),
    (np.minimum, "accumulate"): lambda x, axis: Cummin(axis)(x),
    (np.logical_or, "accumulate"): lambda x, axis: Cummax(axis)(tensor(x, x, "bool")),
    (np.logical_and, "accumulate"): lambda x, axis: Cummin(axis)(tensor(x, x, "bool")),
}


def by_ufunc(ufunc: np.ufunc, method: str, x: Tensor, axis: Axes = 0, **options: Any) -> Tensor:
    if (ufunc, method) not in _BY_UFUNC:
        raise UnsupportedError(f"np.{ufunc.__name__}.{method} has no op")
    given = {key: value for key, value in options.items() if value is not None}
    return _BY_UFUNC[ufunc, method](x, axis, **given)
