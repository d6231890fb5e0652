"""The operations for which processors have instructions of their own, or have none."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from trueno.backends.cpu.llvm.code import Code, total
from trueno.backends.cpu.llvm.values import Value, joined

#: Adding this to a float32 below 2^22 rounds it, and leaves that integer in the low bits.
ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B400000
# The first part has few bits, so its product with an exponent is exact.
_LN2 = (0.693359375, math.log(2) - 0.693359375)
_LARGEST_HALF = 65504.0


def _by_register(code: Code, apply: Callable[..., Value], *words: Value) -> Value:
    parts = zip(*(x.split(code.lanes) for x in words), strict=True)
    return joined([apply(*part) for part in parts])


def takes_signed(code: Code) -> bool:
    """Whether `dot` takes levels that are negative. If not, it takes those above 127."""
    return "avx512vnni" not in code.processor.features


def dot(code: Code, levels: Sequence[Value], values: Sequence[Value], top: int | None) -> Value:
    """For each lane, the sum of the products of the bytes in `levels` and in `values`.

    Each is a word of four bytes. `values` are signed scalars, and never -128. `levels` lie in 0 to
    `top`, or are signed if that is None.
    """
    features, lanes = code.processor.features, code.lanes
    pairs = [(level, x.spread(level.lanes)) for level, x in zip(levels, values, strict=True)]
    zero = code.number(0, "i32", levels[0].lanes)
    if "avx512vnni" in features or "dotprod" in features:
        name = "aarch64.neon.sdot.v4i32.v16i8" if lanes == 4 else "x86.avx512.vpdpbusd.512"

        def add(sums: Value, level: Value, x: Value) -> Value:
            return code.intrinsic(name, "i32", lanes, sums, level.view("i8"), x.view("i8"))

        # Each waits for the one before it, so eight make two chains.
        chains = [zero] * (len(pairs) // 4)
        for n, pair in enumerate(pairs):
            chains[n % len(chains)] = _by_register(code, add, chains[n % len(chains)], *pair)
        return total(chains)
    if "avx2" in features:
        # Sums of two products saturate at 16 bits, so only as many are added as cannot reach that.
        step = 2**15 // (2 * 127 * (top or 128))
        halves = [_by_register(code, lambda a, b: _pair_sums(code, a, b, top), *x) for x in pairs]
        runs = [total(halves[first : first + step]) for first in range(0, len(halves), step)]
        ones = code.number(1, "i16", 2 * lanes)

        def widen(run: Value) -> Value:
            return code.intrinsic("x86.avx2.pmadd.wd", "i32", lanes, run.view("i16"), ones)

        return total([_by_register(code, widen, run.view("i32")) for run in runs])
    products = []
    for pair in pairs:
        a, b = (x.view("i16") for x in pair)
        low, high = (a << 8).signed_shift(8) * (b << 8).signed_shift(8), a.signed_shift(8)
        both = (low + high * b.signed_shift(8)).view("i32")
        products += [(both << 16).signed_shift(16), both.signed_shift(16)]
    return total(products)


def _pair_sums(code: Code, level: Value, x: Value, top: int | None) -> Value:
    level, x = level.view("i8"), x.view("i8")
    if top is None:
        level, x = abs(level), code.intrinsic("x86.avx2.psign.b", "i8", x.lanes, x, level)
    return code.intrinsic("x86.avx2.pmadd.ub.sw", "i16", x.lanes // 2, level, x)


def lookup(code: Code, table: Sequence[int], words: Value) -> Value:
    """Replaces each byte, which is below 16, with that entry of `table`."""
    names = {16: "x86.avx512.pshuf.b.512", 8: "x86.avx2.pshuf.b"}
    is_arm = code.processor.architecture == "aarch64"
    name = "aarch64.neon.tbl1.v16i8" if is_arm else names.get(code.lanes)
    if name is None:
        # Two bytes at a time, from a table of all pairs.
        entries = np.array(table, np.int8).view(np.uint8).astype(np.uint32)
        pairs = code.table(entries | entries[:, None] << 8, "i32")
        both = words | words >> 4
        low, high = ((pairs + (x & 255)).load(words.lanes) for x in (both, both >> 16))
        return low | high << 16
    repeated = code.vector([*table] * (code.lanes // 4), "i8")

    def look(part: Value) -> Value:
        return code.intrinsic(name, "i8", repeated.lanes, repeated, part.view("i8")).view("i32")

    return _by_register(code, look, words)


def _converts_halves(code: Code) -> bool:
    return code.processor.architecture == "aarch64" or "f16c" in code.processor.features


def from_half(code: Code, bits: Value) -> Value:
    """The float32 for each i16 that holds a float16."""
    if _converts_halves(code):
        return bits.view("f16").to("f32")
    word = bits.to("i32")
    size = ((word & 0x7FFF) << 13).view("f32") * 2.0**112
    size_bits = (size > _LARGEST_HALF).where(size.view("i32") | 0x7F800000, size.view("i32"))
    return (size_bits | word & 0x80000000).view("f32")


def to_half(code: Code, x: Value) -> Value:
    """The nearest finite float16, as an i16. A NaN stays one."""
    x = x.min(_LARGEST_HALF).max(-_LARGEST_HALF)
    if _converts_halves(code):
        return x.to("f16").view("i16")
    # Adding 2^13 times its power of two rounds away the bits that a float16 lacks.
    big = ((x.view("i32") & 0x7F800000).max(0x38800000) + (13 << 23)).view("f32")
    size = (((abs(x) + big) - big) * 2.0**-112).view("i32") >> 13
    return (x.equals(x).where(size, 0x7E00) | x.view("i32") >> 16 & 0x8000).to("i16")


def quotient(a: Value, b: Value) -> Value:
    """Doubles divide 32-bit integers exactly, in vectors, and with no trap."""
    return a / b if a.is_real else (a.to("f64") / b.to("f64")).to("i32")


def _series(x: Value, coefficients: Sequence[float]) -> Value:
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        result = result * x + coefficient
    return result


def _power(x: Value, log2_of_base: float, ln2_parts: Sequence[float], ln_of_base: float) -> Value:
    """base ** x, as 2 ** n * exp(rest)."""
    vanishes = x < -150 / log2_of_base
    x = vanishes.where(0, x).min(129 / log2_of_base)
    shifted = x * log2_of_base + ROUNDER
    rest, n = x, shifted.view("i32") - _ROUNDER_BITS
    for part in ln2_parts:
        rest = rest - (shifted - ROUNDER) * part
    result = _series(rest, [ln_of_base**i / math.factorial(i) for i in range(8)])
    # In two steps, since 2 ** n alone may be out of range where the result is not.
    for half in (n.signed_shift(1), n - n.signed_shift(1)):
        result = result * (half + 127 << 23).view("f32")
    return vanishes.where(0, result)


def exp(x: Value) -> Value:
    return _power(x, 1 / math.log(2), _LN2, 1)


def exp2(x: Value) -> Value:
    return _power(x, 1, (1,), math.log(2))


def log2(x: Value) -> Value:
    """Of what is positive and finite."""
    is_subnormal = x < 2.0**-126
    bits = is_subnormal.where(x * 2.0**32, x).view("i32")
    exponent = (bits - 0x3F3504F3).signed_shift(23)  # So the rest lies within sqrt(2) of 1.
    rest = (bits - (exponent << 23)).view("f32")
    ratio = (rest - 1) / (rest + 1)
    series = _series(ratio * ratio, [2 / math.log(2) / (2 * i + 1) for i in range(5)])
    return ratio * series + is_subnormal.where(exponent - 32, exponent).to("f32")


def pause(code: Code) -> None:
    """Tells the processor that this thread only waits."""
    if code.processor.architecture == "x86_64":
        code.intrinsic("x86.sse2.pause", "void", 1)
    else:
        code.intrinsic("aarch64.hint", "void", 1, code.number(1, "i32"))
