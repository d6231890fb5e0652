"""Softmax and the norms, along the last axis. Each has a kernel that gives a workgroup a row."""

import math
from typing import Any

import numpy as np

from trueno.graph.op import Array, Op
from trueno.graph.rules import floats, has_axes, require
from trueno.graph.tensor import Tensor
from trueno.graph.value import Result, Spec


class AlongRows(Op, abstract=True):
    """`numpy` uses only what handles have too, so it is also the decomposition."""

    def rule(self, x: Spec, *gains: Spec) -> Result:
        floats(x, *gains)
        has_axes("x", x, 1)
        for name, gain in zip(("gamma", "beta"), gains, strict=False):
            require(
                gain.shape == x.shape[-1:],
                f"x has {x.shape[-1]} columns but {name} has shape {gain.shape}",
            )
        return Result(x.shape)

    def decompose(self, *inputs: Tensor) -> Any:
        return self.numpy(*inputs)


class LogSoftmax(AlongRows):
    def numpy(self, x: Array) -> Any:
        shifted = x - x.max(-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


class Softmax(AlongRows):
    def numpy(self, x: Array) -> Any:
        return np.exp(LogSoftmax().numpy(x))


class RmsNorm(AlongRows):
    eps: float = 1e-6
    arity = (2, 2)

    def rule(self, x: Spec, *gains: Spec) -> Result:
        require(0 <= self.eps < math.inf, f"eps must be finite and not negative, not {self.eps}")
        return super().rule(x, *gains)

    def numpy(self, x: Array, gamma: Array) -> Any:
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + self.eps) * gamma


class LayerNorm(AlongRows):
    eps: float = 1e-5
    arity = (3, 3)

    def rule(self, x: Spec, *gains: Spec) -> Result:
        return RmsNorm(self.eps).rule(x, *gains)

    def numpy(self, x: Array, gamma: Array, beta: Array) -> Any:
        return RmsNorm(self.eps).numpy(x - x.mean(-1, keepdims=True), gamma) + beta
