"""Elementwise ops and activations."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from trueno.core.dtypes import FLOATS
from trueno.core.symbols import has_sizes
from trueno.graph.op import Tensor
from trueno.graph.ops import activations, functions
from trueno.graph.ops.indexing import Require
from trueno.graph.rules import require
from trueno.onnx.elements import (
    INT32,
    Typed,
    bits_of,
    fitted,
    held_as,
    is_handle,
    is_wide,
    may_not_fit,
)
from trueno.onnx.ops.table import ALL, apply, op, together

_UNARY: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name.lower()) for name in ("Ceil", "Floor", "Sign", "Sqrt", "Reciprocal")},
    **{name: getattr(np, name.lower()) for name in ("Exp", "Expm1", "Log")},
    **{name: getattr(np, name.lower()) for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh")},
    **{f"A{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan")},
    **{f"A{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
    "Round": np.rint,
    "IsNaN": np.isnan,
    "Not": np.logical_not,
    "Relu": lambda x: apply(activations.relu, x) if has_floats(x) else np.maximum(x, 0),
    "Softplus": functools.partial(np.logaddexp, 0),
    "Sigmoid": functools.partial(apply, activations.sigmoid),
    "Erf": lambda x: apply(functions.erf, x if has_floats(x) else x * 1.0),
}
_BINARY: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name.lower()) for name in ("Equal", "Less", "Greater")},
    **{name: getattr(np, f"logical_{name.lower()}") for name in ("And", "Or", "Xor")},
    **{f"Bitwise{name}": getattr(np, f"bitwise_{name.lower()}") for name in ("And", "Or", "Xor")},
    "LessOrEqual": np.less_equal,
    "GreaterOrEqual": np.greater_equal,
}


def _unary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: function(x)


def _binary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: function(a, b)


for _name, _function in _UNARY.items():
    op(_name)(_unary(_function))
for _name, _function in _BINARY.items():
    op(_name)(_binary(_function))
for _name, _function in (("Neg", np.negative), ("Abs", np.absolute)):
    op(_name, grows=ALL)(_unary(_function))
for _name, _function in (("Add", np.add), ("Sub", np.subtract), ("Mul", np.multiply)):
    op(_name, grows=ALL)(_binary(_function))


def has_floats(x: Tensor) -> bool:
    return bool(x.dtype in FLOATS if is_handle(x) else x.dtype.kind == "f")


@op("Div", grows=ALL)
def div(a: Tensor, b: Tensor) -> Tensor:
    """Integers round toward zero."""
    if has_sizes(a) or has_sizes(b):
        return np.where((a < 0) == (b < 0), a // b, -(-a // b))
    return a / b if has_floats(a) else (a - np.fmod(a, b)) // b


@op("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    if fmod or not has_floats(a):
        return (np.fmod if fmod else np.remainder)(a, b)
    return np.copysign(np.remainder(a, b), b)


@op("Pow", grows=[0])
def power(base: Tensor, exponent: Tensor) -> Tensor:
    if not is_handle(exponent) and exponent.size == 1 and exponent.ndim <= base.ndim:
        # As a number, a small whole exponent becomes multiplications.
        number = float(exponent.item())
        if has_floats(base) or (number.is_integer() and number >= 0):
            return base ** (number if has_floats(base) else int(number))
    if has_floats(base):
        return base**exponent
    # Whole powers of integers are exact. The others must not fall just short of a whole number.
    is_whole = (exponent >= 0) & np.equal(exponent, np.floor(exponent))
    exact = base ** held_as(np.where(is_whole, exponent, 0), np.dtype(np.int64))
    nearly = held_as(base ** (exponent * 1.0) * (1 + 2.0**-20), np.dtype(np.int64))
    return np.where(is_whole, exact, nearly)


@op("Log1p")
def log1p(x: Typed) -> Tensor:
    if x.element != np.float64 or not is_handle(x.data) or x.data.dtype == "f64":
        return np.log1p(x.data)
    # All the doubles that round to -1 would give -inf, and only one of them should.
    check = Require("a device computes float64 in 32 bits, where Log1p cannot tell a value from")
    return np.log1p(x.data) + 0.0 * check(
        np.full_like(x.data, -1, np.int32), np.not_equal(x.data, -1)
    )


@op("Sum", grows=ALL)
def total(*parts: Tensor) -> Tensor:
    return functools.reduce(np.add, parts)


@op("Mean")
def mean(*parts: Tensor) -> Tensor:
    return total(*parts) / len(parts)


def _bound(x: Tensor, choose: np.ufunc) -> Tensor:
    """An int64 constant that stands for no bound at all becomes the same in 32 bits."""
    if is_handle(x) or not is_wide(x.dtype):
        return x
    return x.clip(max=INT32[-1]) if choose is np.minimum else x.clip(min=INT32[0])


def _choose(choose: np.ufunc, *parts: Tensor) -> Tensor:
    if any(is_handle(x) and x.dtype == "i32" for x in parts):
        parts = tuple(_bound(x, choose) for x in parts)
    return functools.reduce(choose, parts)


op("Max")(lambda *parts: _choose(np.maximum, *parts))
op("Min")(lambda *parts: _choose(np.minimum, *parts))


@op("Clip")
def clip(x: Tensor, min: Tensor = None, max: Tensor = None) -> Tensor:
    for choose, bound in ((np.maximum, min), (np.minimum, max)):
        x = x if bound is None else _choose(choose, x, np.reshape(bound, ()))
    return x


@op("IsInf")
def is_inf(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    return np.isinf(x) & np.where(np.signbit(x), bool(detect_negative), bool(detect_positive))


@op("BitwiseNot")
def bitwise_not(x: Typed) -> Tensor:
    return fitted(~x.data, x.element)


@op("BitShift")
def bit_shift(x: Typed, count: Tensor, *, direction: str) -> Tensor:
    require(direction in ("LEFT", "RIGHT"), f"direction is {direction!r}, not LEFT or RIGHT")
    value, count = together(x.data, count)
    if direction == "RIGHT":
        return value >> count
    estimate = None
    if may_not_fit(value, x.element):
        inside = (count >= 0) & (count < bits_of(x.element))
        estimate = np.where(inside, value * np.exp2(count), 0)
    return fitted(value << count, x.element, estimate)


@op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return apply(activations.LeakyRelu(alpha), x)


@op("Elu")
def elu(x: Tensor, *, alpha: float) -> Tensor:
    return apply(activations.Elu(alpha), x)


@op("PRelu", grows=ALL)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return np.maximum(x, 0) + np.minimum(x, 0) * slope


@op("Gelu")
def gelu(x: Tensor, *, approximate: str) -> Tensor:
    require(approximate in ("none", "tanh"), f"approximate is {approximate!r}, not none or tanh")
    return apply(activations.gelu if approximate == "none" else activations.gelu_tanh, x)
