"""The kernels of products: one that prepares the left operand, and those that multiply.

A product's task is a tile of tokens and a panel of columns. A table lists the tiles, so that one
kernel serves plain products, batches of them, convolutions and experts.
"""

from functools import cache, lru_cache
from typing import Generic, NamedTuple, TypeVar

from trueno.backends.cpu.kernels.blocks import GROUP
from trueno.backends.cpu.kernels.epilogues import EpilogueWriter
from trueno.backends.cpu.kernels.floats import MOST_ROWS_AT_ONCE
from trueno.backends.cpu.kernels.int8 import RECORD_WORDS, write_record
from trueno.backends.cpu.kernels.rows import inverse_rms, reader, row_store
from trueno.backends.cpu.kernels.sources import FETCHED_STEPS, ProductTask, Source
from trueno.backends.cpu.llvm.code import KEPT_VARIANTS, Code, Routine, total
from trueno.backends.cpu.llvm.processor import Processor
from trueno.backends.cpu.llvm.values import Pointer, Value

T = TypeVar("T")

MOST_TILE_TOKENS = 256
#: Of a task of `vector_products`.
MOST_VECTOR_COLUMNS = 2048


class TileRow(NamedTuple, Generic[T]):
    """A row of the table `tiles`. The fields are those of `ProductTask`."""

    out_row: T
    left_row: T
    tokens: T
    matrix: T


TILE_WORDS = len(TileRow._fields)


class SideForm(NamedTuple):
    """One of the right operands of a launch, as far as the kernel's text depends on it."""

    source: Source
    epilogue: EpilogueWriter


def _read_tile(code: Code, number: Value) -> TileRow[Value]:
    words = code.buffer("tiles", "i32") + number * TILE_WORDS
    return TileRow(*(words[n].to("i64") for n in range(TILE_WORDS)))


@lru_cache(KEPT_VARIANTS)
def products(processor: Processor, sides: tuple[SideForm, ...]) -> Routine:
    """Of one left operand with several right ones, whose panels are numbered one after another.

    A side has the panels up to its slot `end`. A gate has none of its own: it is computed for each
    panel of the side after it.
    """
    code, panel = Code("products", processor), processor.panel
    sums = code.local("f32", MOST_TILE_TOKENS * panel)
    gate = code.local("f32", MOST_TILE_TOKENS * panel)

    def compute(side: SideForm, task: ProductTask, target: Pointer) -> None:
        for token in code.range(0, task.tokens):
            target[token * panel] = code.zeros(panel)
        side.source.add(code, code.buffer(f"{side.epilogue.name}_right"), task, target)
        side.epilogue.finish(code, task, target, gate)

    panels = code.integer("panels")
    for number in code.tasks():
        tile, own_panel = _read_tile(code, number // panels), number % panels
        start = code.number(0, "i64")
        for n, side in enumerate(sides):
            name, form = side.epilogue.name, side.epilogue.form
            if not form.stores:
                continue
            end = code.integer(f"{name}_end")
            with code.when((tile.tokens > 0) & (own_panel >= start) & (own_panel < end)):
                column = (own_panel - start) * panel
                task = ProductTask(*tile, column, code.integer(f"{name}_columns"))
                if form.gated:
                    compute(sides[n - 1], task, gate)
                compute(side, task, sums)
            start = end
    return code.finish()


@lru_cache(KEPT_VARIANTS)
def vector_products(processor: Processor, epilogue: EpilogueWriter) -> Routine:
    """For tiles of one token, and a right operand of (matrices, depth, columns).

    Such a product waits for memory, and a panel would read only one line of each row. So a task
    has `piece` columns, and streams through a few rows of them at a time.
    """
    code, panel, lanes = Code("vector_products", processor), processor.panel, processor.lanes
    depth, columns, piece, pieces = map(code.integer, ("depth", "columns", "piece", "pieces"))
    # The sums of each span of steps are added up by themselves, which keeps the total accurate.
    sums, span_sums = (code.local("f32", MOST_VECTOR_COLUMNS) for _ in range(2))

    def add_rows(vector: Pointer, rows: Pointer, step: Value, height: int, count: Value) -> None:
        factors = [vector[step + n].splat(lanes) for n in range(height)]
        starts = [rows + (step + n) * columns for n in range(height)]
        for at in code.range(0, count, lanes):
            terms = [(row + at).load(lanes) * x for row, x in zip(starts, factors, strict=True)]
            span_sums[at] = total([(span_sums + at).load(lanes), *terms])

    for number in code.tasks():
        tile, first = _read_tile(code, number // pieces), number % pieces * piece
        count = (columns - first).min(piece)
        vector = code.buffer("left") + tile.left_row * depth
        rows = code.buffer("right") + tile.matrix * depth * columns + first
        for at in code.range(0, count, panel):
            sums[at] = span_sums[at] = code.zeros(panel)
        for start in code.range(0, depth, FETCHED_STEPS):
            done, end = code.variable(start), (start + FETCHED_STEPS).min(depth)
            for height in (MOST_ROWS_AT_ONCE, 1):
                for step in code.range(done.value, end - (height - 1), height):
                    add_rows(vector, rows, step, height, count)
                    done.value = step + height
            for at in code.range(0, count, lanes):
                sums[at] = (sums + at).load(lanes) + (span_sums + at).load(lanes)
                span_sums[at] = code.zeros(lanes)
        for at in code.range(0, count, panel):
            epilogue.finish(code, ProductTask(*tile, first + at, columns), sums + at)
    return code.finish()


@cache
def prepare(
    processor: Processor, *, norms: bool, gathers: bool, as_floats: bool, as_records: bool
) -> Routine:
    """A task makes a row of the left operand from that of `x`, or the one that `order` names."""
    code = Code("prepare", processor)
    depth = code.integer("depth")
    for token in code.tasks():
        row = code.buffer("order", "i32")[token] if gathers else token
        x = code.buffer("x") + row * depth
        scale = inverse_rms(code, depth, reader(code, x)) if norms else None

        def values(at: Value, lanes: int) -> Value:
            if scale is None:
                return (x + at).load(lanes)
            return (x + at).load(lanes) * scale * (code.buffer("gamma") + at).load(lanes)

        if as_floats:
            left = code.buffer("left") + token * depth
            row_store(code, left, depth, lambda at: values(at, code.lanes))
        if as_records:
            for at in code.range(0, depth, GROUP):
                number = at // GROUP * code.integer("record_tokens") + token
                record = code.buffer("records", "i32") + number * RECORD_WORDS
                write_record(code, values(at, GROUP), record)
    return code.finish()
