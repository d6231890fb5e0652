"""What it takes to stand in for number types that a device lacks."""

import math
from typing import Any

import numpy as np

from trueno.core.dtypes import DTYPES, FLOATS
from trueno.core.expr import (
    Expr,
    Place,
    bits,
    call,
    from_bits,
    is_nan,
    magnitude_bits,
    mantissa_bits,
    parameter,
    where,
    word_of,
)
from trueno.graph.op import Array, Indexed, Operand
from trueno.graph.ops.elementwise import copysign
from trueno.graph.ops.indexing import Require
from trueno.graph.rules import common_dtype, require
from trueno.graph.tensor import Tensor
from trueno.graph.value import Result, Spec, Value


def held_within(x: Tensor, values: range, name: str, estimate: Tensor | None = None) -> Tensor:
    """Integers, as the type `name`, which has `values`, would hold them.

    A narrow type wraps. For one with values that the type of `x` lacks, the run fails on those:
    `estimate` is the same result in floats, far from which lies one that has wrapped.
    """
    count, width = values.stop - values.start, 8 * np.dtype(_numpy_type(x)).itemsize
    if count < 2**width:
        return ((x - values.start) & (count - 1)) + values.start
    if values.stop == 2 ** (width - 1) or not isinstance(x, Value):
        return x
    holder = f"{width} bits" if values.start else f"{width} bits with a sign"
    check = Require(f"a device computes {name} in {holder}, and a result that does not fit became")
    if estimate is not None:
        is_near = abs(estimate - x) < 2.0 ** (width - 2)
        x = check(x, is_near & (abs(estimate) <= 2.0 ** (width - 1)))
    return x if values.start else check(x, x >= 0)


def _numpy_type(x: Any) -> Any:
    return DTYPES[x.dtype].numpy if isinstance(x, Value) else np.asarray(x).dtype


class Bitcast(Indexed):
    """The bits of an f32 as an i32, or the other way."""

    keeps_places = True

    def rule(self, x: Spec) -> Result:
        return Result(x.shape, "i32" if common_dtype([x], ("i32", "f32")) == "f32" else "f32")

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
        require(0 < self.mantissa_bits < 23, f"cannot keep {self.mantissa_bits} bits of 23")
        return Result(x.shape, common_dtype([x], FLOATS))

    def numpy(self, x: Array) -> Any:
        size = abs(x.astype(np.float64))
        exponent = np.frexp(np.maximum(size, self.smallest_normal))[1] - 1 - self.mantissa_bits
        size = np.ldexp(np.rint(np.ldexp(size, -exponent)), exponent)
        return np.copysign(np.where(size > self.largest, self.beyond, size), x)

    def element(self, at: Place, x: Operand) -> Expr:
        return self.formula(x[at])

    def formula(self, x: Expr) -> Expr:
        word, dropped = magnitude_bits(x), mantissa_bits(x.dtype) - self.mantissa_bits
        is_odd = (word >> dropped) & 1
        size = from_bits((word + (2 ** (dropped - 1) - 1) + is_odd) & -(2**dropped))
        # Below the normal range the steps are even. Those of bfloat16 are float32's own.
        step = self.smallest_normal / 2**self.mantissa_bits
        if step >= 2.0**-126 or x.dtype == "f64":
            small = call("round", from_bits(word) * (1 / step)) * step
            size = where(word < word_of(self.smallest_normal, x.dtype), small, size)
        beyond = from_bits(parameter(word_of(self.beyond, x.dtype), word.dtype))
        size = where(bits(size) > word_of(self.largest, x.dtype), beyond, size)
        return where(is_nan(x), x, copysign.formula(size, x))
