"""`exp`, `exp2` and `log2` for either float type.

Every backend has them built in for f32. For f64, WGSL has none and a processor has none in vectors,
so they are written out here, to within a few units in the last place.
"""

import math
from collections.abc import Sequence

from trueno.core.expr import Expr, bits, call, clamp, from_bits, is_nan, where

_MANTISSA_BITS, _BIAS = 52, 1023
#: ln 2, as a part whose product with any exponent is exact, and the rest.
_LN2_HIGH, _LN2_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10
#: Beyond two to these powers, every result is 0 or infinite.
_LOWEST, _HIGHEST = -1080, 1030
_ROOT_OF_HALF_BITS = 0x3FE6A09E667F3BCD


def series(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The sum of coefficients[i] * x ** i."""
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


def raw_exp(x: Expr) -> Expr:
    if x.dtype == "f32":
        return call("exp", x)
    bounded = clamp(x, _LOWEST * math.log(2), _HIGHEST * math.log(2))
    whole = call("round", bounded * (1 / math.log(2)))
    return where(is_nan(x), x, _scaled_exp(bounded - whole * _LN2_HIGH - whole * _LN2_LOW, whole))


def raw_exp2(x: Expr) -> Expr:
    if x.dtype == "f32":
        return call("exp2", x)
    bounded = clamp(x, _LOWEST, _HIGHEST)
    whole = call("round", bounded)
    return where(is_nan(x), x, _scaled_exp((bounded - whole) * math.log(2), whole))


def _scaled_exp(rest: Expr, whole: Expr) -> Expr:
    """exp(rest) * 2 ** whole, for a `rest` within ln(2) / 2 of zero."""
    result = series(rest, [1 / math.factorial(n) for n in range(14)])
    # In two steps, since the power alone may be out of range where the result is not.
    exponent = whole.to("i32")
    for half in (exponent >> 1, exponent - (exponent >> 1)):
        result = result * from_bits((half + _BIAS).to("i64") << _MANTISSA_BITS)
    return result


def raw_log2(x: Expr) -> Expr:
    """Of what is positive and finite."""
    if x.dtype == "f32":
        return call("log2", x)
    is_subnormal = x < 2.0 ** (1 - _BIAS)
    word = bits(where(is_subnormal, x * 2.0**64, x))
    # This exponent leaves a rest within a factor of sqrt(2) of 1, where the series is short.
    exponent = (word - _ROOT_OF_HALF_BITS) >> _MANTISSA_BITS
    rest = from_bits(word - (exponent << _MANTISSA_BITS))
    ratio = (rest - 1) / (rest + 1)
    fraction = ratio * series(ratio * ratio, [2 / math.log(2) / (2 * n + 1) for n in range(12)])
    whole = exponent.to("i32")
    return fraction + where(is_subnormal, whole - 64, whole).to("f64")
