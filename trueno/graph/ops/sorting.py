"""Order along the last axis. As in NumPy, a NaN is greater than every number."""

from typing import Any, Literal

import numpy as np

from trueno.core.expr import Expr, Place, call, literal, parameter, position, where
from trueno.graph.op import Array, Indexed, Op, Operand
from trueno.graph.ops.reductions import order_key
from trueno.graph.rules import ANY, common_dtype, has_axes, require
from trueno.graph.value import Result, Spec


class TopK(Op):
    """The `k` largest values in order, or the smallest, and their indices. Of equal values the
    first comes first, so the `k` of a whole row is a stable sort."""

    k: int = 1
    largest: bool = True
    #: A pass sets this where nothing reads the indices, which may then be anything.
    only_values: bool = False

    def rule(self, x: Spec) -> list[Result]:
        has_axes("x", x, 1)
        require(0 <= self.k <= x.shape[-1], f"k is {self.k}, but a row has {x.shape[-1]} values")
        shape = (*x.shape[:-1], self.k)
        return [Result(shape, common_dtype([x], ANY)), Result(shape, "i32")]

    def numpy(self, x: Array) -> tuple[Array, Array]:
        if self.only_values and not self.largest:
            values = np.sort(x)
            # That sort is not stable, which shows only in the signs of zeros.
            values[values == 0] = x[x == 0]
            values = values[..., : self.k]
            return values, np.broadcast_to(np.int32(0), values.shape)
        if self.largest:
            order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], stable=True)[..., ::-1]
        else:
            order = np.argsort(x, stable=True)
        order = order[..., : self.k]
        return np.take_along_axis(x, order, -1), order


class Searchsorted(Indexed):
    """Where each of the second input's values belongs in the first, a sorted vector."""

    side: Literal["left", "right"] = "left"
    arity = (2, 2)

    def rule(self, a: Spec, values: Spec) -> Result:
        require(self.side in ("left", "right"), f"side is {self.side!r}, not 'left' or 'right'")
        require(len(a.shape) == 1, f"a has shape {a.shape}, but must be a vector")
        common_dtype((a, values), ANY)
        return Result(values.shape, "i32")

    def numpy(self, a: Array, values: Array) -> Any:
        return np.searchsorted(a, values, self.side)

    def element(self, at: Place, a: Operand, values: Operand) -> Expr:
        wanted, size, count = order_key(values[at]), parameter(a.size, "i32"), literal(0, "i32")
        for bit in reversed(range(a.size.bit_length())):
            probe = call("min", count + (1 << bit), size)
            key = order_key(a[(position(probe - 1, a.size),)])
            count = where(key < wanted if self.side == "left" else key <= wanted, probe, count)
        return count
