"""The kernels that bring weights into panels, and out of them as float32."""

import re
from functools import cache

from trueno.backends.cpu.kernels.blocks import GROUP, GROUP_WORDS, Block, bits, one_bit_to_a_byte
from trueno.backends.cpu.kernels.decoders import LAYOUTS, decode
from trueno.backends.cpu.llvm.code import Code, Routine
from trueno.backends.cpu.llvm.processor import Processor
from trueno.backends.cpu.llvm.values import BITS, Pointer, Value
from trueno.quant.formats import FORMATS

_ITEM_KINDS = {"B": "i8", "H": "i16", "I": "i32"}


def row_bytes(dtype: str, columns: Value) -> Value:
    return columns // FORMATS[dtype].block_size * FORMATS[dtype].block_bytes


def float_column(code: Code, dtype: str, panel: Pointer, column: Value) -> Value:
    """Of a panel in a format that has no blocks, as float32."""
    size = FORMATS[dtype].block_bytes
    block = Block(code, panel + column * size * code.processor.panel)
    if dtype == "f32":
        return block.stored(0, "f32")
    block.prefetch(0, size)
    return block.half(0) if dtype == "f16" else (block.short(0) << 16).view("f32")


def _items(dtype: str) -> list[tuple[int, str]]:
    """The offset and the kind of each item of a block."""
    items, offset = [], 0
    for count, letter in re.findall(r"(\d*)(\D)", LAYOUTS[dtype].items):
        for _ in range(int(count or 1)):
            items.append((offset, _ITEM_KINDS[letter]))
            offset += BITS[_ITEM_KINDS[letter]] // 8
    return items


@cache
def pack(processor: Processor, dtype: str) -> Routine:
    """A task makes a panel of `out` from GGUF's rows in `source`. Spare lanes give no result."""
    code, panel = Code("pack", processor), processor.panel
    source, out = code.buffer("source", "i8"), code.buffer("out", "i8")
    rows, stride = code.integer("rows"), code.integer("row_bytes")
    for task in code.tasks():
        first_row = task * panel
        for start in code.range(0, stride, FORMATS[dtype].block_bytes):
            block = Block(code, out + first_row * stride + start * panel)
            for lane in code.range(0, (rows - first_row).min(panel)):
                gguf_block = source + ((first_row + lane) * stride + start)
                for offset, kind in _items(dtype):
                    block.at(offset, kind)[lane] = (gguf_block + offset).of(kind)[0]
            if (fifth_bits := LAYOUTS[dtype].fifth_bits) is not None:
                word, moved = block.word(fifth_bits), code.number(0, "i32")
                for j in range(8):
                    moved |= one_bit_to_a_byte(bits(word, 4 * j, 15)) << j
                block.at(fifth_bits, "i32")[0] = moved
    return code.finish()


@cache
def unpack(processor: Processor, dtype: str) -> Routine:
    """(a panel, first column, columns, out): float32, with a panel's rows side by side.

    The columns are whole blocks.
    """
    code, form, panel = Code("unpack", processor), FORMATS[dtype], processor.panel
    weights, first, columns, out = code.arguments("*i8", "i64", "i64", "*f32")
    if not form.is_quantized:
        for column in code.range(0, columns):
            out[column * panel] = float_column(code, dtype, weights, first + column)
        return code.finish()
    for column in code.range(0, columns, GROUP):
        block = Block(code, weights + row_bytes(dtype, first + column) * panel)
        target = out + column * panel
        parts = decode(dtype, block, column % form.block_size // GROUP)
        for levels in parts:
            words = [levels.words(j) for j in range(GROUP_WORDS // len(parts))]
            for byte in code.range(0, 4):
                for j, word in enumerate(words):
                    signed_byte = (word << (24 - 8 * byte).to("i32")).signed_shift(24)
                    weight = levels.scale * (signed_byte - levels.zero)
                    if levels.minimum is not None:
                        weight -= levels.minimum
                    target[(4 * j + byte) * panel] = weight
            target += 4 * len(words) * panel
    return code.finish()
