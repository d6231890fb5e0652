"""`x[key]`, and the tensor that `x[key] = value` would leave, for slices and arrays of indices."""

import math
import numbers
import operator
from types import EllipsisType
from typing import Any

import numpy as np

from trueno.core.errors import InvalidTypeError, OutOfRangeError, UnsupportedError
from trueno.graph.numpy.layout import arange
from trueno.graph.numpy.table import cast, first_handle, implements, reshaped, stretched, tensor
from trueno.graph.op import Tensor
from trueno.graph.ops.indexing import CheckIndex, Gather
from trueno.graph.ops.layout import Slice, replaced
from trueno.graph.ops.scatter import Scatter, SetSlice
from trueno.graph.rules import axis_index, broadcast, out_of_range
from trueno.graph.value import Value
from trueno.quant.host import Shape


def getitem(x: Tensor, key: object) -> Tensor:
    """The slices are taken first. What arrays then pick is one gather, along their axes joined."""
    entries = _entries(key, x.shape)
    # Beside an array, a single number counts as an array too.
    has_arrays = any(map(_is_array, entries))
    shape: list[int] = []
    arrays: dict[int, Tensor] = {}  # By the axis of `shape` that each indexes.
    places_in_key = []
    axis = 0
    for place, entry in enumerate(entries):
        if entry is Ellipsis:
            continue
        if entry is None:
            shape.append(1)
            continue
        if isinstance(entry, slice):
            x = _sliced(x, entry, axis)
            shape.append(x.shape[axis])
        elif has_arrays:
            arrays[len(shape)] = tensor(entry, x)
            places_in_key.append(place)
            shape.append(x.shape[axis])
        else:
            x = _sliced(x, _as_slice(entry, x.shape[axis]), axis)
        axis += 1
    x = reshaped(x, shape)
    if not arrays:
        return x
    # The indices' axes stand where the arrays stood, or first if something stood between them.
    are_neighbours = places_in_key[-1] - places_in_key[0] == len(arrays) - 1
    first = min(arrays) if are_neighbours else 0
    end = first + len(arrays)
    x = np.moveaxis(x, list(arrays), range(first, end))
    sizes = x.shape[first:end]
    joined = (*x.shape[:first], math.prod(sizes), *x.shape[end:])
    return take(reshaped(x, joined), _flat_indices(list(arrays.values()), sizes), first)


def _sliced(x: Tensor, kept: slice, axis: int) -> Tensor:
    if kept == slice(None):
        return x
    return Slice(kept.start, kept.stop, 1 if kept.step is None else kept.step, axis)(x)


def updated(x: Tensor, key: object, value: object, combine: str = "set") -> Tensor:
    """`x` after `x[key] = value`, or after `np.add.at(x, key, value)` and its like."""
    entries = [entry for entry in _entries(key, x.shape) if entry is not Ellipsis]
    places = getitem(arange(x, x.shape), key)
    new = fitted_to(cast(value, x, x.dtype), places.shape)
    if combine == "set" and not any(map(_is_array, entries)):
        return _with_slices_set(x, [entry for entry in entries if entry is not None], new)
    if not x.size or not new.size:
        return x
    # The last axes that are taken whole move together, so that there are fewer indices to sort.
    width = 1
    for entry, size in zip(reversed(entries[1:]), reversed(x.shape), strict=False):
        if not (isinstance(entry, slice) and entry == slice(None)):
            break
        width *= size
    rows = reshaped(places, (-1, width))[:, 0] // width
    result = Scatter(combine)(reshaped(x, (-1, width)), rows, reshaped(new, (-1, width)))
    return reshaped(result, x.shape)


def _with_slices_set(x: Tensor, entries: list[Any], new: Tensor) -> Tensor:
    pairs = zip(entries, x.shape, strict=True)
    ranges = [range(size)[_as_slice(entry, size)] for entry, size in pairs]
    falling = tuple(axis for axis, kept in enumerate(ranges) if kept.step < 0)
    new = np.flip(reshaped(new, [len(kept) for kept in ranges]), falling)
    rising = tuple(kept[::-1] if kept.step < 0 else kept for kept in ranges)
    return new if new.shape == x.shape else SetSlice(rising)(x, new)


def fitted_to(value: Tensor, shape: Shape) -> Tensor:
    """Broadcast as an assignment does, which drops leading axes of size 1."""
    extra = max(value.ndim - len(shape), 0)
    if all(size == 1 for size in value.shape[:extra]):
        value = reshaped(value, value.shape[extra:])
    return stretched(value, shape)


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
        case Value(dtype="i32" | "i64") | slice() | numbers.Integral() if not isinstance(
            entry, bool
        ):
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
    if mode == "wrap":
        indices = indices % a.shape[axis]
    elif mode == "clip":
        indices = indices.clip(0, a.shape[axis] - 1)
    along = reshaped(indices, replaced((1,) * a.ndim, axis, indices.size))
    return reshaped(Gather(axis)(a, along), replaced(a.shape, axis, *indices.shape))


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Tensor:
    like = first_handle((arr, indices))
    arr, indices = tensor(arr, like), tensor(indices, like)
    return Gather(0)(arr.ravel(), indices) if axis is None else Gather(axis)(arr, indices)
