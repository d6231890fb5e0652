"""The elementwise ops of networks. None overflows on the way to a finite result."""

import math
from typing import Any

import numpy as np

from trueno.core.expr import Expr, call, is_nan, parameter, where
from trueno.graph.op import Array, Map
from trueno.graph.ops.doubles import raw_exp
from trueno.graph.ops.elementwise import elementwise
from trueno.graph.ops.functions import complementary_erf, erf_tail, expm1

_TWICE_ROOT_2_OVER_PI = 2 * math.sqrt(2 / math.pi)


def _sigmoid(x: Array) -> Any:
    decay = np.exp(-np.abs(x))
    return np.where(x < 0, decay, 1) / (1 + decay)


@elementwise(_sigmoid)
def sigmoid(x: Expr) -> Expr:
    decay = raw_exp(-abs(x))
    return where(x < 0, decay, 1) / (1 + decay)


@elementwise(lambda x: np.maximum(x, 0))
def relu(x: Expr) -> Expr:
    return where((x < 0) & ~is_nan(x), 0, x)


@elementwise(lambda x: x * _sigmoid(x))
def silu(x: Expr) -> Expr:
    return x * sigmoid.formula(x)


@elementwise(lambda gate, up: gate * _sigmoid(gate) * up)
def swiglu(gate: Expr, up: Expr) -> Expr:
    return silu.formula(gate) * up


@elementwise(lambda x: 0.5 * x * complementary_erf(-x / math.sqrt(2)), ("f32",))
def gelu(x: Expr) -> Expr:
    tail = 0.5 * erf_tail(x * math.sqrt(0.5))
    return x * where(x < 0, tail, 1 - tail)


@elementwise(lambda x: x * _sigmoid(_TWICE_ROOT_2_OVER_PI * (x + 0.044715 * x**3)))
def gelu_tanh(x: Expr) -> Expr:
    return x * sigmoid.formula(_TWICE_ROOT_2_OVER_PI * (x + 0.044715 * x * x * x))


class LeakyRelu(Map):
    negative_slope: float = 0.01

    def numpy(self, x: Array) -> Array:
        return np.where(x < 0, self.negative_slope * x, x)

    def formula(self, x: Expr) -> Expr:
        return where(x < 0, parameter(self.negative_slope) * x, x)


class Elu(Map):
    alpha: float = 1.0

    def numpy(self, x: Array) -> Array:
        return np.where(x < 0, self.alpha * np.expm1(x), x)

    def formula(self, x: Expr) -> Expr:
        return where(x < 0, parameter(self.alpha) * expm1.formula(x), x)


class Clip(Map):
    low: float = -math.inf
    high: float = math.inf

    def numpy(self, x: Array) -> Any:
        return np.clip(x, self.low, self.high)

    def formula(self, x: Expr) -> Expr:
        value = x
        # An open end is left out, since Metal's compiler assumes that there are no infinities.
        for choose, bound, open_end in (("max", self.low, -math.inf), ("min", self.high, math.inf)):
            if bound != open_end:
                value = call(choose, value, parameter(bound))
        return where(is_nan(x), x, value)


class Scale(Map):
    factor: float = 1.0

    def numpy(self, x: Array) -> Array:
        return x * self.factor

    def formula(self, x: Expr) -> Expr:
        return x * parameter(self.factor)
