"""Shapes, constants, and ops that move values."""

import math
from itertools import accumulate
from typing import Any

import numpy as np

from trueno.core.errors import InvalidValueError
from trueno.core.numbers import ceil_div
from trueno.core.symbols import has_sizes
from trueno.graph.op import Tensor
from trueno.graph.rules import axis_index, broadcast, require
from trueno.onnx.elements import Element, Typed, held_as, is_float, is_handle, outlier
from trueno.onnx.ops.table import Call, Int, Ints, op, together

#: The most values that are taken for a shape, or for the bounds of a slice.
_MOST_AXES = 8


def sliced(x: Tensor, axis: int, *bounds: int | None) -> Tensor:
    return x[(*[slice(None)] * axis_index(axis, x.shape), slice(*bounds))]


op("OptionalHasElement")(lambda x=None: np.array(x is not None))
op("Size")(lambda x: np.array(x.size))
op("Shape")(lambda x, *, start=0, end=None: np.array(x.shape[start:end]))
op("Transpose")(lambda x, *, perm=None: np.transpose(x, perm))


@op("Identity", "OptionalGetElement")
def identity(x: Typed) -> Typed:
    return x


@op("Constant")
def constant(
    *,
    value: Typed | None = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Typed:
    for numbers, kind in (
        *((value_float, np.float32), (value_floats, np.float32)),
        *((value_int, np.int64), (value_ints, np.int64)),
    ):
        if numbers is not None:
            return Typed(np.array(numbers, kind), np.dtype(kind))
    if value is None:
        raise InvalidValueError("it has no value")
    return value


@op("ConstantOfShape")
def constant_of_shape(call: Call, shape: Ints, *, value: Typed | None = None) -> Typed:
    value = value or Typed(np.float32(0), np.dtype(np.float32))
    number = value.data.reshape(())
    if has_sizes(shape):
        number = call.handle(number)
    return Typed(np.broadcast_to(number, shape), value.element)


@op("EyeLike")
def eye_like(x: Typed, *, k: int, dtype: Element | None = None) -> Typed:
    rows, columns = x.data.shape
    return Typed(np.eye(rows, columns, k, bool), x.element if dtype is None else dtype)


@op("Range")
def range_(call: Call, start: Typed, limit: Typed, delta: Typed) -> Tensor:
    first, last, step = (x.item() for x in call.trace.known(start.data, limit.data, delta.data))
    require(step, "delta is 0")
    count = (
        math.ceil((last - first) / step)
        if is_float(start.element)
        else ceil_div(last - first, step)
    )
    require(count < 2**31, f"the range has {count:,} values; the limit is 2^31")
    if has_sizes([first, count]):
        counts = held_as(call.count_to(max(count, 0)), start.element)
        return call.number(first) + counts * call.number(step)
    return first + np.arange(max(count, 0)) * step


@op("Reshape")
def reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    return x.reshape([n if n or allowzero else x.shape[axis] for axis, n in enumerate(shape)])


@op("Flatten")
def flatten(x: Tensor, *, axis: int) -> Tensor:
    require(abs(axis) <= x.ndim, f"axis {axis} is out of range")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Squeeze")
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    return np.squeeze(x, tuple(axes) if axes else None)


@op("Unsqueeze")
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    return np.expand_dims(x, tuple(axes))


@op("Expand")
def expand(x: Tensor, shape: Ints) -> Tensor:
    return np.broadcast_to(x, broadcast(x.shape, tuple(shape)))


@op("Tile")
def tile(x: Tensor, repeats: Ints) -> Tensor:
    require(len(repeats) == x.ndim, f"repeats {repeats} is not one for each axis")
    return np.tile(x, repeats)


def _bounds_on_host(call: Call, *parts: Tensor) -> list[Tensor]:
    """A slice's "to the end" is too large for a device, so the bounds that join it are read."""
    is_huge = any(not is_handle(x) and outlier(x, "i32") is not None for x in parts)
    are_few = all(x.ndim <= 1 and x.size <= _MOST_AXES for x in parts)
    return call.trace.known(*parts) if is_huge and are_few else list(parts)


@op("Concat")
def concat(call: Call, *parts: Tensor, axis: int) -> Tensor:
    # Exporters start a growing tensor from an empty one of any shape.
    filled = [x for x in parts if x.size] or parts
    return np.concatenate(_bounds_on_host(call, *filled), axis) if len(filled) > 1 else filled[0]


@op("Where")
def where(call: Call, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return np.where(*_bounds_on_host(call, condition, a, b))


def pieces(x: Tensor, sizes: list[int], axis: int) -> list[Tensor]:
    size = x.shape[axis_index(axis, x.shape)]
    require(sum(sizes) == size and min(sizes, default=0) >= 0, f"cannot split {size} into {sizes}")
    return [sliced(x, axis, end - n, end) for n, end in zip(sizes, accumulate(sizes), strict=True)]


@op("Split")
def split_(
    call: Call, x: Tensor, split: Ints | None = None, *, axis: int, num_outputs: int = 0
) -> list[Tensor]:
    if not split:
        require(
            num_outputs in (0, call.outputs),
            f"num_outputs is {num_outputs:,}, but it has {call.outputs} outputs",
        )
        count, size = call.outputs, x.shape[axis_index(axis, x.shape)]
        each = ceil_div(size, count)
        split = [min(each, max(size - n * each, 0)) for n in range(count)]
    call.trace.budget.spend(len(split))
    return pieces(x, split, axis)


@op("Slice")
def slice_(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    axes = list(range(len(starts))) if axes is None else axes
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(axes), strict=True):
        size = x.shape[axis_index(axis, x.shape)]
        # Unlike Python, ONNX starts at the first value if `start` lies before it, even backward.
        x = sliced(x, axis, max(start, -size), end, max(-size - 1, min(step, size + 1)))
    return x


@op("Pad")
def pad(
    x: Tensor, pads: Ints, value: Tensor = None, axes: Ints | None = None, *, mode: Any
) -> Tensor:
    axes = list(range(x.ndim)) if axes is None else axes
    require(mode in ("constant", "edge", "reflect", "wrap"), f"mode is {mode!r}")
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[axes] = np.reshape(pads, (2, -1)).T
    added, cut = (
        widths.clip(0),
        tuple(slice(max(-a, 0), min(b, 0) or None) for a, b in widths.tolist()),
    )
    if not added.any():
        return x[cut]
    if mode != "constant":
        return np.pad(x[cut], added, mode)
    x, value = together(x, np.reshape(value, ()) if value is not None and np.size(value) else 0)
    return np.pad(x, added, constant_values=value)[cut]


@op("Trilu")
def trilu(x: Tensor, k: Int | None = None, *, upper: int) -> Tensor:
    most = sum(x.shape[-2:])
    return (np.triu if upper else np.tril)(x, int(max(-most, min(k or 0, most))))


# ONNX has functions for these two only from opset 28 on.
@op("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (images, channels, height, width), side = x.shape, blocksize
    require(side > 0 and channels % side**2 == 0, f"{channels} channels make no blocks of {side}")
    depth = channels // side**2
    if _is_depth_last(mode):
        x = x.reshape(images, side, side, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(images, depth, side, side, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(images, depth, height * side, width * side)


@op("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (images, channels, height, width), side = x.shape, blocksize
    require(side > 0 and height % side == width % side == 0, f"it has no blocks of {side}")
    x = x.reshape(images, channels, height // side, side, width // side, side)
    x = x.transpose((0, 3, 5, 1, 2, 4) if _is_depth_last(mode) else (0, 1, 3, 5, 2, 4))
    return x.reshape(images, channels * side**2, height // side, width // side)


def _is_depth_last(mode: str) -> bool:
    require(mode in ("DCR", "CRD"), f"there is no mode {mode!r}")
    return mode == "DCR"
