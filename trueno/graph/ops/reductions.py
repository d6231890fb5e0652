"""Reductions along one axis, or over all values. Several axes are first viewed as one."""

import math
from typing import Any, ClassVar

import numpy as np

from trueno.core.dtypes import FLOATS
from trueno.core.expr import (
    Expr,
    Place,
    bits,
    call,
    from_bits,
    is_nan,
    literal,
    parameter,
    unflatten,
    where,
    word_range,
    word_type,
)
from trueno.graph.op import Array, Operand, Reduction, State
from trueno.graph.ops.layout import replaced
from trueno.graph.rules import ANY, NUMBERS, axis_index, common_dtype, floats, require
from trueno.graph.value import Result, Spec
from trueno.quant.host import Shape


def order_key(x: Expr, descending: bool = False) -> Expr:
    """An integer that orders as `x` does, or the other way. Either way, a NaN's is the greatest.

    Comparing keys needs no infinities, and leaves a compiler nothing to assume about NaN.
    """
    key = _turned(bits(x)) if x.is_float else x.to(word_type(x.dtype))
    _, greatest = word_range(x.dtype)
    return where(is_nan(x), greatest, ~key if descending else key)


def _turned(word: Expr) -> Expr:
    """Sign and magnitude to two's complement, and back. Both zeros become 0."""
    least, _ = word_range(word.dtype)
    return where(word < 0, least - word, word)


def _from_key(key: Expr, dtype: str, descending: bool) -> Expr:
    plain = ~key if descending else key
    if dtype not in FLOATS:
        return plain.to(dtype)
    _, greatest = word_range(dtype)
    return where(key.equals(greatest), math.nan, from_bits(_turned(plain)))


def _least_key(dtype: str) -> Expr:
    return literal(word_range(dtype)[0], word_type(dtype))


class Summing(Reduction, abstract=True):
    def start(self, dtype: str) -> State:
        return (literal(0, dtype),)

    def combine(self, a: State, b: State) -> State:
        return (a[0] + b[0],)


class Choosing(Reduction, abstract=True):
    """Finds the largest value, or the smallest, from terms that `key` makes. A NaN wins."""

    smallest: ClassVar[bool] = False

    def key(self, x: Expr) -> Expr:
        return order_key(x, self.smallest)

    def start(self, dtype: str) -> State:
        return (_least_key(dtype),)

    def combine(self, a: State, b: State) -> State:
        return (call("max", a[0], b[0]),)

    def finish(self, state: State, count: int, dtype: str) -> Expr:
        return _from_key(state[0], dtype, self.smallest)


class AlongAxis(Reduction, abstract=True):
    axis: int | None = None
    takes: ClassVar[tuple[str, ...]] = NUMBERS

    def rule(self, x: Spec) -> Result:
        shape = () if self.axis is None else replaced(x.shape, axis_index(self.axis, x.shape))
        if isinstance(self, Choosing):
            require(x.size or not math.prod(shape), f"shape {x.shape} has no values to choose from")
        return Result(shape, common_dtype([x], self.takes))

    def window(self, x: Spec) -> Shape:
        return (x.size if self.axis is None else x.shape[self.axis],)

    def term(self, at: Place, step: Place, x: Operand) -> State:
        if self.axis is None:
            return (x[unflatten(step[0], x.shape)],)
        axis = axis_index(self.axis, x.shape)
        return (x[(*at[:axis], *step, *at[axis:])],)


class Sum(AlongAxis, Summing):
    def numpy(self, x: Array) -> Any:
        # NumPy's pairwise sum covers only the contiguous axis; a wide accumulator covers them all.
        return x.sum(self.axis, np.float64 if x.dtype.kind == "f" else x.dtype)


class Mean(AlongAxis, Summing):
    takes = FLOATS

    def numpy(self, x: Array) -> Any:
        return x.sum(self.axis, np.float64) / self.window(Result(x.shape))[0]

    def finish(self, state: State, count: int, dtype: str) -> Expr:
        return state[0] / parameter(count or math.nan, dtype)


class Prod(AlongAxis):
    def numpy(self, x: Array) -> Any:
        return x.prod(self.axis, x.dtype)

    def start(self, dtype: str) -> State:
        return (literal(1, dtype),)

    def combine(self, a: State, b: State) -> State:
        return (a[0] * b[0],)


class Max(AlongAxis, Choosing):
    takes = ANY

    def numpy(self, x: Array) -> Any:
        return (x.min if self.smallest else x.max)(self.axis)

    def term(self, at: Place, step: Place, x: Operand) -> State:
        return (self.key(*super().term(at, step, x)),)


class Min(Max):
    smallest = True


class Argmax(AlongAxis, Choosing):
    """Of equal values, the first wins."""

    takes = ANY

    def rule(self, x: Spec) -> Result:
        return Result(super().rule(x).shape, "i32")

    def numpy(self, x: Array) -> Any:
        return (x.argmin if self.smallest else x.argmax)(self.axis)

    def term(self, at: Place, step: Place, x: Operand) -> State:
        return self.key(*super().term(at, step, x)), step[0].value

    def start(self, dtype: str) -> State:
        return _least_key(dtype), literal(word_range("i32")[1], "i32")

    def combine(self, a: State, b: State) -> State:
        b_wins = (b[0] > a[0]) | b[0].equals(a[0]) & (b[1] < a[1])
        return where(b_wins, b[0], a[0]), where(b_wins, b[1], a[1])

    def finish(self, state: State, count: int, dtype: str) -> Expr:
        return state[1]


class Argmin(Argmax):
    smallest = True


class Dot(Summing):
    arity = (2, 2)

    def rule(self, a: Spec, b: Spec) -> Result:
        floats(a, b)
        require(
            len(a.shape) == 1 and a.shape == b.shape,
            f"needs two vectors of one length, not {a.shape} and {b.shape}; matmul takes matrices",
        )
        return Result(())

    def numpy(self, a: Array, b: Array) -> Any:
        return (a * b).sum(dtype=np.float64)

    def window(self, a: Spec, b: Spec) -> Shape:
        return a.shape

    def term(self, at: Place, step: Place, a: Operand, b: Operand) -> State:
        return (a[step] * b[step],)
