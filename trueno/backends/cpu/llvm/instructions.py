"""The operations for which processors have instructions of their own, or have none."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from trueno.backends.cpu.llvm.code import Code, total
from trueno.backends.cpu.llvm.values import BITS, Pointer, Value, joined

#: Adding this to a float32 below 2^22 rounds it, and leaves that integer in the low bits.
ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B400000
# The first part has few bits, so its product with an exponent is exact.
_LN2_PARTS = (0.693359375, math.log(2) - 0.693359375)

# The fields of a float32.
_SIGN, EXPONENT_BITS, _MANTISSA_WIDTH, _EXPONENT_BIAS = 0x80000000, 0x7F800000, 23, 127
_SQRT_HALF_BITS = 0x3F3504F3
# A float16 has 13 fewer bits of mantissa, and an exponent whose bias is 112 less.
_HALF_SHIFT, _HALF_BIAS = 13, 112
_LARGEST_HALF, _SMALLEST_NORMAL_HALF_BITS, _HALF_NAN = 65504.0, 0x38800000, 0x7E00


def _by_register(code: Code, apply: Callable[..., Value], *words: Value) -> Value:
    """Applies an instruction that takes single registers to longer vectors of i32."""
    registers = zip(*(x.split(code.lanes) for x in words), strict=True)
    return joined([apply(*operands) for operands in registers])


def takes_signed(code: Code) -> bool:
    """Whether `dots` takes levels that are negative. If not, it takes those above 127."""
    return "avx512vnni" not in code.processor.features


def dots(
    code: Code,
    levels: Callable[[int], Value],
    count: int,
    operands: Sequence[Pointer],
    top: int | None,
) -> list[Value]:
    """For each operand and lane, the sum of the products of its bytes with those of `levels`.

    `levels` gives `count` words of four bytes, in 0 to `top`, or signed if that is None. An operand
    has as many words, of signed bytes that are never -128. The operands take turns word by word,
    so that a word of `levels` needs a register only briefly.
    """
    features = code.processor.features
    method: _DotMethod
    if "avx512vnni" in features:
        method = _ByInstruction(code, "x86.avx512.vpdpbusd.512")
    elif "dotprod" in features:
        method = _ByInstruction(code, "aarch64.neon.sdot.v4i32.v16i8")
    elif "avx2" in features:
        method = _ByPairs(code, top)
    else:
        method = _In16Bits()
    results: list[list[Value]] = [[] for _ in operands]
    for first in range(0, count, method.chain_words):
        chains: list[Value | None] = [None] * len(operands)
        for j in range(first, min(first + method.chain_words, count)):
            level = levels(j)
            for n, operand in enumerate(operands):
                chains[n] = method.add(chains[n], level, operand[j].splat(level.lanes))
        for parts, chain in zip(results, chains, strict=True):
            assert chain is not None
            parts.append(method.widened(chain))
    return [total(parts) for parts in results]


class _DotMethod(ABC):
    """A way to add up the products of some words, a *chain* of them, in one register."""

    chain_words: int

    @abstractmethod
    def add(self, chain: Value | None, level: Value, x: Value) -> Value: ...

    def widened(self, chain: Value) -> Value:
        """As one i32 for each lane."""
        return chain


@dataclass
class _ByInstruction(_DotMethod):
    code: Code
    name: str
    #: Each instruction waits for the one before it in its chain.
    chain_words = 4

    def add(self, chain: Value | None, level: Value, x: Value) -> Value:
        code = self.code

        def add_products(sums: Value, level: Value, x: Value) -> Value:
            return code.intrinsic(
                self.name, "i32", code.lanes, sums, level.view("i8"), x.view("i8")
            )

        sums = code.zeros(level.lanes, "i32") if chain is None else chain
        return _by_register(code, add_products, sums, level, x)


class _ByPairs(_DotMethod):
    """AVX2 multiplies bytes and adds them two by two into 16 bits, which a chain must not pass."""

    def __init__(self, code: Code, top: int | None) -> None:
        self._code, self._is_signed = code, top is None
        self.chain_words = (1 << 15) // (2 * 127 * (top or 128))

    def add(self, chain: Value | None, level: Value, x: Value) -> Value:
        products = _by_register(self._code, self._multiply, level, x)
        sums = products if chain is None else chain + products
        return _by_register(self._code, self._pinned, sums.view("i32")).view("i16")

    def widened(self, chain: Value) -> Value:
        code, ones = self._code, self._code.number(1, "i16", 2 * self._code.lanes)

        def add_pairs(halves: Value) -> Value:
            return code.intrinsic("x86.avx2.pmadd.wd", "i32", code.lanes, halves.view("i16"), ones)

        return _by_register(code, add_pairs, chain.view("i32"))

    def _pinned(self, x: Value) -> Value:
        """Assembly with no instruction, which LLVM may not move. Otherwise it would finish one
        chain after another, and keep all their words in memory meanwhile."""
        return self._code.emit(f'call {x.type} asm sideeffect "", "=x,0"({x})', x.kind, x.lanes)

    def _multiply(self, level: Value, x: Value) -> Value:
        code, level, x = self._code, level.view("i8"), x.view("i8")
        if self._is_signed:
            # The instruction takes unsigned levels, so their signs move to the other factor.
            level, x = abs(level), code.intrinsic("x86.avx2.psign.b", "i8", x.lanes, x, level)
        return code.intrinsic("x86.avx2.pmadd.ub.sw", "i16", 2 * code.lanes, level, x)


class _In16Bits(_DotMethod):
    chain_words = 8

    def add(self, chain: Value | None, level: Value, x: Value) -> Value:
        level_low, level_high = _signed_halves(level.view("i16"))
        x_low, x_high = _signed_halves(x.view("i16"))
        low, high = _signed_halves((level_low * x_low + level_high * x_high).view("i32"))
        return low + high if chain is None else chain + low + high


def _signed_halves(x: Value) -> tuple[Value, Value]:
    """The low and the high half of each lane."""
    half = BITS[x.kind] // 2
    return (x << half).signed_shift(half), x.signed_shift(half)


def lookup(code: Code, table: Sequence[int], words: Value) -> Value:
    """Replaces each byte, which is below 16, with that entry of `table`."""
    if code.processor.architecture == "aarch64":
        name = "aarch64.neon.tbl1.v16i8"
    elif "avx512bw" in code.processor.features:
        name = "x86.avx512.pshuf.b.512"
    elif "avx2" in code.processor.features:
        name = "x86.avx2.pshuf.b"
    else:
        return _lookup_in_memory(code, table, words)
    # Each 16 bytes of a register look into a copy of their own.
    copies = code.vector([*table] * (code.lanes // 4), "i8")

    def look(register: Value) -> Value:
        return code.intrinsic(name, "i8", copies.lanes, copies, register.view("i8")).view("i32")

    return _by_register(code, look, words)


def _lookup_in_memory(code: Code, table: Sequence[int], words: Value) -> Value:
    """Two bytes at a time, from a table of all 256 pairs."""
    entries = np.array(table, np.int8).view(np.uint8).astype(np.uint32)
    pairs = code.table(entries | (entries[:, None] << 8), "i32")
    paired = words | (words >> 4)
    low = (pairs + (paired & 255)).load(words.lanes)
    high = (pairs + ((paired >> 16) & 255)).load(words.lanes)
    return low | (high << 16)


def _converts_halves(code: Code) -> bool:
    return code.processor.architecture == "aarch64" or "f16c" in code.processor.features


def from_half(code: Code, bits: Value) -> Value:
    """The float32 for each i16 that holds a float16."""
    if _converts_halves(code):
        return bits.view("f16").to("f32")
    word = bits.to("i32")
    size = ((word & 0x7FFF) << _HALF_SHIFT).view("f32") * 2.0**_HALF_BIAS
    size_bits = size.view("i32")
    # Infinities and NaNs have the largest exponent in either type.
    size_bits = (size > _LARGEST_HALF).where(size_bits | EXPONENT_BITS, size_bits)
    return (size_bits | (word & _SIGN)).view("f32")


def to_half(code: Code, x: Value) -> Value:
    """The nearest finite float16, as an i16. A NaN stays one."""
    x = x.min(_LARGEST_HALF).max(-_LARGEST_HALF)
    if _converts_halves(code):
        return x.to("f16").view("i16")
    # Adding 2^13 times its power of two rounds away the bits that a float16 lacks.
    power_bits = (x.view("i32") & EXPONENT_BITS).max(_SMALLEST_NORMAL_HALF_BITS)
    rounder = (power_bits + (_HALF_SHIFT << _MANTISSA_WIDTH)).view("f32")
    rounded = (abs(x) + rounder) - rounder
    size = (rounded * 2.0**-_HALF_BIAS).view("i32") >> _HALF_SHIFT
    sign = (x.view("i32") & _SIGN) >> 16
    return (x.is_nan().where(_HALF_NAN, size) | sign).to("i16")


def largest_size(x: Value) -> Value:
    """The largest absolute value of its lanes. They compare as integers, so a NaN wins."""
    return abs(x).view("i32").largest().view("f32")


def product(a: Value, b: Value) -> Value:
    """One of f64 is never joined with a sum into one rounding, so it gives NumPy's very bits."""
    return _plain("fmul", a, b) if a.kind == "f64" else a * b


def quotient(a: Value, b: Value) -> Value:
    """Doubles divide 32-bit integers exactly, in vectors, and with no trap."""
    if a.kind == "i32":
        return (a.to("f64") / b.to("f64")).to("i32")
    return a / b if a.is_float else _plain("sdiv", a, b)


def _plain(instruction: str, a: Value, b: Value) -> Value:
    a, b = a.writer.alike(a, b)
    return a.writer.emit(f"{instruction} {a}, {b.text}", a.kind, a.lanes)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """By Horner's rule. The constant comes first."""
    *others, highest = coefficients
    result = x * highest + others.pop()
    for coefficient in reversed(others):
        result = result * x + coefficient
    return result


def _power(x: Value, ln_of_base: float, log_of_two: Sequence[float]) -> Value:
    """base ** x, as 2 ** n * base ** rest. The parts of `log_of_two`, to that base, add up."""
    log2_of_base = ln_of_base / math.log(2)
    # Below 2 ** -150 a float32 is 0, and from 2 ** 128 on it is infinite.
    vanishes = x < -150 / log2_of_base
    x = vanishes.where(0, x).min(129 / log2_of_base)
    shifted = x * log2_of_base + ROUNDER
    n = shifted.view("i32") - _ROUNDER_BITS
    rest = x
    for part in log_of_two:
        rest = rest - (shifted - ROUNDER) * part
    result = _polynomial(rest, [ln_of_base**i / math.factorial(i) for i in range(8)])
    # In two steps, since 2 ** n alone may be out of range where the result is not.
    for half in (n.signed_shift(1), n - n.signed_shift(1)):
        result = result * ((half + _EXPONENT_BIAS) << _MANTISSA_WIDTH).view("f32")
    return vanishes.where(0, result)


def exp(x: Value) -> Value:
    return _power(x, 1, _LN2_PARTS)


def exp2(x: Value) -> Value:
    return _power(x, math.log(2), [1])


def log2(x: Value) -> Value:
    """Of what is positive and finite."""
    is_subnormal = x < 2.0**-126
    bits = is_subnormal.where(x * 2.0**32, x).view("i32")
    # x is rest * 2 ** exponent, with a rest that lies within a factor of sqrt(2) of 1.
    exponent = (bits - _SQRT_HALF_BITS).signed_shift(_MANTISSA_WIDTH)
    rest = (bits - (exponent << _MANTISSA_WIDTH)).view("f32")
    # ln(rest) is 2 * atanh(ratio), whose series has only odd powers.
    ratio = (rest - 1) / (rest + 1)
    series = _polynomial(ratio * ratio, [2 / math.log(2) / (2 * i + 1) for i in range(5)])
    return ratio * series + is_subnormal.where(exponent - 32, exponent).to("f32")


def log(x: Value) -> Value:
    return log2(x) * math.log(2)


def pause(code: Code) -> None:
    """Tells the processor that this thread only waits."""
    if code.processor.architecture == "x86_64":
        code.intrinsic("x86.sse2.pause", "void", 1)
    else:
        code.intrinsic("aarch64.hint", "void", 1, code.number(1, "i32"))  # Hint 1 is `yield`.
