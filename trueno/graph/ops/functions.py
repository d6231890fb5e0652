"""Powers, logarithms and trigonometry.

GPUs promise their built-ins little accuracy, and nothing outside a small range, so these rest on
`exp`, `log` and `sqrt` alone. Small arguments, where those would cancel, go through a series.
"""

import math
from collections.abc import Sequence

import numpy as np

from trueno.graph.expr import Expr, bits, call, checked, clamp, is_finite, is_nan, literal, where
from trueno.graph.op import Array
from trueno.graph.ops.elementwise import copysign, elementwise
from trueno.graph.rules import NUMBERS, check_range

# pi / 2 in parts whose products with a count of quarter turns below 2^16 are exact.
_QUARTER_TURN = (1.5703125, 4.825592041015625e-4, 1.2665987014770508e-6, 9.920935796805404e-10)
# A least-squares fit of erfc(x) * exp(x * x) / t in t = 1 / (1 + x / 2), within 1e-7 up to x = 10.
_SCALED_TAIL = (
    *(0.28206906, 0.2827475, 0.23974821, 0.2194027, -0.07748523),
    *(0.37643376, -0.60859275, 0.37709352, -0.09872228, 0.007305404),
)
_EXPONENT = "pow: the integer exponent"
_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _series(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The sum of coefficients[i] * x ** i."""
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


def _odd_series(x: Expr, sign: int, terms: int, divisor: type[float] | None = None) -> Expr:
    """x + sign * x^3 / 3 + x^5 / 5 ..., over factorials unless `divisor` is `float`."""
    below = divisor or math.factorial
    return x * _series(x * x, [sign**i / below(2 * i + 1) for i in range(terms)])


@elementwise(np.exp)
def exp(x: Expr) -> Expr:
    return call("exp", x)


@elementwise(np.exp2)
def exp2(x: Expr) -> Expr:
    return call("exp2", x)


@elementwise(np.expm1)
def expm1(x: Expr) -> Expr:
    small = x * _series(x, [1 / math.factorial(n) for n in range(1, 7)])
    return where(abs(x) < 0.25, small, call("exp", x) - 1)


@elementwise(np.sqrt)
def sqrt(x: Expr) -> Expr:
    return where(x < 0, math.nan, call("sqrt", x))


@elementwise(np.log2)
def log2(x: Expr) -> Expr:
    # Near 1 the built-in has only an absolute accuracy, so that range takes 2 atanh((x-1)/(x+1)).
    near_one = _odd_series((x - 1) / (x + 1), 1, 5, float) * (2 / math.log(2))
    value = where(is_finite(x), where(abs(x - 1) < 0.25, near_one, call("log2", x)), x)
    return where(x < 0, math.nan, where(x.equals(0) & ~is_nan(x), -math.inf, value))


@elementwise(np.log)
def log(x: Expr) -> Expr:
    return log2.formula(x) * math.log(2)


@elementwise(np.log1p)
def log1p(x: Expr) -> Expr:
    return where(abs(x) < 0.25, 2 * _odd_series(x / (2 + x), 1, 5, float), log.formula(1 + x))


def _power(base: Array, exponent: Array) -> Array:
    if exponent.dtype.kind == "i" and base.size:
        check_range(_EXPONENT, exponent, 2**31)
    result: Array = np.power(base, exponent)
    return result


@elementwise(_power, NUMBERS, checks=True)
def pow_(base: Expr, exponent: Expr) -> Expr:
    if base.dtype != "f32":
        exponent, result = checked(exponent, exponent >= 0, _EXPONENT, 2**31), literal(1, "i32")
        for bit in range(31):
            result, base = where((exponent & 1 << bit) > 0, result * base, result), base * base
        return result
    size = where(abs(base).equals(1), 1, call("exp2", exponent * log2.formula(abs(base))))
    is_whole = call("floor", exponent).equals(exponent)
    is_odd = is_whole & ~call("floor", exponent / 2).equals(exponent / 2)
    value = where(is_odd, copysign.formula(size, base), size)
    value = where((base < 0) & is_finite(base) & ~is_whole | is_nan(exponent), math.nan, value)
    is_one = ~exponent.to("bool") | bits(base).equals(0x3F800000)
    return where(is_one, 1, where(is_nan(base), base, value))


def _sine(x: Expr, quarter_turns: int) -> Expr:
    """sin(x + quarter_turns * pi / 2)."""
    turns, rest = call("round", x * (2 / math.pi)), x
    for part in _QUARTER_TURN:
        rest = rest - turns * part
    rest, quadrant = clamp(rest, -1, 1), turns.to("i32") + quarter_turns
    cosine = _series(rest * rest, [(-1) ** i / math.factorial(2 * i) for i in range(6)])
    value = where((quadrant & 1) > 0, cosine, _odd_series(rest, -1, 5))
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
    angle = _odd_series(where(steep, (ratio - 1) / (ratio + 1), ratio), -1, 9, float)
    angle = where(steep, angle + math.pi / 4, angle)
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    angle = copysign.formula(where(bits(x) < 0, math.pi - angle, angle), y)
    return where(is_nan(x) | is_nan(y), math.nan, angle)


@elementwise(np.arctan)
def arctan(x: Expr) -> Expr:
    return arctan2.formula(x, literal(1, "f32"))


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
    return (call("exp", x) + call("exp", -x)) / 2


@elementwise(np.tanh)
def tanh(x: Expr) -> Expr:
    change = expm1.formula(-2 * abs(x))
    return copysign.formula(change / (2 + change), x)


@elementwise(np.arcsinh)
def arcsinh(x: Expr) -> Expr:
    size = abs(x)
    moderate = log1p.formula(size + x * x / (1 + call("sqrt", 1 + x * x)))
    return copysign.formula(where(size > 1e4, log.formula(size) + math.log(2), moderate), x)


@elementwise(np.arccosh)
def arccosh(x: Expr) -> Expr:
    moderate = log1p.formula(x - 1 + sqrt.formula(x - 1) * sqrt.formula(x + 1))
    return where(x > 1e4, log.formula(x) + math.log(2), moderate)


@elementwise(np.arctanh)
def arctanh(x: Expr) -> Expr:
    return (log1p.formula(x) - log1p.formula(-x)) / 2


@elementwise(np.logaddexp)
def logaddexp(a: Expr, b: Expr) -> Expr:
    gap = where(a.equals(b), 0, abs(a - b))
    value = call("max", a, b) + log1p.formula(call("exp", -gap))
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
    return t * _series(t, _SCALED_TAIL) * call("exp", -x * x)


@elementwise(lambda x: 1 - complementary_erf(x))
def erf(x: Expr) -> Expr:
    small = _series(x * x, [(-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(7)])
    large = copysign.formula(1 - erf_tail(x), x)
    return where(abs(x) < 0.5, x * small * (2 / math.sqrt(math.pi)), large)
