"""The product of f64 matrices, in the IR.

A workgroup makes a 64 x 64 tile of the result, 8 steps of the depth at a time, from operands that
it stages in shared memory. Each of its 16 x 16 threads keeps 4 x 4 sums. A thread's rows and
columns lie 16 apart, so that neighbours load and store adjacent values.
"""

from collections.abc import Mapping
from itertools import product

from trueno.core.expr import Expr, Index, call, literal, parameter, position, where
from trueno.core.numbers import ceil_div
from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.graph.ops.products import DoubleMatmul
from trueno.kernels.ir.kernel import Array, Kernel, Variable
from trueno.kernels.lowering.generated import launch
from trueno.kernels.lowering.part import Lower, Part
from trueno.runtime.buffer import Buffer

_SIDE, _OWN, _STEPS = 16, 4, 8
_THREADS, _TILE = _SIDE * _SIDE, _SIDE * _OWN


class DoubleProducts(Part):
    def lowerings(self) -> Mapping[type[Op], Lower]:
        return {DoubleMatmul: self._lower}

    def _lower(self, node: TensorNode, out: Buffer, a: Buffer, b: Buffer) -> None:
        batch, rows, depth = a.shape
        kernel = _kernel(batch, rows, depth, b.shape[2])
        buffers = {"a": a, "b": b, "out": out}
        launch(self.recorder, kernel, buffers, iterations=ceil_div(depth, _STEPS))


class _Matrix:
    """One of a batch in `array`. Its kernel's text does not depend on its size."""

    def __init__(self, array: Array, number: Expr, rows: int, columns: int) -> None:
        self.array, self._number = array, number
        self._rows, self._columns = parameter(rows, "i32"), parameter(columns, "i32")

    def has(self, row: Expr, column: Expr) -> Expr:
        return (row < self._rows) & (column < self._columns)

    def place(self, row: Expr, column: Expr) -> Index:
        """The first of the array, if there is no such place."""
        flat = (self._number * self._rows + row) * self._columns + column
        return position(where(self.has(row, column), flat, 0), 2**31)

    def value_or_zero(self, row: Expr, column: Expr) -> Expr:
        return where(self.has(row, column), self.array[self.place(row, column)], 0)


def _kernel(batch: int, rows: int, depth: int, columns: int) -> Kernel:
    down, across = ceil_div(rows, _TILE), ceil_div(columns, _TILE)
    kernel = Kernel("double_matmul", _THREADS, batch * down * across)
    thread = kernel.thread.value
    strip, tile_column = _divmod(kernel.group.value, parameter(across, "i32"))
    number, tile_row = _divmod(strip, parameter(down, "i32"))
    top, left = tile_row * _TILE, tile_column * _TILE
    own_row, own_column = _divmod(thread, literal(_SIDE, "i32"))

    a = _Matrix(kernel.array("a", "f64", "read"), number, rows, depth)
    b = _Matrix(kernel.array("b", "f64", "read"), number, depth, columns)
    out = _Matrix(kernel.array("out", "f64", "write"), number, rows, columns)
    # (row, step) and (step, column).
    staged_a = kernel.array("staged_a", "f64", "shared", _TILE * _STEPS)
    staged_b = kernel.array("staged_b", "f64", "shared", _STEPS * _TILE)
    places = list(product(range(_OWN), repeat=2))
    sums = {place: Variable(kernel, literal(0, "f64")) for place in places}

    with kernel.loop(literal(0, "i32"), parameter(depth, "i32"), _STEPS) as first:
        for item in (thread + n for n in range(0, _TILE * _STEPS, _THREADS)):
            row, step = _divmod(item, literal(_STEPS, "i32"))
            kernel.store(staged_a, _staged(item), [a.value_or_zero(top + row, first + step)])
            step, column = _divmod(item, literal(_TILE, "i32"))
            kernel.store(staged_b, _staged(item), [b.value_or_zero(first + step, left + column)])
        kernel.barrier()
        totals = {place: sums[place].get() for place in places}
        for n in range(_STEPS):
            xs = [staged_a[_staged((own_row + i * _SIDE) * _STEPS + n)] for i in range(_OWN)]
            ys = [staged_b[_staged(own_column + (j * _SIDE + n * _TILE))] for j in range(_OWN)]
            totals = {(i, j): call("fma", xs[i], ys[j], totals[i, j]) for i, j in places}
        for place in places:
            sums[place].set(totals[place])
        kernel.barrier()

    for i, j in places:
        row, column = top + own_row + i * _SIDE, left + own_column + j * _SIDE
        with kernel.when(out.has(row, column)):
            kernel.store(out.array, out.place(row, column), [sums[i, j].get()])
    return kernel


def _divmod(value: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    quotient = value / divisor
    return quotient, value - quotient * divisor


def _staged(place: Expr) -> Index:
    return position(place, _TILE * _STEPS)
