"""Ops whose positions are data, or that reach past an edge: gathers, pads and counting."""

import math
from typing import Any

import numpy as np

from trueno.core.dtypes import INTEGERS
from trueno.core.expr import (
    Expr,
    Index,
    Place,
    check,
    checked,
    flatten,
    literal,
    parameter,
    position,
    where,
)
from trueno.graph.op import Array, Indexed, Operand
from trueno.graph.ops.layout import View, replaced
from trueno.graph.rules import (
    axis_index,
    broadcast,
    check_range,
    common_dtype,
    integers,
    out_of_range,
    require,
)
from trueno.graph.value import Result, Spec
from trueno.quant.host import Shape

#: What the error about an index that is out of range calls it.
INDEX_FAULT = "index"


class Arange(View):
    """0, 1, 2 ... through `shape`, as i32. It has no inputs, so `Graph.add` queues it."""

    shape: Shape = ()
    arity = (0, 0)

    def rule(self) -> Result:
        return Result(self.shape, "i32")

    def numpy(self) -> Array:
        return np.arange(math.prod(self.shape), dtype=np.int32).reshape(self.shape)

    def element(self, at: Place) -> Expr:
        return flatten(at, self.shape).value


def _from_either_end(index: Expr, size: int) -> tuple[Expr, Expr]:
    """The i32 place that it stands for, and whether there is one. If not, the run fails."""
    limit = parameter(size, index.dtype)
    exists = check(index, (index >= -limit) & (index < limit), INDEX_FAULT, size)
    return where(exists, where(index < 0, index + limit, index), 0).to("i32"), exists


class CheckIndex(Indexed):
    """Indices into `size` values, counted from the start. Those below 0 counted from the end."""

    size: int = 0
    keeps_places = checks = True

    def rule(self, indices: Spec) -> Result:
        if indices.dtype != "i64":
            integers("an index", indices)
        require(self.size or not indices.size, "there are no values to index")
        return Result(indices.shape, "i32")

    def numpy(self, indices: Array) -> Array:
        check_range(INDEX_FAULT, indices, self.size, -self.size)
        return np.where(indices < 0, indices + self.size, indices).astype(np.int32)

    def element(self, at: Place, indices: Operand) -> Expr:
        place, _ = _from_either_end(indices[at], self.size)
        return place


class Gather(Indexed):
    """`np.take_along_axis`: the other axes of x and of the indices broadcast."""

    axis: int = 0
    arity, checks = (2, 2), True

    def rule(self, x: Spec, indices: Spec) -> Result:
        axis = axis_index(self.axis, x.shape)
        require(
            len(indices.shape) == len(x.shape),
            f"x {x.shape} and the indices {indices.shape} need the same number of axes",
        )
        CheckIndex(x.shape[axis]).rule(indices)
        return Result(broadcast(replaced(x.shape, axis, 1), indices.shape), common_dtype([x]))

    def numpy(self, x: Array, indices: Array) -> Any:
        return np.take_along_axis(x, CheckIndex(x.shape[self.axis]).numpy(indices), self.axis)

    def element(self, at: Place, x: Operand, indices: Operand) -> Expr:
        def own(shape: Shape) -> Place:
            return tuple(Index() if n == 1 else i for i, n in zip(at, shape, strict=True))

        axis = axis_index(self.axis, x.shape)
        place, exists = _from_either_end(indices[own(indices.shape)], x.shape[axis])
        value = x[replaced(own(x.shape), axis, position(place, x.shape[axis]))]
        # Along an axis of one value, or one that is broadcast, nothing else asks for the check.
        return where(exists, value, 0)


class Pad(Indexed):
    """`np.pad`, with a (before, after) for each axis. The second input, a scalar, is the filling
    of the mode "constant"."""

    widths: tuple[tuple[int, int], ...] = ()
    mode: str = "constant"
    arity = (2, 2)

    def rule(self, x: Spec, filling: Spec) -> Result:
        modes = ("constant", "edge", "reflect", "symmetric", "wrap")
        require(self.mode in modes, f"mode is {self.mode!r}; use one of {', '.join(modes)}")
        require(
            len(self.widths) == len(x.shape) and all(min(pair) >= 0 for pair in self.widths),
            f"shape {x.shape} needs two widths of 0 or more for each axis, not {self.widths}",
        )
        require(filling.shape == (), f"the filling has shape {filling.shape}, not ()")
        sizes = list(zip(x.shape, map(sum, self.widths), strict=True))
        require(
            self.mode == "constant" or all(size or not added for size, added in sizes),
            f"shape {x.shape} has no values to repeat",
        )
        return Result(tuple(map(sum, sizes)), common_dtype((x, filling)))

    def numpy(self, x: Array, filling: Array) -> Any:
        options: Any = {"constant_values": filling} if self.mode == "constant" else {}
        return np.pad(x, self.widths, self.mode, **options) if x.ndim else x  # type: ignore[call-overload]

    def element(self, at: Place, x: Operand, filling: Operand) -> Expr:
        place, inside = [], literal(True, "bool")
        for index, size, (before, after) in zip(at, x.shape, self.widths, strict=True):
            own, is_own = (index - before).within(size)
            if self.mode == "constant":
                inside = inside & is_own
            elif self.mode != "edge" and before + after:
                period = {"wrap": size, "reflect": max(2 * size - 2, 1), "symmetric": 2 * size}
                phase = (index + -before % period[self.mode]) % period[self.mode]
                mirror = parameter(period[self.mode] - (self.mode == "symmetric"), "i32")
                ahead = phase.value < parameter(size, "i32")
                own = position(where(ahead, phase.value, mirror - phase.value), size)
            place.append(own)
        return where(inside, x[tuple(place)], filling[()])


class Windows(View):
    """Every run of `size` values along an axis, as a new last axis."""

    size: int = 1
    axis: int = 0

    def rule(self, x: Spec) -> Result:
        axis = axis_index(self.axis, x.shape)
        require(0 < self.size <= x.shape[axis], f"a window of {self.size} does not fit {x.shape}")
        shape = replaced(x.shape, axis, x.shape[axis] - self.size + 1)
        return Result((*shape, self.size), common_dtype([x]))

    def numpy(self, x: Array) -> Any:
        return np.lib.stride_tricks.sliding_window_view(x, self.size, self.axis)

    def element(self, at: Place, x: Operand) -> Expr:
        axis = axis_index(self.axis, x.shape)
        return x[replaced(at[:-1], axis, at[axis] + at[-1])]


class Require(Indexed):
    """The first input, an integer. Where the second is false, the run fails with `problem`."""

    problem: str = "out of range:"
    arity, keeps_places, checks = (2, 2), True, True

    def rule(self, x: Spec, holds: Spec) -> Result:
        require((holds.shape, holds.dtype) == (x.shape, "bool"), "needs a bool for each value")
        return Result(x.shape, common_dtype([x], INTEGERS))

    def numpy(self, x: Array, holds: Array) -> Array:
        if not holds.all():
            raise out_of_range(self.problem, int(x[~holds][0]), None)
        return x

    def element(self, at: Place, x: Operand, holds: Operand) -> Expr:
        return checked(x[at], holds[at], self.problem, None)
