"""Powers, logarithms and trigonometry.

GPUs promise their built-ins little accuracy, and nothing outside a small range, so these rest on
`exp`, `log` and `sqrt` alone. Small arguments, where those would cancel, go through a series.
"""

import math
from collections.abc import Iterable

import numpy as np

from trueno.core.expr import (
    Expr,
    bits,
    call,
    checked,
    clamp,
    is_finite,
    is_nan,
    literal,
    where,
    word_of,
    word_range,
)
from trueno.graph.op import Array
from trueno.graph.ops.doubles import raw_exp, raw_exp2, raw_log2, series
from trueno.graph.ops.elementwise import copysign, elementwise
from trueno.graph.rules import NUMBERS, check_range

# pi / 2 in parts whose products with a count of quarter turns are exact: in f32 for a count below
# 2^16, and in f64 for each 26 bits of it.
_QUARTER_TURN = {
    "f32": (1.5703125, 4.825592041015625e-4, 1.2665987014770508e-6, 9.920935796805404e-10),
    "f64": (
        1.5707963109016418,
        1.5893254712295857e-08,
        6.123233601181349e-17,
        3.945554081778929e-24,
        8.4784276603689e-32,
    ),
}
_EXACT_EXPONENT_BITS = 6
#: From here on, x * x + 1 is x * x in either type.
_DWARFS_ONE = 1e9
# A least-squares fit of erfc(x) * exp(x * x) / t in t = 1 / (1 + x / 2), within 1e-7 up to x = 10.
_SCALED_TAIL = (
    *(0.28206906, 0.2827475, 0.23974821, 0.2194027, -0.07748523),
    *(0.37643376, -0.60859275, 0.37709352, -0.09872228, 0.007305404),
)
_EXPONENT = "pow: the integer exponent"
_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _terms(x: Expr, *, f32: int, f64: int) -> int:
    """How long a series has to be for the type of `x`."""
    return f32 if x.dtype == "f32" else f64


def _odd_series(x: Expr, sign: int, divisors: Iterable[int]) -> Expr:
    """x / divisors[0] + sign * x^3 / divisors[1] + x^5 / divisors[2] ..."""
    return x * series(x * x, [sign**i / divisor for i, divisor in enumerate(divisors)])


def _small_arctanh(x: Expr) -> Expr:
    """Within 1/7 of zero."""
    return _odd_series(x, 1, range(1, 2 * _terms(x, f32=5, f64=11), 2))


@elementwise(np.exp)
def exp(x: Expr) -> Expr:
    return raw_exp(x)


@elementwise(np.exp2)
def exp2(x: Expr) -> Expr:
    return raw_exp2(x)


@elementwise(np.expm1)
def expm1(x: Expr) -> Expr:
    small = x * series(x, [1 / math.factorial(n) for n in range(1, _terms(x, f32=7, f64=14))])
    return where(abs(x) < 0.25, small, raw_exp(x) - 1)


@elementwise(np.sqrt)
def sqrt(x: Expr) -> Expr:
    return where(x < 0, math.nan, call("sqrt", x))


@elementwise(np.log2)
def log2(x: Expr) -> Expr:
    # Near 1 the built-in has only an absolute accuracy, so that range takes 2 atanh((x-1)/(x+1)).
    near_one = _small_arctanh((x - 1) / (x + 1)) * (2 / math.log(2))
    value = where(is_finite(x), where(abs(x - 1) < 0.25, near_one, raw_log2(x)), x)
    return where(x < 0, math.nan, where(x.equals(0) & ~is_nan(x), -math.inf, value))


@elementwise(np.log)
def log(x: Expr) -> Expr:
    return log2.formula(x) * math.log(2)


@elementwise(np.log1p)
def log1p(x: Expr) -> Expr:
    return where(abs(x) < 0.25, 2 * _small_arctanh(x / (2 + x)), log.formula(1 + x))


def _power(base: Array, exponent: Array) -> Array:
    if exponent.dtype.kind == "i" and base.size:
        check_range(_EXPONENT, np.minimum(exponent, 0), 2**31)
    result: Array = np.power(base, exponent)
    return result


def _multiplied(base: Expr, exponent: Expr, bit_count: int) -> Expr:
    """The power by repeated squaring, for an integer exponent of `bit_count` bits."""
    result = literal(1, base.dtype)
    for bit in range(bit_count):
        result = where((exponent & (1 << bit)) > 0, result * base, result)
        base = base * base
    return result


@elementwise(_power, NUMBERS, checks=True)
def pow_(base: Expr, exponent: Expr) -> Expr:
    if not base.is_float:
        exponent = checked(exponent, exponent >= 0, _EXPONENT, 2**31)
        return _multiplied(base, exponent, word_range(base.dtype)[1].bit_length())
    is_whole = call("floor", exponent).equals(exponent)
    size = where(abs(base).equals(1), 1, raw_exp2(exponent * log2.formula(abs(base))))
    # Products and roots are exact where the result is, so that 10.0 ** 2 is not just below 100.
    small = call("min", abs(exponent), 2**_EXACT_EXPONENT_BITS)
    product = _multiplied(abs(base), small.to("i32"), _EXACT_EXPONENT_BITS)
    is_small = is_whole & (small < 2**_EXACT_EXPONENT_BITS)
    size = where(is_small, where(exponent < 0, 1 / product, product), size)
    size = where(exponent.equals(0.5), call("sqrt", abs(base)), size)
    is_odd = is_whole & ~call("floor", exponent / 2).equals(exponent / 2)
    value = where(is_odd, copysign.formula(size, base), size)
    value = where((base < 0) & is_finite(base) & ~is_whole | is_nan(exponent), math.nan, value)
    is_one = ~exponent.to("bool") | bits(base).equals(word_of(1, base.dtype))
    return where(is_one, 1, where(is_nan(base), base, value))


def _sine(x: Expr, quarter_turns: int) -> Expr:
    """sin(x + quarter_turns * pi / 2)."""
    turns = call("round", x * (2 / math.pi))
    counts = [turns]
    if x.dtype == "f64":
        many = call("round", turns * 2.0**-26) * 2.0**26
        counts = [many, turns - many]
    rest = x
    for part in _QUARTER_TURN[x.dtype]:
        for count in counts:
            rest = rest - count * part
    rest, quadrant = clamp(rest, -1, 1), counts[-1].to("i32") + quarter_turns
    terms = _terms(x, f32=5, f64=9)
    sine = _odd_series(rest, -1, (math.factorial(2 * i + 1) for i in range(terms)))
    cosine = series(rest * rest, [(-1) ** i / math.factorial(2 * i) for i in range(terms + 1)])
    value = where((quadrant & 1) > 0, cosine, sine)
    return where(is_finite(x), where((quadrant & 2) > 0, -value, value), math.nan)


@elementwise(np.sin)
def sin(x: Expr) -> Expr:
    return _sine(x, 0)


@elementwise(np.cos)
def cos(x: Expr) -> Expr:
    return _sine(x, 1)


@elementwise(np.tan)
def tan(x: Expr) -> Expr:
    return _sine(x, 0) / _sine(x, 1)


@elementwise(np.arctan2)
def arctan2(y: Expr, x: Expr) -> Expr:
    small, large = call("min", abs(y), abs(x)), call("max", abs(y), abs(x))
    ratio = where(large.equals(0), 0, where(small.equals(large), 1, small / large))
    # Past tan(pi / 8), the angle is measured from the diagonal, where the series is short again.
    steep = ratio > math.tan(math.pi / 8)
    ratio = where(steep, (ratio - 1) / (ratio + 1), ratio)
    angle = _odd_series(ratio, -1, range(1, 2 * _terms(x, f32=9, f64=22), 2))
    angle = where(steep, angle + math.pi / 4, angle)
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    angle = copysign.formula(where(bits(x) < 0, math.pi - angle, angle), y)
    return where(is_nan(x) | is_nan(y), math.nan, angle)


@elementwise(np.arctan)
def arctan(x: Expr) -> Expr:
    return arctan2.formula(x, literal(1, x.dtype))


@elementwise(np.arcsin)
def arcsin(x: Expr) -> Expr:
    return arctan2.formula(x, sqrt.formula((1 - x) * (1 + x)))


@elementwise(np.arccos)
def arccos(x: Expr) -> Expr:
    return arctan2.formula(sqrt.formula((1 - x) * (1 + x)), x)


@elementwise(np.sinh)
def sinh(x: Expr) -> Expr:
    return (expm1.formula(x) - expm1.formula(-x)) / 2


@elementwise(np.cosh)
def cosh(x: Expr) -> Expr:
    return (raw_exp(x) + raw_exp(-x)) / 2


@elementwise(np.tanh)
def tanh(x: Expr) -> Expr:
    change = expm1.formula(-2 * abs(x))
    return copysign.formula(change / (2 + change), x)


@elementwise(np.arcsinh)
def arcsinh(x: Expr) -> Expr:
    size = abs(x)
    moderate = log1p.formula(size + x * x / (1 + call("sqrt", 1 + x * x)))
    return copysign.formula(where(size > _DWARFS_ONE, log.formula(size) + math.log(2), moderate), x)


@elementwise(np.arccosh)
def arccosh(x: Expr) -> Expr:
    moderate = log1p.formula(x - 1 + sqrt.formula(x - 1) * sqrt.formula(x + 1))
    return where(x > _DWARFS_ONE, log.formula(x) + math.log(2), moderate)


@elementwise(np.arctanh)
def arctanh(x: Expr) -> Expr:
    return (log1p.formula(x) - log1p.formula(-x)) / 2


@elementwise(np.logaddexp)
def logaddexp(a: Expr, b: Expr) -> Expr:
    gap = where(a.equals(b), 0, abs(a - b))
    value = call("max", a, b) + log1p.formula(raw_exp(-gap))
    return where(is_nan(a) | is_nan(b), math.nan, value)


@elementwise(np.hypot)
def hypot(a: Expr, b: Expr) -> Expr:
    small, large = call("min", abs(a), abs(b)), call("max", abs(a), abs(b))
    ratio = where(large > 0, small / large, 0)
    value = where(is_nan(a) | is_nan(b), math.nan, large * call("sqrt", 1 + ratio * ratio))
    return where(~is_finite(a) & ~is_nan(a) | ~is_finite(b) & ~is_nan(b), math.inf, value)


def complementary_erf(x: Array) -> Array:
    result: Array = _erfc(x)
    return result


def erf_tail(x: Expr) -> Expr:
    """erfc(|x|)."""
    t = 1 / (1 + abs(x) / 2)
    return t * series(t, _SCALED_TAIL) * raw_exp(-x * x)


@elementwise(lambda x: 1 - complementary_erf(x), ("f32",))
def erf(x: Expr) -> Expr:
    small = series(x * x, [(-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(7)])
    large = copysign.formula(1 - erf_tail(x), x)
    return where(abs(x) < 0.5, x * small * (2 / math.sqrt(math.pi)), large)
