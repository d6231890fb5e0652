"""Reductions over a window that slides along the last axes."""

import itertools
import math
from typing import Any

import numpy as np

from trueno.core.expr import Expr, Index, Place, flatten, literal, where
from trueno.graph.op import Array, Operand, Reduction, State, spread
from trueno.graph.ops.reductions import Argmax, Choosing, Summing
from trueno.graph.rules import NUMBERS, broadcast, common_dtype, floats, require
from trueno.graph.value import Result, Spec
from trueno.quant.host import Shape


class Pool(Reduction, abstract=True):
    """Each attribute has an entry for each axis that is pooled. The padding takes no part."""

    size: tuple[int, ...] = (1,)
    stride: tuple[int, ...] = (1,)
    #: Before and after.
    padding: tuple[tuple[int, int], ...] = ((0, 0),)
    dilation: tuple[int, ...] = (1,)

    def rule(self, x: Spec, *factors: Spec) -> Result:
        axes = len(self.size)
        require(
            0 < axes == len(self.stride) == len(self.padding) == len(self.dilation) <= len(x.shape),
            f"a window of {self.size} needs as many strides, paddings, dilations and axes of x",
        )
        require(
            min(*self.size, *self.stride, *self.dilation) >= 1,
            f"size {self.size}, stride {self.stride}, dilation {self.dilation} must be 1 or more",
        )
        spans = [n + sum(pair) for n, pair in zip(x.shape[-axes:], self.padding, strict=True)]
        room = [span - reach for span, reach in zip(spans, self.reach, strict=True)]
        require(
            min(room) >= 0 and min(x.shape[-axes:]) > 0 and max(spans) < 2**31,
            f"x {x.shape} with padding {self.padding} does not fit a window of {self.reach}",
        )
        sizes = (n // stride + 1 for n, stride in zip(room, self.stride, strict=True))
        return Result((*x.shape[:-axes], *sizes), common_dtype([x], NUMBERS))

    @property
    def reach(self) -> Shape:
        return tuple((n - 1) * step + 1 for n, step in zip(self.size, self.dilation, strict=True))

    def window(self, *inputs: Spec) -> Shape:
        return self.size

    def places(self, shape: Shape) -> list[Array]:
        """For each axis, where each step of each window lies, counted from the start of x."""
        counts = Pool.rule(self, Result(shape)).shape[-len(self.size) :]
        return [
            np.arange(count)[:, None] * stride - before + np.arange(size) * dilation
            for count, size, stride, (before, _), dilation in zip(
                counts, self.size, self.stride, self.padding, self.dilation, strict=True
            )
        ]

    def _windows(self, x: Array, outside: float) -> Array:
        """The values of each window, along a new last axis."""
        sizes, taps = x.shape[-len(self.size) :], []
        for tap in itertools.product(*(places.T for places in self.places(x.shape))):
            grid = np.meshgrid(*tap, indexing="ij")
            nearest = [at.clip(0, size - 1) for at, size in zip(grid, sizes, strict=True)]
            taps.append(np.where(np.equal(grid, nearest).all(0), x[(..., *nearest)], outside))
        return np.stack(taps, -1)

    def _place(self, at: Place, step: Place, x: Spec) -> tuple[Place, Expr]:
        """The nearest place in x, and whether it is the one that the step asks for."""
        first = len(at) - len(step)
        place: list[Index] = list(at[:first])
        inside = literal(True, "bool")
        for n, (before, _) in enumerate(self.padding):
            wanted = at[first + n] * self.stride[n] + step[n] * self.dilation[n] - before
            index, is_own = wanted.within(x.shape[first + n])
            place.append(index)
            inside = inside & is_own
        return tuple(place), inside


class SumPool(Pool, Summing):
    """Each window's sum, times the second input, which broadcasts to the result."""

    arity = (2, 2)

    def rule(self, x: Spec, *factors: Spec) -> Result:
        floats(x, *factors)
        result = super().rule(x)
        require(
            broadcast(factors[0].shape, result.shape) == result.shape,
            f"factors {factors[0].shape} do not broadcast to {result.shape}",
        )
        return result

    def numpy(self, x: Array, factors: Array) -> Any:
        return self._windows(x, 0).sum(-1, np.float64) * factors

    def term(self, at: Place, step: Place, x: Operand, factors: Operand) -> State:
        place, inside = self._place(at, step, x)
        return (where(inside, x[place] * spread(factors, at), 0),)

    def averaging(self, shape: Shape, counted: tuple[tuple[int, int], ...]) -> Array:
        """The factors that make means, in which so much of the padding counts as zeros."""
        counts: Any = np.ones(())
        sizes = shape[-len(self.size) :]
        for places, size, (before, after) in zip(self.places(shape), sizes, counted, strict=True):
            own = ((places >= -before) & (places < size + after)).sum(1)
            counts = np.multiply.outer(counts, own[:1] if own.min() == own.max() else own)
        return np.asarray(1 / np.maximum(counts, 1), np.float32)


class MaxPool(Pool, Choosing):
    def numpy(self, x: Array) -> Any:
        return self._windows(x, _lowest(x.dtype.kind == "f")).max(-1)

    def term(self, at: Place, step: Place, x: Operand) -> State:
        place, inside = self._place(at, step, x)
        return (self.key(where(inside, x[place], _lowest(x.dtype == "f32"))),)


class ArgmaxPool(Pool):
    """Where in the flattened x each window's first largest value lies."""

    def rule(self, x: Spec, *factors: Spec) -> Result:
        return Result(super().rule(x).shape, "i32")

    def numpy(self, x: Array) -> Any:
        values = self._windows(x, _lowest(x.dtype.kind == "f"))
        places = self._windows(np.arange(x.size).reshape(x.shape), 2**31 - 1)
        best = (values == values.max(-1, keepdims=True)) | np.isnan(values)
        return np.where(best, places, 2**31 - 1).min(-1)

    def term(self, at: Place, step: Place, x: Operand) -> State:
        place, inside = self._place(at, step, x)
        own = Argmax().key(x[place]), flatten(place, x.shape).value
        return tuple(where(inside, *pair) for pair in zip(own, self.start(x.dtype), strict=True))

    def start(self, dtype: str) -> State:
        return Argmax().start(dtype)

    def combine(self, a: State, b: State) -> State:
        return Argmax().combine(a, b)

    def finish(self, state: State, count: int, dtype: str) -> Expr:
        return state[1]


def _lowest(is_float: bool) -> float:
    return -math.inf if is_float else -(2**31)
