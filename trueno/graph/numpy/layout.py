"""Shapes, orders of axes, joining and padding."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from trueno.core.errors import InvalidValueError, UnsupportedError
from trueno.core.numbers import whole_number
from trueno.graph.numpy.reductions import Axes, listed_axes
from trueno.graph.numpy.table import (
    alike,
    cast,
    dtype_in,
    filled,
    first_handle,
    implements,
    reshaped,
    stretched,
    tensor,
)
from trueno.graph.op import Tensor
from trueno.graph.ops.indexing import Arange, Pad
from trueno.graph.ops.layout import Concat, Reshape, Slice, Transpose, replaced
from trueno.graph.rules import axis_index, broadcast, require
from trueno.graph.value import graph_behind
from trueno.quant.host import Shape, as_shape

implements(np.shape)(lambda a: a.shape)
implements(np.ndim)(lambda a: a.ndim)
implements(np.size)(lambda a, axis=None: a.size if axis is None else a.shape[axis])
implements(np.copy, np.real)(lambda a: a)


def arange(like: Tensor, shape: Shape) -> Tensor:
    """0, 1, 2 ... through `shape`, in the graph of `like`. It takes no memory when it fuses."""
    return graph_behind(like).add(Arange(shape), ())


@implements(np.reshape)
def reshape(a: Tensor, /, shape: int | Iterable[int]) -> Tensor:
    return Reshape(as_shape(shape, smallest=-1))(a)


@implements(np.ravel)
def ravel(a: Tensor) -> Tensor:
    return reshaped(a, (a.size,))


@implements(np.transpose)
def transpose(a: Tensor, axes: Iterable[int] | None = None) -> Tensor:
    return Transpose(axes if axes is None else tuple(whole_number("an axis", n) for n in axes))(a)


@implements(np.moveaxis)
def moveaxis(a: Tensor, source: Axes, destination: Axes) -> Tensor:
    moved, places = listed_axes(source, a.shape), listed_axes(destination, a.shape)
    require(len(moved) == len(places), "np.moveaxis: source and destination differ in length")
    order = [axis for axis in range(a.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return a if order == sorted(order) else transpose(a, order)


@implements(np.swapaxes)
def swapaxes(a: Tensor, axis1: int, axis2: int) -> Tensor:
    first, second = axis_index(axis1, a.shape), axis_index(axis2, a.shape)
    order = list(range(a.ndim))
    order[first], order[second] = second, first
    return transpose(a, order)


implements(np.matrix_transpose)(lambda x: swapaxes(x, -1, -2))


@implements(np.expand_dims)
def expand_dims(a: Tensor, axis: int | Sequence[int]) -> Tensor:
    rank = a.ndim + (len(axis) if isinstance(axis, Sequence) else 1)
    new, sizes = listed_axes(axis, (1,) * rank), iter(a.shape)
    return reshaped(a, [1 if each in new else next(sizes) for each in range(rank)])


@implements(np.squeeze)
def squeeze(a: Tensor, axis: Axes = None) -> Tensor:
    axes = [n for n in listed_axes(axis, a.shape) if axis is not None or a.shape[n] == 1]
    require(all(a.shape[n] == 1 for n in axes), f"np.squeeze: axis {axis} of {a.shape} is not 1")
    return reshaped(a, [size for n, size in enumerate(a.shape) if n not in axes])


def at_least(rank: int, x: Tensor) -> Tensor:
    return reshaped(x, (1,) * (rank - x.ndim) + x.shape)


implements(np.atleast_1d)(lambda x: at_least(1, x))
implements(np.atleast_2d)(lambda x: at_least(2, x))


@implements(np.broadcast_to)
def broadcast_to(array: Tensor, shape: int | Iterable[int]) -> Tensor:
    return stretched(array, as_shape(shape))


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any) -> tuple[Tensor, ...]:
    tensors = [tensor(x, first_handle(args)) for x in args]
    return tuple(stretched(x, broadcast(*(x.shape for x in tensors))) for x in tensors)


@implements(np.meshgrid)
def meshgrid(*xi: Any, indexing: str = "xy") -> tuple[Tensor, ...]:
    require(indexing in ("xy", "ij"), f"np.meshgrid: indexing is {indexing!r}, not 'xy' or 'ij'")
    axes = list(range(len(xi)))
    if indexing == "xy" and len(xi) > 1:
        axes[:2] = 1, 0
    shapes = [(-1, *[1] * (len(xi) - 1 - axis)) for axis in axes]
    return broadcast_arrays(*map(np.reshape, xi, shapes))


@implements(np.full_like)
def full_like(a: Tensor, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Tensor:
    value = cast(fill_value, a, a.dtype if dtype is None else dtype_in(a, dtype))
    return stretched(value, a.shape if shape is None else as_shape(shape))


@implements(np.zeros_like, np.empty_like)
def zeros_like(a: Tensor, dtype: Any = None, *, shape: Any = None) -> Tensor:
    return full_like(a, 0, dtype, shape=shape)


@implements(np.ones_like)
def ones_like(a: Tensor, dtype: Any = None, *, shape: Any = None) -> Tensor:
    return full_like(a, 1, dtype, shape=shape)


@implements(np.concatenate)
def concatenate(arrays: Sequence[Any], /, axis: int | None = 0) -> Tensor:
    parts = alike(list(arrays))
    return Concat(axis)(*(map(ravel, parts) if axis is None else parts))


@implements(np.stack)
def stack(arrays: Sequence[Any], axis: int = 0) -> Tensor:
    return concatenate([expand_dims(x, axis) for x in alike(list(arrays))], axis)


@implements(np.vstack)
def vstack(tup: Sequence[Any]) -> Tensor:
    return concatenate([at_least(2, x) for x in alike(list(tup))])


@implements(np.hstack)
def hstack(tup: Sequence[Any]) -> Tensor:
    parts = [at_least(1, x) for x in alike(list(tup))]
    return concatenate(parts, min(1, parts[0].ndim - 1))


@implements(np.column_stack)
def column_stack(tup: Sequence[Any]) -> Tensor:
    return concatenate([x if x.ndim > 1 else reshaped(x, (x.size, 1)) for x in alike(list(tup))], 1)


@implements(np.append)
def append(arr: Any, values: Any, axis: int | None = None) -> Tensor:
    return concatenate([arr, values], axis)


@implements(np.array_split)
def array_split(ary: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    cuts = indices_or_sections
    if not isinstance(cuts, Iterable):
        require(whole_number("sections", cuts) > 0, f"np.split: cannot make {cuts} sections")
        each, longer = divmod(ary.shape[axis_index(axis, ary.shape)], cuts)
        cuts = [n * each + min(n, longer) for n in range(1, cuts)]
    return [Slice(start, stop, 1, axis)(ary) for start, stop in pairwise([None, *cuts, None])]


@implements(np.split)
def split(ary: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    parts = array_split(ary, indices_or_sections, axis)
    if not isinstance(indices_or_sections, Iterable) and parts[0].shape != parts[-1].shape:
        raise InvalidValueError(f"np.split: {ary.shape[axis]} does not divide into {len(parts)}")
    return parts


@implements(np.flip)
def flip(m: Tensor, axis: Axes = None) -> Tensor:
    for each in listed_axes(axis, m.shape):
        m = Slice(None, None, -1, each)(m)
    return m


implements(np.flipud)(lambda m: flip(m, 0))
implements(np.fliplr)(lambda m: flip(m, 1))


@implements(np.pad)
def pad(
    array: Tensor, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0
) -> Tensor:
    if np.ndim(constant_values):
        raise UnsupportedError("np.pad: constant_values must be one number on a device")
    pairs = np.broadcast_to(pad_width, (array.ndim, 2)).tolist()
    widths = tuple((whole_number("a width", a), whole_number("a width", b)) for a, b in pairs)
    filling = cast(constant_values, array, array.dtype)
    return Pad(widths, mode)(array, filling)


@implements(np.roll)
def roll(a: Tensor, shift: Any, axis: Any = None) -> Tensor:
    if axis is None:
        return reshaped(roll(ravel(a), shift, 0), a.shape)
    if not a.size:
        return a
    for count, each in np.broadcast(shift, axis):
        each = axis_index(int(each), a.shape)
        before = whole_number("shift", count) % a.shape[each]
        widths = replaced([(0, 0)] * a.ndim, each, (before, 0))
        a = Slice(0, a.shape[each], 1, each)(pad(a, widths, "wrap"))
    return a


@implements(np.tile)
def tile(A: Tensor, reps: int | Iterable[int]) -> Tensor:
    counts = as_shape(reps)
    A = at_least(len(counts), A)
    pairs = list(zip((1,) * (A.ndim - len(counts)) + counts, A.shape, strict=True))
    spaced = reshaped(A, [n for _, size in pairs for n in (1, size)])
    copies = stretched(spaced, tuple(n for pair in pairs for n in pair))
    return reshaped(copies, [count * size for count, size in pairs])


@implements(np.repeat)
def repeat(a: Tensor, repeats: Any, axis: int | None = None) -> Tensor:
    a, axis = (ravel(a), 0) if axis is None else (a, axis_index(axis, a.shape))
    if np.ndim(repeats):
        return np.take(a, np.repeat(np.arange(a.shape[axis]), np.asarray(repeats)), axis)
    size, (count,) = a.shape[axis], as_shape(repeats)
    copies = stretched(expand_dims(a, axis + 1), replaced(a.shape, axis, size, count))
    return reshaped(copies, replaced(a.shape, axis, size * count))


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    require(n >= 0, f"np.diff: n must be 0 or more, not {n}")
    if n and (prepend is not None or append is not None):
        edge = replaced(np.shape(a), axis_index(axis, np.shape(a)), 1)
        parts = alike([x for x in (prepend, a, append) if x is not None])
        a = concatenate([x if x.ndim else stretched(x, edge) for x in parts], axis)
    for _ in range(n):
        later, earlier = Slice(1, None, 1, axis)(a), Slice(None, -1, 1, axis)(a)
        a = np.not_equal(later, earlier) if a.dtype == "bool" else later - earlier
    return a


def _diagonals(m: Tensor) -> Tensor:
    """For each place in the last two axes, how far it lies above the main diagonal."""
    rows, columns = m.shape[-2:] if m.ndim > 1 else (m.size, m.size)
    return arange(m, (columns,)) - arange(m, (rows, 1))


@implements(np.tril)
def tril(m: Tensor, k: int = 0) -> Tensor:
    return np.where(_diagonals(m) <= k, m, filled(m, (), 0, m.dtype))


@implements(np.triu)
def triu(m: Tensor, k: int = 0) -> Tensor:
    return np.where(_diagonals(m) >= k, m, filled(m, (), 0, m.dtype))


@implements(np.diagonal)
def diagonal(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    a = moveaxis(a, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    *others, rows, columns = a.shape
    flat = reshaped(a, (*others, rows * columns))
    return Slice(0, min(rows, columns) * (columns + 1), columns + 1, -1)(flat)


@implements(np.trace)
def trace(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return diagonal(a, offset, axis1, axis2).sum(-1)


@implements(np.diag)
def diag(v: Tensor, k: int = 0) -> Tensor:
    require(v.ndim in (1, 2), f"np.diag: takes a vector or a matrix, not shape {v.shape}")
    if v.ndim == 2:
        return diagonal(v, k)
    row = pad(v, (max(k, 0), max(-k, 0)))
    return np.where(np.equal(_diagonals(row), k), row, filled(v, (), 0, v.dtype))
