"""The kinds of right operand. Each knows how to add up a tile's sums for one panel of columns.

The left operand has a row for each token, in the buffer `left`, or as records in `records`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from trueno.backends.cpu.kernels.floats import (
    MOST_ROWS_AT_ONCE,
    dot_products,
    float_sums,
    prefetch_next_panel,
    transpose,
)
from trueno.backends.cpu.kernels.int8 import RECORD_WORDS, int8_sums
from trueno.backends.cpu.kernels.weights import row_bytes, unpack
from trueno.backends.cpu.llvm.code import Code
from trueno.backends.cpu.llvm.instructions import quotient
from trueno.backends.cpu.llvm.values import Pointer, Value, lowest

#: The steps of the sum that are fetched as float32 at once. They are whole blocks of any format.
FETCHED_STEPS = 512
#: Every convolution is given this many axes, of which the first may have the size 1.
CONV_AXES = 3
#: Up to this many tokens, reading a float32 matrix for each costs less than transposing it.
_MOST_DOT_TOKENS = 4


@dataclass(frozen=True)
class ProductTask:
    """Some tokens, times one panel of columns of one of the right operand's matrices."""

    #: The first token's row in the result and in the left operand, and the number of tokens.
    out_row: Value
    left_row: Value
    tokens: Value
    matrix: Value
    #: The first of the panel's columns, and how many the result has.
    column: Value
    columns: Value

    @property
    def right_row(self) -> Value:
        """Of a right operand that has a row for each column of the result."""
        return self.matrix * self.columns + self.column

    def left(self, code: Code) -> Pointer:
        return code.buffer("left") + self.left_row * code.integer("depth")

    def packed_panel(self, code: Code, dtype: str, right: Pointer) -> Pointer:
        return right.of("i8") + self.right_row * row_bytes(dtype, code.integer("depth"))


class Source(ABC):
    @abstractmethod
    def add(self, code: Code, right: Pointer, task: ProductTask, sums: Pointer) -> None:
        """Add to `sums`, which has a panel's values for each token."""


@dataclass(frozen=True)
class Int8(Source):
    """Packed weights, with the left operand as records."""

    dtype: str
    #: The tokens of every task, if they are few and known.
    unrolled_tokens: int | None

    def add(self, code: Code, right: Pointer, task: ProductTask, sums: Pointer) -> None:
        code.call(
            int8_sums(code.processor, self.dtype, self.unrolled_tokens),
            task.packed_panel(code, self.dtype, right),
            code.buffer("records", "i32") + task.left_row * RECORD_WORDS,
            code.integer("record_tokens"),
            code.integer("depth"),
            task.tokens,
            sums,
        )


class Fetched(Source):
    """It is brought into a small float32 array, a few hundred steps of the sum at a time."""

    @abstractmethod
    def fetch(
        self,
        code: Code,
        right: Pointer,
        task: ProductTask,
        first: Value,
        steps: Value,
        out: Pointer,
    ) -> None:
        """Fill `out` with a panel's values for each step from `first` on."""

    def add(self, code: Code, right: Pointer, task: ProductTask, sums: Pointer) -> None:
        depth = code.integer("depth")
        fetched = code.local("f32", FETCHED_STEPS * code.processor.panel)
        for first in code.range(0, depth, FETCHED_STEPS):
            steps, left = (depth - first).min(FETCHED_STEPS), task.left(code) + first
            self.fetch(code, right, task, first, steps, fetched)
            code.call(float_sums(code.processor), left, depth, fetched, steps, task.tokens, sums)


@dataclass(frozen=True)
class Packed(Fetched):
    """Packed weights, with the left operand as float32."""

    dtype: str

    def fetch(
        self,
        code: Code,
        right: Pointer,
        task: ProductTask,
        first: Value,
        steps: Value,
        out: Pointer,
    ) -> None:
        panel = task.packed_panel(code, self.dtype, right)
        code.call(unpack(code.processor, self.dtype), panel, first, steps, out)


@dataclass(frozen=True)
class Halves(Packed):
    """Weights of 16 bits. Few tokens wait for memory, so they multiply each as it arrives."""

    def add(self, code: Code, right: Pointer, task: ProductTask, sums: Pointer) -> None:
        with code.when(task.tokens > MOST_ROWS_AT_ONCE):
            super().add(code, right, task, sums)
        with code.when(task.tokens <= MOST_ROWS_AT_ONCE):
            depth, routine = code.integer("depth"), float_sums(code.processor, self.dtype)
            panel = task.packed_panel(code, self.dtype, right).of("i16")
            for first in code.range(0, depth, FETCHED_STEPS):
                steps, left = (depth - first).min(FETCHED_STEPS), task.left(code) + first
                weights = panel + first * code.processor.panel
                code.call(routine, left, depth, weights, steps, task.tokens, sums)


@dataclass(frozen=True)
class Columns(Fetched):
    """float32, as (matrices, depth, columns)."""

    def fetch(
        self,
        code: Code,
        right: Pointer,
        task: ProductTask,
        first: Value,
        steps: Value,
        out: Pointer,
    ) -> None:
        panel = code.processor.panel
        start = right + (task.matrix * code.integer("depth") + first) * task.columns + task.column
        for step in code.range(0, steps):
            row = start + step * task.columns
            prefetch_next_panel(code, row)
            out[step * panel] = row.load(panel)


@dataclass(frozen=True)
class Rows(Fetched):
    """float32, as (matrices, columns, depth)."""

    def add(self, code: Code, right: Pointer, task: ProductTask, sums: Pointer) -> None:
        with code.when(task.tokens > _MOST_DOT_TOKENS):
            super().add(code, right, task, sums)
        with code.when(task.tokens <= _MOST_DOT_TOKENS):
            depth, panel = code.integer("depth"), code.processor.panel
            rows, count = right + task.right_row * depth, (task.columns - task.column).min(panel)
            for token in code.range(0, task.tokens):
                vector, own_sums = task.left(code) + token * depth, sums + token * panel
                code.call(dot_products(code.processor), vector, rows, count, depth, own_sums)

    def fetch(
        self,
        code: Code,
        right: Pointer,
        task: ProductTask,
        first: Value,
        steps: Value,
        out: Pointer,
    ) -> None:
        depth = code.integer("depth")
        rows = right + task.right_row * depth + first
        code.call(transpose(code.processor), rows, depth, task.columns - task.column, steps, out)


@dataclass(frozen=True)
class Windows(Fetched):
    """A convolution's images: a column is a pixel of the result, and a step a channel and a tap."""

    transposed: bool

    def fetch(
        self,
        code: Code,
        right: Pointer,
        task: ProductTask,
        first: Value,
        steps: Value,
        out: Pointer,
    ) -> None:
        panel, taps, pixels = code.processor.panel, code.integer("taps"), code.integer("pixels")
        image = right + task.matrix * (code.integer("depth") // taps) * pixels
        places = self._places(code, task.column)
        exists = code.first_lanes(task.columns - task.column, panel)
        # A tap's offsets are the same in every channel, so the taps are the outer loop.
        for first_step in code.range(0, taps.min(steps)):
            offsets, inside = self._offsets(code, places, (first + first_step) % taps, exists)
            first_channel = image + (first + first_step) // taps * pixels
            # With a stride of 1 and as much padding as keeps the size, they are adjacent.
            start = inside.where(offsets - code.ramp(panel), lowest("i32")).largest()
            are_adjacent = (offsets.equals(start + code.ramp(panel)) | ~inside).all()

            def copy_channels(at: Value) -> None:
                skipped = code.variable(0, "i64")
                for step in code.range(first_step, steps, taps):
                    channel = first_channel + skipped.value
                    prefetch_next_panel(code, channel + start)
                    out[step * panel] = (channel + at).load(panel, inside)
                    skipped.value += pixels

            with code.when(are_adjacent):
                copy_channels(start)
            with code.when(~are_adjacent):
                copy_channels(offsets)

    def _places(self, code: Code, first_pixel: Value) -> dict[int, Value]:
        """The coordinates of a panel's pixels in the result, by axis, from the last one back."""
        rest, places = first_pixel.to("i32") + code.ramp(code.processor.panel), {}
        for axis in reversed(range(CONV_AXES)):
            size = code.integer(f"result{axis}").to("i32")
            outer = quotient(rest, size)
            places[axis] = rest - outer * size
            rest = outer
        return places

    def _offsets(
        self, code: Code, places: dict[int, Value], tap: Value, inside: Value
    ) -> tuple[Value, Value]:
        """Where each pixel finds that tap within a channel, and whether that is no padding."""
        offsets, axis_step, tap = code.number(0, "i32"), code.number(1, "i32"), tap.to("i32")
        for axis, place in places.items():
            size, window, stride, dilation, padding = (
                code.integer(f"{name}{axis}").to("i32")
                for name in ("size", "window", "stride", "dilation", "padding")
            )
            shift = tap % window * dilation - padding
            if self.transposed:
                at = quotient(place - shift, stride)
                inside &= (at * stride).equals(place - shift)
            else:
                at = place * stride + shift
            inside &= at.is_below(size)
            offsets += at * axis_step
            axis_step *= size
            tap //= window
        return offsets, inside
