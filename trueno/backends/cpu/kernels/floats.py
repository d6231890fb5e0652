"""The inner loops of products in float32. Each adds to `sums`, which is (tokens, a panel)."""

from functools import cache

from trueno.backends.cpu.kernels.weights import float_column
from trueno.backends.cpu.llvm.code import LINE_BYTES, Code, Routine
from trueno.backends.cpu.llvm.processor import Processor
from trueno.backends.cpu.llvm.values import Pointer, Value

#: More rows at once can fall into one set of the first cache, and evict each other.
MOST_ROWS_AT_ONCE = 8
#: After this many steps, a dot product's lanes are added up, which keeps it accurate.
_DOT_SPAN = 8192
_LINE_FLOATS = LINE_BYTES // 4
_AHEAD_FLOATS = 4 * _LINE_FLOATS


@cache
def float_sums(processor: Processor, dtype: str = "f32") -> Routine:
    """(left, its stride, right, steps, tokens, sums). `right` is (steps, a panel) of `dtype`."""
    code, panel = Code("floats", processor), processor.panel
    left, stride, right, steps, tokens, sums = code.arguments(
        "*f32", "i64", "*i8", "i64", "i64", "*f32"
    )
    done = code.variable(0, "i64")
    # As many tokens at once as the registers hold sums for, and then those that are left over.
    for height in (min(MOST_ROWS_AT_ONCE, processor.accumulators // 2), 2, 1):
        for token in code.range(done.value, tokens - (height - 1), height):
            rows = [left + (token + n) * stride for n in range(height)]
            totals = [code.variable(code.zeros(panel)) for _ in rows]
            for step in code.range(0, steps):
                values = float_column(code, dtype, right, step)
                for row, total in zip(rows, totals, strict=True):
                    total.value += values * row[step]
            for n, total in enumerate(totals):
                place = sums + (token + n) * panel
                place[0] = place.load(panel) + total.value
            done.value = token + height
    return code.finish()


@cache
def dot_products(processor: Processor) -> Routine:
    """(a vector, rows, their count, depth, sums): one token, with the steps as the lanes."""
    code, lanes = Code("dot_products", processor), processor.lanes
    vector, matrix, count, depth, sums = code.arguments("*f32", "*f32", "i64", "i64", "*f32")

    def add_span(first_row: Value, height: int, start: Value, end: Value) -> None:
        rows = [matrix + (first_row + n) * depth for n in range(height)]
        totals = [code.variable(code.zeros(lanes)) for _ in rows]
        whole_end = end - (end - start) % lanes
        for at in code.range(start, whole_end, lanes):
            values = (vector + at).load(lanes)
            for row, total in zip(rows, totals, strict=True):
                total.value += (row + at).load(lanes) * values
        is_left_over = code.first_lanes(end - whole_end, lanes)
        for n, (row, total) in enumerate(zip(rows, totals, strict=True)):
            last = (row + whole_end).load(lanes) * (vector + whole_end).load(lanes)
            sums[first_row + n] += (total.value + is_left_over.where(last, 0)).sum()

    done = code.variable(0, "i64")
    for height in (MOST_ROWS_AT_ONCE, 1):
        for row in code.range(done.value, count - (height - 1), height):
            for start in code.range(0, depth, _DOT_SPAN):
                add_span(row, height, start, (start + _DOT_SPAN).min(depth))
            done.value = row + height
    return code.finish()


@cache
def transpose(processor: Processor) -> Routine:
    """(rows, their stride, their count, steps, out): to (steps, a panel), a square at a time."""
    code, lanes = Code("transpose", processor), processor.lanes
    matrix, stride, count, steps, out = code.arguments("*f32", "i64", "i64", "i64", "*f32")
    for first in code.range(0, count.min(processor.panel), lanes):
        rows = [matrix + (first + n).min(count - 1) * stride for n in range(lanes)]
        for step in code.range(0, steps, lanes):
            square = [(row + step).load(lanes) for row in rows]
            for row in rows:
                (row + (step + _AHEAD_FLOATS)).prefetch()
            for n, values in enumerate(_transposed(square)):
                out[(step + n) * processor.panel + first] = values
    return code.finish()


def _transposed(square: list[Value]) -> list[Value]:
    """Interleaving the upper rows with the lower ones, log2(size) times, transposes a square."""
    size = len(square)
    interleaved = [lane // 2 + lane % 2 * size for lane in range(2 * size)]
    for _ in range(size.bit_length() - 1):
        pairs = zip(square[: size // 2], square[size // 2 :], strict=True)
        square = []
        for upper, lower in pairs:
            square += [upper.shuffle(x, lower) for x in (interleaved[:size], interleaved[size:])]
    return square


def prefetch_next_panel(code: Code, values: Pointer) -> None:
    """What the next panel needs of this row. Rows are too far apart for a processor to guess."""
    panel = code.processor.panel
    # A row need not start on a line, so this asks for each line's worth by its last value.
    for offset in range(0, panel, _LINE_FLOATS):
        (values + (panel + offset + _LINE_FLOATS - 1)).prefetch()
