"""Packed weights on the CPU: their order, and the one decoder of each format.

A matrix is cut into panels of `Processor.panel` rows. A panel keeps GGUF's blocks and fields as
they are, but stores each item (a byte, a half or a word) of all its rows side by side. So a lane
is a row, a panel is read from start to end, and no sum ever crosses lanes.

A decoder gives a *group* of 32 columns as eight words, where word j has a byte for each of the
columns 4j to 4j + 3. The group's number within its block is a Python int or a `Value`.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from trueno.backends.cpu.llvm.code import LINE_BYTES, Code, Routine
from trueno.backends.cpu.llvm.instructions import from_half, lookup
from trueno.backends.cpu.llvm.processor import Processor
from trueno.backends.cpu.llvm.values import BITS, Integer, Pointer, Value
from trueno.quant.codebook_planes import codebook
from trueno.quant.formats import FORMATS

GROUP = 32
_NIBBLES, _CRUMBS, _BITS = 0x0F0F0F0F, 0x03030303, 0x01010101
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
#: How far ahead of its reader a panel is requested, for each level of cache. The second covers the
#: latency of memory. With the first as well, GEMV reads up to 15% faster.
_AHEAD_BYTES = {2: 8192, 1: 4096}


@dataclass(frozen=True)
class Run:
    """16 or 32 columns, whose weights are scale * (level - zero) - minimum."""

    words: Sequence[Value]
    scale: Value
    #: The largest level, or None if levels are signed bytes.
    top: int | None = None
    zero: int = 0
    minimum: Value | None = None


@dataclass(frozen=True)
class Block:
    """One block of every row of a panel. Offsets are those within GGUF's block, in bytes."""

    code: Code
    start: Pointer

    def at(self, offset: Integer, kind: str = "i8") -> Pointer:
        return (self.start + offset * self.code.processor.panel).of(kind)

    def item(self, offset: Integer, kind: str = "i8", signed: bool = False) -> Value:
        return self.at(offset, kind).load(self.code.processor.panel).to("i32", signed)

    def word(self, offset: Integer) -> Value:
        return self.item(offset, "i32")

    def half(self, offset: Integer) -> Value:
        return from_half(self.code, self.at(offset, "i16").load(self.code.processor.panel))

    def fields(self, offset: Integer, shift: Integer, mask: int, count: int = 8) -> list[Value]:
        return [self.word(offset + 4 * j) >> _small(shift) & mask for j in range(count)]

    def nibbles(self, offset: Integer) -> list[Value]:
        """Sixteen bytes, with the first columns in their low halves."""
        return self.fields(offset, 0, _NIBBLES, 4) + self.fields(offset, 4, _NIBBLES, 4)

    def prefetch(self, offset: Integer, count: int) -> None:
        for level, ahead in _AHEAD_BYTES.items():
            for line in range(0, count * self.code.processor.panel, LINE_BYTES):
                (self.at(offset) + (ahead + line)).prefetch(level)


def _small(number: Integer) -> Integer:
    """So that a counter does not widen the words that it meets."""
    return number.to("i32") if isinstance(number, Value) else number


def _with(low: Sequence[Value], high: Sequence[Value], shift: int) -> list[Value]:
    return [a | b << shift for a, b in zip(low, high, strict=True)]


def _halves(
    words: Sequence[Value], scale: Callable[[int], Value], top: int | None = None, zero: int = 0
) -> list[Run]:
    return [Run(words[4 * h : 4 * h + 4], scale(h), top, zero) for h in range(2)]


def _five_bits(b: Block, offset: int) -> list[Value]:
    return _with(b.nibbles(offset + 4), [b.word(offset) >> j & _BITS for j in range(8)], 4)


def _q2_k(b: Block, g: Integer) -> list[Run]:
    scales = [b.item(2 * g + h) for h in range(2)]
    words = b.fields(16 + 32 * (g >> 2), 2 * (g & 3), _CRUMBS)
    runs = _halves(words, lambda h: b.half(80) * (scales[h] & 15), 3)
    return [replace(x, minimum=b.half(82) * (s >> 4)) for x, s in zip(runs, scales, strict=True)]


def _q3_k(b: Block, g: Integer) -> list[Run]:
    def scale(h: int) -> Value:
        low = b.item(96 + 2 * (g & 3) + h) >> _small(g & 4) & 15
        high = b.item(104 + 2 * (g & 1) + h) >> _small(g & 6) & 3
        return b.half(108) * ((low | high << 4) - 32)

    crumbs = b.fields(32 + 32 * (g >> 2), 2 * (g & 3), _CRUMBS)
    return _halves(_with(crumbs, b.fields(0, g, _BITS), 2), scale, 7, zero=4)


def _k_run(b: Block, g: Integer, words: Sequence[Value], top: int) -> list[Run]:
    """Scales and minimums take six bits. Those of the last four groups are in two pieces."""
    is_early, rest = b.code.number(g, "i64") < 4, b.item(12 + (g & 3))
    scale, minimum = (
        is_early.where(first & 63, low | first >> 6 << 4)
        for first, low in ((b.item(4 + (g & 3)), rest & 15), (b.item(8 + (g & 3)), rest >> 4))
    )
    return [Run(words, b.half(0) * scale, top, minimum=b.half(2) * minimum)]


def _k_nibbles(b: Block, offset: int, g: Integer) -> list[Value]:
    return b.fields(offset + 32 * (g >> 1), 4 * (g & 1), _NIBBLES)


def _q5_k(b: Block, g: Integer) -> list[Run]:
    return _k_run(b, g, _with(_k_nibbles(b, 48, g), b.fields(16, g, _BITS), 4), 31)


def _q6_k(b: Block, g: Integer) -> list[Run]:
    low = b.fields(64 * (g >> 2) + 32 * (g & 1), 2 * (g & 2), _NIBBLES)
    words = _with(low, b.fields(128 + 32 * (g >> 2), 2 * (g & 3), _CRUMBS), 4)
    return _halves(words, lambda h: b.half(208) * b.item(192 + 2 * g + h, signed=True), 63, 32)


def _iq4(b: Block, offset: Integer, scale: Value) -> list[Run]:
    return [Run([lookup(b.code, _IQ4_LEVELS, word) for word in b.nibbles(offset)], scale)]


def _iq4_xs(b: Block, g: Integer) -> list[Run]:
    low, high = b.item(4 + (g >> 1)) >> _small(4 * (g & 1)), b.item(2, "i16") >> _small(2 * g)
    return _iq4(b, 8 + 16 * g, b.half(0) * ((low & 15 | (high & 3) << 4) - 32))


def _mxfp4(b: Block, g: Integer) -> list[Run]:
    """The levels are doubled to be whole, so the power of two is halved."""
    power, levels = b.item(0), [level + 12 for level in _FP4_LEVELS]
    scale = (power < 2).where(0x200000 << power, power - 1 << 23).view("f32")
    return [Run([lookup(b.code, levels, word) for word in b.nibbles(1)], scale, 24, zero=12)]


def _signed(b: Block, dtype: str, codes: Sequence[Value], signs: Sequence[Value]) -> list[Value]:
    """Rows of the codebook, four or eight of them, with a byte of signs for eight columns."""
    table, width, words = b.code.table(codebook(dtype), "i32"), 8 // len(codes), []
    for j in range(8):
        sizes = (table + (codes[j // width] * width + j % width)).load(codes[0].lanes)
        minus = (signs[j // 2] >> 4 * (j % 2) & 15) * 0x204081 & _BITS
        words.append((sizes ^ minus * 255) + minus)
    return words


def _even(sevens: Value) -> Value:
    """The eighth sign makes the count of minus signs even."""
    return sevens & 127 | (sevens & 127).apply("ctpop") << 7 & 128


def _xxs(b: Block, dtype: str, codes: Sequence[Value], rest: Value, unit: float) -> list[Run]:
    words = _signed(b, dtype, codes, [_even(rest >> 7 * n) for n in range(4)])
    return [Run(words, b.half(0) * ((rest >> 28).to("f32") + 0.5) * unit)]


def _iq2(b: Block, words: Sequence[Value], scales: Value) -> list[Run]:
    return _halves(words, lambda h: b.half(0) * ((scales >> 4 * h & 15).to("f32") + 0.5) * 0.25)


def _iq2_xxs(b: Block, g: Integer) -> list[Run]:
    codes = [b.word(2 + 8 * g) >> 8 * n & 255 for n in range(4)]
    return _xxs(b, "iq2_xxs", codes, b.word(6 + 8 * g), 0.25)


def _iq2_xs(b: Block, g: Integer) -> list[Run]:
    both = [b.item(2 + 8 * g + 2 * n, "i16") for n in range(4)]
    words = _signed(b, "iq2_xs", [x & 511 for x in both], [_even(x >> 9) for x in both])
    return _iq2(b, words, b.item(66 + g))


def _iq2_s(b: Block, g: Integer) -> list[Run]:
    codes = [b.item(2 + 4 * g + n) | (b.item(66 + g) >> 2 * n & 3) << 8 for n in range(4)]
    words = _signed(b, "iq2_s", codes, [b.item(34 + 4 * g + n) for n in range(4)])
    return _iq2(b, words, b.item(74 + g))


def _iq3_xxs(b: Block, g: Integer) -> list[Run]:
    return _xxs(b, "iq3_xxs", [b.item(2 + 8 * g + j) for j in range(8)], b.word(66 + 4 * g), 0.5)


def _iq3_s(b: Block, g: Integer) -> list[Run]:
    codes = [b.item(2 + 8 * g + j) | (b.item(66 + g) >> j & 1) << 8 for j in range(8)]
    words = _signed(b, "iq3_s", codes, [b.item(74 + 4 * g + n) for n in range(4)])
    return [Run(words, b.half(0) * (1 + 2 * (b.item(106 + (g >> 1)) >> _small(4 * (g & 1)) & 15)))]


@dataclass(frozen=True)
class Layout:
    #: A block's items as `struct` spells them: B is a byte, H a half and I a word.
    items: str
    decode: Callable[[Block, Integer], list[Run]] | None = None
    #: A word with a bit for each column, which is stored with that of 4j + b as bit j of byte b.
    fifth_bits: int | None = None


LAYOUTS = {
    "f16": Layout("H"),
    "bf16": Layout("H"),
    "q4_0": Layout("H4I", lambda b, g: [Run(b.nibbles(2), b.half(0), 15, zero=8)]),
    "q4_1": Layout("2H4I", lambda b, g: [Run(b.nibbles(4), b.half(0), 15, minimum=-b.half(2))]),
    "q5_0": Layout("H5I", lambda b, g: [Run(_five_bits(b, 2), b.half(0), 31, zero=16)], 2),
    "q5_1": Layout("2H5I", lambda b, g: [Run(_five_bits(b, 4), b.half(0), 31, 0, -b.half(2))], 4),
    "q8_0": Layout("H8I", lambda b, g: [Run(b.fields(2, 0, -1), b.half(0))]),
    "iq4_nl": Layout("H4I", lambda b, g: _iq4(b, 2, b.half(0))),
    "mxfp4": Layout("B4I", _mxfp4),
    "q2_k": Layout("16B16I2H", _q2_k),
    "q3_k": Layout("24I12BH", _q3_k),
    "q4_k": Layout("2H12B32I", lambda b, g: _k_run(b, g, _k_nibbles(b, 16, g), 15)),
    "q5_k": Layout("2H12B40I", _q5_k),
    "q6_k": Layout("48I16BH", _q6_k),
    "iq4_xs": Layout("2H4B32I", _iq4_xs),
    "iq2_xxs": Layout("H16I", _iq2_xxs),
    "iq2_xs": Layout("33H8B", _iq2_xs),
    "iq2_s": Layout("H80B", _iq2_s),
    "iq3_xxs": Layout("H64B8I", _iq3_xxs),
    "iq3_s": Layout("H108B", _iq3_s),
}


def decode(dtype: str, block: Block, group: Integer) -> list[Run]:
    decoder = LAYOUTS[dtype].decode
    assert decoder
    return decoder(block, group)


def float_column(code: Code, dtype: str, weights: Pointer, column: Value) -> Value:
    """Of a panel in a format that has no blocks, as float32."""
    size = FORMATS[dtype].block_bytes
    block = Block(code, weights + column * size * code.processor.panel)
    if dtype == "f32":
        return block.word(0).view("f32")
    block.prefetch(0, size)
    return block.half(0) if dtype == "f16" else (block.item(0, "i16") << 16).view("f32")


@cache
def pack(processor: Processor, layout: Layout) -> Routine:
    """A task makes a panel of `out` from GGUF's rows in `source`. Spare lanes give no result."""
    code, panel = Code("pack", processor), processor.panel
    source, out = code.buffer("source", "i8"), code.buffer("out", "i8")
    row_bytes, kinds = code.integer("row_bytes"), {"B": "i8", "H": "i16", "I": "i32"}
    fields = [(int(n or 1), kinds[x]) for n, x in re.findall(r"(\d*)(\D)", layout.items)]
    for task in code.tasks():
        for start in code.range(0, row_bytes, sum(n * BITS[kind] // 8 for n, kind in fields)):
            block = Block(code, out + (task * row_bytes + start) * panel)
            for row in code.range(0, (code.integer("rows") - task * panel).min(panel)):
                own, offset = source + ((task * panel + row) * row_bytes + start), 0
                for count, kind in fields:
                    for _ in range(count):
                        block.at(offset, kind)[row] = (own + offset).of(kind)[0]
                        offset += BITS[kind] // 8
            if layout.fifth_bits is not None:
                bits, moved = block.word(layout.fifth_bits), code.number(0, "i32")
                for j in range(8):
                    moved |= ((bits >> 4 * j & 15) * 0x204081 & _BITS) << j
                block.at(layout.fifth_bits, "i32")[0] = moved
    return code.finish()


@cache
def unpack(processor: Processor, dtype: str) -> Routine:
    """(a panel, first column, columns, out): float32, with a panel's rows side by side.

    The columns are whole blocks.
    """
    code, form, panel = Code("unpack", processor), FORMATS[dtype], processor.panel
    weights, first, columns, out = code.arguments("*i8", "i64", "i64", "*f32")
    groups = form.block_size // GROUP
    for column in code.range(0, columns, GROUP if groups else 1):
        number, target = (first + column) // form.block_size, out + column * panel
        if not groups:
            target[0] = float_column(code, dtype, weights, number)
            continue
        block = Block(code, weights + number * form.block_bytes * panel)
        for run in decode(dtype, block, column // GROUP % groups):
            for byte in code.range(0, 4):
                for j, word in enumerate(run.words):
                    level = (word << (24 - 8 * byte).to("i32")).signed_shift(24) - run.zero
                    weight = run.scale * level
                    weight = weight if run.minimum is None else weight - run.minimum
                    target[(byte + 4 * j) * panel] = weight
            target += 4 * len(run.words) * panel
    return code.finish()
