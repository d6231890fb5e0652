"""Gathers, scatters, sorting, and the ops whose results have as many values as they find."""

import math

import numpy as np

from trueno.graph.op import Tensor
from trueno.graph.ops.indexing import INDEX_FAULT, CheckIndex
from trueno.graph.ops.layout import Slice
from trueno.graph.ops.scatter import Scatter
from trueno.graph.ops.sorting import TopK
from trueno.graph.rules import axis_index, out_of_range, require
from trueno.onnx.elements import Typed, held_as, is_handle, shape_of
from trueno.onnx.ops.arithmetic import has_floats
from trueno.onnx.ops.packing import packed_constant
from trueno.onnx.ops.table import Call, Int, along, apply, op, take, take_along
from trueno.quant.host import Shape

_COMBINERS = {"none": "set", "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
# A table with more values may be split over several buffers, which only `get_rows` reads.
_LARGE_TABLE = 2**24


def _from_start(indices: Tensor, size: int) -> Tensor:
    return apply(CheckIndex(size), indices)


def _flat(indices: list[Tensor], sizes: Shape) -> Tensor:
    """Indices into several axes, as one into them all."""
    flat: Tensor = 0
    for index, size in zip(indices, sizes, strict=True):
        flat = flat * size + _from_start(index, size)
    return flat


def _counters(shape: Shape, rank: int) -> list[Tensor]:
    """For each of the first axes of `rank`, the places along it."""
    return [along(np.arange(size), axis, rank) for axis, size in enumerate(shape)]


@op("Gather")
def gather(call: Call, source: Typed, indices: Tensor, *, axis: int) -> Tensor:
    axis = axis_index(axis, shape_of(source))
    if axis == 0 and is_handle(indices) and (matrix := packed_constant(call, source)):
        return held_as(matrix.rows(call, indices), source.element)
    x = source.data
    if not is_handle(indices) and indices.ndim == 0:
        index, size = indices.item(), x.shape[axis]
        if not -size <= index < size:
            raise out_of_range(INDEX_FAULT, index, size)
        if is_handle(x):
            return np.squeeze(Slice(index % size, index % size + 1, 1, axis)(x), axis)
        return x[(*[slice(None)] * axis, index)]
    is_table = (x.ndim, axis) == (2, 0) and x.size > _LARGE_TABLE and is_handle(indices)
    if is_table and (table := call.handle(x)).dtype == "f32":
        return table.get_rows(_from_start(indices, len(x)))
    return take(x, indices, axis)


@op("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis = axis_index(axis, x.shape)
    x = x[tuple(slice(None if n == axis else size) for n, size in enumerate(indices.shape))]
    return take_along(x, indices, axis)


@op("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    used = batch_dims + indices.shape[-1]
    parts = [*_counters(x.shape[:batch_dims], indices.ndim - 1), *np.moveaxis(indices, -1, 0)]
    rows = x.reshape(math.prod(x.shape[:used]), *x.shape[used:])
    return take(rows, _flat(parts, x.shape[:used]))


def scatter(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    """`x` with its rows at `indices`, which may have any shape, set to or combined with updates."""
    indices, updates = indices.ravel(), updates.reshape(indices.size, *x.shape[1:])
    if reduction == "mean":
        counts = scatter(np.ones(len(x), np.int32), indices, np.ones(indices.size, np.int32), "add")
        divide = np.divide if has_floats(x) else np.floor_divide
        return divide(scatter(x, indices, updates, "add"), along(counts, 0, x.ndim))
    require(reduction in _COMBINERS, f"reduction is {reduction!r}")
    if not updates.size:
        return x
    return apply(Scatter(_COMBINERS[reduction]), x, _from_start(indices, len(x)), updates)


@op("ScatterElements", "Scatter", grows=[0, 2])
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str = "none"
) -> Tensor:
    require(indices.shape == updates.shape, "the indices and the updates differ in shape")
    parts = _counters(indices.shape, indices.ndim)
    parts[axis_index(axis, x.shape)] = indices
    return scatter(x.ravel(), _flat(parts, x.shape), updates, reduction).reshape(x.shape)


@op("ScatterND", grows=[0, 2])
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    *count, used = indices.shape
    require(updates.shape == (*count, *x.shape[used:]), "the updates do not fit the indices")
    flat = np.broadcast_to(_flat(list(np.moveaxis(indices, -1, 0)), x.shape[:used]), count)
    rows = x.reshape(math.prod(x.shape[:used]), *x.shape[used:])
    return scatter(rows, flat, updates, reduction).reshape(x.shape)


@op("TensorScatter")
def tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor = None, *, axis: int, mode: str
) -> Tensor:
    require(mode in ("linear", "circular"), f"mode is {mode!r}, not linear or circular")
    axis = axis_index(axis, cache.shape)
    size, count = cache.shape[axis], update.shape[axis]
    starts = np.zeros(1, np.int64) if starts is None else starts
    if not count:
        return cache
    if mode == "linear":
        starts = _from_start(starts + (count - 1), size) - (count - 1)
    source = along(np.arange(size), axis, cache.ndim) - along(starts, 0, cache.ndim)
    source = source % size if mode == "circular" else source
    new = take_along(update, np.clip(source, 0, count - 1), axis)
    return np.where((source >= 0) & (source < count), new, cache)


@op("OneHot")
def one_hot(indices: Tensor, depth: Int, values: Tensor, *, axis: int) -> Tensor:
    places = np.expand_dims(held_as(indices, np.dtype(np.int64)), axis)
    steps = along(np.arange(depth), axis_index(axis, places.shape), places.ndim)
    return np.where(np.equal(places, steps) | np.equal(places, steps - depth), values[1], values[0])


def reversed_within(x: Tensor, lengths: Tensor, time_axis: int, batch_axis: int) -> Tensor:
    steps = along(np.arange(x.shape[time_axis]), time_axis, x.ndim)
    lengths = along(lengths, batch_axis, x.ndim)
    source = np.where(steps < lengths, lengths - 1 - steps, steps)
    return take_along(x, source, time_axis)


op("ReverseSequence")(
    lambda x, lengths, *, time_axis, batch_axis: reversed_within(x, lengths, time_axis, batch_axis)
)


@op("TopK")
def top_k(x: Tensor, k: Int, *, axis: int, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    found = apply(TopK(k, bool(largest)), np.moveaxis(x, axis, -1))
    return [np.moveaxis(part, -1, axis) for part in found]


def true_places(call: Call, mask: Tensor) -> Tensor:
    """Where a vector is true. Only how often that is comes back to the host."""
    if not (is_handle(mask) and mask.size):
        return np.flatnonzero(mask) if mask.size else np.zeros(0, np.int64)
    running = np.cumsum(mask)
    (count,) = call.trace.known(running[-1])
    return np.searchsorted(running, call.handle(np.arange(int(count)) + 1))


@op("NonZero")
def non_zero(call: Call, x: Tensor) -> Tensor:
    flat = true_places(call, np.not_equal(x, 0).ravel())
    if not (x.ndim and flat.size):
        return np.zeros((x.ndim, flat.size), np.int64)
    steps = [[math.prod(x.shape[axis + 1 :])] for axis in range(x.ndim)]
    return flat // np.array(steps) % np.array(x.shape)[:, None]


@op("Compress")
def compress(call: Call, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    return take(x.ravel() if axis is None else x, true_places(call, condition), axis or 0)


@op("Unique")
def unique(call: Call, x: Tensor, *, sorted: int, axis: int | None = None) -> list[Tensor]:
    items = x.ravel() if axis is None else np.moveaxis(x, axis, 0)
    count = len(items)
    rows, order = items.reshape(count, math.prod(items.shape[1:])), np.arange(count)
    for column in reversed(range(rows.shape[1])):
        order = take(order, np.argsort(take(rows[:, column], order), kind="stable"))
    ordered = take(rows, order)
    is_first = np.concatenate(
        [np.ones(min(count, 1), bool), np.not_equal(ordered[1:], ordered[:-1]).any(1)]
    )
    starts = true_places(call, is_first)
    firsts, counts = take(order, starts), np.diff(np.concatenate([starts, [count]]))
    inverse = take(np.cumsum(is_first) - 1, np.argsort(order))
    if not sorted:
        seen = np.argsort(firsts)
        firsts, counts, inverse = (
            take(firsts, seen),
            take(counts, seen),
            take(np.argsort(seen), inverse),
        )
    return [np.moveaxis(take(items, firsts), 0, axis or 0), firsts, inverse, counts]
