"""A merge sort by ranks, in the IR. Runs keep only the `k` values that may still be wanted.

In each pass a thread takes one value, finds by bisection how many precede it in each of the runs
that its own merges with, and stores it at that rank. So every pass fills the chip, however few
the rows.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from trueno.core.expr import Expr, Index, call, literal, parameter, position, where, word_type
from trueno.core.numbers import ceil_div
from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.graph.ops.reductions import order_key
from trueno.graph.ops.sorting import TopK
from trueno.kernels.ir.generate import THREADS, counted
from trueno.kernels.ir.kernel import Kernel, Variable
from trueno.kernels.lowering.generated import launch
from trueno.kernels.lowering.part import Lower, Part
from trueno.runtime.buffer import Buffer

# Single values take one comparison each, so the first pass can merge many.
_FIRST_FAN, _FAN = 32, 4


@dataclass(frozen=True)
class _Runs:
    """A row of `length` values, as sorted runs of `span` that are each cut to `k`."""

    length: int
    span: int
    k: int

    @property
    def count(self) -> int:
        return ceil_div(self.length, self.span)

    @property
    def kept(self) -> int:
        return min(self.span, self.k)

    @property
    def stored(self) -> int:
        """Values in a row. Only its last run may be short."""
        whole = self.count - 1
        return whole * self.kept + min(self.kept, self.length - whole * self.span)


class Sorting(Part):
    def lowerings(self) -> Mapping[type[Op], Lower]:
        return {TopK: self._top_k}

    def _top_k(self, node: TensorNode, out: tuple[Buffer, Buffer], x: Buffer) -> None:
        rows, runs = x.size // x.shape[-1], _Runs(x.shape[-1], 1, node.operation.k)
        buffers = {"x": x}
        while True:
            merged = _Runs(runs.length, runs.span * (_FAN if runs.span > 1 else _FIRST_FAN), runs.k)
            made = out
            if merged.count > 1:
                shape = (rows, merged.stored)
                keys = self.recorder.scratch(shape, word_type(x.dtype))
                made = keys, self.recorder.scratch(shape, "i32")
            kernel = _merge(rows, runs, merged, x.dtype, node.operation.largest)
            used = {array.name for array in kernel.arrays}
            bound = buffers | {"out": made[0], "out_order": made[1]}
            launch(self.recorder, kernel, {name: b for name, b in bound.items() if name in used})
            if merged.count == 1:
                return
            runs, buffers = merged, {"x": x, "keys": made[0], "order": made[1]}


def _merge(rows: int, runs: _Runs, merged: _Runs, dtype: str, largest: bool) -> Kernel:
    """The first pass makes keys of x. The last stores values of x in place of keys."""
    is_first, is_last, fan = runs.span == 1, merged.count == 1, merged.span // runs.span
    kernel = Kernel("sort", THREADS, ceil_div(rows * runs.stored, THREADS))
    x = kernel.array("x", dtype, "read") if is_first or is_last else None
    keys = None if is_first else kernel.array("keys", word_type(dtype), "read")
    order = None if is_first else kernel.array("order", "i32", "read")
    out = kernel.array("out", dtype if is_last else word_type(dtype), "write")
    out_order = kernel.array("out_order", "i32", "write")

    def number(value: int) -> Expr:
        return parameter(value, "i32")

    def key_at(index: Index) -> Expr:
        if keys:
            return keys[index]
        assert x
        return ~order_key(x[index]) if largest else order_key(x[index])

    item, exists = counted(kernel.group * THREADS + kernel.thread, rows * runs.stored)
    with kernel.when(exists):
        row, place = item // runs.stored, item % runs.stored
        run, key = (place // runs.kept).value, kernel.fix(key_at(item))
        first_run = kernel.fix(run / number(fan) * number(fan))
        rank = Variable(kernel, literal(0, "i32"))
        end = call("min", first_run + number(fan), number(runs.count))
        with kernel.loop(first_run, end) as other:
            start = other * number(runs.kept)
            size = kernel.fix(call("min", number(runs.stored) - start, number(runs.kept)))
            before = Variable(kernel, literal(0, "i32"))
            with kernel.loop(number(-runs.kept.bit_length()), literal(0, "i32")) as minus_bits:
                probe = call("min", before.get() + (literal(1, "i32") << ~minus_bits), size)
                found = key_at(row * runs.stored + position(start + probe - 1, runs.stored))
                precedes = (found < key) | found.equals(key) & (start + probe <= place.value)
                before.set(where(precedes, probe, before.get()))
            rank.set(rank.get() + before.get())
        final = rank.get()
        with kernel.when(final < number(merged.kept)):
            slot = position(run / number(fan) * number(merged.kept) + final, merged.stored)
            source = order[item] if order else place.value
            value = x[row * runs.length + position(source, runs.length)] if x and is_last else key
            kernel.store(out, row * merged.stored + slot, [value])
            kernel.store(out_order, row * merged.stored + slot, [source])
    return kernel
