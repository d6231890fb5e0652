"""Sorts along rows: by insertion where only the first few values are kept, and else by radix.

A few long rows of which only the values are wanted go to NumPy, whose sort works in vectors.
"""

from collections.abc import Callable, Mapping
from functools import cache

from trueno.backends.cpu.kernels.part import Arguments, NativePart, stored_kind
from trueno.backends.cpu.kernels.rows import row_store
from trueno.backends.cpu.llvm.code import Code, Routine
from trueno.backends.cpu.llvm.printer import computed
from trueno.backends.cpu.llvm.processor import Processor
from trueno.backends.cpu.llvm.values import BITS, Pointer, Value, lowest
from trueno.backends.cpu.reference import launch_meaning
from trueno.graph.node import TensorNode
from trueno.graph.op import Op
from trueno.graph.ops.reductions import order_key
from trueno.graph.ops.sorting import TopK
from trueno.kernels.lowering.part import Lower
from trueno.runtime.buffer import Buffer

_MOST_INSERTED = 128
#: NumPy's one thread sorts values about as fast as this many threads do by radix.
_THREADS_TO_MATCH_NUMPY = 5
_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS


def _store_row(code: Code, row: Value, x: Pointer, column_at: Callable[[Value], Value]) -> None:
    """`column_at` gives the column of the value that belongs at a place of the result."""
    k = code.integer("k")
    for n in code.range(0, k):
        column = column_at(n)
        code.buffer("order", "i32")[row * k + n] = column
        code.buffer("out", x.kind)[row * k + n] = x[column]


def _rising_key(code: Code, values: Value, largest: bool) -> Value:
    """An integer of the same width, which is smallest for the value that comes first."""
    key = computed(code, order_key, values)
    return ~key if largest else key


@cache
def _insertion_sort(processor: Processor, kind: str, largest: bool) -> Routine:
    """A task is a row. The best so far stay in order, and most vectors have none to add."""
    code, key_kind = Code("top_k", processor), f"i{BITS[kind]}"
    columns, k = code.integer("columns"), code.integer("k")
    # The best are in places 1 to k. The key in place 0 stops the search for a new one's place.
    keys, ids = code.local(key_kind, 1 + _MOST_INSERTED), code.local("i32", 1 + _MOST_INSERTED)

    def insert(key: Value, column: Value, last_place: Value) -> None:
        place = code.variable(last_place)
        with code.repeat(lambda: keys[place.value - 1] > key):
            keys[place.value], ids[place.value] = keys[place.value - 1], ids[place.value - 1]
            place.value -= 1
        keys[place.value], ids[place.value] = key, column

    for row in code.tasks():
        x = code.buffer("x", kind) + row * columns
        keys[0] = lowest(key_kind)
        for column in code.range(0, k):
            insert(_rising_key(code, x[column], largest), column, column + 1)
        for at in code.range(k, columns, code.lanes):
            candidates = _rising_key(code, (x + at).load(code.lanes), largest)
            with code.when((candidates < keys[k]).any()):
                for lane in code.range(0, (columns - at).min(code.lanes)):
                    key = candidates.lane(lane)
                    with code.when(key < keys[k]):
                        insert(key, at + lane, k)
        _store_row(code, row, x, lambda n: ids[n + 1])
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
        return _rising_key(code, values, largest) ^ lowest(key_kind)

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
        (values, order), rows = out, x.size // columns
        arguments: Arguments = {"x": x, "out": values, "order": order, "columns": columns}
        arguments["k"] = op.k
        kind = stored_kind(x)
        if op.k <= _MOST_INSERTED:
            kernel = _insertion_sort(self.processor, kind, op.largest)
        elif (
            op.only_values and not op.largest and min(rows, self.threads) < _THREADS_TO_MATCH_NUMPY
        ):
            launch_meaning(self.recorder, node, out, x)
            return
        else:
            kernel = _radix_sort(self.processor, kind, op.largest)
            arguments["keys"] = self.scratch_of(kind, 2 * x.size)
            arguments["ids"] = self.scratch_of("i32", 2 * x.size)
        self.launch(kernel, arguments, tasks=rows, task_values=columns)
