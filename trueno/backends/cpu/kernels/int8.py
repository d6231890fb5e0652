"""The inner loops of products of packed weights and activations that are rounded to int8.

A group of 32 activations is a *record* of 12 words. Records are stored by group and then by token,
so that those which meet one group of weights are adjacent.

    words 0 to 7    the levels, a byte each
    word 8          their step
    words 9 to 11   the sums of the rounded values: of the first 16, of the last 16, and of all
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from trueno.backends.cpu.kernels.blocks import GROUP, GROUP_WORDS, Block, Levels
from trueno.backends.cpu.kernels.decoders import decode
from trueno.backends.cpu.llvm.code import Code, Routine
from trueno.backends.cpu.llvm.instructions import ROUNDER, dots, largest_size, takes_signed
from trueno.backends.cpu.llvm.processor import Processor
from trueno.backends.cpu.llvm.values import Pointer, Value
from trueno.core.numbers import ceil_div
from trueno.quant.formats import FORMATS

RECORD_WORDS = 12
_STEP, _HALF_SUMS, _SUM = 8, 9, 11
#: The most tokens whose integer sums fit in the registers at once.
MOST_UNROLLED_TOKENS = 4


def write_record(code: Code, values: Value, record: Pointer) -> None:
    peak = largest_size(values)
    step = peak * (1 / 127)
    shifted = values * (peak > 1e-36).where(127 / peak, 0) + ROUNDER
    record.of("i8")[0] = shifted.view("i32").to("i8")
    first, last = (half.sum() * step for half in (shifted - ROUNDER).split(GROUP // 2))
    floats = record.of("f32")
    floats[_STEP], floats[_SUM] = step, first + last
    floats[_HALF_SUMS], floats[_HALF_SUMS + 1] = first, last


@cache
def int8_sums(processor: Processor, dtype: str, unrolled_tokens: int | None) -> Routine:
    """(a panel, records, the tokens that have records, depth, tokens, sums)

    With many tokens, a group of weights is decoded once, and a loop takes it to each token. A few
    are unrolled in its place: each word meets them all as it is decoded, and is never stored.
    """
    code, form, panel = Code("int8", processor), FORMATS[dtype], processor.panel
    weights, records, record_tokens, depth, tokens, sums = code.arguments(
        "*i8", "*i32", "i64", "i64", "i64", "*f32"
    )
    groups = form.block_size // GROUP
    group_bytes = ceil_div(form.block_bytes, groups)

    for number in code.range(0, depth // form.block_size):
        block = Block(code, weights + number * form.block_bytes * panel)
        for group in code.range(0, groups):
            block.prefetch(group * group_bytes, group_bytes)
            parts = [_for_dots(code, levels) for levels in decode(dtype, block, group)]
            first = records + (number * groups + group) * record_tokens * RECORD_WORDS
            if unrolled_tokens:
                _add_group(code, parts, first, sums, unrolled_tokens)
                continue
            parts = [_decoded_now(levels, GROUP_WORDS // len(parts)) for levels in parts]
            for token in code.range(0, tokens):
                _add_group(code, parts, first + token * RECORD_WORDS, sums + token * panel, 1)
    return code.finish()


def _decoded_now(levels: Levels, count: int) -> Levels:
    words = [levels.words(j) for j in range(count)]
    return replace(levels, words=words.__getitem__)


def _add_group(
    code: Code, parts: Sequence[Levels], first_record: Pointer, sums: Pointer, tokens: int
) -> None:
    """`parts` are the group of weights, or its two halves."""
    records = [first_record + token * RECORD_WORDS for token in range(tokens)]
    count, panel = GROUP_WORDS // len(parts), code.processor.panel
    for half, levels in enumerate(parts):
        operands = [record + half * count for record in records]
        products = dots(code, levels.words, count, operands, levels.top)
        sum_word = _SUM if len(parts) == 1 else _HALF_SUMS + half
        for token, (product, record) in enumerate(zip(products, records, strict=True)):
            floats, total = record.of("f32"), (sums + token * panel).load(panel)
            if levels.minimum is not None:
                total -= levels.minimum * floats[sum_word]
            sums[token * panel] = total + product.to("f32") * (levels.scale * floats[_STEP])


def _for_dots(code: Code, levels: Levels) -> Levels:
    """With levels that `dots` takes, and with its zero as part of its minimum."""
    if levels.top is None and not takes_signed(code):
        signed = levels.words
        levels = Levels(lambda j: signed(j) ^ 0x80808080, levels.scale, top=255, zero=128)
    if levels.zero:
        return replace(levels, zero=0, minimum=levels.scale * levels.zero)
    return levels
