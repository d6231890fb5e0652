"""`x[key]`, and the tensor that `x[key] = value` would leave, for slices and arrays of indices."""

import math
import numbers
import operator
from types import EllipsisType
from typing import Any

import numpy as np

from trueno.core.errors import InvalidTypeError, OutOfRangeError, UnsupportedError
from trueno.graph.numpy.layout import arange
from trueno.graph.numpy.table import first_handle, implements, reshaped, stretched, tensor
from trueno.graph.op import Tensor
from trueno.graph.ops.indexing import CheckIndex, Gather
from trueno.graph.ops.layout import Slice, replaced
from trueno.graph.ops.scatter import Scatter, SetSlice
from trueno.graph.rules import axis_index, broadcast, out_of_range
from trueno.graph.value import Value
from trueno.quant.host import Shape


def getitem(x: Tensor, key: object) -> Tensor:
    entries = _entries(key, x.shape)
    is_advanced = any(map(_is_array, entries))
    axis, places = 0, []
    shape: list[int] = []
    arrays: dict[int, Tensor] = {}
    for place, entry in enumerate(entries):
        if entry is None or entry is Ellipsis:
            shape += [1] * (entry is None)
            continue
        if is_advanced and not isinstance(entry, slice):
            arrays[len(shape)] = tensor(entry, x)
            places.append(place)
        elif (kept := _as_slice(entry, x.shape[axis])) != slice(None):
            x = Slice(kept.start, kept.stop, 1 if kept.step is None else kept.step, axis)(x)
        shape += [x.shape[axis]] * (is_advanced or isinstance(entry, slice))
        axis += 1
    x = reshaped(x, shape)
    if not arrays:
        return x
    # The indices' axes stand where the arrays stood, or first if something stood between them.
    first = min(arrays) if places[-1] - places[0] == len(places) - 1 else 0
    x = np.moveaxis(x, list(arrays), range(first, first + len(arrays)))
    sizes = x.shape[first : first + len(arrays)]
    joined = (*x.shape[:first], math.prod(sizes), *x.shape[first + len(arrays) :])
    return take(reshaped(x, joined), _flat_indices(list(arrays.values()), sizes), first)


def updated(x: Tensor, key: object, value: object, combine: str = "set") -> Tensor:
    """`x` after `x[key] = value`, or after `np.add.at(x, key, value)` and its like."""
    entries = [entry for entry in _entries(key, x.shape) if entry is not Ellipsis]
    places = getitem(arange(x, x.shape), key)
    new = fitted_to(tensor(tensor(value, x), x, x.dtype), places.shape)
    if combine == "set" and not any(map(_is_array, entries)):
        taken = zip((entry for entry in entries if entry is not None), x.shape, strict=True)
        ranges = [range(size)[_as_slice(entry, size)] for entry, size in taken]
        falling = tuple(axis for axis, kept in enumerate(ranges) if kept.step < 0)
        new = np.flip(reshaped(new, list(map(len, ranges))), falling)
        rising = tuple(kept[::-1] if kept.step < 0 else kept for kept in ranges)
        return new if new.shape == x.shape else SetSlice(rising)(x, new)
    # Whole rows move together, so that there are fewer indices to sort.
    lead = len(entries)
    while lead > 1 and isinstance(entries[lead - 1], slice) and entries[lead - 1] == slice(None):
        lead -= 1
    row = x.shape[len(x.shape) - (len(entries) - lead) :]
    width = math.prod(row)
    if not x.size or not new.size:
        return x
    rows = reshaped(places, (-1, width))[:, 0] // width
    result = Scatter(combine)(reshaped(x, (-1, width)), rows, reshaped(new, (-1, width)))
    return reshaped(result, x.shape)


def fitted_to(value: Tensor, shape: Shape) -> Tensor:
    """Broadcast as an assignment does, which drops leading axes of size 1."""
    extra = max(value.ndim - len(shape), 0)
    return stretched(value[(0,) * extra] if set(value.shape[:extra]) == {1} else value, shape)


def _flat_indices(indices: list[Tensor], sizes: Shape) -> Tensor:
    if len(indices) == 1:
        return indices[0]
    broadcast(*(index.shape for index in indices))
    flat = CheckIndex(sizes[0])(indices[0])
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        flat = flat * size + CheckIndex(size)(index)
    return flat


def _is_array(entry: object) -> bool:
    return isinstance(entry, Value | np.ndarray)


def _entries(key: Any, shape: Shape) -> list[Any]:
    """An entry for each axis. Nones remain, and so does an Ellipsis, which then takes no axis."""
    entries = [_as_array(entry) for entry in (key if isinstance(key, tuple) else (key,))]
    taken = sum(map(_axes_of, entries))
    gaps = [place for place, entry in enumerate(entries) if entry is Ellipsis]
    if taken > len(shape) or len(gaps) > 1:
        raise OutOfRangeError(f"the key {key!r} has too many indices for shape {shape}")
    gap = gaps[0] if gaps else len(entries)
    entries[gap:gap] = [slice(None)] * (len(shape) - taken)
    expanded: list[Any] = []
    for entry in entries:
        if isinstance(entry, np.ndarray) and entry.dtype == bool:
            axis = sum(map(_axes_of, expanded))
            if entry.shape != shape[axis : axis + entry.ndim]:
                raise OutOfRangeError(f"a mask of shape {entry.shape} does not fit shape {shape}")
            expanded += entry.nonzero()
        else:
            expanded.append(entry)
    return expanded


def _as_array(entry: Any) -> Any:
    if not isinstance(entry, list | tuple | range):
        return entry
    if any(isinstance(item, Value) for item in entry):
        return np.stack(entry)
    return np.asarray(entry) if len(entry) else np.zeros(0, int)


def _axes_of(entry: Any) -> int:
    match entry:
        case None | EllipsisType():
            return 0
        case Value(dtype="bool"):
            raise UnsupportedError(
                "a mask picks a number of values that is not known before the run; use np.where"
            )
        case np.ndarray() if entry.dtype == bool and entry.ndim:
            return entry.ndim
        case np.ndarray() if entry.dtype.kind in "iu":
            return 1
        case Value(dtype="i32") | slice() | numbers.Integral() if not isinstance(entry, bool):
            return 1
    raise InvalidTypeError(
        f"an index is a whole number, a slice or an array of whole numbers, not {entry!r}"
    )


def _as_slice(entry: Any, size: int) -> slice:
    if isinstance(entry, slice):
        return entry
    if not -size <= (index := operator.index(entry)) < size:
        raise out_of_range("index", index, size)
    return slice(index % size, index % size + 1)


@implements(np.take)
def take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Tensor:
    like = first_handle((a, indices))
    a, indices = tensor(a, like), tensor(indices, like)
    a, axis = (a.ravel(), 0) if axis is None else (a, axis_index(axis, a.shape))
    if mode not in ("raise", "clip", "wrap"):
        raise UnsupportedError(f"np.take: mode is {mode!r}; use 'raise', 'clip' or 'wrap'")
    if mode != "raise":
        indices = indices % a.shape[axis] if mode == "wrap" else indices.clip(0, a.shape[axis] - 1)
    along = reshaped(indices, replaced((1,) * a.ndim, axis, indices.size))
    return reshaped(Gather(axis)(a, along), replaced(a.shape, axis, *indices.shape))


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Tensor:
    like = first_handle((arr, indices))
    arr, indices = tensor(arr, like), tensor(indices, like)
    return Gather(0)(arr.ravel(), indices) if axis is None else Gather(axis)(arr, indices)
