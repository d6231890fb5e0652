"""Sorts along rows: by insertion where only the first few values are kept, and else by radix."""

from collections.abc import Callable, Mapping
from functools import cache

from trueno.backends.cpu.kernels.part import Arguments, NativePart, stored_kind
from trueno.backends.cpu.kernels.ranks import HIGHEST_RANK, LOWEST_RANK, id_of, ranks
from trueno.backends.cpu.kernels.rows import row_store
from trueno.backends.cpu.llvm.code import Code, Routine
from trueno.backends.cpu.llvm.printer import computed
from trueno.backends.cpu.llvm.processor import Processor
from trueno.backends.cpu.llvm.values import BITS, Pointer, Value, lowest
from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.graph.ops.reductions import order_key
from trueno.graph.ops.sorting import TopK
from trueno.kernels.lowering.part import Lower
from trueno.runtime.buffer import Buffer

_MOST_INSERTED = 128
#: The bits of a rank that come from its score.
_SCORE_BITS = -1 << 32
_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS


def _store_row(code: Code, row: Value, x: Pointer, column_at: Callable[[Value], Value]) -> None:
    """`column_at` gives the column of the value that belongs at a place of the result."""
    k = code.integer("k")
    for n in code.range(0, k):
        column = column_at(n)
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
            candidates = ranks(code, (x + at).load(code.lanes), at)
            if not largest:
                candidates ^= _SCORE_BITS
            with code.when((candidates > best[k]).any()):
                for lane in code.range(0, (columns - at).min(code.lanes)):
                    rank = candidates.lane(lane)
                    with code.when(rank > best[k]):
                        insert(rank)
        _store_row(code, row, x, lambda n: id_of(best[n + 1]))
    return code.finish()


@cache
def _radix_sort(processor: Processor, kind: str, largest: bool) -> Routine:
    """A task is a row. Each pass orders it by one byte of its keys, from the lowest byte up.

    `keys` and `ids` have room for each row twice, and a pass goes from one copy to the other.
    """
    code, key_kind = Code("sort", processor), f"i{BITS[kind]}"
    columns, places = code.integer("columns"), code.local("i32", _DIGITS)

    def key_of(values: Value) -> Value:
        """As an unsigned number, it rises through the result."""
        key = computed(code, order_key, values) ^ lowest(key_kind)
        return ~key if largest else key

    def count_digits(keys: Pointer, digit_of: Callable[[Value], Value]) -> None:
        for at in code.range(0, _DIGITS, code.lanes):
            places[at] = code.zeros(code.lanes, "i32")
        for n in code.range(0, columns):
            places[digit_of(keys[n])] += 1

    def counts_to_first_places() -> None:
        start = code.variable(0, "i32")
        for digit in code.range(0, _DIGITS):
            count = places[digit]
            places[digit] = start.value
            start.value += count

    for row in code.tasks():
        x = code.buffer("x", kind) + row * columns
        keys = code.buffer("keys", key_kind) + 2 * row * columns
        ids = code.buffer("ids", "i32") + 2 * row * columns
        row_store(code, keys, columns, lambda at: key_of((x + at).load(code.lanes)))
        row_store(code, ids, columns, lambda at: at.to("i32") + code.ramp(code.lanes))
        # Where the current copy starts: at 0, or at `columns`.
        current = code.variable(0, "i64")
        for shift in code.range(0, BITS[kind], _DIGIT_BITS):
            source, target = current.value, columns - current.value

            def digit_of(key: Value) -> Value:
                return (key >> shift.to(key_kind)) & (_DIGITS - 1)

            count_digits(keys + source, digit_of)
            with code.when(places[digit_of(keys[source])] < columns):  # Else all have that digit.
                counts_to_first_places()
                for n in code.range(source, source + columns):
                    key = keys[n]
                    counter = places + digit_of(key)
                    place = counter[0]
                    keys[target + place], ids[target + place] = key, ids[n]
                    counter[0] = place + 1
                current.value = target
        _store_row(code, row, x, lambda n: ids[current.value + n])
    return code.finish()


class SortingKernels(NativePart):
    def lowerings(self) -> Mapping[type[Op], Lower]:
        return {TopK: self._lower}

    def _lower(self, node: TensorNode, out: tuple[Buffer, Buffer], x: Buffer) -> None:
        op, columns = node.operation, x.shape[-1]
        values, order = out
        arguments: Arguments = {"x": x, "out": values, "order": order, "columns": columns}
        arguments["k"] = op.k
        kind = stored_kind(x)
        # A rank has 32 bits for a value.
        if op.k <= _MOST_INSERTED and BITS[kind] == 32:
            kernel = _insertion_sort(self.processor, kind, op.largest)
        else:
            kernel = _radix_sort(self.processor, kind, op.largest)
            arguments["keys"] = self.scratch_of(kind, 2 * x.size)
            arguments["ids"] = self.scratch_of("i32", 2 * x.size)
        self.launch(kernel, arguments, tasks=x.size // columns, task_values=columns)
