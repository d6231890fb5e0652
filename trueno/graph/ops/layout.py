"""Ops that move values. Most are views, which fold into the index expressions of their readers."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from trueno.core.expr import Expr, Place, flatten, unflatten, where
from trueno.graph.op import MANY, Array, Indexed, Operand, spread
from trueno.graph.rules import axis_index, broadcast, common_dtype, require
from trueno.graph.tensor import Tensor
from trueno.graph.value import Result, Spec
from trueno.quant.host import Shape, as_shape


def replaced(items: Sequence[object], axis: int, *new: object) -> tuple[Any, ...]:
    """A shape or a place, with `new` in the stead of one axis."""
    return (*items[:axis], *new, *items[axis + 1 :])


class View(Indexed, abstract=True):
    is_view = True


class Reshape(View):
    """One size may be -1. On its own it launches nothing, and shares its input's memory."""

    shape: Shape = ()

    def rule(self, x: Spec) -> Result:
        shape = as_shape(self.shape, smallest=-1)
        known = math.prod(size for size in shape if size != -1)
        if shape.count(-1) == 1 and known:
            shape = tuple(x.size // known if size == -1 else size for size in shape)
        require(
            -1 not in shape and math.prod(shape) == x.size,
            f"x {x.shape} has {x.size} values, which do not fill shape {self.shape}",
        )
        return Result(shape, common_dtype([x]))

    def numpy(self, x: Array) -> Array:
        return x.reshape(self.shape)

    def element(self, at: Place, x: Operand) -> Expr:
        return x[unflatten(flatten(at, self.rule(x).shape), x.shape)]


class Transpose(View):
    axes: tuple[int, ...] | None = None

    def order(self, shape: Shape) -> list[int]:
        if self.axes is None:
            return list(range(len(shape)))[::-1]
        axes = [axis_index(axis, shape) for axis in self.axes]
        require(
            sorted(axes) == list(range(len(shape))),
            f"axes {self.axes} must name each axis of shape {shape} once",
        )
        return axes

    def rule(self, x: Spec) -> Result:
        return Result(tuple(x.shape[axis] for axis in self.order(x.shape)), common_dtype([x]))

    def numpy(self, x: Array) -> Array:
        return x.transpose(self.axes)

    def element(self, at: Place, x: Operand) -> Expr:
        order = self.order(x.shape)
        return x[tuple(at[order.index(axis)] for axis in range(len(at)))]


def _bound(given: int | None, size: int, default: int) -> int:
    """A slice's start or stop, counted from the start and within the axis."""
    if given is None:
        return default
    return max(given + size, 0) if given < 0 else min(given, size)


class Slice(View):
    """start:stop:step along one axis, as in Python."""

    start: int | None = None
    stop: int | None = None
    step: int = 1
    axis: int | None = 0

    def kept(self, shape: Shape) -> tuple[int, range]:
        require(self.step, "step must not be 0")
        axis = axis_index(self.axis or 0, shape)
        return axis, range(shape[axis])[self.start : self.stop : self.step]

    def rule(self, x: Spec) -> Result:
        axis = axis_index(self.axis or 0, x.shape)
        if self.step == 1:  # A `range` would take the value of a size that is a symbol.
            size = x.shape[axis]
            length = max(_bound(self.stop, size, size) - _bound(self.start, size, 0), 0)
        else:
            length = len(self.kept(x.shape)[1])
        return Result(replaced(x.shape, axis, length), common_dtype([x]))

    def numpy(self, x: Array) -> Array:
        axis, kept = self.kept(x.shape)
        return x.take(np.array(kept, np.intp), axis)

    def element(self, at: Place, x: Operand) -> Expr:
        axis = axis_index(self.axis or 0, x.shape)
        start = (
            _bound(self.start, x.shape[axis], 0) if self.step == 1 else self.kept(x.shape)[1].start
        )
        return x[replaced(at, axis, at[axis] * self.step + start)]


class Broadcast(View):
    shape: Shape = ()

    def rule(self, x: Spec) -> Result:
        require(
            broadcast(x.shape, self.shape) == self.shape,
            f"shape {x.shape} does not broadcast to {self.shape}",
        )
        return Result(self.shape, common_dtype([x]))

    def numpy(self, x: Array) -> Array:
        return np.broadcast_to(x, self.shape)

    def element(self, at: Place, x: Operand) -> Expr:
        return spread(x, at)


class Copy(Indexed):
    keeps_places = True

    def rule(self, x: Spec) -> Result:
        return Result(x.shape, common_dtype([x]))

    def numpy(self, x: Array) -> Array:
        return x

    def element(self, at: Place, x: Operand) -> Expr:
        return x[at]


class Concat(Indexed):
    """A thread reads every part and keeps one, so a long list is joined a few parts at a time."""

    axis: int | None = 0
    arity = (1, MANY)

    def rule(self, first: Spec, *others: Spec) -> Result:
        axis = axis_index(self.axis or 0, first.shape)
        for x in others:
            require(
                len(x.shape) == len(first.shape)
                and replaced(x.shape, axis) == replaced(first.shape, axis),
                f"shapes {first.shape} and {x.shape} differ outside axis {axis}",
            )
        size = sum(x.shape[axis] for x in (first, *others))
        return Result(replaced(first.shape, axis, size), common_dtype((first, *others)))

    def numpy(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis or 0)

    def element(self, at: Place, *parts: Operand) -> Expr:
        axis = axis_index(self.axis or 0, parts[0].shape)
        value = None
        starts = accumulate((part.shape[axis] for part in parts), initial=0)
        for part, start in zip(parts, starts, strict=False):
            index, inside = (at[axis] - start).within(part.shape[axis])
            own = part[replaced(at, axis, index)]
            value = own if value is None else where(inside, own, value)
        assert value is not None
        return value

    def decompose(self, *parts: Tensor) -> Any:
        step = -(-len(parts) // 4)
        runs = [parts[first : first + step] for first in range(0, len(parts), step)]
        return self(*(self(*run) if len(run) > 1 else run[0] for run in runs))
