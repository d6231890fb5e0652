"""The kernels around a product's sums: what prepares the left operand, and the epilogue.

A product's task is a tile of tokens and a panel of columns. A table lists the tiles, so that one
kernel serves plain products, batches of them, convolutions and experts.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

from trueno.backends.cpu.kernels.rows import inverse_rms, reader, row_store
from trueno.backends.cpu.kernels.sums import RECORD_WORDS, Source, Tile, prefetch_next, write_record
from trueno.backends.cpu.kernels.weights import GROUP
from trueno.backends.cpu.llvm.code import KEPT_VARIANTS, Code, Routine
from trueno.backends.cpu.llvm.printer import applied
from trueno.backends.cpu.llvm.processor import Processor
from trueno.backends.cpu.llvm.values import Pointer, Value
from trueno.kernels.ir.function import Function

#: A row of the table: its first token in the result, how many it has, its first row in the left
#: operand, and its matrix in the right one.
TILE_WORDS = 4
MOST_TOKENS = 256


@dataclass(frozen=True)
class Epilogue:
    """Adds the first term if it `adds`, and applies `function` to that, a gate and the others."""

    #: For each term, whether it has a value for each column, and not one for all.
    terms: tuple[bool, ...] = ()
    adds: bool = False
    function: Function | None = None
    #: Whether a term has a row for each matrix, as the biases of experts do.
    by_matrix: bool = False

    def results(
        self, code: Code, name: str, tile: Tile, first: Value, inputs: Sequence[Pointer]
    ) -> Iterator[tuple[Value, Value]]:
        """Loops over the tile's tokens, and gives each one's result from the sums and the gate."""
        panel = code.processor.panel
        periods = [code.integer(f"{name}period{n}") for n in range(len(self.terms))]
        rows = [code.variable(tile.matrix if self.by_matrix else first % x) for x in periods]
        for token in code.range(0, tile.count):
            values, terms = [(sums + token * panel).load(panel) for sums in inputs], []
            for n, (is_wide, row, period) in enumerate(zip(self.terms, rows, periods, strict=True)):
                term = code.buffer(f"{name}term{n}")
                if is_wide:
                    term += row.value * tile.columns + tile.column
                    prefetch_next(code, term)
                terms.append(term.load(panel) if is_wide else term[row.value])
                if not self.by_matrix:
                    row.value = (row.value + 1 < period).where(row.value + 1, 0)
            if self.adds:
                values[0] += terms.pop(0)
            if self.function:
                values[0] = applied(code, self.function, values + terms)
            yield token, values[0].splat(panel)

    def store(
        self, code: Code, name: str, tile: Tile, first: Value, inputs: Sequence[Pointer]
    ) -> None:
        out = code.buffer(f"{name}out") + first * tile.columns + tile.column
        for token, result in self.results(code, name, tile, first, inputs):
            prefetch_next(code, out + token * tile.columns)
            code.store(out + token * tile.columns, result, tile.columns - tile.column)


@lru_cache(KEPT_VARIANTS)
def products(
    processor: Processor, sides: tuple[tuple[Source, Epilogue], ...], is_gated: bool
) -> Routine:
    """Of one left operand. If `is_gated`, the first only feeds the epilogue of the second.

    The names of the slots of side n start with "n.". It has the panels up to its `end`.
    """
    code, panel = Code("products", processor), processor.panel
    sums, gate = (code.local("f32", MOST_TOKENS * panel) for _ in range(2))
    panels = code.integer(f"{len(sides) - 1}.end")

    def add_up(n: int, tile: Tile, target: Pointer) -> None:
        for token in code.range(0, tile.count):
            target[token * panel] = code.number(0, "f32", panel)
        sides[n][0].add(code, code.buffer(f"{n}.right"), tile, target)

    for task in code.tasks():
        row = code.buffer("tiles", "i32") + task // panels * TILE_WORDS
        first, count, left, matrix = (row[n].to("i64") for n in range(TILE_WORDS))
        own, start = task % panels, code.number(0, "i64")
        for n in range(is_gated, len(sides)):
            end = code.integer(f"{n}.end")
            with code.when((count > 0) & (own >= start) & (own < end)):
                tile = Tile(
                    left, count, matrix, (own - start) * panel, code.integer(f"{n}.columns")
                )
                if is_gated:
                    add_up(0, tile, gate)
                    for token, result in sides[0][1].results(code, "0.", tile, first, [gate]):
                        gate[token * panel] = result
                add_up(n, tile, sums)
                sides[n][1].store(code, f"{n}.", tile, first, [sums, gate][: 1 + is_gated])
            start = end
    return code.finish()


@cache
def prepare(
    processor: Processor, norms: bool, gathers: bool, as_floats: bool, as_records: bool
) -> Routine:
    """A task makes a row of the left operand from that of `x`, or the one that `order` names."""
    code = Code("prepare", processor)
    depth = code.integer("depth")
    for token in code.tasks():
        x = code.buffer("x") + (code.buffer("order", "i32")[token] if gathers else token) * depth
        scale = inverse_rms(code, depth, reader(code, x)) if norms else None

        def values(
            at: Value, lanes: int = code.lanes, x: Pointer = x, scale: Value | None = scale
        ) -> Value:
            plain = (x + at).load(lanes)
            return (
                plain if scale is None else plain * scale * (code.buffer("gamma") + at).load(lanes)
            )

        if as_floats:
            row_store(code, code.buffer("left") + token * depth, depth, values)
        for at in code.range(0, depth, GROUP) if as_records else ():
            record = (at // GROUP * code.integer("record_tokens") + token) * RECORD_WORDS
            write_record(code, values(at, GROUP), code.buffer("records", "i32") + record)
    return code.finish()
