"""How generated kernels walk their result, a vector at a time.

A result is cut into rows within which no operand's position needs a division. A task is a piece of
a row, and a vector is some adjacent values of that.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from trueno.backends.cpu.llvm.code import Code
from trueno.backends.cpu.llvm.printer import Parameters, Printer, Ramp, kind_in_memory
from trueno.backends.cpu.llvm.values import Value
from trueno.core.expr import Digit, Expr, Index, position
from trueno.core.numbers import ceil_div
from trueno.core.symbols import smaller
from trueno.quant.host import Shape

#: The most values of a row in one task.
_PIECE = 2048


def new_symbol() -> Expr:
    """For an integer that a loop of the kernel provides."""
    return Expr("symbol", "i32")


@dataclass(frozen=True)
class Vector:
    """The results from `first` on, of which `count` or more exist."""

    first: Value
    count: Value
    #: The flat place of each lane, in terms of the symbol in `known` and that of `ramp`.
    place: Index
    known: dict[Expr, Value]
    ramp: Ramp


@dataclass(frozen=True)
class RowWalk:
    """`size` results, in rows of `width`."""

    size: int
    width: int

    @classmethod
    def choose(cls, shape: Shape, lanes: int, reads: Callable[[Index], list[Index]]) -> "RowWalk":
        """With the most last axes that all operands walk evenly, if those fill half a vector.

        `reads` gives the places in the operands that the result at a flat place needs.
        """
        size = math.prod(shape)
        widths = {size, *(math.prod(shape[axis:]) for axis in range(len(shape)))}
        widest_first = sorted((n for n in widths if 2 * n >= lanes), reverse=True) or [size]
        *wider, narrowest = (cls(size, width) for width in widest_first)
        for walk in wider:
            column = new_symbol()
            if not _divides(reads(walk._place(new_symbol(), column)), column):
                return walk
        return narrowest

    @property
    def tasks(self) -> int:
        return self.size // self.width * ceil_div(self.width, _PIECE)

    @property
    def task_values(self) -> int:
        return smaller(self.width, _PIECE)

    def vectors(self, parameters: Parameters, task: Value) -> Iterator[Vector]:
        """A loop of the kernel, over those of one task."""
        code, width = parameters.code, parameters(self.width)
        row, start = task, code.number(0, "i64")
        if self.width > _PIECE:
            pieces = parameters(ceil_div(self.width, _PIECE))
            row, start = task // pieces, task % pieces * _PIECE
        row_symbol, column_symbol = new_symbol(), new_symbol()
        for at in code.range(start, width.min(start + _PIECE), code.lanes):
            yield Vector(
                first=row * width + at,
                count=width - at,
                place=self._place(row_symbol, column_symbol),
                known={row_symbol: row.to("i32")},
                ramp=Ramp(column_symbol, at, code.first_lanes(width - at, code.lanes)),
            )

    def _place(self, row: Expr, column: Expr) -> Index:
        return position(row, self.size // self.width) * self.width + position(column, self.width)


def _divides(indices: list[Index], symbol: Expr) -> bool:
    """Whether one takes a quotient or a remainder of something that has `symbol` in it.

    That may be inside an expression, as where a pad or an assignment clamps a place.
    """
    # Each with whether it lies within a digit.
    waiting: list[tuple[Index | Expr, bool]] = [(index, False) for index in indices]
    seen = set(waiting)
    while waiting:
        item, is_divided = waiting.pop()
        if item is symbol and is_divided:
            return True
        parts: list[tuple[Index | Expr, bool]]
        if isinstance(item, Index):
            atoms = (atom for atom, _ in item.terms)
            parts = [
                (x.base, True) if isinstance(x, Digit) else (x.expr, is_divided) for x in atoms
            ]
        elif item.op == "index":
            parts = [(item.value, is_divided)]
        else:
            parts = [(argument, is_divided) for argument in item.args]
        waiting += set(parts) - seen
        seen.update(parts)
    return False


def store_result(
    code: Code,
    name: str,
    at: Value,
    printer: Printer,
    result: Expr,
    count: Value | None,
    dtype: str | None = None,
) -> None:
    """A vector of which `count` lanes exist, or else a scalar. A small `dtype` must be given."""
    kind = kind_in_memory(dtype or result.dtype)
    out, value = code.buffer(name, kind) + at, printer(result).to(kind)
    if count is None:
        out[0] = value
    else:
        code.store(out, value.splat(code.lanes), count)
