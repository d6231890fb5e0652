"""Arithmetic, comparisons and logic, with NumPy's meaning for every dtype that each takes."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from trueno.core.dtypes import DTYPES, FLOATS, INTEGERS, SMALL_TYPES
from trueno.core.expr import (
    Expr,
    Place,
    bits,
    call,
    from_bits,
    is_finite,
    is_nan,
    magnitude_bits,
    mantissa_bits,
    where,
    word_range,
)
from trueno.graph.op import Array, Indexed, Map, Operand, spread
from trueno.graph.ops.small_types import decoded, encoded
from trueno.graph.rules import ANY, NUMBERS, broadcast, common_dtype, require
from trueno.graph.value import Result, Spec

#: The op that each of NumPy's ufuncs queues.
UFUNCS: dict[Any, Map] = {}
_INTEGRAL = ("bool", *INTEGERS)
# A float remainder is exact up to a quotient of 2^56 in f32 and 2^80 in f64, and NaN beyond.
_DIVISION_ROUNDS = 8


def elementwise(
    meaning: Callable[..., Any],
    takes: tuple[str, ...] = FLOATS,
    gives: str | None = None,
    checks: bool = False,
) -> Callable[[Callable[..., Expr]], Map]:
    """Makes an op without attributes from its formula. If `meaning` is a ufunc, that queues it."""

    def define(formula: Callable[..., Expr]) -> Map:
        count = len(inspect.signature(formula).parameters)
        members = {
            "name": formula.__name__.rstrip("_"),
            "__module__": formula.__module__,
            "arity": (count, count),
            "checks": checks,
            "takes": takes,
            "gives": gives,
            "numpy": staticmethod(meaning),
            "formula": staticmethod(formula),
        }
        op: Map = type(formula.__name__, (Map,), members)()
        if isinstance(meaning, np.ufunc):
            UFUNCS[meaning] = op
        return op

    return define


class Cast(Map):
    """Floats become integers by truncation."""

    dtype: str = "f32"

    def rule(self, *inputs: Spec) -> Result:
        common_dtype(inputs)
        return Result(inputs[0].shape, self.dtype)

    def numpy(self, x: Array) -> Array:
        return x.astype(DTYPES[self.dtype].numpy)

    def element(self, at: Place, *inputs: Operand) -> Expr:
        (x,) = inputs
        return self.formula(decoded(x[at], x.dtype) if x.dtype in SMALL_TYPES else x[at])

    def formula(self, x: Expr) -> Expr:
        return encoded(x, self.dtype) if self.dtype in SMALL_TYPES else x.to(self.dtype)


class Where(Indexed):
    arity, keeps_places = (3, 3), True
    numpy = staticmethod(np.where)

    def rule(self, condition: Spec, a: Spec, b: Spec) -> Result:
        require(condition.dtype == "bool", f"the condition is {condition.dtype}, not bool")
        return Result(broadcast(condition.shape, a.shape, b.shape), common_dtype((a, b)))

    def element(self, at: Place, *inputs: Operand) -> Expr:
        return where(*(spread(x, at) for x in inputs))


@elementwise(np.add, NUMBERS)
def add(a: Expr, b: Expr) -> Expr:
    return a + b


@elementwise(np.subtract, NUMBERS)
def sub(a: Expr, b: Expr) -> Expr:
    return a - b


@elementwise(np.multiply, NUMBERS)
def mul(a: Expr, b: Expr) -> Expr:
    return a * b


@elementwise(np.divide)
def div(a: Expr, b: Expr) -> Expr:
    return a / b


@elementwise(np.negative, NUMBERS)
def negative(x: Expr) -> Expr:
    return -x


@elementwise(np.absolute, NUMBERS)
def abs_(x: Expr) -> Expr:
    return abs(x)


@elementwise(np.sign, NUMBERS)
def sign(x: Expr) -> Expr:
    return where(is_nan(x), x, (x > 0).to(x.dtype) - (x < 0).to(x.dtype))


@elementwise(np.signbit, gives="bool")
def signbit(x: Expr) -> Expr:
    return bits(x) < 0


@elementwise(np.copysign)
def copysign(a: Expr, b: Expr) -> Expr:
    sign_bit, _ = word_range(a.dtype)
    return from_bits(magnitude_bits(a) | bits(b) & sign_bit)


@elementwise(np.maximum, NUMBERS)
def maximum(a: Expr, b: Expr) -> Expr:
    return where(is_nan(a) | _ordered(a, b, a > b), a, b)


@elementwise(np.minimum, NUMBERS)
def minimum(a: Expr, b: Expr) -> Expr:
    return where(is_nan(a) | _ordered(a, b, a < b), a, b)


@elementwise(np.floor)
def floor(x: Expr) -> Expr:
    return call("floor", x)


@elementwise(np.ceil)
def ceil(x: Expr) -> Expr:
    return -call("floor", -x)


@elementwise(np.trunc)
def trunc(x: Expr) -> Expr:
    return call("trunc", x)


@elementwise(np.rint)
def rint(x: Expr) -> Expr:
    return call("round", x)


def _truncated_division(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The quotient, rounded toward zero, and the remainder, which has the sign of `a`."""
    if not a.is_float:
        plain = ~(b.equals(0) | b.equals(-1))
        quotient = where(plain, a / where(plain, b, 1), a * b)
        return quotient, where(plain, a - quotient * b, 0)
    # Long division of the mantissas is exact where a float division is not. Each round shifts by
    # as many bits as a word has to spare.
    stored = mantissa_bits(a.dtype)
    spare = _last_bit(a) - (stored + 1)
    (rest, high), (step, low) = _mantissa_and_exponent(a), _mantissa_and_exponent(b)
    gap, step = call("max", high - low, 0), call("max", step, 1)
    for _ in range(_DIVISION_ROUNDS):
        shift = call("min", gap, spare)
        rest, gap = rest << shift, gap - shift
        rest = rest - rest / step * step
    size = where(high < low, abs(a), rest.to(a.dtype) * 2.0**-stored * from_bits(low << stored))
    size = where(~is_finite(a) | is_nan(b) | b.equals(0) | (gap > 0), np.nan, size)
    times = copysign.formula(call("round", (abs(a) - size) / abs(b)), a / b)
    return where(b.equals(0), a / b, times), copysign.formula(size, a)


def _mantissa_and_exponent(x: Expr) -> tuple[Expr, Expr]:
    stored = mantissa_bits(x.dtype)
    exponent = magnitude_bits(x) >> stored
    leading_one = (exponent > 0).to(exponent.dtype) << stored
    return leading_one | bits(x) & (2**stored - 1), call("max", exponent, 1)


def _last_bit(x: Expr) -> int:
    return 8 * DTYPES[x.dtype].size - 1


def _floored_division(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    quotient, rest = _truncated_division(a, b)
    crosses = _ordered(rest, b, ~rest.equals(0) & ((rest < 0) ^ (b < 0)))
    quotient = where(is_nan(rest) & ~b.equals(0), rest, quotient - crosses.to(a.dtype))
    return quotient, where(crosses, rest + b, rest)


@elementwise(np.fmod, NUMBERS)
def fmod(a: Expr, b: Expr) -> Expr:
    return _truncated_division(a, b)[1]


@elementwise(np.remainder, NUMBERS)
def remainder(a: Expr, b: Expr) -> Expr:
    return _floored_division(a, b)[1]


@elementwise(np.floor_divide, NUMBERS)
def floor_divide(a: Expr, b: Expr) -> Expr:
    return _floored_division(a, b)[0]


def _ordered(a: Expr, b: Expr, comparison: Expr) -> Expr:
    """False for a NaN, which a compiler that assumes there are none does not promise."""
    return comparison & ~(is_nan(a) | is_nan(b)) if a.is_float else comparison


@elementwise(np.equal, ANY, "bool")
def equal(a: Expr, b: Expr) -> Expr:
    return _ordered(a, b, a.equals(b))


@elementwise(np.not_equal, ANY, "bool")
def not_equal(a: Expr, b: Expr) -> Expr:
    return ~equal.formula(a, b)


@elementwise(np.less, NUMBERS, "bool")
def less(a: Expr, b: Expr) -> Expr:
    return _ordered(a, b, a < b)


@elementwise(np.less_equal, NUMBERS, "bool")
def less_equal(a: Expr, b: Expr) -> Expr:
    return _ordered(a, b, a <= b)


@elementwise(np.greater, NUMBERS, "bool")
def greater(a: Expr, b: Expr) -> Expr:
    return _ordered(a, b, a > b)


@elementwise(np.greater_equal, NUMBERS, "bool")
def greater_equal(a: Expr, b: Expr) -> Expr:
    return _ordered(a, b, a >= b)


@elementwise(np.isnan, gives="bool")
def isnan(x: Expr) -> Expr:
    return is_nan(x)


@elementwise(np.isfinite, gives="bool")
def isfinite(x: Expr) -> Expr:
    return is_finite(x)


@elementwise(np.isinf, gives="bool")
def isinf(x: Expr) -> Expr:
    return ~(is_finite(x) | is_nan(x))


@elementwise(np.bitwise_and, _INTEGRAL)
def bitwise_and(a: Expr, b: Expr) -> Expr:
    return a & b


@elementwise(np.bitwise_or, _INTEGRAL)
def bitwise_or(a: Expr, b: Expr) -> Expr:
    return a | b


@elementwise(np.bitwise_xor, _INTEGRAL)
def bitwise_xor(a: Expr, b: Expr) -> Expr:
    return a ^ b


@elementwise(np.invert, _INTEGRAL)
def invert(x: Expr) -> Expr:
    return ~x


def _is_within_a_word(count: Expr) -> Expr:
    return (count & ~_last_bit(count)).equals(0)


@elementwise(np.left_shift, INTEGERS)
def left_shift(x: Expr, count: Expr) -> Expr:
    return where(_is_within_a_word(count), x << (count & _last_bit(x)), 0)


@elementwise(np.right_shift, INTEGERS)
def right_shift(x: Expr, count: Expr) -> Expr:
    return x >> where(_is_within_a_word(count), count, _last_bit(x))
