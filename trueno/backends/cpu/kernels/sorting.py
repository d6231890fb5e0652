"""Sorts along rows: by insertion where only the first few values are kept, and else by radix."""

from collections.abc import Mapping
from functools import cache

from trueno.backends.cpu.kernels.part import Arguments, NativePart, stored_kind
from trueno.backends.cpu.kernels.ranks import HIGHEST_RANK, LOWEST_RANK, id_of, ranks
from trueno.backends.cpu.kernels.rows import row_store
from trueno.backends.cpu.llvm.code import Code, Routine
from trueno.backends.cpu.llvm.processor import Processor
from trueno.backends.cpu.llvm.values import Pointer, Value
from trueno.core.dtypes import WIDE_TYPES
from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.graph.ops.sorting import TopK
from trueno.kernels.lowering.part import Lower
from trueno.runtime.buffer import Buffer

_MOST_INSERTED = 128
#: The bits of a rank that come from its score.
_SCORE_BITS = -1 << 32
_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS


def _ranks_at(code: Code, x: Pointer, at: Value, largest: bool) -> Value:
    """Of a vector of a row. The value that comes first in the result has the largest."""
    found = ranks(code, (x + at).load(code.lanes), at)
    return found if largest else found ^ _SCORE_BITS


def _store_row(code: Code, row: Value, x: Pointer, in_order: Pointer) -> None:
    """From the ranks of the results."""
    k = code.integer("k")
    for n in code.range(0, k):
        column = id_of(in_order[n])
        code.buffer("order", "i32")[row * k + n] = column
        code.buffer("out", x.kind)[row * k + n] = x[column]


@cache
def _insertion_sort(processor: Processor, kind: str, largest: bool) -> Routine:
    """A task is a row. The best so far stay in order, and most vectors have none to add."""
    code = Code("top_k", processor)
    columns, k = code.integer("columns"), code.integer("k")
    # The ranks are in places 1 to k. That in place 0 stops the search for a new one's place.
    best = code.local("i64", 1 + _MOST_INSERTED)

    def insert(rank: Value) -> None:
        place = code.variable(k)
        with code.repeat(lambda: best[place.value - 1] < rank):
            best[place.value] = best[place.value - 1]
            place.value -= 1
        best[place.value] = rank

    for row in code.tasks():
        x = code.buffer("x", kind) + row * columns
        best[0] = HIGHEST_RANK
        for n in code.range(1, k + 1):
            best[n] = LOWEST_RANK
        for at in code.range(0, columns, code.lanes):
            candidates = _ranks_at(code, x, at, largest)
            with code.when((candidates > best[k]).any()):
                for lane in code.range(0, (columns - at).min(code.lanes)):
                    rank = candidates.lane(lane)
                    with code.when(rank > best[k]):
                        insert(rank)
        _store_row(code, row, x, best + 1)
    return code.finish()


@cache
def _radix_sort(processor: Processor, kind: str, largest: bool) -> Routine:
    """A task is a row, whose ranks go back and forth between two rows of `ranks`.

    Each pass orders them by one byte of the score, from the lowest byte up, and is stable.
    """
    code = Code("sort", processor)
    columns, places = code.integer("columns"), code.local("i32", _DIGITS)

    def distribute(source: Pointer, target: Pointer, shift: int) -> None:
        def digit_of(rank: Value) -> Value:
            # With all but its sign inverted, a larger rank is a smaller unsigned number.
            return ((rank ^ HIGHEST_RANK) >> shift) & (_DIGITS - 1)

        for at in code.range(0, _DIGITS, code.lanes):
            places[at] = code.zeros(code.lanes, "i32")
        for n in code.range(0, columns):
            places[digit_of(source[n])] += 1
        # From the count of each digit to the place of its first rank.
        start = code.variable(0, "i32")
        for digit in code.range(0, _DIGITS):
            count = places[digit]
            places[digit] = start.value
            start.value += count
        for n in code.range(0, columns):
            rank = source[n]
            counter = places + digit_of(rank)
            place = counter[0]
            target[place] = rank
            counter[0] = place + 1

    for row in code.tasks():
        x = code.buffer("x", kind) + row * columns
        source = code.buffer("ranks", "i64") + 2 * row * columns
        target = source + columns
        row_store(code, source, columns, lambda at: _ranks_at(code, x, at, largest))
        for shift in range(32, 64, _DIGIT_BITS):
            distribute(source, target, shift)
            source, target = target, source
        _store_row(code, row, x, source)
    return code.finish()


class SortingKernels(NativePart):
    def lowerings(self) -> Mapping[type[Op], Lower]:
        return {TopK: self._lower}

    def supports(self, node: TensorNode) -> bool:
        """A rank has 32 bits for a value. NumPy sorts wider ones."""
        return node.dtype not in WIDE_TYPES

    def _lower(self, node: TensorNode, out: tuple[Buffer, Buffer], x: Buffer) -> None:
        op, columns = node.operation, x.shape[-1]
        values, order = out
        arguments: Arguments = {"x": x, "out": values, "order": order, "columns": columns}
        arguments["k"] = op.k
        if op.k <= _MOST_INSERTED:
            kernel = _insertion_sort(self.processor, stored_kind(x), op.largest)
        else:
            kernel = _radix_sort(self.processor, stored_kind(x), op.largest)
            arguments["ranks"] = self.scratch_of("i64", 2 * x.size)
        self.launch(kernel, arguments, tasks=x.size // columns, task_values=columns)
