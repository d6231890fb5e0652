"""`x[key]`, for slices and for arrays of indices."""

import math
import numbers
import operator
from typing import Any

import numpy as np

from trueno.core.errors import InvalidTypeError, OutOfRangeError, UnsupportedError
from trueno.graph.numpy.table import first_handle, implements, reshaped, tensor
from trueno.graph.op import Tensor
from trueno.graph.ops.indexing import CheckIndex, Gather
from trueno.graph.ops.layout import Slice, replaced
from trueno.graph.rules import axis_index, broadcast, out_of_range
from trueno.graph.value import Value


def getitem(x: Tensor, key: object) -> Tensor:
    entries = _entries(key, x.shape)
    is_advanced = any(_is_array(entry) for entry in entries)
    axis, shape, arrays, places = 0, [], {}, []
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
    sizes, indices = x.shape[first : first + len(arrays)], list(arrays.values())
    joined = (*x.shape[:first], math.prod(sizes), *x.shape[first + len(arrays) :])
    return take(reshaped(x, joined), flat_indices(indices, sizes), first)


def flat_indices(indices: list[Tensor], sizes: tuple[int, ...]) -> Tensor:
    if len(indices) == 1:
        return indices[0]
    broadcast(*(index.shape for index in indices))
    flat = CheckIndex(sizes[0])(indices[0])
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        flat = flat * size + CheckIndex(size)(index)
    return flat


def _is_array(entry: object) -> bool:
    return isinstance(entry, Value | np.ndarray)


def _entries(key: Any, shape: tuple[int, ...]) -> list[Any]:
    """An entry for each axis. Nones remain, and so does an Ellipsis, which then takes no axis."""
    entries: list[Any] = []
    for entry in key if isinstance(key, tuple) else (key,):
        if isinstance(entry, list | tuple | range):
            entry = np.asarray(entry) if len(entry) else np.zeros(0, int)
        entries.append(entry)
    taken = sum(_axes_of(entry) for entry in entries)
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


def _axes_of(entry: Any) -> int:
    if entry is None or entry is Ellipsis:
        return 0
    if isinstance(entry, Value) and entry.dtype == "bool":
        raise UnsupportedError(
            "indexing by a mask gives a shape that depends on the values; use np.where(mask, x, 0)"
        )
    if isinstance(entry, np.ndarray) and entry.dtype == bool and entry.ndim:
        return entry.ndim
    is_number = isinstance(entry, numbers.Integral) and not isinstance(entry, bool)
    is_whole = _is_array(entry) and (
        entry.dtype == "i32" if isinstance(entry, Value) else entry.dtype.kind in "iu"
    )
    if not (is_number or is_whole or isinstance(entry, slice)):
        raise InvalidTypeError(
            f"an index is a whole number, a slice or an array of whole numbers, not {entry!r}"
        )
    return 1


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
