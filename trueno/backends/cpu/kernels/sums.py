"""The inner loops of products: the sums for some tokens and one panel of columns of the result.

The left operand has a row for each token, and is read a scalar at a time. Each kind of right
operand is a `Source`, which brings its panel's columns side by side.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache

from trueno.backends.cpu.kernels.weights import GROUP, Block, Run, decode, float_column, unpack
from trueno.backends.cpu.llvm.code import LINE_BYTES, Code, Routine
from trueno.backends.cpu.llvm.instructions import ROUNDER, dot, quotient, takes_signed
from trueno.backends.cpu.llvm.processor import Processor
from trueno.backends.cpu.llvm.values import Pointer, Value
from trueno.core.numbers import ceil_div
from trueno.quant.formats import FORMATS

#: The words for 32 activations as int8: the levels, their step, and the sums of the values of the
#: first 16, the last 16 and all. They are stored by group, and then by token.
RECORD_WORDS = 12
_STEP, _SUMS = 8, 9
#: The columns of float32 that are brought side by side at once. Whole blocks of any format.
_DEPTH = 512
#: More rows at once can fall into one set of the first cache, and evict each other.
_HEIGHT = 8
CONV_AXES = 3


@dataclass(frozen=True)
class Tile:
    """`count` rows of the left operand from `left` on, times the right one's matrix `matrix`."""

    left: Value
    count: Value
    matrix: Value
    #: The first of the panel's columns, and how many the result has.
    column: Value
    columns: Value


class Source(ABC):
    @abstractmethod
    def add(self, code: Code, right: Pointer, tile: Tile, sums: Pointer) -> None:
        """Add to `sums`, which has a panel's values for each token."""


def write_record(code: Code, values: Value, record: Pointer) -> None:
    # Compared as integers, a NaN is the largest, and so reaches the step.
    peak = abs(values).view("i32").reduce("smax").view("f32")
    step, shifted = peak * (1 / 127), values * (peak > 1e-36).where(127 / peak, 0) + ROUNDER
    record.of("i8")[0] = shifted.view("i32").to("i8")
    first, last = (half.sum() * step for half in (shifted - ROUNDER).split(GROUP // 2))
    for word, value in enumerate((step, first, last, first + last), _STEP):
        record.of("f32")[word] = value


def _panel_of(code: Code, dtype: str, right: Pointer, tile: Tile) -> Pointer:
    form = FORMATS[dtype]
    row_bytes = code.integer("depth") // form.block_size * form.block_bytes
    return right.of("i8") + (tile.matrix * tile.columns + tile.column) * row_bytes


@dataclass(frozen=True)
class Int8(Source):
    """Packed weights, with the left operand as records."""

    dtype: str

    def add(self, code: Code, right: Pointer, tile: Tile, sums: Pointer) -> None:
        records = code.buffer("records", "i32") + tile.left * RECORD_WORDS
        sizes = code.integer("record_tokens"), code.integer("depth"), tile.count
        kernel = _int8(code.processor, self.dtype)
        code.call(kernel, _panel_of(code, self.dtype, right, tile), records, *sizes, sums)


@cache
def _int8(processor: Processor, dtype: str) -> Routine:
    """A group is decoded into registers once, and then meets every token."""
    code, form, panel = Code("int8", processor), FORMATS[dtype], processor.panel
    weights, records, stride, depth, tokens, sums = code.arguments(
        "*i8", "*i32", "i64", "i64", "i64", "*f32"
    )
    groups = form.block_size // GROUP
    share = ceil_div(form.block_bytes, groups)
    for number in code.range(0, depth // form.block_size):
        block = Block(code, weights + number * form.block_bytes * panel)
        for group in code.range(0, groups):
            block.prefetch(group * share, share)
            runs = [_for_dot(code, run) for run in decode(dtype, block, group)]
            first = records + (number * groups + group) * stride * RECORD_WORDS
            for token in code.range(0, tokens):
                record, own = first + token * RECORD_WORDS, sums + token * panel
                reals, total = record.of("f32"), own.load(panel)
                for half, run in enumerate(runs):
                    values = [record[4 * half + j] for j in range(len(run.words))]
                    part = dot(code, run.words, values, run.top).to("f32") * (
                        run.scale * reals[_STEP]
                    )
                    if run.minimum is not None:
                        part -= run.minimum * reals[_SUMS + (half if len(runs) > 1 else 2)]
                    total += part
                own[0] = total
    return code.finish()


def _for_dot(code: Code, run: Run) -> Run:
    """With levels that `dot` takes, and with its zero as part of its minimum."""
    if run.top is None and not takes_signed(code):
        run = Run([word ^ 0x80808080 for word in run.words], run.scale, 255, zero=128)
    return Run(run.words, run.scale, run.top, 0, run.scale * run.zero if run.zero else run.minimum)


class Floats(Source):
    """It is fetched as float32, a few hundred steps of the sum at a time."""

    @abstractmethod
    def fetch(
        self, code: Code, right: Pointer, tile: Tile, first: Value, steps: Value, block: Pointer
    ) -> None:
        """Fill `block` with a panel's values for each step from `first` on."""

    def add(self, code: Code, right: Pointer, tile: Tile, sums: Pointer) -> None:
        depth, block = code.integer("depth"), code.local("f32", _DEPTH * code.processor.panel)
        for first in code.range(0, depth, _DEPTH):
            steps, left = (
                (depth - first).min(_DEPTH),
                code.buffer("left") + tile.left * depth + first,
            )
            self.fetch(code, right, tile, first, steps, block)
            code.call(_floats(code.processor), left, depth, block, steps, tile.count, sums)


@cache
def _floats(processor: Processor, dtype: str = "f32") -> Routine:
    """`block` has a panel's values for each step."""
    code, panel = Code("floats", processor), processor.panel
    left, stride, block, steps, tokens, sums = code.arguments(
        "*f32", "i64", "*i8", "i64", "i64", "*f32"
    )
    done = code.variable(0, "i64")
    for height in (min(_HEIGHT, processor.accumulators // 2), 2, 1):
        for token in code.range(done.value, tokens - (height - 1), height):
            rows = [left + (token + n) * stride for n in range(height)]
            totals = [code.variable(0, "f32", panel) for _ in rows]
            for step in code.range(0, steps):
                values = float_column(code, dtype, block, step)
                for row, total in zip(rows, totals, strict=True):
                    total.value += values * row[step]
            for n, total in enumerate(totals):
                own = sums + (token + n) * panel
                own[0] = own.load(panel) + total.value
            done.value = token + height
    return code.finish()


@dataclass(frozen=True)
class Packed(Floats):
    dtype: str

    def fetch(
        self, code: Code, right: Pointer, tile: Tile, first: Value, steps: Value, block: Pointer
    ) -> None:
        weights = _panel_of(code, self.dtype, right, tile)
        code.call(unpack(code.processor, self.dtype), weights, first, steps, block)


@dataclass(frozen=True)
class Halves(Packed):
    """Weights of 16 bits. Few tokens wait for memory, so they multiply each as it arrives."""

    def add(self, code: Code, right: Pointer, tile: Tile, sums: Pointer) -> None:
        with code.when(tile.count > _HEIGHT):
            super().add(code, right, tile, sums)
        with code.when(tile.count <= _HEIGHT):
            depth, weights = code.integer("depth"), _panel_of(code, self.dtype, right, tile)
            for first in code.range(0, depth, _DEPTH):
                left = code.buffer("left") + tile.left * depth + first
                block = weights.of("i16") + first * code.processor.panel
                sizes = (depth - first).min(_DEPTH), tile.count
                code.call(_floats(code.processor, self.dtype), left, depth, block, *sizes, sums)


@dataclass(frozen=True)
class Columns(Floats):
    """(matrices, depth, columns)."""

    def fetch(
        self, code: Code, right: Pointer, tile: Tile, first: Value, steps: Value, block: Pointer
    ) -> None:
        panel = code.processor.panel
        start = right + (tile.matrix * code.integer("depth") + first) * tile.columns + tile.column
        for step in code.range(0, steps):
            row = start + step * tile.columns
            prefetch_next(code, row)
            block[step * panel] = row.load(panel)


def prefetch_next(code: Code, values: Pointer) -> None:
    """What the next panel needs of this row. Rows are too far apart for a processor to guess."""
    for offset in range(0, code.processor.panel, LINE_BYTES // 4):
        (values + (code.processor.panel + offset + 15)).prefetch()


@dataclass(frozen=True)
class Rows(Floats):
    """(matrices, columns, depth)."""

    def fetch(
        self, code: Code, right: Pointer, tile: Tile, first: Value, steps: Value, block: Pointer
    ) -> None:
        depth = code.integer("depth")
        start = right + (tile.matrix * tile.columns + tile.column) * depth + first
        code.call(
            _transpose(code.processor), start, depth, tile.columns - tile.column, steps, block
        )


@cache
def _transpose(processor: Processor) -> Routine:
    code, lanes = Code("transpose", processor), processor.lanes
    start, stride, count, steps, block = code.arguments("*f32", "i64", "i64", "i64", "*f32")
    zipped = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
    for first in code.range(0, count.min(processor.panel), lanes):
        rows = [start + (first + n).min(count - 1) * stride for n in range(lanes)]
        for step in code.range(0, steps, lanes):
            square = [(row + step).load(lanes) for row in rows]
            for row in rows:
                (row + (step + 64)).prefetch()
            for _ in range(lanes.bit_length() - 1):
                pairs = zip(square[: lanes // 2], square[lanes // 2 :], strict=True)
                square = [a.shuffle(zipped[n:][:lanes], b) for a, b in pairs for n in (0, lanes)]
            for n, values in enumerate(square):
                block[(step + n) * processor.panel + first] = values
    return code.finish()


@dataclass(frozen=True)
class Windows(Floats):
    """A convolution's images: a column is a pixel of the result, and a step a channel and a tap."""

    transposed: bool

    def fetch(
        self, code: Code, right: Pointer, tile: Tile, first: Value, steps: Value, block: Pointer
    ) -> None:
        panel, taps, pixels = code.processor.panel, code.integer("taps"), code.integer("pixels")
        channels = right + tile.matrix * (code.integer("depth") // taps) * pixels
        rest, places = tile.column.to("i32") + code.ramp(panel), []
        for axis in reversed(range(CONV_AXES)):
            size = code.integer(f"result{axis}").to("i32")
            places.append(rest - (above := quotient(rest, size)) * size)
            rest = above
        exists = code.first_lanes(tile.columns - tile.column, panel)
        for tap in code.range(0, taps.min(steps)):
            offsets, inside = self._offsets(code, places, (first + tap) % taps, exists)
            start = channels + (first + tap) // taps * pixels
            # With a stride of 1 and as much padding as keeps the size, they are adjacent.
            base = inside.where(offsets - code.ramp(panel), -(2**31)).reduce("smax")
            is_run = (offsets.equals(base + code.ramp(panel)) | ~inside).reduce("and")
            for condition, at in ((is_run, base), (~is_run, offsets)):
                with code.when(condition):
                    channel = code.variable(0, "i64")
                    for step in code.range(tap, steps, taps):
                        own = start + channel.value
                        prefetch_next(code, own + base)
                        block[step * panel] = (own + at).load(panel, inside)
                        channel.value += pixels

    def _offsets(
        self, code: Code, places: list[Value], tap: Value, inside: Value
    ) -> tuple[Value, Value]:
        """Where each pixel finds that tap within a channel, and whether that is no padding."""
        offsets, stride = code.number(0, "i32"), code.number(1, "i32")
        for axis, place in zip(reversed(range(CONV_AXES)), places, strict=True):
            size, window, step, dilation, padding = (
                code.integer(f"{name}{axis}").to("i32")
                for name in ("size", "window", "stride", "dilation", "padding")
            )
            shift, tap = (tap.to("i32") % window) * dilation - padding, tap.to("i32") // window
            at = quotient(place - shift, step) if self.transposed else place * step + shift
            inside &= at.is_below(size)
            if self.transposed:
                inside &= (at * step).equals(place - shift)
            offsets, stride = offsets + at * stride, stride * size
        return offsets, inside
