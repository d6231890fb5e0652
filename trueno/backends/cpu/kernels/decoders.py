"""The one decoder of each weight format, for every kernel of the CPU.

A decoder takes a `Block` and the number of a group within it. Each docstring lists the fields of
GGUF's block, with the offset of each.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from trueno.backends.cpu.kernels.blocks import (
    FOUR_BITS,
    ONE_BIT,
    TWO_BITS,
    Block,
    Levels,
    Words,
    bits,
    one_bit_to_a_byte,
)
from trueno.backends.cpu.llvm.instructions import lookup
from trueno.backends.cpu.llvm.printer import Printer
from trueno.backends.cpu.llvm.values import Integer, Value
from trueno.quant.described import DESCRIBED, FP4_LEVELS
from trueno.quant.layout import codebook

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_HALVES = (0, 1)


def _half_of(words: Words, half: int) -> Words:
    return lambda j: words(4 * half + j)


def _joined(low: Words, high: Words, low_bits: int) -> Words:
    return lambda j: low(j) | (high(j) << low_bits)


def _looked_up(block: Block, table: Sequence[int], offset: Integer) -> Words:
    nibbles = block.nibbles(offset)
    return lambda j: lookup(block.code, table, nibbles(j))


def _five_bit_levels(block: Block, offset: int) -> Words:
    """A word of fifth bits, which `pack` has reordered, and then the nibbles."""
    return _joined(block.nibbles(offset + 4), lambda j: bits(block.word(offset), j, ONE_BIT), 4)


def _q4_0(block: Block, group: Integer) -> list[Levels]:
    """0 scale, 2 nibbles."""
    return [Levels(block.nibbles(2), block.half(0), top=15, zero=8)]


def _q4_1(block: Block, group: Integer) -> list[Levels]:
    """0 scale, 2 offset, 4 nibbles."""
    return [Levels(block.nibbles(4), block.half(0), top=15, minimum=-block.half(2))]


def _q5_0(block: Block, group: Integer) -> list[Levels]:
    """0 scale, 2 fifth bits, 6 nibbles."""
    return [Levels(_five_bit_levels(block, 2), block.half(0), top=31, zero=16)]


def _q5_1(block: Block, group: Integer) -> list[Levels]:
    """0 scale, 2 offset, 4 fifth bits, 8 nibbles."""
    return [Levels(_five_bit_levels(block, 4), block.half(0), top=31, minimum=-block.half(2))]


def _q8_0(block: Block, group: Integer) -> list[Levels]:
    """0 scale, 2 signed bytes."""
    return [Levels(lambda j: block.word(2 + 4 * j), block.half(0))]


def _mxfp4(block: Block, group: Integer) -> list[Levels]:
    """0 exponent, 1 nibbles. The levels are doubled, so the power of two is halved."""
    exponent = block.byte(0)
    subnormal, normal = (1 << 21) << exponent, (exponent - 1) << 23
    scale = (exponent < 2).where(subnormal, normal).view("f32")
    table = [level + 12 for level in FP4_LEVELS]
    return [Levels(_looked_up(block, table, 1), scale, top=24, zero=12)]


def _k_two_bits(block: Block, offset: int, group: Integer) -> Words:
    """Four groups share 32 bytes."""
    return block.fields(offset + 32 * (group // 4), 2 * (group % 4), TWO_BITS)


def _k_nibbles(block: Block, offset: int, group: Integer) -> Words:
    """Two groups share 32 bytes."""
    return block.fields(offset + 32 * (group // 2), 4 * (group % 2), FOUR_BITS)


def _q2_k(block: Block, group: Integer) -> list[Levels]:
    """0 a scale and a minimum for each half group, 16 levels, 80 and 82 the factors of those."""
    words, halves = _k_two_bits(block, 16, group), []
    for half in _HALVES:
        both = block.byte(2 * group + half)
        scale, minimum = block.half(80) * (both & 15), block.half(82) * (both >> 4)
        halves.append(Levels(_half_of(words, half), scale, top=3, minimum=minimum))
    return halves


def _q3_k(block: Block, group: Integer) -> list[Levels]:
    """0 third bits, 32 low bits, 96 and 104 the scales' low and high bits, 108 their factor."""
    words = _joined(_k_two_bits(block, 32, group), block.fields(0, group, ONE_BIT), 2)
    halves = []
    for half in _HALVES:
        low = bits(block.byte(96 + 2 * (group % 4) + half), 4 * (group // 4), 15)
        high = bits(block.byte(104 + 2 * (group % 2) + half), 2 * (group // 2), 3)
        scale = block.half(108) * ((low | (high << 4)) - 32)
        halves.append(Levels(_half_of(words, half), scale, top=7, zero=4))
    return halves


def _with_k_scales(block: Block, group: Integer, words: Words, top: int) -> list[Levels]:
    """Q4_K and Q5_K start with the factors of their scales and minimums, and 12 bytes of those.

    Each takes six bits. Groups 0 to 3 have theirs in the bytes 4 to 11. Groups 4 to 7 have four
    bits in the bytes 12 to 15, and the other two at the top of the earlier bytes. All of this is
    worked out on bytes, of which a panel has only one register.
    """
    is_early = block.code.number(group, "i64") < 4
    nibbles = block.stored(12 + group % 4, "i8")

    def six_bits(offset: int, nibble: Value) -> Value:
        early = block.stored(offset + group % 4, "i8")
        late = nibble | bits(early, 2, 0x30)
        return is_early.where(early & 63, late).to("i32", signed=False)

    scale = block.half(0) * six_bits(4, nibbles & 15)
    minimum = block.half(2) * six_bits(8, nibbles >> 4)
    return [Levels(words, scale, top, minimum=minimum)]


def _q4_k(block: Block, group: Integer) -> list[Levels]:
    """0 scales and minimums, 16 nibbles."""
    return _with_k_scales(block, group, _k_nibbles(block, 16, group), top=15)


def _q5_k(block: Block, group: Integer) -> list[Levels]:
    """0 scales and minimums, 16 fifth bits, 48 nibbles."""
    words = _joined(_k_nibbles(block, 48, group), block.fields(16, group, ONE_BIT), 4)
    return _with_k_scales(block, group, words, top=31)


def _q6_k(block: Block, group: Integer) -> list[Levels]:
    """0 nibbles, 128 high bits, 192 a signed scale for each half group, 208 their factor."""
    low = block.fields(64 * (group // 4) + 32 * (group % 2), 2 * (group & 2), FOUR_BITS)
    words, halves = _joined(low, _k_two_bits(block, 128, group), 4), []
    for half in _HALVES:
        scale = block.half(208) * block.byte(192 + 2 * group + half, signed=True)
        halves.append(Levels(_half_of(words, half), scale, top=63, zero=32))
    return halves


def _iq4_nl(block: Block, group: Integer) -> list[Levels]:
    """0 scale, 2 nibbles."""
    return [Levels(_looked_up(block, _IQ4_LEVELS, 2), block.half(0))]


def _iq4_xs(block: Block, group: Integer) -> list[Levels]:
    """0 the scales' factor, 2 their high bits, 4 their low bits, 8 nibbles."""
    low = bits(block.byte(4 + group // 2), 4 * (group % 2), 15)
    high = bits(block.short(2), 2 * group, 3)
    scale = block.half(0) * ((low | (high << 4)) - 32)
    return [Levels(_looked_up(block, _IQ4_LEVELS, 8 + 16 * group), scale)]


def _from_codebook(
    block: Block, dtype: str, codes: Sequence[Value], signs: Sequence[Value]
) -> Words:
    """A code names one or two words of the codebook. Each of `signs` has a bit for 8 columns."""
    table, code_words = block.code.table(codebook(dtype), "i32"), 8 // len(codes)

    def word(j: int) -> Value:
        entry = codes[j // code_words] * code_words + j % code_words
        sizes = (table + entry).load(entry.lanes)
        is_negative = one_bit_to_a_byte(bits(signs[j // 2], 4 * (j % 2), 15))
        # Negated as ~size + 1. No size is 0, so nothing carries into the next byte.
        return (sizes ^ (is_negative * 255)) + is_negative

    return word


def _eight_signs(packed: Value, shift: int) -> Value:
    """Seven are stored, and the eighth makes the count of minus signs even."""
    seven = bits(packed, shift, 127)
    return seven | ((seven.apply("ctpop") & 1) << 7)


def _with_xxs_signs(
    block: Block, dtype: str, codes: Sequence[Value], packed: Value, unit: float
) -> list[Levels]:
    """`packed` has four times seven signs, and then four bits of scale."""
    words = _from_codebook(block, dtype, codes, [_eight_signs(packed, 7 * n) for n in range(4)])
    return [Levels(words, block.half(0) * ((packed >> 28).to("f32") + 0.5) * unit)]


def _with_iq2_scales(block: Block, words: Words, scales: Value) -> list[Levels]:
    """`scales` has four bits for each half group."""
    halves = []
    for half in _HALVES:
        scale = block.half(0) * (bits(scales, 4 * half, 15).to("f32") + 0.5) * 0.25
        halves.append(Levels(_half_of(words, half), scale))
    return halves


def _iq2_xxs(block: Block, group: Integer) -> list[Levels]:
    """0 the scales' factor, 2 for each group a word of codes, and one of signs and a scale."""
    codes = [bits(block.word(2 + 8 * group), 8 * n, 255) for n in range(4)]
    return _with_xxs_signs(block, "iq2_xxs", codes, block.word(6 + 8 * group), unit=0.25)


def _iq2_xs(block: Block, group: Integer) -> list[Levels]:
    """0 the scales' factor, 2 codes of nine bits, each with seven signs, 66 scales."""
    entries = [block.short(2 + 8 * group + 2 * n) for n in range(4)]
    codes, signs = [x & 511 for x in entries], [_eight_signs(x, 9) for x in entries]
    words = _from_codebook(block, "iq2_xs", codes, signs)
    return _with_iq2_scales(block, words, block.byte(66 + group))


def _iq2_s(block: Block, group: Integer) -> list[Levels]:
    """0 the scales' factor, 2 the codes' low bytes, 34 signs, 66 their high bits, 74 scales."""
    high = block.byte(66 + group)
    codes = [block.byte(2 + 4 * group + n) | (bits(high, 2 * n, 3) << 8) for n in range(4)]
    signs = [block.byte(34 + 4 * group + n) for n in range(4)]
    words = _from_codebook(block, "iq2_s", codes, signs)
    return _with_iq2_scales(block, words, block.byte(74 + group))


def _iq3_xxs(block: Block, group: Integer) -> list[Levels]:
    """0 the scales' factor, 2 codes, 66 for each group a word of signs and a scale."""
    codes = [block.byte(2 + 8 * group + j) for j in range(8)]
    return _with_xxs_signs(block, "iq3_xxs", codes, block.word(66 + 4 * group), unit=0.5)


def _iq3_s(block: Block, group: Integer) -> list[Levels]:
    """0 the scales' factor, 2 the codes' low bytes, 66 their ninth bits, 74 signs, 106 scales."""
    high = block.byte(66 + group)
    codes = [block.byte(2 + 8 * group + j) | (bits(high, j, 1) << 8) for j in range(8)]
    signs = [block.byte(74 + 4 * group + n) for n in range(4)]
    words = _from_codebook(block, "iq3_s", codes, signs)
    scale = 1 + 2 * bits(block.byte(106 + group // 2), 4 * (group % 2), 15)
    return [Levels(words, block.half(0) * scale)]


def _described(dtype: str, block: Block, group: Integer) -> list[Levels]:
    """Any format of `quant/described.py`."""
    form, code = DESCRIBED[dtype], block.code
    source, result = form.decoded
    value_of = Printer(code, {source.group: code.number(group, "i64").to("i32")})
    for load in source.loads:
        index = value_of(load.index)
        if load.field is None:
            loaded = [(code.table(codebook(dtype), "i32") + index).load(index.lanes)]
        else:
            start = form.place(load.field)[0] + index.to("i64") * load.item_bytes
            read = block.short if load.item_bytes == 2 else block.word
            loaded = [read(start + 4 * j) for j in range(len(load.words))]
        for symbol, value in zip(load.words, loaded, strict=True):
            value_of.define(symbol, value)

    def words(j: int) -> Value:
        return value_of(result.words[j])

    return [
        Levels(_half_of(words, half), value_of(scale), result.top, result.zero)
        for half, scale in enumerate(result.scales)
    ]


@dataclass(frozen=True)
class Layout:
    #: A block's items as `struct` spells them: B is a byte, H a half and I a word.
    items: str
    #: None for a format that has no blocks.
    decode: Callable[[Block, Integer], list[Levels]] | None = None
    #: The offset of a word with a bit for each column. `pack` moves that of column 4j + b to bit j
    #: of byte b, where one shift brings it to its word.
    fifth_bits: int | None = None


LAYOUTS = {
    "f16": Layout("H"),
    "bf16": Layout("H"),
    "q4_0": Layout("H4I", _q4_0),
    "q4_1": Layout("2H4I", _q4_1),
    "q5_0": Layout("H5I", _q5_0, fifth_bits=2),
    "q5_1": Layout("2H5I", _q5_1, fifth_bits=4),
    "q8_0": Layout("H8I", _q8_0),
    "mxfp4": Layout("B4I", _mxfp4),
    "q2_k": Layout("16B16I2H", _q2_k),
    "q3_k": Layout("24I12BH", _q3_k),
    "q4_k": Layout("2H12B32I", _q4_k),
    "q5_k": Layout("2H12B40I", _q5_k),
    "q6_k": Layout("48I16BH", _q6_k),
    "iq4_nl": Layout("H4I", _iq4_nl),
    "iq4_xs": Layout("2H4B32I", _iq4_xs),
    "iq2_xxs": Layout("H16I", _iq2_xxs),
    "iq2_xs": Layout("33H8B", _iq2_xs),
    "iq2_s": Layout("H80B", _iq2_s),
    "iq3_xxs": Layout("H64B8I", _iq3_xxs),
    "iq3_s": Layout("H108B", _iq3_s),
    **{
        name: Layout("".join(form.fields.values()), partial(_described, name))
        for name, form in DESCRIBED.items()
    },
}


def decode(dtype: str, block: Block, group: Integer) -> list[Levels]:
    decoder = LAYOUTS[dtype].decode
    assert decoder
    return decoder(block, group)
