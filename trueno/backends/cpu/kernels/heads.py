"""What happens to heads before attention: norms, rotation, and the write to the cache."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from trueno.backends.cpu.kernels.pages import Pages, page_of
from trueno.backends.cpu.kernels.sequences import check_starts, sequence_of
from trueno.backends.cpu.llvm.code import Code, Routine
from trueno.backends.cpu.llvm.printer import computed
from trueno.backends.cpu.llvm.processor import Processor
from trueno.backends.cpu.llvm.values import Pointer, Value
from trueno.graph.cache import (
    FIRST_ANGLE,
    PADDING,
    PAGE_TOKENS,
    POSITION,
    SPAN_FIRST,
    SPAN_LAST,
    Rotary,
)
from trueno.graph.ops.functions import cos, sin

#: Adding this to a float64 and taking it away again rounds to a whole number.
_ROUNDER = 1.5 * 2**52


@dataclass(frozen=True)
class Rotation:
    """What a kernel needs to know of a `Rotary`. The buffers `turns` and `axes` have the rest."""

    pairs: int = 0
    #: Whether a pair is (i, i + pairs), and not (2i, 2i + 1).
    is_neox: bool = False

    @classmethod
    def of(cls, rotary: Rotary) -> "Rotation":
        return cls(len(rotary.frequencies), rotary.style == "neox")

    def angles(self, code: Code, by_axis: Sequence[Value]) -> tuple[Pointer, Pointer]:
        """Cosines and sines. Whole turns come off in float64, where far positions stay exact."""
        cosines, sines = code.local("f32", self.pairs), code.local("f32", self.pairs)
        if self.pairs:
            for at in code.range(0, self.pairs, code.lanes):
                frequencies = (code.buffer("turns", "f64") + at).load(code.lanes)
                turns = frequencies * by_axis[0]
                for axis, position in enumerate(by_axis[1:], 1):
                    axes = (code.buffer("axes", "i32") + at).load(code.lanes)
                    turns = axes.equals(axis).where(frequencies * position, turns)
                whole_turns = (turns + _ROUNDER) - _ROUNDER
                angle = ((turns - whole_turns) * math.tau).to("f32")
                cosines[at] = computed(code, cos.formula, angle) * code.real("magnitude")
                sines[at] = computed(code, sin.formula, angle) * code.real("magnitude")
        return cosines, sines

    def rotate(self, code: Code, head: Pointer, cosines: Pointer, sines: Pointer) -> None:
        """In place."""
        if not self.pairs:
            return
        width = math.gcd(self.pairs, code.lanes)
        for at in code.range(0, self.pairs, width):
            c, s = (cosines + at).load(width), (sines + at).load(width)
            if self.is_neox:
                a, b = (head + at).load(width), (head + (at + self.pairs)).load(width)
                head[at] = a * c - b * s
                head[at + self.pairs] = a * s + b * c
            else:
                # (a, b) * (c, c) + (b, a) * (-s, s), for `width` pairs at once.
                both = (head + 2 * at).load(2 * width)
                swapped = both.shuffle([n ^ 1 for n in range(2 * width)])
                twice = [n // 2 for n in range(2 * width)]
                signs = code.vector([-1, 1] * width, "f32")
                head[2 * at] = both * c.shuffle(twice) + swapped * (s.shuffle(twice) * signs)


@cache
def rope(processor: Processor, rotation: Rotation) -> Routine:
    """A task is a row of `x`, all of whose values are in pairs."""
    code, head_dim = Code("rope", processor), 2 * rotation.pairs
    heads = code.integer("heads")
    for row in code.tasks():
        position = code.buffer("positions", "i32")[row % code.integer("tokens")].to("i64")
        code.report(~position.is_below(code.integer("limit")), code.integer("check"), position)
        angles = rotation.angles(code, [position])
        for head in code.range(row * heads, (row + 1) * heads):
            out = code.buffer("out") + head * head_dim
            _copy_head(code, code.buffer("x") + head * head_dim, out, head_dim)
            rotation.rotate(code, out, *angles)
    return code.finish()


@cache
def prepare_heads(
    processor: Processor,
    pages: Pages,
    rotation: Rotation,
    *,
    has_queries: bool,
    has_keys: bool,
    normed: frozenset[str] = frozenset(),
) -> Routine:
    """A task is a row. `q` goes to `queries`, with the scale, and `k` and `v` go into the cache.

    Those of the three that are in `normed` have their heads normalized first. `row_sequences`
    gets each row's sequence, and `first_seen` and `last_seen` the keys that its queries see. A row
    with which anything is wrong counts as padding there.
    """
    code, head_dim = Code("attention_store", processor), pages.head_dim
    staged = code.local("f32", head_dim)

    def copy(name: str, head: Value, target: Pointer, scale: Value | float = 1) -> None:
        norm = name if name in normed else None
        size = pages.value_dim if name == "v" else head_dim
        _copy_head(code, code.buffer(name) + head * size, target, size, norm, scale)

    for row in code.tasks():
        check_starts(code, row)
        sequence = sequence_of(code, row)
        position, page_number = _locate(code, row, sequence)
        code.buffer("row_sequences", "i32")[row] = sequence
        if has_queries:
            _note_seen_keys(code, row, position)
        with code.when(position >= 0):
            by_axis = [_place_column(code, row, FIRST_ANGLE + axis) for axis in range(3)]
            angles = rotation.angles(code, by_axis)
            if has_queries:
                heads = code.integer("heads")
                for head in code.range(0, heads):
                    query = code.buffer("queries") + (row * heads + head) * head_dim
                    copy("q", row * heads + head, query, code.real("scale"))
                    rotation.rotate(code, query, *angles)
            if has_keys:
                heads, token = code.integer("kv_heads"), position % PAGE_TOKENS
                for head in code.range(0, heads):
                    page = pages.page(code, head, page_number)
                    copy("k", row * heads + head, staged)
                    rotation.rotate(code, staged, *angles)
                    pages.store_key(code, page, token, staged)
                    if not pages.latent:
                        copy("v", row * heads + head, staged)
                        pages.store_value(code, page, token, staged)
    return code.finish()


def _copy_head(
    code: Code,
    x: Pointer,
    out: Pointer,
    head_dim: int,
    norm: str | None = None,
    scale: Value | float = 1,
) -> None:
    """With the RMS norm whose slots start with `norm`."""
    width = math.gcd(head_dim, code.lanes)
    if norm:
        squares = code.variable(code.zeros(width))
        for at in code.range(0, head_dim, width):
            values = (x + at).load(width)
            squares.value += values * values
        scale = scale / (squares.value.sum() / head_dim + code.real(f"{norm}_eps")).sqrt()
    for at in code.range(0, head_dim, width):
        gain = (code.buffer(f"{norm}_gamma") + at).load(width) if norm else 1
        out[at] = (x + at).load(width) * scale * gain


def _place_column(code: Code, row: Value, column: int) -> Value:
    """A row that has only a position has that in every column."""
    size = code.integer("place_size")
    return code.buffer("positions", "i32")[row * size + (size - 1).min(column)].to("i64")


def _note_seen_keys(code: Code, row: Value, position: Value) -> None:
    first = (position + 1 - code.integer("window")).max(0)
    sees_span = (position >= 0) & code.integer("sees_span").equals(1)
    span_first, span_last = (_place_column(code, row, n) for n in (SPAN_FIRST, SPAN_LAST))
    code.buffer("first_seen", "i32")[row] = sees_span.where(first.min(span_first), first)
    code.buffer("last_seen", "i32")[row] = sees_span.where(span_last, position)


def _locate(code: Code, row: Value, sequence: Value) -> tuple[Value, Value]:
    """A row's position, or that of padding if it must be left alone, and its page's number."""
    given = _place_column(code, row, POSITION)
    used_rows = code.buffer("starts", "i32")[code.integer("sequences")]
    position, page = code.variable(PADDING, "i64"), code.variable(0, "i64")
    with code.when((row < used_rows) & ~given.equals(PADDING)):
        fits = given.is_below(code.integer("table_pages") * PAGE_TOKENS)
        code.report(~fits, code.integer("position_check"), given)
        with code.when(fits):
            page.value, exists = page_of(code, sequence, given)
            position.value = exists.where(given, PADDING)
    return position.value, page.value
