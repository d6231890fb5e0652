"""The pages of a KV cache, and the kernel that rotates heads and stores them there.

A page has 16 tokens of one head: first the keys, with the tokens side by side, so that scores need
no sum across lanes; then the values, token by token. In q8_0 each half ends with its steps.
"""

import math
from dataclasses import dataclass
from functools import cache

from trueno.backends.cpu.llvm.code import Code, Routine
from trueno.backends.cpu.llvm.instructions import ROUNDER, from_half, to_half
from trueno.backends.cpu.llvm.printer import computed
from trueno.backends.cpu.llvm.processor import Processor
from trueno.backends.cpu.llvm.values import Pointer, Value, Whole
from trueno.graph.cache import PADDING, PAGE_TOKENS, Rotary
from trueno.graph.ops.functions import cos, sin
from trueno.quant.formats import FORMATS

_BLOCK = 32
_KINDS = {"f32": "f32", "f16": "i16", "q8_0": "i8"}


@dataclass(frozen=True)
class Pages:
    head_dim: int
    dtype: str

    @property
    def half_bytes(self) -> int:
        return FORMATS[self.dtype].nbytes((PAGE_TOKENS, self.head_dim))

    def page(self, code: Code, head: Value, number: Value) -> Pointer:
        index = head * code.integer("pool_pages") + number
        return code.buffer("cache", "i8") + index * (2 * self.half_bytes)

    def can_read(self, count: int) -> bool:
        """Whether `values` takes this count."""
        is_even = self.dtype != "q8_0" or not (count % _BLOCK and _BLOCK % count)
        return is_even and not self.head_dim % count

    def keys(self, code: Code, page: Pointer, dim: Value) -> Value:
        """One value of each of its keys."""
        stored = (page.of(_KINDS[self.dtype]) + dim * PAGE_TOKENS).load(PAGE_TOKENS)
        if self.dtype != "q8_0":
            return self._real(code, stored)
        return stored * from_half(
            code, (self._steps(page) + dim // _BLOCK * PAGE_TOKENS).load(PAGE_TOKENS)
        )

    def values(self, code: Code, page: Pointer, token: Value, first: Value, count: int) -> Value:
        half, at = page + self.half_bytes, token * self.head_dim + first
        stored = (half.of(_KINDS[self.dtype]) + at).load(count)
        if self.dtype != "q8_0":
            return self._real(code, stored)
        steps = (self._steps(half) + at // _BLOCK).load(max(count // _BLOCK, 1))
        return stored * from_half(code, steps).pick([n // _BLOCK for n in range(count)])

    def store(self, code: Code, page: Pointer, token: Value, head: Pointer, is_key: bool) -> None:
        half = page + (0 if is_key else self.half_bytes)
        items, width = half.of(_KINDS[self.dtype]), math.gcd(self.head_dim, _BLOCK)

        def place(index: Whole, count: int) -> Value:
            return token + index * PAGE_TOKENS if is_key else token * count + index

        for first in code.range(0, self.head_dim, width):
            stored = (head + first).load(width)
            if self.dtype == "q8_0":
                step = abs(stored).view("i32").reduce("smax").view("f32") / 127
                self._steps(half)[place(first // _BLOCK, self.head_dim // _BLOCK)] = to_half(
                    code, step
                )
                stored = (stored / step.max(1e-32) + ROUNDER).view("i32").to("i8")
            elif self.dtype == "f16":
                stored = to_half(code, stored)
            for n, part in enumerate(stored.split(1 if is_key else width)):
                items[place(first + n, self.head_dim)] = part

    def _real(self, code: Code, stored: Value) -> Value:
        return from_half(code, stored) if self.dtype == "f16" else stored

    def _steps(self, half: Pointer) -> Pointer:
        return (half + PAGE_TOKENS * self.head_dim).of("i16")


@dataclass(frozen=True)
class Turning:
    """What a kernel needs to know of a `Rotary`. Its frequencies are in the buffer `turns`."""

    pairs: int = 0
    is_neox: bool = False

    @classmethod
    def of(cls, rotary: Rotary) -> "Turning":
        return cls(len(rotary.frequencies), rotary.style == "neox")

    def angles(self, code: Code, position: Value) -> tuple[Pointer, Pointer]:
        """Cosines and sines. Whole turns come off in float64, where far positions stay exact."""
        tables = code.local("f32", self.pairs), code.local("f32", self.pairs)
        for at in code.range(0, self.pairs, code.lanes) if self.pairs else ():
            turns = (code.buffer("turns", "f64") + at).load(code.lanes) * position
            angle = ((turns - ((turns + 1.5 * 2**52) - 1.5 * 2**52)) * math.tau).to("f32")
            for table, function in zip(tables, (cos, sin), strict=True):
                table[at] = computed(code, function.formula, angle) * code.real("magnitude")
        return tables

    def turn(self, code: Code, head: Pointer, cosines: Pointer, sines: Pointer) -> None:
        width = math.gcd(self.pairs, code.lanes)
        for at in code.range(0, self.pairs, width) if self.pairs else ():
            c, s = (cosines + at).load(width), (sines + at).load(width)
            if self.is_neox:
                a, b = (head + at).load(width), (head + (at + self.pairs)).load(width)
                head[at], head[at + self.pairs] = a * c - b * s, a * s + b * c
                continue
            lanes, both = range(2 * width), (head + 2 * at).load(2 * width)
            c, s = (x.pick([n // 2 for n in lanes]) for x in (c, s))
            signs = code.vector([-1, 1] * width, "f32")
            head[2 * at] = both * c + both.pick([n ^ 1 for n in lanes]) * (s * signs)


@cache
def rope(processor: Processor, turning: Turning) -> Routine:
    """A task is a row of `x`, all of whose values are in pairs."""
    code, head_dim = Code("rope", processor), 2 * turning.pairs
    for row in code.tasks():
        position = code.buffer("positions", "i32")[row % code.integer("tokens")].to("i64")
        code.report(~position.is_below(code.integer("limit")), code.integer("check"), position)
        angles, heads = turning.angles(code, position), code.integer("heads")
        for head in code.range(row * heads, (row + 1) * heads):
            out = code.buffer("out") + head * head_dim
            _copy_head(code, code.buffer("x") + head * head_dim, out, head_dim, None, 1)
            turning.turn(code, out, *angles)
    return code.finish()


@cache
def store(processor: Processor, pages: Pages, turning: Turning, names: str, normed: str) -> Routine:
    """A task is a row of those of q, k and v in `names`. `normed` have their heads normalized.

    q goes to `queries`, with the scale. `seen` gets the row's sequence, and its position if all is
    well with it, or else that of padding.
    """
    code, head_dim = Code("attention_store", processor), pages.head_dim
    own = code.local("f32", head_dim)
    for row in code.tasks():
        position, page = _locate(code, row)
        with code.when(position >= 0):
            angles = turning.angles(code, position)
            for name in names:
                heads = code.integer("heads" if name == "q" else "kv_heads")
                for head in code.range(0, heads):
                    at = (row * heads + head) * head_dim
                    target = code.buffer("queries") + at if name == "q" else own
                    scale = code.real("scale") if name == "q" else 1
                    norm = name if name in normed else None
                    _copy_head(code, code.buffer(name) + at, target, head_dim, norm, scale)
                    if name != "v":
                        turning.turn(code, target, *angles)
                    if name != "q":
                        where = pages.page(code, head, page)
                        pages.store(code, where, position % PAGE_TOKENS, own, name == "k")
    return code.finish()


def _copy_head(
    code: Code, x: Pointer, out: Pointer, head_dim: int, norm: str | None, scale: Value | int
) -> None:
    width = math.gcd(head_dim, code.lanes)
    if norm:
        squares = code.variable(0, "f32", width)
        for at in code.range(0, head_dim, width):
            squares.value += (x + at).load(width) * (x + at).load(width)
        scale = scale / (squares.value.sum() / head_dim + code.real(f"{norm}_eps")).apply("sqrt")
    for at in code.range(0, head_dim, width):
        gain = (code.buffer(f"{norm}_gamma") + at).load(width) if norm else 1
        out[at] = (x + at).load(width) * scale * gain


def _locate(code: Code, row: Value) -> tuple[Value, Value]:
    """A row's position, or that of padding if it must be left alone, and its page."""
    starts, sequences = code.buffer("starts", "i32"), code.integer("sequences")
    check_starts(code, row)
    low, high = code.variable(0, "i64"), code.variable(sequences)
    with code.repeat(lambda: low.value + 1 < high.value):
        middle = (low.value + high.value) >> 1
        has_begun = starts[middle] <= row
        low.value, high.value = (
            has_begun.where(middle, low.value),
            has_begun.where(high.value, middle),
        )
    given = code.buffer("positions", "i32")[row].to("i64")
    position, page = code.variable(PADDING, "i64"), code.variable(0, "i64")
    with code.when((row < starts[sequences]) & ~given.equals(PADDING)):
        fits = given.is_below(code.integer("table_pages") * PAGE_TOKENS)
        code.report(~fits, code.integer("position_check"), given)
        with code.when(fits):
            page.value, exists = page_of(code, low.value, given)
            position.value = exists.where(given, PADDING)
    seen = code.buffer("seen", "i32") + 2 * row
    seen[0], seen[1] = low.value, position.value
    return position.value, page.value


def check_starts(code: Code, task: Value) -> None:
    """The first task does it, backwards, so that the first wrong one is reported."""
    starts, sequences = code.buffer("starts", "i32"), code.integer("sequences")
    for back in code.range(0, task.equals(0).where(sequences + 1, 0)):
        n = sequences - back
        start, most = starts[n], n.equals(0).where(0, code.integer("rows"))
        is_wrong = (start < starts[(n - 1).max(0)].max(0)) | (start > most)
        code.report(is_wrong, code.integer("start_check"), start)


def page_of(code: Code, sequence: Value, position: Value) -> tuple[Value, Value]:
    """A page that is safe to read, and whether it is the one that the table names."""
    entry = sequence * code.integer("table_pages") + position // PAGE_TOKENS
    page = code.buffer("pages", "i32")[entry].to("i64")
    exists = page.is_below(code.integer("pool_pages"))
    code.report(~exists, code.integer("page_check"), page)
    return exists.where(page, 0), exists
