"""Conversions to and from the element types of fewer than 32 bits.

Inside a kernel, such a value is its bits, at the low end of an i32. Views and gathers move those
as they are, and only `Cast` looks inside.
"""

import math

from trueno.core.expr import (
    Expr,
    bits,
    call,
    from_bits,
    is_nan,
    magnitude_bits,
    mantissa_bits,
    where,
    word_of,
)

_HALF_MANTISSA_BITS = 10
_HALF_SIGN, _HALF_INFINITY, _HALF_NAN = 0x8000, 0x7C00, 0x7E00
#: The smallest normal float16, and the step between those below it.
_HALF_NORMAL, _HALF_STEP = 2.0**-14, 2.0**-24


def decoded(word: Expr, dtype: str) -> Expr:
    """The i32 or the f32 that `word` stands for."""
    if dtype == "u8":
        return word
    if dtype == "i8":
        return (word ^ 0x80) - 0x80
    magnitude = word & (_HALF_SIGN - 1)
    widened = magnitude << (mantissa_bits("f32") - _HALF_MANTISSA_BITS)
    normal = widened + word_of(_HALF_NORMAL / 2, "f32")
    # By way of an integer, since a GPU flushes the f32 with the same bits to zero.
    subnormal = bits(magnitude.to("f32") * _HALF_STEP)
    result = where(magnitude < 1 << _HALF_MANTISSA_BITS, subnormal, normal)
    result = where(magnitude < _HALF_INFINITY, result, widened | word_of(math.inf, "f32"))
    return from_bits(result | (word & _HALF_SIGN) << 16)


def encoded(x: Expr, dtype: str) -> Expr:
    """The bits of `x` as `dtype`. An integer wraps, and a float is rounded, with ties to even."""
    if dtype != "half":
        return x.to("i32") & 0xFF
    x = x if x.is_float else x.to("f32")
    word, dropped = magnitude_bits(x), mantissa_bits(x.dtype) - _HALF_MANTISSA_BITS
    rebased = word - word_of(_HALF_NORMAL / 2, x.dtype)
    rounded = (rebased + (2 ** (dropped - 1) - 1) + ((word >> dropped) & 1)) >> dropped
    normal = call("min", rounded, _HALF_INFINITY).to("i32")
    subnormal = call("round", call("min", abs(x), _HALF_NORMAL) * (1 / _HALF_STEP)).to("i32")
    magnitude = where(word < word_of(_HALF_NORMAL, x.dtype), subnormal, normal)
    sign = (bits(x) < 0).to("i32") * _HALF_SIGN
    return where(is_nan(x), _HALF_NAN, magnitude | sign)
