"""Ops that give a tensor with some of its values replaced."""

from typing import Any

import numpy as np

from trueno.core.expr import Expr, Place, literal, where
from trueno.graph.op import Array, Indexed, Op, Operand
from trueno.graph.ops.indexing import Arange, CheckIndex
from trueno.graph.ops.sorting import TopK
from trueno.graph.rules import ANY, common_dtype, has_axes, integers, require
from trueno.graph.tensor import Tensor
from trueno.graph.value import Result, Spec, graph_behind

COMBINERS = {"add": np.add, "multiply": np.multiply, "maximum": np.maximum, "minimum": np.minimum}
#: Updates that each pass joins.
_RADIX = 4


class SetSlice(Indexed):
    """x, with the second input at a rising range of each axis."""

    ranges: tuple[range, ...] = ()
    arity = (2, 2)

    def rule(self, x: Spec, part: Spec) -> Result:
        require(
            len(self.ranges) == len(x.shape)
            and tuple(map(len, self.ranges)) == part.shape
            and all(
                kept.step > 0 and (not kept or 0 <= kept[0] <= kept[-1] < size)
                for kept, size in zip(self.ranges, x.shape, strict=True)
            ),
            f"shape {part.shape} does not go into {x.shape} at {self.ranges}",
        )
        return Result(x.shape, common_dtype((x, part)))

    def numpy(self, x: Array, part: Array) -> Array:
        result = x.copy()
        result[tuple(slice(kept.start, kept.stop, kept.step) for kept in self.ranges)] = part
        return result

    def element(self, at: Place, x: Operand, part: Operand) -> Expr:
        if not part.size:
            return x[at]
        place, inside = [], literal(True, "bool")
        for index, kept in zip(at, self.ranges, strict=True):
            offset, within = (index - kept.start).within(kept[-1] - kept.start + 1)
            place.append(offset // kept.step)
            inside = inside & within
            if kept.step > 1:
                inside = inside & (offset % kept.step).value.equals(0)
        return where(inside, part[tuple(place)], x[at])


class Scatter(Op):
    """x, with row indices[i] set to updates[i], or combined with it. The last to set a row wins.

    It sorts the indices and then gathers. That needs no atomics, so a run repeats its result.
    """

    #: "set", or one of `COMBINERS`.
    combine: str = "set"
    arity = (3, 3)

    def rule(self, x: Spec, indices: Spec, updates: Spec) -> Result:
        require(self.combine in ("set", *COMBINERS), f"cannot combine by {self.combine!r}")
        has_axes("x", x, 1)
        integers("indices", indices)
        CheckIndex(x.shape[0]).rule(indices)
        require(
            len(indices.shape) == 1 and updates.shape == indices.shape + x.shape[1:],
            f"x {x.shape} and indices {indices.shape} do not fit updates {updates.shape}",
        )
        return Result(x.shape, common_dtype((x, updates), ANY))

    def numpy(self, x: Array, indices: Array, updates: Array) -> Any:
        result, rows = x.copy(), CheckIndex(len(x)).numpy(indices)
        if self.combine == "set":
            result[rows] = updates
            return result
        # One term after another in float32 would drift, where the decomposition's tree does not.
        result = result.astype(np.float64) if x.dtype.kind == "f" else result
        COMBINERS[self.combine].at(result, rows, updates)
        return result.astype(x.dtype, copy=False)

    def decompose(self, x: Tensor, indices: Tensor, updates: Tensor) -> Any:
        if not updates.size:
            return x
        rows, order = TopK(indices.size, largest=False)(CheckIndex(len(x))(indices))
        column = (slice(None), *[None] * (x.ndim - 1))
        every_row = graph_behind(x).add(Arange((len(x),)), ())
        last = np.maximum(np.searchsorted(rows, every_row, "right") - 1, 0)
        is_hit = np.equal(rows[last], every_row)[column]
        if self.combine == "set":
            return np.where(is_hit, updates[order[last]], x)
        # A running total within each run of equal rows, whose last value is then the run's total.
        totals: Any = updates[order]
        join, reach = COMBINERS[self.combine], 1
        while reach < len(rows):
            earlier = totals
            for distance in range(reach, min(_RADIX * reach, len(rows)), reach):
                same = np.equal(_shifted(rows, distance, -1), rows)[column]
                totals = np.where(same, join(_shifted(earlier, distance, 0), totals), totals)
            reach *= _RADIX
        return np.where(is_hit, join(x, totals[last]), x)


def _shifted(x: Tensor, distance: int, filling: int) -> Any:
    widths = [(distance, 0), *[(0, 0)] * (x.ndim - 1)]
    return np.pad(x[:-distance], widths, constant_values=filling)
