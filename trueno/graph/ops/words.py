"""What it takes to stand in for number types that a device lacks."""

import math
from typing import Any

import numpy as np

from trueno.graph.expr import (
    Expr,
    Place,
    bits,
    call,
    from_bits,
    is_nan,
    parameter,
    where,
)
from trueno.graph.op import Array, Indexed, Operand
from trueno.graph.ops.elementwise import copysign
from trueno.graph.ops.indexing import Require
from trueno.graph.rules import NUMBERS, common_dtype, floats, require
from trueno.graph.tensor import Tensor
from trueno.graph.value import Result, Spec, Value


def held_within(x: Tensor, values: range, name: str, estimate: Tensor | None = None) -> Tensor:
    """Integers, as the type `name`, which has `values`, would hold them.

    A narrow type wraps. For one wider than a device's, the run fails on what does not fit there:
    `estimate` is the same result in floats, from which one that has wrapped lies 2^32 away.
    """
    if values.stop < 2**31:
        return (x - values.start & len(values) - 1) + values.start
    if values.stop == 2**31 or not isinstance(x, Value):
        return x
    check = Require(f"a device computes {name} in 32 bits, and a result that does not fit became")
    if estimate is not None:
        x = check(x, (abs(estimate - x) < 2**30) & (abs(estimate) <= 2**31))
    return x if values.start else check(x, x >= 0)


class Bitcast(Indexed):
    """The bits of an f32 as an i32, or the other way."""

    keeps_places = True

    def rule(self, x: Spec) -> Result:
        return Result(x.shape, "i32" if common_dtype([x], NUMBERS) == "f32" else "f32")

    def numpy(self, x: Array) -> Any:
        if x.dtype.kind == "f":
            return x.astype(np.float32).view(np.int32)
        return x.astype(np.int32).view(np.float32)

    def element(self, at: Place, x: Operand) -> Expr:
        return (bits if x.dtype == "f32" else from_bits)(x[at])


class RoundFloat(Indexed):
    """The nearest value of a narrower float type, with ties to even. The defaults are float16's."""

    mantissa_bits: int = 10
    smallest_normal: float = 2.0**-14
    largest: float = 65504.0
    #: The size of what rounds to more than `largest`.
    beyond: float = math.inf
    keeps_places = True

    def rule(self, x: Spec) -> Result:
        floats(x)
        require(0 < self.mantissa_bits < 23, f"cannot keep {self.mantissa_bits} bits of 23")
        return Result(x.shape)

    def numpy(self, x: Array) -> Any:
        size = abs(x.astype(np.float64))
        exponent = np.frexp(np.maximum(size, self.smallest_normal))[1] - 1 - self.mantissa_bits
        size = np.ldexp(np.rint(np.ldexp(size, -exponent)), exponent)
        return np.copysign(np.where(size > self.largest, self.beyond, size), x)

    def element(self, at: Place, x: Operand) -> Expr:
        word, dropped = bits(x[at]) & 0x7FFFFFFF, 23 - self.mantissa_bits
        size = from_bits(word + (2 ** (dropped - 1) - 1) + (word >> dropped & 1) & -(2**dropped))
        # Below the normal range the steps are even. Those of bfloat16 are float32's own.
        if (step := self.smallest_normal / 2**self.mantissa_bits) >= 2.0**-126:
            small = call("round", from_bits(word) * (1 / step)) * step
            size = where(word < _word(self.smallest_normal), small, size)
        beyond = from_bits(parameter(_word(self.beyond), "i32"))
        size = where(bits(size) > _word(self.largest), beyond, size)
        return where(is_nan(x[at]), x[at], copysign.formula(size, x[at]))


def _word(value: float) -> int:
    return int(np.float32(value).view(np.int32))
