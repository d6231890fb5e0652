"""Running totals and scatters, which combine values one after another.

A GPU runs them as many parallel passes. One pass in order is far less work, and stays as accurate
because floats are combined as float64. A task has a piece of the columns, in all rows.
"""

import math
import operator
from collections.abc import Callable, Mapping
from functools import cache

from trueno.backends.cpu.kernels.part import Arguments, NativePart, stored_kind
from trueno.backends.cpu.llvm.code import Code, Routine
from trueno.backends.cpu.llvm.processor import Processor
from trueno.backends.cpu.llvm.values import Pointer, Value
from trueno.core.numbers import ceil_div
from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.graph.ops.indexing import INDEX_FAULT
from trueno.graph.ops.scans import Scan
from trueno.graph.ops.scatter import Scatter
from trueno.graph.rules import axis_index
from trueno.kernels.lowering.part import Lower
from trueno.runtime.buffer import Buffer

#: The most columns in one task.
_PIECE = 512
#: From the total so far and the next value. As in NumPy, a NaN on either side wins.
_COMBINERS: Mapping[str, Callable[[Value, Value], Value]] = {
    "set": lambda total, x: x,
    "add": operator.add,
    "multiply": operator.mul,
    "maximum": lambda total, x: x.is_nan().where(x, total.max(x)),
    "minimum": lambda total, x: x.is_nan().where(x, total.min(x)),
}


def _total_kind(kind: str, combine: str) -> str:
    """The kind in which totals are kept."""
    rounds = kind[0] == "f" and combine in ("add", "multiply")
    return "f64" if rounds else kind


@cache
def _scan_rows(processor: Processor, kind: str, combine: str) -> Routine:
    """Along the last axis. A task is a row, whose total stays in a register."""
    code = Code("scan", processor)
    length, total_kind = code.integer("length"), _total_kind(kind, combine)
    for row in code.tasks():
        x = code.buffer("x", kind) + row * length
        out = code.buffer("out", kind) + row * length
        out[0] = x[0]
        total = code.variable(x[0].to(total_kind))
        for step in code.range(1, length):
            total.value = _COMBINERS[combine](total.value, x[step].to(total_kind))
            out[step] = total.value
    return code.finish()


@cache
def _scan_columns(processor: Processor, kind: str, combine: str) -> Routine:
    """Along the middle axis of (matrices, length, columns)."""
    code = Code("scan", processor)
    length, columns, pieces = map(code.integer, ("length", "columns", "pieces"))
    totals = code.local(_total_kind(kind, combine), _PIECE)
    for task in code.tasks():
        matrix, first = task // pieces, task % pieces * _PIECE
        count = (columns - first).min(_PIECE)
        for step in code.range(0, length):
            start = (matrix * length + step) * columns + first
            for at in code.range(0, count, code.lanes):
                x = (code.buffer("x", kind) + start + at).load(code.lanes).to(totals.kind)
                combined = _COMBINERS[combine]((totals + at).load(code.lanes), x)
                total = step.equals(0).where(x, combined)
                totals[at] = total
                code.store(code.buffer("out", kind) + start + at, total.to(kind), count - at)
    return code.finish()


@cache
def _scatter(processor: Processor, kind: str, combine: str, lanes: int) -> Routine:
    """The rows of `x` are copied to `totals`, updated there, and then rounded into `out`.

    Totals that need no wider kind are kept in `out` itself.
    """
    code = Code("scatter", processor)
    rows, columns = code.integer("rows"), code.integer("columns")
    out, total_kind = code.buffer("out", kind), _total_kind(kind, combine)
    totals = out if total_kind == kind else code.buffer("totals", total_kind)

    def update(target: Pointer, source: Pointer, count: Value, how: str) -> None:
        for at in code.range(0, count, lanes):
            x = (source + at).load(lanes).to(target.kind)
            total = _COMBINERS[how]((target + at).load(lanes), x)
            code.store(target + at, total, count - at)

    for task in code.tasks():
        first = task * _PIECE
        count = (columns - first).min(_PIECE) if lanes > 1 else code.number(1, "i64")

        def piece(matrix: Pointer, row: Value) -> Pointer:
            return matrix + (row * columns + first)

        for row in code.range(0, rows):
            update(piece(totals, row), piece(code.buffer("x", kind), row), count, "set")
        for n in code.range(0, code.integer("updates_count")):
            index = code.buffer("indices", "i32")[n].to("i64")
            row = (index < 0).where(index + rows, index)
            exists = row.is_below(rows)
            code.report(~exists, code.integer("check"), index)
            with code.when(exists):
                update(piece(totals, row), piece(code.buffer("updates", kind), n), count, combine)
        if totals is not out:
            for row in code.range(0, rows):
                update(piece(out, row), piece(totals, row), count, "set")
    return code.finish()


class AccumulatingKernels(NativePart):
    def lowerings(self) -> Mapping[type[Op], Lower]:
        return {Scan: self._scan, Scatter: self._scatter}

    def _scan(self, node: TensorNode, out: Buffer, x: Buffer) -> None:
        op: Scan = node.operation
        axis = axis_index(op.axis, x.shape)
        matrices, length = math.prod(x.shape[:axis]), x.shape[axis]
        columns = math.prod(x.shape[axis + 1 :])
        pieces = ceil_div(columns, _PIECE)
        write = _scan_rows if columns == 1 else _scan_columns
        self.launch(
            write(self.processor, stored_kind(x), op.ufunc.__name__),
            {"x": x, "out": out, "length": length, "columns": columns, "pieces": pieces},
            tasks=matrices * pieces,
            task_values=length * min(columns, _PIECE),
        )

    def _scatter(
        self, node: TensorNode, out: Buffer, x: Buffer, indices: Buffer, updates: Buffer
    ) -> None:
        combine, kind = node.operation.combine, stored_kind(x)
        if x.dtype == "bool" and combine == "add":
            combine = "maximum"  # The sum of truths is whether any holds.
        rows, columns = x.shape[0], math.prod(x.shape[1:])
        arguments: Arguments = {
            "x": x,
            "out": out,
            "indices": indices,
            "updates": updates,
            "totals": self.scratch_of(_total_kind(kind, combine), x.size),
            "rows": rows,
            "columns": columns,
            "updates_count": indices.size,
            "check": self.recorder.check(INDEX_FAULT, rows),
        }
        lanes = 1 if columns == 1 else self.processor.lanes
        self.launch(
            _scatter(self.processor, kind, combine, lanes),
            arguments,
            tasks=ceil_div(columns, _PIECE),
            task_values=(rows + indices.size) * min(columns, _PIECE),
        )
